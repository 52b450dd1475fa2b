// What every CUDA entry point does around its body: take the lock, count the call, and turn a Failure into a code.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

#include "failure.h"

namespace vgpu {

cudaError_t runtime_call(const char *name, const std::function<void()> &body);
CUresult driver_call(const char *name, const std::function<void()> &body);
cudaError_t remember_error(cudaError_t code);  // For cudaGetLastError.

template <class T>
T &output(T *pointer) {
  if (!pointer) misuse(cudaErrorInvalidValue, "a null pointer for the result");
  return *pointer;
}

}  // namespace vgpu
