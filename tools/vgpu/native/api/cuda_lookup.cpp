// The entry points that find the driver's functions by name, for programs that do not link to the driver.
#include <dlfcn.h>

#include "api/call.h"
#include "facts.h"

using namespace vgpu;

namespace {

// These functions gained an argument, the data of a graph's edges, in CUDA 12.3.
constexpr unsigned kEdgeDataVersion = 12030;
constexpr std::pair<const char *, const char *> kWithEdgeData[] = {
    {"cuGraphAddDependencies", "_v2"},
    {"cuStreamGetCaptureInfo", "_v3"},
    {"cuStreamUpdateCaptureDependencies", "_v2"},
};

// Of any other function, only the versions that cuda.h declares exist here. Where it declares two, this finds the older.
void *driver_function(const std::string &name, unsigned version) {
  static void *core = dlopen("libvgpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!name.starts_with("cu") || name.starts_with("cuda")) return nullptr;
  for (auto [stem, suffix] : kWithEdgeData) {
    if (name == stem && version >= kEdgeDataVersion) return dlsym(core, (name + suffix).c_str());
  }
  for (const char *suffix : {"", "_v2", "_v3", "_v4"}) {
    if (void *function = dlsym(core, (name + suffix).c_str())) return function;
  }
  return nullptr;
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
  void *found = name ? driver_function(name, version) : nullptr;  // Before the lock: a library being loaded may be calling CUDA.
  return runtime_call(__func__, [&] {
    if (!name) misuse(cudaErrorInvalidValue, "a null pointer for the name");
    if (version > CUDA_VERSION) refuse(cudaErrorInvalidValue);
    if (flags & cudaEnablePerThreadDefaultStream) misuse(cudaErrorNotSupported, "per-thread versions are not modelled");
    output(function) = found;
    if (status) *status = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

// A name that the driver lacks is no error: the pointer is then null.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  if (!name || !function || version > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  *function = driver_function(name, version);
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
