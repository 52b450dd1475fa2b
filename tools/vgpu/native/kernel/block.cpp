#include "kernel/block.h"

#include <span>

#include "facts.h"

namespace vgpu {
namespace {

constexpr u32 kWarpSize = 32;
constexpr u32 kBreathsPerTurn = 16;
constexpr size_t kMostPolledPairs = 64;

Dim3 position_in(Dim3 size, u64 index) { return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)}; }

struct ThreadExit {};

}  // namespace

class Block::GpuThread final : public Thread {
 public:
  enum class State { kRunnable, kAtBarrier, kAtExchange, kAwaiting, kEnded };

  GpuThread(Block &block, u32 number) : block_(block) {
    const Launch &launch = block.launch_;
    tid = position_in(launch.block, number), ntid = launch.block, ctaid = block.position_, nctaid = launch.grid;
    index = number;
    parameters = launch.parameters.data();
    shared = block.shared_.data();
    globals = launch.module->globals ? launch.module->globals->address : 0;
  }

  [[gnu::noinline]] void run() {
    stack_top_ = u64(__builtin_frame_address(0));
    try {
      block_.launch_.code->run(*this);
    } catch (const ThreadExit &) {
    } catch (const KernelFault &fault) {
      block_.fault_ = fault;
    } catch (const BlockHang &) {
      block_.status = Status::kHung;
    }
    block_.last_pair_time_ = std::max({block_.last_pair_time_, pair_times_.loaded, pair_times_.stored});
    state = State::kEnded;
  }

  void take_turn() {
    if (!fiber_) fiber_ = Fiber::start([this] { run(); });
    fiber_->resume();
    if (state == State::kEnded) fiber_.reset();
  }

  char *locate_global(u64 address, u32 size, Access access) override {
    check_alignment(address, size);
    return block_.agent.footprint.locate(address, size, access);
  }

  char *locate_shared(u64 offset, u32 size, Access) override {
    check_alignment(offset, size);
    if (offset + size > block_.shared_.size()) throw KernelFault{"overrun of shared memory"};
    return shared + offset;
  }

  char *locate_generic(u64 address, u32 size, Access access) override {
    char *own = locate_own(address, size, access);
    return own ? own : locate_global(address, size, access);
  }

  u64 strong(Space space, u64 address, u32 size, Access access, Ordering ordering, const Update *update) override {
    check_alignment(address, size);
    breathe();
    char *own = space == Space::kShared    ? locate_shared(address, size, access)
                : space == Space::kGeneric ? locate_own(address, size, access)
                                           : nullptr;
    if (own) return access_word(own, size, update);
    StrongAccess request{address, size, ordering, index, fences()};
    auto [value, is_futile] = update ? block_.agent.modify(request, access, *update) : block_.agent.load(request);
    if (is_futile) {
      if (ordering.acquires || !block_.polled_address) block_.polled_address = address;
      sleep();
    }
    return value;
  }

  // A thread that comes back to an address without having stored anything is polling.
  void load_words(u64 address, u64 (&words)[2]) override {
    check_alignment(address, sizeof words);
    if (std::ranges::count(loaded_pairs_, address)) {
      block_.polled_address = address;
      loaded_pairs_.clear();
      sleep();
    } else if (loaded_pairs_.size() == kMostPolledPairs) {
      loaded_pairs_.clear();
      suspend_as(State::kRunnable);
    }
    loaded_pairs_.push_back(address);
    block_.agent.load_pair(address, words, pair_times_);
  }

  void store_words(u64 address, u64 low, u64 high) override {
    check_alignment(address, 2 * sizeof low);
    loaded_pairs_.clear();
    block_.agent.store_pair(address, {low, high}, pair_times_, [this] { suspend_as(State::kRunnable); });
  }

  void fence(Ordering ordering) override { block_.agent.fence(ordering, fences()); }

  u32 barrier(bool vote) override {
    offered = vote;
    suspend_as(State::kAtBarrier);
    return block_.barrier_votes_;
  }

  const u32 *exchange(u32 lanes, u32 value) override {
    if (!(lanes >> index % kWarpSize & 1)) throw KernelFault{"a thread is missing from its own warp mask"};
    members = lanes, offered = value;
    suspend_as(State::kAtExchange);
    return received.data();
  }

  // It pauses even if the wait is over, so that what the other threads do before their wait is checked as unordered.
  void await_prerequisite() override {
    if (block_.prerequisite_ && !block_.has_awaited_) suspend_as(State::kAwaiting);
  }

  void launch_dependents() override { block_.pull_trigger(); }

  void sleep() override {
    block_.has_polled_ = true;
    suspend_as(State::kRunnable);
  }

  void breathe() override {
    if (++breaths_ % kBreathsPerTurn == 0) suspend_as(State::kRunnable);
  }

  u64 nanoseconds() override {
    block_.has_read_time = block_.has_polled_ = true;
    breathe();
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  void exit() override { throw ThreadExit{}; }
  void trap(const char *reason) override { throw KernelFault{concat("stopped by ", reason)}; }

  State state = State::kRunnable;
  u32 members = 0, offered = 0;
  std::array<u32, kWarpSize> received;

 private:
  // The bytes at a generic address that is not in global memory, or null.
  char *locate_own(u64 address, u32 size, Access access) {
    if (address - u64(shared) < block_.shared_.size()) return locate_shared(address - u64(shared), size, access);
    bool is_local = address > u64(__builtin_frame_address(0)) && address + size <= stack_top_;
    bool is_parameter = address >= u64(parameters) && address + size <= u64(parameters) + block_.launch_.parameters.size();
    return is_local || is_parameter ? reinterpret_cast<char *>(address) : nullptr;
  }

  Fences &fences() {
    if (!fences_) fences_ = std::make_unique<Fences>();
    return *fences_;
  }

  static void check_alignment(u64 address, u32 size) {
    if (address & (size - 1)) misaligned(address, size);
  }

  [[noreturn, gnu::noinline]] static void misaligned(u64 address, u32 size) {
    throw KernelFault{concat("misaligned access of ", size, " bytes at ", reinterpret_cast<void *>(address))};
  }

  void suspend_as(State waiting) {
    state = waiting;
    fiber_->suspend();
  }

  Block &block_;
  Fiber::Ptr fiber_;
  u64 stack_top_ = 0;
  u32 breaths_ = 0;
  PairTimes pair_times_;
  std::vector<u64> loaded_pairs_;
  std::unique_ptr<Fences> fences_;  // Few threads need them.
};

Block::Block(const Launch &launch, Agent &agent, u64 index, const Operation *prerequisite)
    : agent(agent), launch_(launch), prerequisite_(prerequisite), position_(position_in(launch.grid, index)),
      shared_(launch.shared_bytes, -1) {
  if (!launch.code->may_pause) return;
  threads_.reserve(volume(launch.block));
  for (u32 number = 0; number < volume(launch.block); ++number) ready_.push_back(&threads_.emplace_back(*this, number));
}

Block::~Block() = default;

void Block::run_without_pausing() {
  GpuThread thread(*this, 0);
  for (Dim3 &at = thread.tid; at.z < launch_.block.z; ++at.z) {
    for (at.y = 0; at.y < launch_.block.y; ++at.y) {
      for (at.x = 0; at.x < launch_.block.x; ++at.x, ++thread.index) {
        thread.run();
        if (fault_) throw *fault_;
        if (status == Status::kHung) return;
      }
    }
  }
  status = Status::kEnded;
  pull_trigger();
}

void Block::run_ready_threads() {
  using enum GpuThread::State;
  running_.swap(ready_);
  ready_.clear();
  for (GpuThread *thread : running_) {
    thread->take_turn();
    if (fault_) throw *fault_;
    if (status == Status::kHung) return;
    if (thread->state == kRunnable) ready_.push_back(thread);
    else if (thread->state == kAwaiting) awaiting_.push_back(thread);
    else ++(thread->state == kAtBarrier ? at_barrier_ : thread->state == kAtExchange ? at_exchange_ : ended_);
  }
}

void Block::advance() {
  if (!launch_.code->may_pause) return run_without_pausing();
  if (!awaiting_.empty() && prerequisite_->done) open_prerequisite();
  if (ready_.empty()) {
    status = Status::kPolling;
    return;
  }
  u64 progress = agent.progress() + ended_;
  run_ready_threads();
  if (status == Status::kHung) return;
  if (agent.progress() + ended_ != progress) has_polled_ = false;
  status = ended_ == threads_.size() ? Status::kEnded : has_polled_ ? Status::kPolling : Status::kWorking;
  if (status == Status::kEnded) {
    if (last_pair_time_) agent.footprint.flush();  // Its plain accesses were made meanwhile.
    agent.actor.clock.time = std::max(agent.actor.clock.time, last_pair_time_);
    return pull_trigger();
  }
  // Threads that have ended are not waited for, here or in a warp.
  if (at_exchange_) open_warp_exchanges();
  else if (at_barrier_ + ended_ == threads_.size()) open_barrier();
  if (ready_.empty() && awaiting_.empty()) throw KernelFault{"deadlock: the threads of a block wait at different barriers"};
}

// It makes none of the block's own accesses visible.
void Block::pull_trigger() {
  if (trigger) return;
  trigger = has_awaited_ ? prerequisite_->clock : Clock();
  trigger->time = agent.actor.clock.time;
}

void Block::open_prerequisite() {
  agent.follow(prerequisite_->clock);
  has_awaited_ = true, has_polled_ = false;
  for (GpuThread *thread : awaiting_) thread->state = GpuThread::State::kRunnable, ready_.push_back(thread);
  awaiting_.clear();
}

void Block::open_barrier() {
  using enum GpuThread::State;
  at_barrier_ = barrier_votes_ = 0;
  for (GpuThread &thread : threads_) {
    if (thread.state == kEnded) continue;
    barrier_votes_ += thread.offered;
    thread.state = kRunnable;
    ready_.push_back(&thread);
  }
}

void Block::open_warp_exchanges() {
  using enum GpuThread::State;
  for (const GpuThread &waiter : threads_) {
    if (waiter.state != kAtExchange) continue;
    size_t first = waiter.index / kWarpSize * kWarpSize;
    auto warp = std::span(threads_).subspan(first, std::min<size_t>(kWarpSize, threads_.size() - first));
    auto takes_part = [&](const GpuThread &lane) { return waiter.members >> lane.index % kWarpSize & 1 && lane.state != kEnded; };
    auto is_late = [&](const GpuThread &lane) { return takes_part(lane) && (lane.state != kAtExchange || lane.members != waiter.members); };
    if (std::ranges::any_of(warp, is_late)) continue;
    std::array<u32, kWarpSize> values = {};
    for (const GpuThread &lane : warp) values[lane.index % kWarpSize] = takes_part(lane) ? lane.offered : 0;
    for (GpuThread &lane : warp) {
      if (!takes_part(lane)) continue;
      lane.received = values, lane.state = kRunnable;
      ready_.push_back(&lane);
      --at_exchange_;
    }
  }
}

}  // namespace vgpu
