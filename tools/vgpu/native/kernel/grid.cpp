#include "kernel/grid.h"

#include <list>

#include "facts.h"
#include "journal.h"

namespace vgpu {
namespace {

// Each actor makes every clock longer. So a grid that need not be resident all at once is cut into this many runs of
// blocks, and a block may take over the agent of one that has ended, unless it starts a run.
constexpr u64 kRuns = 32;

// The part of each GPU's multiprocessors that is free, in threads.
u64 &free_room(int gpu) {
  static auto &room = *new std::map<int, u64>;
  if (!room.contains(gpu)) room[gpu] = facts::number(facts::key(gpu, "multiprocessors")) * kThreadsPerMultiprocessor;
  return room[gpu];
}

class Grid {
 public:
  Grid(std::shared_ptr<const Launch> launch, Operation &operation) : launch_(std::move(launch)), operation_(operation) {}
  ~Grid() { free_room_ += resident_.size() * block_room_; }

  Progress step() {
    try {
      bool has_moved = admit_block() | advance_blocks();
      if (started_ < blocks_ || !resident_.empty()) return has_moved ? Progress::kWorking : explain_wait();
    } catch (const KernelFault &fault) {
      journal::report(*operation_.label + ": " + fault.problem);
    }
    return Progress::kDone;
  }

  void finish() {
    for (Agent &agent : agents_) {
      agent.footprint.flush();
      operation_.clock.join(agent.actor.clock);
    }
  }

 private:
  using enum Block::Status;

  struct Resident {
    Resident(const Launch &launch, Agent &agent, u64 index) : block(launch, agent, index) {}
    Block block;
    // It takes one turn in this many, so that some blocks get far ahead of others.
    u64 sloth = traffic::is_timed() ? 1 : 1 << scheduler::random() % 4;
  };

  bool admit_block() {
    if (started_ == blocks_ || free_room_ < block_room_) return false;
    free_room_ -= block_room_;
    if (started_ % run_length_ == 0 || idle_agents_.empty()) {
      if (!idle_agents_.empty()) idle_agents_.back()->footprint.flush();  // Its bitmaps would only pile up.
      idle_agents_.push_back(&agents_.emplace_back(launch_->module->gpu, operation_));
    }
    Agent &agent = *idle_agents_.back();
    idle_agents_.pop_back();
    agent.actor.block = started_ / run_length_ * run_length_;
    resident_.emplace_back(*launch_, agent, started_++);
    return true;
  }

  // Returns whether any block did, or can do, more than poll.
  bool advance_blocks() {
    bool has_moved = false;
    for (auto at = resident_.begin(); at != resident_.end();) {
      Block &block = at->block;
      bool has_turn = block.status == kPolling || !launch_->code->may_pause || scheduler::random() % at->sloth == 0;
      if (has_turn && block.status != kHung) block.advance();
      has_moved |= block.status == kWorking || block.status == kEnded;
      if (block.status == kEnded) idle_agents_.push_back(&block.agent), free_room_ += block_room_;
      at = block.status == kEnded ? resident_.erase(at) : std::next(at);
    }
    return has_moved;
  }

  Progress explain_wait() {
    Spin &spin = operation_.spin = {.lacks_room = started_ < blocks_};
    bool any_polls = resident_.empty();  // Then it waits for room.
    for (const auto &[block, sloth] : resident_) {
      any_polls |= block.status == kPolling;
      spin.is_faulted |= block.status == kHung;
      spin.has_way_out |= block.has_read_time || block.agent.has_read_host_flag;
      if (!spin.address) spin.address = block.polled_address;
    }
    return any_polls ? Progress::kSpinning : Progress::kHung;
  }

  const std::shared_ptr<const Launch> launch_;
  Operation &operation_;
  const u64 blocks_ = volume(launch_->grid);
  const u64 block_room_ = kThreadsPerMultiprocessor / blocks_per_multiprocessor(volume(launch_->block), launch_->shared_bytes);
  u64 &free_room_ = free_room(launch_->module->gpu);
  const u64 run_length_ = launch_->code->may_pause && blocks_ * block_room_ <= free_room_ ? 1 : (blocks_ - 1) / kRuns + 1;
  std::list<Agent> agents_;
  std::vector<Agent *> idle_agents_;
  std::list<Resident> resident_;
  u64 started_ = 0;
};

}  // namespace

u32 blocks_per_multiprocessor(u64 threads, u64 shared_bytes) {
  u64 in_whole_warps = std::max<u64>((threads + 31) / 32 * 32, 1);
  return std::min({u64(kBlocksPerMultiprocessor), kThreadsPerMultiprocessor / in_whole_warps,
                   kMaxSharedBytes / std::max<u64>(shared_bytes, 1)});
}

Work kernel_work(Launch launch) {
  std::string name = concat("kernel ", launch.code->name);
  auto shared = std::make_shared<const Launch>(std::move(launch));
  return {name, [shared, grid = std::shared_ptr<Grid>()](const OperationPtr &operation) mutable {
            if (!grid) grid = std::make_shared<Grid>(shared, *operation);
            Progress progress = operation->is_doomed ? Progress::kDone : grid->step();
            if (progress == Progress::kDone) grid->finish();
            return progress;
          }};
}

}  // namespace vgpu
