#include "kernel/grid.h"

#include <list>

#include "journal.h"

namespace vgpu {
namespace {

// Each actor makes every clock longer. So a grid that need not be resident all at once is cut into this many runs of
// blocks, and a block may take over the agent of one that has ended, unless it starts a run.
constexpr u64 kRuns = 32;

class Grid {
 public:
  Grid(std::shared_ptr<const Launch> launch, Operation &operation) : launch_(std::move(launch)), operation_(operation) {
    operation.trigger->clock = operation.clock;
  }
  ~Grid() {
    for (const Resident &resident : resident_) residency::release(gpu_, demand_, resident.allotment);
  }

  Progress step() {
    try {
      bool has_moved = admit_block() | advance_blocks();
      if (started_ == blocks_ && resident_.empty()) return Progress::kDone;
      if (triggered_ == blocks_ && !operation_.trigger->done) scheduler::submit(operation_.trigger), has_moved = true;
      return has_moved ? Progress::kWorking : explain_wait();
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
    if (operation_.trigger->done) return;
    operation_.trigger->clock.time = operation_.clock.time;
    scheduler::submit(operation_.trigger);
  }

 private:
  using enum Block::Status;

  struct Resident {
    Resident(const Launch &launch, Agent &agent, u64 index, const Operation *prerequisite, residency::Allotment allotment)
        : block(launch, agent, index, prerequisite), allotment(allotment) {}
    Block block;
    residency::Allotment allotment;
    // It takes one turn in this many, so that some blocks get far ahead of others.
    u64 sloth = traffic::is_timed() ? 1 : 1 << scheduler::random() % 4;
    bool has_triggered = false;
  };

  bool admit_block() {
    auto allotment = started_ < blocks_ ? residency::admit(gpu_, demand_) : std::nullopt;
    if (!allotment) return false;
    if (started_ % run_length_ == 0 || idle_agents_.empty()) {
      if (!idle_agents_.empty()) idle_agents_.back()->footprint.flush();  // Its bitmaps would only pile up.
      idle_agents_.push_back(&agents_.emplace_back(launch_->module->gpu, operation_));
    }
    Agent &agent = *idle_agents_.back();
    idle_agents_.pop_back();
    agent.actor.block = started_ / run_length_ * run_length_;
    resident_.emplace_back(*launch_, agent, started_++, operation_.prerequisite.get(), *allotment);
    return true;
  }

  // Returns whether any block did, or can do, more than poll.
  bool advance_blocks() {
    bool has_moved = false;
    for (auto at = resident_.begin(); at != resident_.end();) {
      Block &block = at->block;
      bool has_turn = block.status == kPolling || !launch_->code->may_pause || scheduler::random() % at->sloth == 0;
      if (has_turn && block.status != kHung) block.advance();
      if (block.trigger && !std::exchange(at->has_triggered, true)) operation_.trigger->clock.join(*block.trigger), ++triggered_;
      has_moved |= block.status == kWorking || block.status == kEnded;
      if (block.status == kEnded) idle_agents_.push_back(&block.agent), residency::release(gpu_, demand_, at->allotment);
      at = block.status == kEnded ? resident_.erase(at) : std::next(at);
    }
    return has_moved;
  }

  Progress explain_wait() {
    Spin &spin = operation_.spin = {.lacks_room = started_ < blocks_};
    bool any_polls = resident_.empty();  // Then it waits for room.
    for (const auto &[block, allotment, sloth, has_triggered] : resident_) {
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
  const int gpu_ = launch_->module->gpu;
  const residency::Demand demand_{*launch_->code, volume(launch_->block), launch_->shared_bytes};
  const u64 run_length_ = launch_->code->may_pause && blocks_ <= residency::room(gpu_, demand_) ? 1 : (blocks_ - 1) / kRuns + 1;
  std::list<Agent> agents_;
  std::vector<Agent *> idle_agents_;
  std::list<Resident> resident_;
  u64 started_ = 0, triggered_ = 0;
};

}  // namespace

Work kernel_work(Launch launch) {
  std::string name = concat("kernel ", launch.code->name);
  auto shared = std::make_shared<const Launch>(std::move(launch));
  auto step = [shared, grid = std::shared_ptr<Grid>(), has_ended = false](const OperationPtr &operation) mutable {
    if (has_ended) return Progress::kDone;
    if (!grid) grid = std::make_shared<Grid>(shared, *operation);
    Progress progress = operation->is_doomed ? Progress::kDone : grid->step();
    if (progress != Progress::kDone) return progress;
    grid->finish();
    grid = nullptr, has_ended = true;
    // Whatever follows the kernel also follows what it overtook.
    scheduler::add_dependency(operation, operation->prerequisite);
    return operation->unfinished_dependencies ? Progress::kParked : Progress::kDone;
  };
  return {name, step, Work::kKernel, shared->attributes.is_dependent};
}

}  // namespace vgpu
