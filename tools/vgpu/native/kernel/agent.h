// The actor that a block runs as: its accesses to global memory, and what it releases and acquires through flags.
//
// The threads of a block share one clock, as if barriers were wherever they are needed. Fences stay with their thread.
#pragma once

#include <bitset>

#include "kernel/footprint.h"
#include "scheduler.h"

namespace vgpu {

struct Fences {
  flags::ByScope<std::shared_ptr<const Clock>> released;  // What the thread's strong writes publish.
  flags::ByScope<Clock> observed;                         // What its next fence will acquire.
};

// One thread's strong access.
struct StrongAccess {
  u64 address;
  u32 size;
  Ordering ordering;
  u32 thread;
  Fences &fences;
};

// A thread's own virtual time, which only its pairs of words advance. Loads between two stores are all in flight at once.
struct PairTimes {
  Picoseconds now = 0, loaded = 0, stored = 0;
};

// Apply an update, if there is one, atomically for the CPU too. Returns the old value.
u64 access_word(char *bytes, u32 size, const Update *update);

class Agent {
 public:
  Agent(int gpu, const Operation &kernel);
  ~Agent() { actor.return_timeline(); }

  struct Outcome {
    u64 value;
    bool is_futile;  // The thread has done just this before, and nothing has changed.
  };
  Outcome load(const StrongAccess &access);
  Outcome modify(const StrongAccess &access, Access kind, const Update &update);
  void fence(Ordering ordering, Fences &fences);

  // From here on the block comes after the work that its kernel was allowed to overtake.
  void follow(const Clock &prerequisite);

  void load_pair(u64 address, u64 (&words)[2], PairTimes &times);
  // `pause` runs between the two words.
  void store_pair(u64 address, std::array<u64, 2> words, PairTimes &times, const std::function<void()> &pause);

  // Grows with everything but polling.
  u64 progress() const { return work() + news_; }

  Actor actor;
  Footprint footprint;
  bool has_read_host_flag = false;

 private:
  // What the block last read from one flag.
  struct Sighting {
    flags::Reading reading;
    u64 changes = ~0ul, work = 0, reads = 0;
    std::bitset<1024> readers;  // Since the reading or the block's work last changed.
  };

  u64 work() const { return footprint.work() + stores_; }
  Sighting &sighting_of(u64 address);
  bool note_reader(Sighting &sighting, u32 thread);
  bool look(Sighting &sighting, const Footprint::Word &word, bool acquires, u64 oldest_serial);
  void observe(const flags::Reading &reading, const StrongAccess &access);
  void acquire(const Clock &offered);
  std::shared_ptr<const Clock> release();

  const int gpu_;
  std::unordered_map<u64, Sighting> sightings_;
  std::shared_ptr<const Clock> before_kernel_;
  std::shared_ptr<const Clock> last_release_;  // Null once the clock has moved on.
  u64 stores_ = 0, news_ = 0;
};

}  // namespace vgpu
