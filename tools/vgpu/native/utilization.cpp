#include "utilization.h"

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "world.h"

namespace vgpu::utilization {
namespace {

constexpr int kMostGpus = 64, kSlots = 256;

struct Slot {
  std::atomic<uint32_t> process;
  std::atomic<int> pid;
  std::atomic<uint64_t> microseconds;
};

struct Slots {
  Slot of[kMostGpus][kSlots];
};

auto &slots_of(int gpu) { return world::fixture<Slots>(world::Fixture::kUtilization).of[gpu]; }

}  // namespace

uint64_t now() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1); }

void note_work(int gpu) {
  Slot &slot = slots_of(gpu)[world::this_process() % kSlots];
  if (slot.process != world::this_process()) slot.pid = getpid(), slot.process = world::this_process();
  slot.microseconds = now();
}

std::vector<Sample> since(int gpu, uint64_t microseconds) {
  std::vector<Sample> found;
  for (const Slot &slot : slots_of(gpu)) {
    if (slot.microseconds > microseconds && world::is_alive(slot.process)) found.push_back({slot.pid, slot.microseconds});
  }
  return found;
}

}  // namespace vgpu::utilization
