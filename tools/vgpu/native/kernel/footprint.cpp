#include "kernel/footprint.h"

#include <bit>
#include <utility>

#include "devices.h"
#include "facts.h"
#include "journal.h"

namespace vgpu {
namespace {

bool reads(Access access) { return access != Access::kWrite && access != Access::kStrongWrite; }
bool writes(Access access) { return access != Access::kRead && access != Access::kStrongRead; }

// Joins touching ranges before they are checked.
class RangeChecker {
 public:
  explicit RangeChecker(const Operation &operation) : operation_(operation) {}
  ~RangeChecker() { check(); }

  void add(Allocation &allocation, Access access, u64 begin, u64 count) {
    if (&allocation != allocation_ || access != access_ || begin != end_) {
      check();
      allocation_ = &allocation, access_ = access, begin_ = begin;
    }
    end_ = begin + count;
  }

 private:
  void check() {
    if (!allocation_) return;
    if (allocation_->freed) journal::report(concat(*operation_.label, ": use after free of ", allocation_->describe()));
    else allocation_->check(begin_, end_ - begin_, {writes(access_), access_ >= Access::kStrongRead}, operation_);
  }

  const Operation &operation_;
  Allocation *allocation_ = nullptr;
  Access access_ = Access::kRead;
  u64 begin_ = 0, end_ = 0;
};

}  // namespace

void Footprint::fault(u64 address, u32 size) { throw KernelFault{allocations::explain_bad_access(address, size)}; }

Footprint::Page &Footprint::find_page(u64 key, u64 address, u32 size, Access access) {
  if (auto known = pages_.find(key); known != pages_.end()) return known->second;
  AllocationPtr allocation = allocations::find(address);
  if (!allocation) fault(address, size);
  int owner = allocation->gpu;
  if (owner != gpu_ && owner != devices::kHost && !devices::has_peer_access(gpu_, owner)) {
    throw KernelFault{concat("peer access to ", devices::name(owner), " is not enabled")};
  }
  progressed_ |= access != Access::kStrongRead && access != Access::kStrongUpdate;
  u64 start = address / kPageSize * kPageSize;
  u64 begin = std::max(start, allocation->address), end = std::min(start + kPageSize, allocation->address + allocation->size);
  return pages_.try_emplace(key, key, allocation, begin, end, allocation->bytes(begin, end - begin)).first->second;
}

void Footprint::synchronise(Allocation &allocation, u64 address, Access access) {
  if (reads(access)) {
    if (auto flag = allocation.released.find(address); flag != allocation.released.end()) observed_.join(flag->second);
  }
  if (writes(access) && released_) allocation.released[address].join(*released_);
}

void Footprint::release() {
  flush();
  released_ = operation_.clock;
  scheduler::tick(operation_);
}

void Footprint::acquire() {
  if (operation_.clock.covers(observed_)) return;
  flush();  // What came before the acquire must not benefit from it.
  operation_.clock.join(observed_);
}

void Footprint::count_traffic(const Page &page, Access access) const {
  if (reads(access)) devices::count_transfer(page.allocation->gpu, gpu_, page.traffic);
  if (writes(access)) devices::count_transfer(gpu_, page.allocation->gpu, page.traffic);
}

void Footprint::flush() {
  std::vector<const Page *> ordered;
  for (const auto &[key, page] : pages_) ordered.push_back(&page);
  std::ranges::sort(ordered, {}, [](const Page *page) { return std::pair(page->key % kAccessKinds, page->key); });
  for (RangeChecker ranges(operation_); const Page *page : ordered) {
    auto access = Access(page->key % kAccessKinds);
    count_traffic(*page, access);
    u64 address = page->key / kAccessKinds * kPageSize;
    for (u64 word : page->touched) {
      while (word) {
        int first = std::countr_zero(word), count = std::countr_one(word >> first);
        ranges.add(*page->allocation, access, address + first, count);
        word &= word + (1ul << first);  // The carry clears the run.
      }
      address += 64;
    }
  }
  pages_.clear();
  recent_ = {};
}

bool Footprint::made_progress() { return std::exchange(progressed_, false); }

}  // namespace vgpu
