// Entry points for the kernels that nvcc compiles into a program, as declared in crt/host_runtime.h and
// crt/device_functions.h. As in the real runtime, the driver loads and launches them. Machine code cannot run.
#include <cxxabi.h>

#include <mutex>
#include <unordered_map>

#include "api/call.h"
#include "devices.h"
#include "facts.h"
#include "kernel/fat_binary.h"

using namespace vgpu;

namespace {

constexpr size_t kLongestKernelName = 300;  // Templates make names of several pages.

struct Registered {
  const void *binary;
  const char *name;
};

// A fat binary on one GPU. Loading waits for that GPU, so each has its own lock.
struct Loaded {
  std::mutex lock;
  CUmodule module = nullptr;
};

// Libraries register as they are loaded, when there may be no session yet, so this has a lock of its own.
struct Registry {
  std::mutex lock;
  std::unordered_map<const void *, Registered> kernels;
  std::map<std::pair<const void *, int>, Loaded> modules;
};

Registry &registry() {
  static Registry &kernels = *new Registry;
  return kernels;
}

// A launch's arguments may launch other kernels, hence a stack.
std::vector<cudaLaunchConfig_t> &pushed_configurations() {
  thread_local auto &stack = *new std::vector<cudaLaunchConfig_t>;
  return stack;
}

std::string readable(const char *name) {
  std::unique_ptr<char, void (*)(void *)> demangled(abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return std::string(demangled ? demangled.get() : name).substr(0, kLongestKernelName);
}

cudaError_t launch_registered(const char *call, const void *kernel, const cudaLaunchConfig_t &config, void **arguments) {
  const char *ptx = nullptr, *name = nullptr;
  Loaded *loaded = nullptr;
  cudaError_t found = runtime_call(call, [&] {
    std::lock_guard locked(registry().lock);
    auto entry = registry().kernels.find(kernel);
    if (entry == registry().kernels.end()) misuse(cudaErrorInvalidDeviceFunction, concat(kernel, " is not a kernel"));
    int gpu = devices::current();
    name = entry->second.name;
    ptx = ptx_in_fat_binary(entry->second.binary, facts::number(facts::key(gpu, "cuda_capability")));
    if (!ptx) {
      misuse(cudaErrorNoKernelImageForDevice,
             "a precompiled kernel cannot run on virtual GPUs without uncompressed PTX for them: " + readable(name));
    }
    loaded = &registry().modules[{entry->second.binary, gpu}];
  });
  if (found != cudaSuccess) return found;

  CUresult code = CUDA_SUCCESS;
  if (std::lock_guard locked(loaded->lock); !loaded->module) code = cuModuleLoadData(&loaded->module, ptx);
  CUfunction function = nullptr;
  if (code == CUDA_SUCCESS) code = cuModuleGetFunction(&function, loaded->module, name);
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  auto [grid, block, shared_bytes, stream, attributes, count] = config;
  CUlaunchConfig same{grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(shared_bytes),
                      stream, reinterpret_cast<CUlaunchAttribute *>(attributes), count};
  if (code == CUDA_SUCCESS) code = cuLaunchKernelEx(&same, function, arguments, nullptr);
  return remember_error(cudaError_t(code));
}

}  // namespace

extern "C" {

void **__cudaRegisterFatBinary(void *binary) { return static_cast<void **>(binary); }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar(void **, char *, char *, const char *, int, size_t, int, int) {}

void __cudaRegisterFunction(void **binary, const char *kernel, char *, const char *name, int, uint3 *, uint3 *, dim3 *, dim3 *, int *) {
  std::lock_guard locked(registry().lock);
  registry().kernels[kernel] = {binary, name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_configurations().push_back({grid, block, shared_bytes, stream, nullptr, 0});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void *stream) {
  if (pushed_configurations().empty()) return remember_error(cudaErrorMissingConfiguration);
  const cudaLaunchConfig_t &config = pushed_configurations().back();
  *grid = config.gridDim, *block = config.blockDim, *shared_bytes = config.dynamicSmemBytes;
  *static_cast<cudaStream_t *>(stream) = config.stream;
  pushed_configurations().pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *handle, const void *kernel) {
  *handle = static_cast<cudaKernel_t>(const_cast<void *>(kernel));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return launch_registered(__func__, kernel, {grid, block, shared_bytes, stream, nullptr, 0}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  if (!config) return runtime_call(__func__, [] { misuse(cudaErrorInvalidValue, "a null pointer for the configuration"); });
  return launch_registered(__func__, kernel, *config, arguments);
}
