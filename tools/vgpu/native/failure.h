// How code deep inside a CUDA call makes that call return an error.
#pragma once

#include <driver_types.h>

#include <string>

namespace vgpu {

// The driver's codes have the same numbers as the runtime's, so one type serves both.
struct Failure {
  cudaError_t code;
  std::string problem;
};

// An error that a correct program may meet and handle, such as running out of memory.
[[noreturn]] inline void refuse(cudaError_t code) { throw Failure{code, ""}; }

// An error that only a mistake causes. It is reported even if the application swallows the code.
[[noreturn]] inline void misuse(cudaError_t code, const std::string &problem) { throw Failure{code, problem}; }

}  // namespace vgpu
