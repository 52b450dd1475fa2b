#include "clock.h"

#include <utility>

#include "flags.h"

namespace vgpu {
namespace {

struct Timelines {
  uint32_t count, stolen;
  struct {
    uint32_t tick;
    bool lent;
  } all[kMaxTimelines];
};

Timelines &timelines() { return world::fixture<Timelines>(world::Fixture::kTimelines); }
FixedClock &host_clock() { return world::fixture<FixedClock>(world::Fixture::kHostClock); }

uint32_t choose_timeline(const Clock &clock, uint32_t preferred) {
  auto &[count, stolen, all] = timelines();
  auto can_continue = [&](uint32_t index) { return !all[index].lent && clock.covers(Stamp{index, all[index].tick}); };
  if (preferred < count && can_continue(preferred)) return preferred;
  for (uint32_t index = 0; index < count; ++index) {
    if (can_continue(index)) return index;
  }
  if (count < kMaxTimelines) return count++;
  // Continuing an unrelated timeline assumes an order, which can only hide a race.
  for (uint32_t tries = 0; all[++stolen % count].lent && tries < count;) ++tries;
  return stolen % count;
}

// A process catches up with the others' time only as it resumes after a wait, when it may have met them at a barrier.
// Doing so at every call would stretch the interval between two events by whatever they finished meanwhile.
Picoseconds own_host_time = 0;
bool has_just_waited = true;

}  // namespace

void Actor::borrow_timeline() {
  world::Locked locked;
  stamp.timeline = choose_timeline(clock, stamp.timeline);
  timelines().all[stamp.timeline].lent = true;
  tick();
}

void Actor::return_timeline() {
  world::Locked locked;
  timelines().all[stamp.timeline].lent = false;
}

void Actor::tick() {
  world::Locked locked;
  stamp.tick = ++timelines().all[stamp.timeline].tick;
  clock.advance_to(stamp);
}

void hosts::learn(const Clock &clock) {
  world::Locked locked;
  host_clock().join(clock);
  flags::note_change();  // A flag that the CPU stores carries this.
  has_just_waited |= clock.time > own_host_time;
  own_host_time = std::max(own_host_time, clock.time);
}

void hosts::inform(Clock &clock) {
  world::Locked locked;
  if (std::exchange(has_just_waited, false)) own_host_time = host_clock().time;
  clock.join_order(host_clock());
  clock.time = std::max(clock.time, own_host_time);
}

Clock hosts::knowledge() {
  world::Locked locked;
  Clock known;
  known.join_order(host_clock());
  return known;
}

}  // namespace vgpu
