// Entry points that allocate, share, copy and fill memory.
#include <bit>

#include "allocations.h"
#include "api/call.h"
#include "capture.h"
#include "copies.h"
#include "devices.h"
#include "facts.h"

using namespace vgpu;

namespace {

void *pointer_to(const AllocationPtr &allocation) { return reinterpret_cast<void *>(allocation->address); }

AllocationPtr allocation_starting_at(const void *pointer, Origin origin, const char *maker) {
  AllocationPtr allocation = allocations::find(uint64_t(pointer));
  if (!allocation || pointer_to(allocation) != pointer || allocation->origin != origin) {
    misuse(cudaErrorInvalidValue, concat(pointer, " did not come from ", maker, ", or is already freed"));
  }
  return allocation;
}

// Freeing waits for the devices. If they have stalled it leaves the rest to them, so that the process can still exit.
void wait_and_release(const void *pointer, Origin origin, const char *maker, const char *call) {
  if (!pointer) return;
  capture::forbid_unsafe_call();
  AllocationPtr allocation = allocation_starting_at(pointer, origin, maker);
  auto later = std::make_shared<Operation>();
  for (int gpu : devices::visible()) {
    if (origin == Origin::kMalloc && gpu != allocation->gpu) continue;
    OperationPtr end = streams::end_of_device(gpu);
    if (!scheduler::wait_unless_stalled(end)) scheduler::add_dependency(later, end);
  }
  later->step = [allocation](const OperationPtr &) {
    if (!allocation->freed) allocations::forget(allocation);
    return Progress::kDone;
  };
  bool is_deferred = later->unfinished_dependencies && allocation->is_held();
  if (!is_deferred && !allocation->freed) allocations::release(allocation, call);
}

void copy_bytes(void *target, const void *source, size_t count, cudaMemcpyKind kind, cudaStream_t stream, bool is_async) {
  copies::copy({{target, count}, {source, count}, count, 1, kind, is_async}, *streams::resolve(stream));
}

// With unified addressing, the devices see pinned memory where the host does.
void *mapped_address(void *on_host, unsigned flags) {
  if (flags) misuse(cudaErrorInvalidValue, "the flags must be 0");
  AllocationPtr allocation = allocations::find(uint64_t(on_host));
  if (!allocation || allocation->gpu != devices::kHost) refuse(cudaErrorInvalidValue);
  return on_host;
}

void require_on_device(const void *pointer, int ordinal) {
  int gpu = devices::gpu_of(ordinal);
  if (AllocationPtr allocation = allocations::find(uint64_t(pointer)); allocation && allocation->gpu != gpu) {
    misuse(cudaErrorInvalidValue, concat("wrong device: ", allocation->describe(), " are not on ", devices::name(gpu)));
  }
}

void *allocate_on_device(size_t size) {
  capture::forbid_unsafe_call();
  return size ? pointer_to(allocations::on_device(devices::current(), size, Origin::kMalloc)) : nullptr;
}

void unregister_host(void *pointer, const char *call) {
  if (!allocations::find(uint64_t(pointer))) refuse(cudaErrorHostMemoryNotRegistered);
  wait_and_release(pointer, Origin::kRegistered, "cudaHostRegister", call);
}

cudaIpcMemHandle_t export_memory(const void *pointer) {
  if (!facts::number("exports_ipc")) refuse(cudaErrorInvalidResourceHandle);
  return allocations::export_handle(*allocation_starting_at(pointer, Origin::kMalloc, "cudaMalloc"));
}

void *import_memory(const cudaIpcMemHandle_t &handle, unsigned flags) {
  if (flags != cudaIpcMemLazyEnablePeerAccess) misuse(cudaErrorInvalidValue, "the flag must be LazyEnablePeerAccess");
  if (!facts::number("opens_ipc")) refuse(cudaErrorInvalidResourceHandle);
  int gpu = devices::current(), owner = allocations::exporting_gpu(handle);
  if (owner != gpu && !devices::has_peer_access(gpu, owner)) {
    if (!devices::can_access_peer(gpu, owner)) refuse(cudaErrorPeerAccessUnsupported);
    devices::enable_peer_access(gpu, owner);
  }
  return pointer_to(allocations::import_handle(handle));
}

}  // namespace

cudaError_t cudaMalloc(void **pointer, size_t size) {
  return runtime_call(__func__, [&] { output(pointer) = allocate_on_device(size); });
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
  return driver_call(__func__, [&] {
    if (!size) refuse(cudaErrorInvalidValue);  // Unlike the runtime.
    output(pointer) = CUdeviceptr(allocate_on_device(size));
  });
}

cudaError_t cudaMallocManaged(void **, size_t, unsigned) {
  return runtime_call(__func__, [] { refuse(cudaErrorNotSupported); });  // As cudaDevAttrManagedMemory says.
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) {
  return runtime_call(__func__, [&] {
    capture::forbid_unsafe_call();
    output(pointer) = size ? pointer_to(allocations::pinned(size)) : nullptr;
  });
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned) {
  return runtime_call(__func__, [&] { allocations::register_host(static_cast<char *>(pointer), size); });
}

CUresult cuMemHostRegister(void *pointer, size_t size, unsigned) {
  return driver_call(__func__, [&] { allocations::register_host(static_cast<char *>(pointer), size); });
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  return runtime_call(__func__, [&] { output(on_device) = mapped_address(on_host, flags); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *on_host, unsigned flags) {
  return driver_call(__func__, [&] { output(on_device) = CUdeviceptr(mapped_address(on_host, flags)); });
}

cudaError_t cudaFree(void *pointer) {
  return runtime_call(__func__, [&] { wait_and_release(pointer, Origin::kMalloc, "cudaMalloc", "cudaFree"); });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return driver_call(__func__, [&] { wait_and_release((void *)pointer, Origin::kMalloc, "cuMemAlloc", "cuMemFree"); });
}

cudaError_t cudaFreeHost(void *pointer) {
  return runtime_call(__func__, [&] { wait_and_release(pointer, Origin::kPinned, "cudaHostAlloc", "cudaFreeHost"); });
}

cudaError_t cudaHostUnregister(void *pointer) {
  return runtime_call(__func__, [&] { unregister_host(pointer, "cudaHostUnregister"); });
}

CUresult cuMemHostUnregister(void *pointer) {
  return driver_call(__func__, [&] { unregister_host(pointer, "cuMemHostUnregister"); });
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  return runtime_call(__func__, [&] {
    output(total) = facts::number(facts::key(devices::current(), "memory"));
    output(available) = *total - allocations::bytes_in_use(devices::current());
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  return runtime_call(__func__, [&] {
    output(attributes) = {};
    attributes->device = cudaInvalidDeviceId;
    AllocationPtr allocation = allocations::find(uint64_t(pointer));
    bool on_host = !allocation || allocation->gpu == devices::kHost;
    if (on_host) attributes->hostPointer = const_cast<void *>(pointer);
    if (!allocation) return;
    attributes->type = on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    int owner = devices::ordinal_of(allocation->gpu);
    attributes->device = owner >= 0 ? owner : devices::ordinal_of(devices::current());
    attributes->devicePointer = const_cast<void *>(pointer);
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
  return runtime_call(__func__, [&] { output(handle) = export_memory(pointer); });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
  return driver_call(__func__, [&] { output(handle) = std::bit_cast<CUipcMemHandle>(export_memory((void *)pointer)); });
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  return runtime_call(__func__, [&] { output(pointer) = import_memory(handle, flags); });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
  return driver_call(__func__, [&] {
    output(pointer) = CUdeviceptr(import_memory(std::bit_cast<cudaIpcMemHandle_t>(handle), flags));
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
  return driver_call(__func__, [&] {
    wait_and_release((void *)pointer, Origin::kIpc, "cuIpcOpenMemHandle", "cuIpcCloseMemHandle");
  });
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
  return runtime_call(__func__, [&] {
    wait_and_release(pointer, Origin::kIpc, "cudaIpcOpenMemHandle", "cudaIpcCloseMemHandle");
  });
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t count, cudaMemcpyKind kind) {
  return runtime_call(__func__, [&] { copy_bytes(target, source, count, kind, nullptr, false); });
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  return runtime_call(__func__, [&] { copy_bytes(target, source, count, kind, stream, true); });
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t count, CUstream stream) {
  return driver_call(__func__, [&] {
    copy_bytes(reinterpret_cast<void *>(target), reinterpret_cast<void *>(source), count, cudaMemcpyDefault, stream, true);
  });
}

cudaError_t cudaMemcpy2D(void *target, size_t target_pitch, const void *source, size_t source_pitch, size_t width,
                         size_t height, cudaMemcpyKind kind) {
  return runtime_call(__func__, [&] {
    copies::copy({{target, target_pitch}, {source, source_pitch}, width, height, kind, false}, *streams::resolve(nullptr));
  });
}

cudaError_t cudaMemcpy2DAsync(void *target, size_t target_pitch, const void *source, size_t source_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    copies::copy({{target, target_pitch}, {source, source_pitch}, width, height, kind, true}, *streams::resolve(stream));
  });
}

cudaError_t cudaMemcpyPeer(void *target, int target_device, const void *source, int source_device, size_t count) {
  return runtime_call(__func__, [&] {
    require_on_device(target, target_device);
    require_on_device(source, source_device);
    streams::serialise({devices::gpu_of(target_device), devices::gpu_of(source_device), devices::current()},
                       [&] { copy_bytes(target, source, count, cudaMemcpyDeviceToDevice, nullptr, false); });
  });
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source, int source_device, size_t count,
                                cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    capture::forbid_on(*streams::resolve(stream));  // Undocumented, but widely reported.
    require_on_device(target, target_device);
    require_on_device(source, source_device);
    copy_bytes(target, source, count, cudaMemcpyDeviceToDevice, stream, true);
  });
}

cudaError_t cudaMemset(void *target, int value, size_t count) {
  return runtime_call(__func__, [&] { copies::fill(target, value, count, *streams::resolve(nullptr), false); });
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t count, cudaStream_t stream) {
  return runtime_call(__func__, [&] { copies::fill(target, value, count, *streams::resolve(stream), true); });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  return driver_call(__func__, [&] { copies::fill((void *)target, value, count, *streams::resolve(stream), true); });
}
