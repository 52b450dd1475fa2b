// Modules: PTX compiled for the CPU and loaded for one device.
#pragma once

#include <map>

#include "allocations.h"
#include "kernel/abi.h"

struct CUfunc_st;

namespace vgpu {

struct Module {
  // Compiles the PTX unless it is in the cache. That is slow, so call it without the lock.
  static const ModuleCode &compile(const char *image);

  Module(const ModuleCode &code, int gpu);
  ~Module();

  const ModuleCode &code;
  const int gpu;
  AllocationPtr globals;
  std::map<std::string, CUfunc_st *> functions;
};

}  // namespace vgpu
