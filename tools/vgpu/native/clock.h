// Vector clocks: what is known to have happened before a point in the program, whatever the timing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace vgpu {

// A moment on a timeline, which is a chain of operations that each happen before the next.
struct Stamp {
  uint32_t timeline = 0, tick = 0;
  bool operator==(const Stamp &) const = default;
};

class Clock {
 public:
  bool covers(Stamp stamp) const { return stamp.tick <= (stamp.timeline < ticks_.size() ? ticks_[stamp.timeline] : 0); }

  bool covers(const Clock &other) const {
    for (uint32_t timeline = 0; timeline < other.ticks_.size(); ++timeline) {
      if (!covers(Stamp{timeline, other.ticks_[timeline]})) return false;
    }
    return true;
  }

  void advance_to(Stamp stamp) {
    if (ticks_.size() <= stamp.timeline) ticks_.resize(stamp.timeline + 1);
    ticks_[stamp.timeline] = stamp.tick;
  }

  void join(const Clock &other) {
    if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t i = 0; i < other.ticks_.size(); ++i) ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
  }

 private:
  std::vector<uint32_t> ticks_;
};

// Lends timelines to running operations. Any operation that follows a timeline's last tick may continue it, so
// clocks grow with the program's concurrency, and not with the number of streams or graphs it has ever made.
class Timelines {
 public:
  Stamp borrow(const Clock &clock, uint32_t preferred) {
    auto can_continue = [&](uint32_t index) { return !all_[index].lent && clock.covers(Stamp{index, all_[index].tick}); };
    uint32_t index = preferred;
    if (index >= all_.size() || !can_continue(index)) {
      for (index = 0; index < all_.size() && !can_continue(index);) ++index;
      if (index == all_.size()) all_.emplace_back();
    }
    all_[index].lent = true;
    return tick(index);
  }

  Stamp tick(uint32_t timeline) { return {timeline, ++all_[timeline].tick}; }
  void give_back(uint32_t timeline) { all_[timeline].lent = false; }

 private:
  struct Timeline {
    uint32_t tick = 0;
    bool lent = false;
  };
  std::vector<Timeline> all_;
};

}  // namespace vgpu
