// Entry points for versions, devices, contexts and peer access.
#include <cstdio>

#include "api/call.h"
#include "capture.h"
#include "devices.h"
#include "facts.h"
#include "kernel/residency.h"

using namespace vgpu;

namespace {

CUuuid uuid_of(int gpu, const char *fact) {
  std::string digits = facts::text(facts::key(gpu, fact)).substr(sizeof "GPU");
  std::erase(digits, '-');
  CUuuid uuid;
  for (int i = 0; i < 16; ++i) uuid.bytes[i] = char(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  return uuid;
}

void write_bus_id(char *text, int length, int ordinal) {
  if (length <= 0) misuse(cudaErrorInvalidValue, "no room for the bus id");
  std::snprintf(&output(text), length, "%s", facts::text(facts::key(devices::gpu_of(ordinal), "bus_id")).c_str());
}

cudaDeviceProp properties_of(int gpu) {
  auto number = [gpu](const char *name) { return facts::number(facts::key(gpu, name)); };
  cudaDeviceProp device{};
  facts::text(facts::key(gpu, "name")).copy(device.name, sizeof device.name - 1);
  device.uuid = uuid_of(gpu, "uuid");
  auto bus_id = facts::parse_bus_id(facts::text(facts::key(gpu, "bus_id")));
  device.pciDomainID = bus_id.domain, device.pciBusID = bus_id.bus, device.pciDeviceID = bus_id.device;
  device.major = number("cuda_capability") / 10, device.minor = number("cuda_capability") % 10;
  device.totalGlobalMem = number("memory");
  device.totalConstMem = 64 << 10;
  device.multiProcessorCount = number("multiprocessors");
  device.warpSize = 32;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024, device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = INT32_MAX, device.maxGridSize[1] = device.maxGridSize[2] = 65535;
  device.maxThreadsPerMultiProcessor = 2048, device.maxBlocksPerMultiProcessor = 32;
  device.regsPerBlock = device.regsPerMultiprocessor = kRegistersPerMultiprocessor;
  device.sharedMemPerBlock = device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor = 48 << 10;
  device.asyncEngineCount = 2;
  device.unifiedAddressing = device.concurrentKernels = device.canMapHostMemory = device.hostRegisterSupported = 1;
  device.streamPrioritiesSupported = 1;
  return device;
}

int attribute_of(const cudaDeviceProp &device, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return device.major;
    case cudaDevAttrComputeCapabilityMinor: return device.minor;
    case cudaDevAttrPciDomainId: return device.pciDomainID;
    case cudaDevAttrPciBusId: return device.pciBusID;
    case cudaDevAttrPciDeviceId: return device.pciDeviceID;
    case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
    case cudaDevAttrWarpSize: return device.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return device.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return device.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return device.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return device.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return device.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return device.maxGridSize[2];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return device.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return device.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return device.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return device.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.sharedMemPerBlockOptin;
    case cudaDevAttrAsyncEngineCount: return device.asyncEngineCount;
    case cudaDevAttrUnifiedAddressing: return device.unifiedAddressing;
    case cudaDevAttrConcurrentKernels: return device.concurrentKernels;
    case cudaDevAttrCanMapHostMemory: return device.canMapHostMemory;
    case cudaDevAttrHostRegisterSupported: return device.hostRegisterSupported;
    case cudaDevAttrStreamPrioritiesSupported: return device.streamPrioritiesSupported;
    case cudaDevAttrMemSyncDomainCount: return device.major >= 9 ? 4 : 1;
    case cudaDevAttrComputeMode: return cudaComputeModeDefault;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1'000'000;  // kHz
    case cudaDevAttrGpuOverlap: return 1;
    case cudaDevAttrKernelExecTimeout:
    case cudaDevAttrMaxTexture1DLinearWidth:
    case cudaDevAttrSingleToDoublePrecisionPerfRatio:
    case cudaDevAttrIntegrated:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrConcurrentManagedAccess:
    case cudaDevAttrPageableMemoryAccess:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrIpcEventSupport: return 0;
    default: refuse(cudaErrorInvalidValue);  // Not a problem: CuPy asks for every attribute, and skips these.
  }
}

// Each device has only its primary context.
CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(uintptr_t(0x100 + gpu)); }

int gpu_of(CUcontext context) {
  auto found = std::ranges::find(devices::visible(), context, context_of);
  if (found == devices::visible().end()) misuse(cudaErrorDeviceUninitialized, "not a context");
  return *found;
}

}  // namespace

cudaError_t cudaDriverGetVersion(int *version) {
  return runtime_call(__func__, [&] { output(version) = CUDA_VERSION; });
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  return runtime_call(__func__, [&] { output(version) = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int *count) {
  return runtime_call(__func__, [&] {
    output(count) = devices::visible().size();
    if (!*count) refuse(cudaErrorNoDevice);
  });
}

cudaError_t cudaGetDevice(int *ordinal) {
  return runtime_call(__func__, [&] { output(ordinal) = devices::ordinal_of(devices::current()); });
}

cudaError_t cudaSetDevice(int ordinal) {
  return runtime_call(__func__, [&] { devices::select(ordinal); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
  return runtime_call(__func__, [&] { output(properties) = properties_of(devices::gpu_of(ordinal)); });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int ordinal) {
  return runtime_call(__func__, [&] { output(value) = attribute_of(properties_of(devices::gpu_of(ordinal)), attribute); });
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int ordinal) {
  return runtime_call(__func__, [&] { write_bus_id(text, length, ordinal); });
}

cudaError_t cudaDeviceGetByPCIBusId(int *ordinal, const char *text) {
  return runtime_call(__func__, [&] {
    auto found = std::ranges::find(devices::visible(), facts::parse_bus_id(text),
                                   [](int gpu) { return facts::parse_bus_id(facts::text(facts::key(gpu, "bus_id"))); });
    if (found == devices::visible().end()) refuse(cudaErrorInvalidDevice);
    output(ordinal) = devices::ordinal_of(*found);
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [&] {
    streams::forbid_capture_on_device(devices::current());
    scheduler::wait(streams::end_of_device(devices::current()));
  });
}

// Programs call this as they end. The real one also frees all that the device holds.
cudaError_t cudaDeviceReset() {
  return runtime_call(__func__, [&] { scheduler::wait_unless_stalled(streams::end_of_device(devices::current())); });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
  return runtime_call(__func__, [&] {
    output(can) = devices::can_access_peer(devices::gpu_of(ordinal), devices::gpu_of(peer));
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtime_call(__func__, [&] {
    if (flags) misuse(cudaErrorInvalidValue, "the flags must be 0");
    devices::enable_peer_access(devices::current(), devices::gpu_of(peer));
  });
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  return runtime_call(__func__, [&] { devices::disable_peer_access(devices::current(), devices::gpu_of(peer)); });
}

CUresult cuDriverGetVersion(int *version) {
  return driver_call(__func__, [&] { output(version) = CUDA_VERSION; });
}

CUresult cuDeviceGetCount(int *count) {
  return driver_call(__func__, [&] { output(count) = devices::visible().size(); });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  return driver_call(__func__, [&] { output(device) = devices::ordinal_of(devices::gpu_of(ordinal)); });
}

CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device) {
  return driver_call(__func__, [&] { write_bus_id(text, length, device); });
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  return driver_call(__func__, [&] {
    int gpu = devices::gpu_of(device);
    output(uuid) = uuid_of(gpu, facts::has(facts::key(gpu, "mig_uuid")) ? "mig_uuid" : "uuid");
  });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return driver_call(__func__, [&] {
    output(value) = attribute_of(properties_of(devices::gpu_of(device)), cudaDeviceAttr(attribute));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return driver_call(__func__, [&] { output(context) = context_of(devices::gpu_of(device)); });
}

// The runtime holds every primary context too, so none is ever destroyed.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return driver_call(__func__, [&] { devices::gpu_of(device); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  return driver_call(__func__, [&] {
    devices::gpu_of(device);
    output(flags) = CU_CTX_SCHED_AUTO, output(is_active) = 1;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call(__func__, [&] {
    if (!context) return devices::select(0);  // With no context, the runtime falls back on the first device.
    devices::select(devices::ordinal_of(gpu_of(context)));
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return driver_call(__func__, [&] {
    if (flags) misuse(cudaErrorInvalidValue, "the flags must be 0");
    devices::enable_peer_access(devices::current(), gpu_of(peer));
  });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return driver_call(__func__, [&] { output(context) = context_of(devices::current()); });
}

CUresult cuCtxGetDevice(CUdevice *ordinal) {
  return driver_call(__func__, [&] { output(ordinal) = devices::ordinal_of(devices::current()); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  return driver_call(__func__, [&] { output(context) = context_of(streams::resolve(stream)->gpu); });
}

CUresult cuInit(unsigned flags) {
  return driver_call(__func__, [&] {
    if (flags) misuse(cudaErrorInvalidValue, "the flags must be 0");
    if (devices::visible().empty()) refuse(cudaErrorNoDevice);
  });
}

// NVRTC asks for these private tables when it finds a driver, and does without the driver once they are refused.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
