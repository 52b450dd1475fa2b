// Prints what a kernel has made on each of two GPUs. With an argument, it forgets to wait for the kernel.
#include <cstdio>

template <class T>
__global__ void number(T *values, T first) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  values[index] = first + index;
}

int main(int count, char **) {
  for (int gpu = 0; gpu < 2; ++gpu) {
    int *values, copied[6] = {};
    cudaStream_t stream;
    cudaSetDevice(gpu);
    cudaMalloc(&values, sizeof copied);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    number<<<2, 3, 0, stream>>>(values, 10 * gpu);
    if (cudaError_t error = cudaGetLastError()) return std::puts(cudaGetErrorName(error)), 1;
    if (count == 1) cudaStreamSynchronize(stream);
    cudaMemcpy(copied, values, sizeof copied, cudaMemcpyDeviceToHost);
    for (int value : copied) std::printf("%d ", value);
  }
  return cudaDeviceReset();
}
