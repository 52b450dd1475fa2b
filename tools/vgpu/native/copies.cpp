#include "copies.h"

#include <cstring>

#include "allocations.h"
#include "capture.h"
#include "devices.h"
#include "facts.h"
#include "failure.h"
#include "journal.h"
#include "traffic.h"

namespace vgpu::copies {
namespace {

using devices::kHost;
using traffic::Fault;

// One side of a copy. It has no allocation if it is pageable memory.
struct Side {
  std::weak_ptr<Allocation> allocation;
  uint64_t address, pitch;
  int gpu;
  bool is_pageable;
};

Side locate(Rows rows, uint64_t width, uint64_t height) {
  if (rows.pitch < width) misuse(cudaErrorInvalidPitchValue, "the pitch is less than the width");
  uint64_t address = uint64_t(rows.start), span = (height - 1) * rows.pitch + width;
  AllocationPtr allocation = allocations::find(address);
  if (allocation ? !allocation->holds(address, span) : !address || allocations::is_device_address(address)) {
    misuse(cudaErrorInvalidValue, allocations::explain_bad_access(address, span));
  }
  return {allocation, address, rows.pitch, allocation ? allocation->gpu : kHost, !allocation};
}

// Check an access to one row, and return its bytes, or null if they have been freed since the work was queued.
char *touch(const Side &side, uint64_t row, uint64_t width, AccessKind kind, const Operation &operation) {
  uint64_t address = side.address + row * side.pitch;
  if (side.is_pageable) return reinterpret_cast<char *>(address);
  AllocationPtr allocation = side.allocation.lock();
  if (!allocation || allocation->freed) {
    journal::report(concat(*operation.label, ": use after free of memory on ", devices::name(side.gpu)));
    return nullptr;
  }
  allocation->check(address, width, kind, operation);
  return allocation->bytes(address, width);
}

void carry(traffic::Path path, uint64_t bytes, Operation &operation) {
  traffic::count(path, bytes);
  operation.clock.time = traffic::book(path, bytes, operation.clock.time + traffic::kCopyLatency);
}

struct Copy {
  Progress operator()(const OperationPtr &operation) const {
    Fault fault = traffic::fault_on(path);
    if (fault == Fault::kHang) return Progress::kHung;
    for (uint64_t row = 0; row < height; ++row) {
      const char *from = touch(source, row, width, kPlainRead, *operation);
      char *to = touch(target, row, width, kPlainWrite, *operation);
      if (!from || !to) return Progress::kDone;
      if (fault != Fault::kDrop) std::memmove(to, from, width);
      if (fault == Fault::kCorrupt) traffic::corrupt(to, width);
    }
    carry(path, width * height, *operation);
    return Progress::kDone;
  }

  // Pageable memory is read during the call, so the caller may reuse it at once.
  void stage_source() {
    staged = std::make_shared<std::string>();
    for (uint64_t row = 0; row < height; ++row) {
      staged->append(reinterpret_cast<char *>(source.address + row * source.pitch), width);
    }
    source.address = uint64_t(staged->data());
    source.pitch = width;
  }

  Side target, source;
  uint64_t width, height;
  traffic::Path path = {source.gpu, target.gpu, devices::connected(source.gpu, target.gpu)};
  std::shared_ptr<std::string> staged = nullptr;
};

void check_direction(cudaMemcpyKind kind, const Copy &copy) {
  if (unsigned(kind) > cudaMemcpyDefault) misuse(cudaErrorInvalidMemcpyDirection, "unknown kind of copy");
  if (kind == cudaMemcpyDefault) return;
  // Pinned memory is mapped on the devices, so it can pass for either.
  auto fits = [](const Side &side, bool on_device) { return on_device ? !side.is_pageable : side.gpu == kHost; };
  if (!fits(copy.source, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice) ||
      !fits(copy.target, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice)) {
    misuse(cudaErrorInvalidValue, "the kind of copy does not match the pointers");
  }
}

}  // namespace

void copy(const Request &request, Stream &stream) {
  auto [target, source, width, height, kind, is_async] = request;
  if (!width || !height) return;
  Copy copy{locate(target, width, height), locate(source, width, height), width, height};
  check_direction(kind, copy);
  uint64_t distance = std::max(copy.target.address, copy.source.address) - std::min(copy.target.address, copy.source.address);
  if (distance && distance < width) misuse(cudaErrorInvalidValue, "the source and the target overlap");

  bool pageable = copy.source.is_pageable || copy.target.is_pageable;
  bool from_host = copy.source.gpu == kHost, to_host = copy.target.gpu == kHost;
  if (pageable) capture::forbid_on(stream);
  if (copy.source.is_pageable) {
    if (!is_async) scheduler::wait(streams::end_of(stream));
    copy.stage_source();
  }
  bool blocks = copy.target.is_pageable || (from_host && to_host) || (!is_async && (to_host || (from_host && !pageable)));
  auto name = concat("a copy from ", devices::name(copy.source.gpu), " to ", devices::name(copy.target.gpu));
  OperationPtr operation = streams::enqueue(stream, {name, std::move(copy), Work::kCopy});
  if (operation && blocks) scheduler::wait(operation);
}

void fill(void *start, int value, uint64_t count, Stream &stream, bool is_async) {
  if (!count) return;
  Side target = locate({start, count}, count, 1);
  if (target.is_pageable) misuse(cudaErrorInvalidValue, "not a pointer to device or pinned memory");
  if (target.gpu != kHost && target.gpu != stream.gpu && !devices::has_peer_access(stream.gpu, target.gpu)) {
    misuse(cudaErrorInvalidValue, concat(stream.name, " has no peer access to ", devices::name(target.gpu)));
  }
  auto step = [=, gpu = stream.gpu](const OperationPtr &operation) {
    if (char *bytes = touch(target, 0, count, kPlainWrite, *operation)) std::memset(bytes, value, count);
    carry({gpu, target.gpu}, count, *operation);
    return Progress::kDone;
  };
  OperationPtr operation = streams::enqueue(stream, {"a memset", step, Work::kMemset});
  if (operation && !is_async && target.gpu == kHost) scheduler::wait(operation);
}

}  // namespace vgpu::copies
