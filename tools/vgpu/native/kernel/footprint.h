// A running kernel's view of global memory. It checks each access, and remembers exactly which bytes were touched.
//
// Bytes are collected in bitmaps and handed to the race detector as ranges, because that is far too slow to ask about
// every access. So the whole kernel counts as one actor, and a release by one thread publishes what all have done.
#pragma once

#include <array>
#include <optional>

#include "allocations.h"
#include "kernel/abi.h"

namespace vgpu {

// Ends the kernel.
struct KernelFault {
  std::string problem;
};

class Footprint {
 public:
  Footprint(int gpu, Operation &operation) : gpu_(gpu), operation_(operation) {}

  // The access must be aligned to its size, and so lies within one page and one word of its bitmap.
  char *locate(u64 address, u32 size, Access access) {
    u64 key = address / kPageSize * kAccessKinds + u64(access);
    Page *&page = recent_[key * 0x9e3779b97f4a7c15 >> (64 - kRecentBits)];
    if (!page || page->key != key) page = &find_page(key, address, size, access);
    if (address < page->begin || address + size > page->end) fault(address, size);
    page->touched[address % kPageSize / 64] |= ((1ul << size) - 1) << address % 64;
    page->traffic += size;
    if (access >= Access::kStrongRead) synchronise(*page->allocation, address, access);
    return page->bytes + (address - page->begin);
  }

  void release();
  void acquire();

  // Check and count the accesses so far, and forget them.
  void flush();

  // Whether there has been a write, or a read of a new page, since the last call. Polling is neither.
  bool made_progress();

 private:
  static constexpr u64 kPageSize = allocations::kPageSize, kAccessKinds = 8, kRecentBits = 6;

  // The accesses of one kind to one page.
  struct Page {
    u64 key;
    AllocationPtr allocation;
    u64 begin, end;  // The part of the page that is allocated.
    char *bytes;
    u64 traffic = 0;
    std::array<u64, kPageSize / 64> touched = {};
  };

  Page &find_page(u64 key, u64 address, u32 size, Access access);
  [[noreturn]] static void fault(u64 address, u32 size);
  void synchronise(Allocation &allocation, u64 address, Access access);
  void count_traffic(const Page &page, Access access) const;

  const int gpu_;
  Operation &operation_;
  std::unordered_map<u64, Page> pages_;
  std::array<Page *, 1 << kRecentBits> recent_ = {};
  std::optional<Clock> released_;  // What this kernel's strong writes publish.
  Clock observed_;                 // What its strong reads have seen published, and its next acquire will learn.
  bool progressed_ = false;
};

}  // namespace vgpu
