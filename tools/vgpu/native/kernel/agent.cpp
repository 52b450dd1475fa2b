#include "kernel/agent.h"

#include <atomic>

#include "devices.h"

namespace vgpu {
namespace {

constexpr size_t kMostSightings = 4096;
constexpr u64 kMostReadsWithoutRetry = 4096;  // A loop that polls and also works is a wait all the same.
constexpr u64 kPairsForEachTorn = 64;
constexpr u64 kLatest = ~0ul;

template <class T>
u64 access_as(char *bytes, const Update *update) {
  std::atomic_ref<T> word(*reinterpret_cast<T *>(bytes));
  T old = word;
  while (update && !word.compare_exchange_weak(old, T((*update)(old)))) {}
  return old;
}

}  // namespace

u64 access_word(char *bytes, u32 size, const Update *update) {
  switch (size) {
    case 1: return access_as<uint8_t>(bytes, update);
    case 2: return access_as<uint16_t>(bytes, update);
    case 4: return access_as<uint32_t>(bytes, update);
    default: return access_as<uint64_t>(bytes, update);
  }
}

Agent::Agent(int gpu, const Operation &kernel)
    : actor(kernel), footprint(gpu, actor), gpu_(gpu), before_kernel_(std::make_shared<const Clock>(kernel.clock)) {
  actor.clock.time += traffic::kLaunchLatency;
  actor.borrow_timeline();
}

Agent::Sighting &Agent::sighting_of(u64 address) {
  if (sightings_.size() > kMostSightings) sightings_.clear();
  return sightings_[address];
}

// Returns whether the thread is trying again.
bool Agent::note_reader(Sighting &sighting, u32 thread) {
  if (std::exchange(sighting.work, work()) != work()) sighting.readers.reset();
  bool is_retry = sighting.readers[thread] || ++sighting.reads > kMostReadsWithoutRetry;
  sighting.readers[thread] = true;
  return is_retry;
}

// Returns whether there is news.
bool Agent::look(Sighting &sighting, const Footprint::Word &word, bool acquires, u64 oldest_serial) {
  world::Locked locked;
  u64 current = access_word(word.bytes, word.size, nullptr);
  auto reading = flags::read(word.allocation.flag_at(word.address), current, {gpu_, actor.clock, acquires}, oldest_serial);
  bool is_news = sighting.changes == ~0ul || reading.value != sighting.reading.value;
  sighting.reading = std::move(reading);
  sighting.changes = flags::changes();
  has_read_host_flag |= word.allocation.gpu == devices::kHost;
  if (is_news) ++news_, sighting.reads = 0;
  return is_news;
}

Agent::Outcome Agent::load(const StrongAccess &access) {
  Footprint::Word word = footprint.locate_strong(access.address, access.size, Access::kStrongRead);
  Sighting &sighting = sighting_of(access.address);
  bool is_retry = note_reader(sighting, access.thread);
  if (!word.bytes) return {0, is_retry};
  const flags::Reading &reading = sighting.reading;
  bool is_current = reading.is_latest && access_word(word.bytes, word.size, nullptr) == reading.value &&
                    sighting.changes == flags::changes();
  bool is_news = !is_current && look(sighting, word, access.ordering.acquires, reading.serial + is_retry);
  if (is_news) sighting.readers.reset().set(access.thread);
  observe(reading, access);
  return {reading.value, is_retry && !is_news};
}

Agent::Outcome Agent::modify(const StrongAccess &access, Access kind, const Update &update) {
  Footprint::Word word = footprint.locate_strong(access.address, access.size, kind);
  Sighting &sighting = sighting_of(access.address);
  bool is_retry = note_reader(sighting, access.thread), is_update = kind == Access::kStrongUpdate;
  if (!word.bytes) return {0, is_retry};

  auto [scope, acquires, releases] = access.ordering;
  auto released = access.fences.released;
  if (releases && scope != Scope::kBlock) (scope == Scope::kGpu ? released.gpu : released.system) = release();
  // A store narrows the scope of the fences before it to its own.
  if (scope == Scope::kGpu && !released.gpu) released.gpu = released.system;
  if (scope < Scope::kSystem) released.system = nullptr;
  if (scope < Scope::kGpu) released.gpu = nullptr;
  // CUDA puts a fence between one task of a stream and the next.
  if (scope == Scope::kSystem && !released.system) released.system = before_kernel_;

  world::Locked locked;
  if (is_update) look(sighting, word, acquires, kLatest);
  flags::note_change();
  u64 old = access_word(word.bytes, word.size, &update), value = update(old) & ~0ul >> (64 - 8 * word.size);
  Picoseconds arrival = actor.clock.time + (word.allocation.gpu == gpu_ ? 0 : traffic::kLinkLatency);
  Stamp writer = releases && last_release_ ? Stamp{actor.stamp.timeline, actor.stamp.tick - 1} : actor.stamp;
  flags::record(word.allocation.flag_at(word.address),
                {old, value, is_update, gpu_, writer, arrival, {released.gpu.get(), released.system.get()}});
  if (is_update) observe(sighting.reading, access);
  stores_ += value != old;
  return {old, is_retry && value == old};
}

void Agent::load_pair(u64 address, u64 (&words)[2], PairTimes &times) {
  Footprint::Word pair = footprint.locate_strong(address, sizeof words, Access::kPairRead);
  std::optional<world::Locked> locked;
  if (traffic::is_timed()) locked.emplace();
  for (int i : {0, 1}) words[i] = pair.bytes ? access_word(pair.bytes + 8 * i, 8, nullptr) : 0;
  if (pair.is_corrupted) traffic::corrupt(reinterpret_cast<char *>(words), sizeof words);
  if (!traffic::is_timed()) return;
  flags::Flag place = pair.allocation.flag_at(address);
  auto found = place.deliveries.find(place.offset);
  if (found == place.deliveries.end() || found->second.readers >> gpu_ & 1) return;
  found->second.readers |= 1ul << gpu_;
  Picoseconds start = std::max({times.now, actor.clock.time, found->second.arrival});
  times.loaded = std::max(times.loaded, traffic::book({pair.allocation.gpu, gpu_}, sizeof words, start));
}

void Agent::store_pair(u64 address, std::array<u64, 2> words, PairTimes &times, const std::function<void()> &pause) {
  Footprint::Word pair = footprint.locate_strong(address, sizeof words, Access::kPairWrite);
  ++stores_;
  if (!pair.bytes) return;
  if (pair.is_corrupted) traffic::corrupt(reinterpret_cast<char *>(words.data()), sizeof words);
  auto store = [&](int i) { std::atomic_ref(reinterpret_cast<u64 *>(pair.bytes)[i]) = words[i]; };
  if (!traffic::is_timed()) {
    u64 chance = scheduler::random();
    store(chance & 1);
    if (chance / 2 % kPairsForEachTorn == 0) pause(), ++stores_;
    return store(~chance & 1);
  }
  world::Locked locked;
  store(0), store(1);
  times.now = std::max({times.now, times.loaded, actor.clock.time});
  Picoseconds arrival = traffic::book({gpu_, pair.allocation.gpu}, sizeof words, times.now);
  times.stored = std::max(times.stored, arrival);
  flags::Flag place = pair.allocation.flag_at(address);
  place.deliveries[place.offset] = {arrival, 0};
}

void Agent::observe(const flags::Reading &reading, const StrongAccess &access) {
  auto take = [&](Scope needed, const Clock &offered, Clock &observed) {
    if (access.ordering.scope < needed) return;
    if (access.ordering.acquires) acquire(offered);
    else observed.join(offered);
  };
  take(Scope::kGpu, reading.offered.gpu, access.fences.observed.gpu);
  take(Scope::kSystem, reading.offered.system, access.fences.observed.system);
}

void Agent::fence(Ordering ordering, Fences &fences) {
  if (ordering.scope == Scope::kBlock) return;
  if (ordering.acquires) acquire(fences.observed.gpu);
  if (ordering.acquires && ordering.scope == Scope::kSystem) acquire(fences.observed.system);
  if (!ordering.releases) return;
  fences.released.gpu = release();
  if (ordering.scope == Scope::kSystem) fences.released.system = fences.released.gpu;
}

void Agent::follow(const Clock &prerequisite) {
  acquire(prerequisite);
  auto before = std::make_shared<Clock>(*before_kernel_);
  before->join(prerequisite);
  before_kernel_ = before;
}

void Agent::acquire(const Clock &offered) {
  if (actor.clock.covers(offered) && offered.time <= actor.clock.time) return;
  footprint.flush();  // What came before the acquire must not benefit from it.
  actor.clock.join(offered);
  last_release_ = nullptr;
}

std::shared_ptr<const Clock> Agent::release() {
  if (last_release_ && footprint.is_empty()) return last_release_;  // Every thread of the block may pass a fence.
  footprint.flush();
  last_release_ = std::make_shared<const Clock>(actor.clock);
  actor.tick();
  return last_release_;
}

}  // namespace vgpu
