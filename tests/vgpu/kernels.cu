#include <cuda_bf16.h>
#include <cuda_fp16.h>

using u64 = unsigned long long;

#define KERNEL extern "C" __global__ void
#define FOR_EACH(i, count) for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

KERNEL copy_words(long *target, const long *source, long count) {
  FOR_EACH(i, count) target[i] = source[i];
}

KERNEL integers(long *out, const long *a, const long *b, long count) {
  FOR_EACH(i, count) {
    long x = a[i], y = b[i];
    long results[] = {long(u64(x) * u64(y)), x / (y | 1), x % (y | 1), x >> (y & 63), min(x, y), __popcll(x),
                      int(x) / (int(y) | 1), long(u64(x) / (u64(y) | 1)), static_cast<signed char>(x)};
    for (int row = 0; row < 9; ++row) out[row * count + i] = results[row];
  }
}

KERNEL floats(float *out, const float *a, const float *b, long count) {
  FOR_EACH(i, count) {
    float x = a[i], y = b[i];
    float results[] = {x + y, x * y, x / y, sqrtf(fabsf(x)), fmaxf(x, y), rintf(x), float(double(x) / 3),
                       __half2float(__hadd(__float2half(x), __float2half(y))),
                       __bfloat162float(__hmul(__float2bfloat16(x), __float2bfloat16(y)))};
    for (int row = 0; row < 9; ++row) out[row * count + i] = results[row];
  }
}

// Shuffles, shared memory, a barrier and an atomic.
KERNEL total(u64 *sum, const long *values) {
  __shared__ long of_warp[32];
  long value = values[blockIdx.x * blockDim.x + threadIdx.x];
  for (int distance = 16; distance; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x < blockDim.x / 32) atomicAdd(sum, u64(of_warp[threadIdx.x]));
}
