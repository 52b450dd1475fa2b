// Vector clocks: what is known to have happened before a point in the program, whatever the timing.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "world.h"

namespace vgpu {

using Picoseconds = uint64_t;
constexpr uint32_t kMaxTimelines = 4096;

// A moment on a timeline, which is a chain of operations that each happen before the next.
struct Stamp {
  uint32_t timeline = 0, tick = 0;
  bool operator==(const Stamp &) const = default;
};

template <class Ticks>
struct BasicClock {
  bool covers(Stamp stamp) const { return stamp.tick <= (stamp.timeline < ticks.size() ? ticks[stamp.timeline] : 0); }

  bool covers(const BasicClock &other) const {
    for (uint32_t timeline = 0; timeline < other.ticks.size(); ++timeline) {
      if (!covers(Stamp{timeline, other.ticks[timeline]})) return false;
    }
    return true;
  }

  void advance_to(Stamp stamp) {
    if (ticks.size() <= stamp.timeline) ticks.resize(stamp.timeline + 1);
    ticks[stamp.timeline] = stamp.tick;
  }

  void join_order(const auto &other) {
    size_t count = other.ticks.size();
    if (ticks.size() < count) ticks.resize(count);
    for (size_t i = 0; i < count; ++i) ticks[i] = std::max(ticks[i], other.ticks[i]);
  }

  void join(const auto &other) {
    join_order(other);
    time = std::max(time, other.time);
  }

  Ticks ticks;
  Picoseconds time = 0;  // Virtual time passes along the same edges as order.
};

// Ticks that need no heap. They must start as zeros.
struct FixedTicks {
  size_t size() const { return count; }
  void resize(size_t larger) { count = larger; }
  uint32_t &operator[](size_t index) { return values[index]; }
  const uint32_t &operator[](size_t index) const { return values[index]; }

  uint32_t count, values[kMaxTimelines];
};

using Clock = BasicClock<std::vector<uint32_t>>;
using SharedClock = BasicClock<world::Vector<uint32_t>>;
using FixedClock = BasicClock<FixedTicks>;

using Label = std::shared_ptr<const std::string>;

// Something whose accesses are ordered among themselves: a copy, say, or a block of a kernel.
//
// Timelines are lent to running actors. Any actor that follows a timeline's last tick may continue it, so clocks grow
// with the session's concurrency, and not with the number of streams or kernels it has ever had.
struct Actor {
  void borrow_timeline();  // Prefers the one in `stamp`.
  void return_timeline();
  void tick();  // Tells the actor's later accesses from those that it has published.

  Label label;  // Its name in reports.
  Clock clock;
  Stamp stamp;
  int block = -1;
};

// What the hosts have synchronised with. CPU code is invisible here, so all threads of all processes count as one.
namespace hosts {

void learn(const Clock &clock);
void inform(Clock &clock);

// The order alone, without the time.
Clock knowledge();

}  // namespace hosts
}  // namespace vgpu
