#include "flags.h"

#include <atomic>

#include "traffic.h"

namespace vgpu::flags {
namespace {

constexpr size_t kTimedVersions = 256;

std::atomic<u64> &change_count() { return world::fixture<std::atomic<u64>>(world::Fixture::kFlagChanges); }
SharedClock &released_to_host() { return world::root<SharedClock>(world::Root::kReleasedToHost); }

void add_release(Version &version, int gpu, Scope scope, const Clock *clock) {
  if (!clock) return;
  auto &releases = version.releases;
  auto found = std::ranges::find_if(releases, [&](auto &known) { return known.gpu == gpu && known.scope == scope; });
  SharedClock &released = (found == releases.end() ? releases.emplace_back(gpu, scope) : *found).clock;
  released.join(*clock);
  released.time = std::max(released.time, version.arrival);
}

// No GPU stored this value. In host memory the CPU did, unless it is the zero that the memory began with.
Reading read_foreign(Flag flag, u64 current, bool was_stored_before) {
  Reading reading{current, 0, true, {}};
  if (flag.is_on_host && (current || was_stored_before)) {
    reading.offered.system.join(released_to_host());
    reading.offered.system.join_order(hosts::knowledge());
  }
  return reading;
}

}  // namespace

void record(Flag flag, const Store &store) {
  bool releases = store.released.gpu || store.released.system;
  if (!releases && !flag.is_on_host && !flag.table.contains(flag.offset)) return;
  History &history = flag.table[flag.offset];
  if (!history.empty() && history.back().value != store.replaced) history.clear();
  Version version{store.value, changes(), store.writer, world::this_process(), store.arrival, {}};
  if (!history.empty() && (store.is_update || history.back().writer.timeline == store.writer.timeline)) {
    version.releases = history.back().releases;
  }
  add_release(version, store.gpu, Scope::kGpu, store.released.gpu);
  add_release(version, store.gpu, Scope::kSystem, store.released.system);
  if (flag.is_on_host && store.released.system) released_to_host().join(*store.released.system);
  if (history.size() >= (traffic::is_timed() ? kTimedVersions : 1)) history.erase(history.begin());
  history.push_back(std::move(version));
}

Reading read(Flag flag, u64 current, Reader reader, u64 oldest_serial) {
  auto found = flag.table.find(flag.offset);
  bool is_known = found != flag.table.end();
  if (!is_known || found->second.back().value != current) return read_foreign(flag, current, is_known);

  const History &history = found->second;
  // A store that is known to come first must be seen. But that another process ended its kernel before this one began
  // is mostly chance, and an acquire is nearly always a wait, which will ask again.
  auto has_arrived = [&](const Version &version) {
    bool may_be_chance = reader.acquires && version.process != world::this_process();
    return version.arrival <= reader.clock.time || (reader.clock.covers(version.writer) && !may_be_chance);
  };
  auto chosen = history.end() - 1;
  while (chosen != history.begin() && !has_arrived(*chosen) && chosen[-1].serial >= oldest_serial) --chosen;

  Reading reading{chosen->value, chosen->serial, chosen + 1 == history.end(), {}};
  for (const auto &release : chosen->releases) {
    if (release.gpu == reader.gpu) reading.offered.gpu.join(release.clock);
    else if (release.scope == Scope::kSystem) reading.offered.system.join(release.clock);
  }
  return reading;
}

u64 changes() { return change_count(); }
void note_change() { ++change_count(); }

}  // namespace vgpu::flags
