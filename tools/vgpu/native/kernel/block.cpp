#include "kernel/block.h"

#include <span>

#include "facts.h"

namespace vgpu {
namespace {

constexpr u32 kWarpSize = 32;
constexpr u32 kPollsPerTurn = 4;  // More than one, so that a thread with a lone atomic need not be paused.

Dim3 position_in(Dim3 size, u64 index) { return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)}; }

struct ThreadExit {};

}  // namespace

class Block::GpuThread final : public Thread {
 public:
  enum class State { kRunnable, kAtBarrier, kAtExchange, kEnded };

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
    }
    state = State::kEnded;
  }

  void take_turn() {
    if (!fiber_) fiber_ = Fiber::start([this] { run(); });
    fiber_->resume();
    if (state == State::kEnded) fiber_.reset();
  }

  char *locate_global(u64 address, u32 size, Access access) override {
    prepare(address, size, access);
    return block_.footprint_.locate(address, size, access);
  }

  char *locate_shared(u64 offset, u32 size, Access access) override {
    prepare(offset, size, access);
    if (offset + size > block_.shared_.size()) throw KernelFault{"overrun of shared memory"};
    return shared + offset;
  }

  char *locate_generic(u64 address, u32 size, Access access) override {
    if (address - u64(shared) < block_.shared_.size()) return locate_shared(address - u64(shared), size, access);
    bool is_local = address > u64(__builtin_frame_address(0)) && address + size <= stack_top_;
    bool is_parameter = address >= u64(parameters) && address + size <= u64(parameters) + block_.launch_.parameters.size();
    return is_local || is_parameter ? reinterpret_cast<char *>(address) : locate_global(address, size, access);
  }

  void release() override { block_.footprint_.release(); }
  void acquire() override { block_.footprint_.acquire(); }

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

  void pause() override { suspend_as(State::kRunnable); }

  u64 nanoseconds() override {
    poll();
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  void exit() override { throw ThreadExit{}; }
  void trap(const char *reason) override { throw KernelFault{concat("stopped by ", reason)}; }

  State state = State::kRunnable;
  u32 members = 0, offered = 0;
  std::array<u32, kWarpSize> received;

 private:
  void prepare(u64 address, u32 size, Access access) {
    if (address & (size - 1)) misaligned(address, size);
    if (access == Access::kStrongRead || access == Access::kStrongUpdate) poll();
  }

  [[noreturn, gnu::noinline]] static void misaligned(u64 address, u32 size) {
    throw KernelFault{concat("misaligned access of ", size, " bytes at ", reinterpret_cast<void *>(address))};
  }

  void poll() {
    if (++polls_ % kPollsPerTurn == 0) pause();
  }

  void suspend_as(State waiting) {
    state = waiting;
    fiber_->suspend();
  }

  Block &block_;
  Fiber::Ptr fiber_;
  u64 stack_top_ = 0;
  u32 polls_ = 0;
};

Block::Block(const Launch &launch, Footprint &footprint, u64 index)
    : launch_(launch), footprint_(footprint), position_(position_in(launch.grid, index)), shared_(launch.shared_bytes, -1) {
  if (!launch.code->may_pause) return;
  threads_.reserve(volume(launch.block));
  for (u32 number = 0; number < volume(launch.block); ++number) threads_.emplace_back(*this, number);
}

Block::~Block() = default;

void Block::run_without_pausing() {
  GpuThread thread(*this, 0);
  for (Dim3 &at = thread.tid; at.z < launch_.block.z; ++at.z) {
    for (at.y = 0; at.y < launch_.block.y; ++at.y) {
      for (at.x = 0; at.x < launch_.block.x; ++at.x, ++thread.index) {
        thread.run();
        if (fault_) throw *fault_;
      }
    }
  }
}

bool Block::advance() {
  using enum GpuThread::State;
  if (!launch_.code->may_pause) {
    run_without_pausing();
    return true;
  }
  bool any_ended = false, any_runnable = false;
  for (GpuThread &thread : threads_) {
    if (thread.state != kRunnable) continue;
    thread.take_turn();
    if (fault_) throw *fault_;
    any_ended |= thread.state == kEnded;
    any_runnable |= thread.state == kRunnable;
  }
  if (std::ranges::all_of(threads_, [](const GpuThread &thread) { return thread.state == kEnded; })) return true;
  polling_ = any_runnable && !any_ended;
  if (!open_warp_exchanges() && !open_barrier() && !any_runnable) {
    throw KernelFault{"deadlock: the threads of a block wait at different barriers"};
  }
  return false;
}

// Threads that have ended are not waited for, here or in a warp.
bool Block::open_barrier() {
  using enum GpuThread::State;
  auto has_arrived = [](const GpuThread &thread) { return thread.state == kAtBarrier || thread.state == kEnded; };
  if (!std::ranges::all_of(threads_, has_arrived)) return false;
  barrier_votes_ = 0;
  for (GpuThread &thread : threads_) {
    if (thread.state == kEnded) continue;
    barrier_votes_ += thread.offered;
    thread.state = kRunnable;
  }
  return true;
}

bool Block::open_warp_exchanges() {
  using enum GpuThread::State;
  bool opened = false;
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
      if (takes_part(lane)) lane.received = values, lane.state = kRunnable;
    }
    opened = true;
  }
  return opened;
}

}  // namespace vgpu
