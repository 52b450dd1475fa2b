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

enum Mistake { kNone, kRelaxedRelease, kRelaxedAcquire, kGpuRelease, kGpuAcquire, kBlockRelease, kNoCredit, kFences };

__device__ void post(u64 *flag, u64 value, long mistake) {
  if (mistake == kFences) __threadfence_system();
  if (mistake == kRelaxedRelease || mistake == kFences) {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
  } else if (mistake == kGpuRelease) {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_DEVICE);
  } else if (mistake == kBlockRelease) {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_BLOCK);
  } else {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_SYSTEM);
  }
}

__device__ u64 peek(u64 *flag, long mistake) {
  if (mistake == kRelaxedAcquire || mistake == kFences) {
    return __nv_atomic_load_n(flag, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
  }
  if (mistake == kGpuAcquire) return __nv_atomic_load_n(flag, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_DEVICE);
  return __nv_atomic_load_n(flag, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_SYSTEM);
}

// The whole block waits. Returns false if the abort word, which may be null, was set first.
__device__ bool await(u64 *flag, u64 value, long mistake = kNone, volatile long *abort = nullptr) {
  bool aborted = false;
  if (threadIdx.x == 0) {
    while (peek(flag, mistake) < value && !(aborted = abort && *abort)) __nanosleep(100);
    if (mistake == kFences) __threadfence_system();
  }
  return !__syncthreads_or(aborted);
}

struct Arena {
  u64 ready[16], credit[16];
  ulonglong2 inbox[16][256];
};

// In each round every thread sends the round's number to the next rank, and adds up what the previous one sends.
KERNEL ring(Arena *own, Arena *next, Arena *previous, u64 *sums, long rounds, long mistake, volatile long *abort) {
  int block = blockIdx.x, thread = threadIdx.x;
  u64 sum = 0, low, high;
  for (u64 round = 1; round <= rounds; ++round) {
    if (mistake != kNoCredit && !await(&own->credit[block], round - 1, mistake, abort)) return;
    asm volatile("st.volatile.v2.u64 [%0], {%1, %1};" ::"l"(&next->inbox[block][thread]), "l"(round) : "memory");
    __syncthreads();
    if (thread == 0) post(&next->ready[block], round, mistake);
    if (!await(&own->ready[block], round, mistake, abort)) return;
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(&own->inbox[block][thread]) : "memory");
    sum += (low + high) / 2;
    __syncthreads();
    if (thread == 0) post(&previous->credit[block], round, mistake);
  }
  sums[block * blockDim.x + thread] = sum;
}

// Waits for one flag, copies, and sets another, for each chunk in turn. Either flag may be null.
KERNEL forward(ulonglong2 *target, const ulonglong2 *source, long count, long chunks, u64 *before, u64 *after) {
  for (long chunk = 0; chunk < chunks; ++chunk) {
    if (before) await(before, chunk + 1);
    FOR_EACH(i, count) __stcg(target + chunk * count + i, __ldcv(source + chunk * count + i));
    __syncthreads();
    if (after && threadIdx.x == 0) post(after, chunk + 1, kNone);
  }
}

KERNEL every_block_writes(long *word) {
  if (threadIdx.x == 0) *word = blockIdx.x;
}

// Notes the order in which the blocks arrive, and waits for all of them.
KERNEL meet(u64 *count, long *order) {
  if (threadIdx.x == 0) order[atomicAdd(count, 1)] = blockIdx.x;
  await(count, gridDim.x);
}

// The same wait, through which every thread keeps 80 registers' worth of values.
KERNEL meet_with_values(u64 *count, const volatile long *values) {
  long kept[40];
#pragma unroll
  for (int i = 0; i < 40; ++i) kept[i] = values[i];
  if (threadIdx.x == 0) atomicAdd(count, 1);
  await(count, gridDim.x);
#pragma unroll
  for (int i = 0; i < 40; ++i) if (kept[i] != values[i]) __trap();
}

__device__ u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

KERNEL wait_until_deadline(u64 *flag, long nanoseconds) {
  for (u64 deadline = now() + nanoseconds; !peek(flag, kNone) && now() < deadline;) __nanosleep(100);
}

KERNEL to_bfloat16(unsigned *out, const float *values) {
  float value = values[threadIdx.x];
  unsigned short single;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(single) : "f"(value));
  out[2 * threadIdx.x] = single;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out[2 * threadIdx.x + 1]) : "f"(1.0f), "f"(value));
}

struct Table {
  long words[32];
};

KERNEL look_up(long *out, const __grid_constant__ Table table) { out[threadIdx.x] = table.words[31 - threadIdx.x]; }

// Takes the steps in its script's digits, from the lowest. Only the last thread touches the word.
KERNEL follow_script(long script, long *word, u64 *flag) {
#if __CUDA_ARCH__ >= 900
  for (; script; script /= 10) {
    if (script % 10 == 1) asm volatile("griddepcontrol.wait;" ::: "memory");
    if (script % 10 == 2) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
    if (script % 10 == 3 && threadIdx.x == blockDim.x - 1) word[blockIdx.x] += 1;
    if (script % 10 == 4) await(flag, 1, kRelaxedAcquire);
    if (script % 10 == 5 && threadIdx.x == 0) post(flag, 1, kRelaxedRelease);
    if (script % 10 == 6 && blockIdx.x == 0) script /= 10;
  }
#endif
}
