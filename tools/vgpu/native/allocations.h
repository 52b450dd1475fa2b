// Device memory and pinned host memory.
//
// A device pointer is an address that the CPU cannot touch and that is never reused. Its bytes live elsewhere, in a
// file that other processes can map.
#pragma once

#include <driver_types.h>

#include <unordered_map>

#include "shadow.h"

namespace vgpu {

enum class Origin { kMalloc, kModule, kIpc, kPinned, kRegistered };

class Allocation {
 public:
  Allocation(Origin origin, int gpu, uint64_t address, uint64_t size, char *storage)
      : origin(origin), gpu(gpu), address(address), size(size), storage_(storage) {}
  ~Allocation();

  bool holds(uint64_t at, uint64_t count) const { return count <= size && at - address <= size - count; }

  // Where the CPU finds these bytes.
  char *bytes(uint64_t at, uint64_t count);

  // Report the race, if there is one, between this access and the earlier ones.
  void check(uint64_t at, uint64_t count, AccessKind kind, const Operation &operation);

  std::string describe() const;

  const Origin origin;
  const int gpu;
  const uint64_t address, size;
  bool freed = false;
  std::unordered_map<uint64_t, Clock> released;  // By a flag's address: what a kernel learns by acquiring it.

 private:
  char *const storage_;
  Shadow shadow_;
  std::pair<Label, Label> last_race_;  // Strided accesses race once for each element; one report is enough.
};

using AllocationPtr = std::shared_ptr<Allocation>;

namespace allocations {

constexpr uint64_t kPageSize = 4096;  // No page holds parts of two allocations.

AllocationPtr on_device(int gpu, uint64_t size, Origin origin);
AllocationPtr pinned(uint64_t size);
void register_host(char *start, uint64_t size);

cudaIpcMemHandle_t export_handle(const Allocation &allocation);
int exporting_gpu(const cudaIpcMemHandle_t &handle);
AllocationPtr import_handle(const cudaIpcMemHandle_t &handle);

// Free it now. Work that the host has not synchronised with must not have used it.
void release(const AllocationPtr &allocation, const char *call);
void forget(const AllocationPtr &allocation);  // The same, unchecked.

AllocationPtr find(uint64_t address);
bool is_device_address(uint64_t address);
std::string explain_bad_access(uint64_t address, uint64_t count);
uint64_t bytes_in_use(int gpu);

}  // namespace allocations
}  // namespace vgpu
