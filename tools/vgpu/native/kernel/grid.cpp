#include "kernel/grid.h"

#include <list>

#include "facts.h"
#include "journal.h"

namespace vgpu {
namespace {

// Blocks run one after another. Only while the resident ones poll is another let in, up to what the GPU would hold.
class Grid {
 public:
  Grid(const Launch &launch, Operation &operation)
      : launch_(launch), operation_(operation), footprint_(launch.module->gpu, operation) {}

  Progress step() {
    Progress progress = Progress::kDone;
    try {
      progress = advance_blocks();
    } catch (const KernelFault &fault) {
      journal::report(*operation_.label + ": " + fault.problem);
    }
    if (progress == Progress::kDone) footprint_.flush();
    return progress;
  }

 private:
  Progress advance_blocks() {
    bool admits = started_ < volume(launch_.grid) && resident_.size() < launch_.max_resident_blocks &&
                  std::ranges::all_of(resident_, &Block::is_polling);
    if (admits) resident_.emplace_back(launch_, footprint_, started_++);
    bool any_ended = resident_.remove_if([](Block &block) { return block.advance(); });
    if (resident_.empty() && started_ == volume(launch_.grid)) return Progress::kDone;

    // A loop that polls may pass through barriers too, so it is told from work by what it does to memory.
    has_polled_ |= std::ranges::any_of(resident_, &Block::is_polling);
    if (footprint_.made_progress() || admits || any_ended) has_polled_ = false;
    return has_polled_ ? Progress::kSpinning : Progress::kWorking;
  }

  const Launch &launch_;
  Operation &operation_;
  Footprint footprint_;
  std::list<Block> resident_;
  u64 started_ = 0;
  bool has_polled_ = false;
};

}  // namespace

Work kernel_work(Launch launch) {
  std::string name = concat("kernel ", launch.code->name);
  auto shared = std::make_shared<const Launch>(std::move(launch));
  return {name, [shared, grid = std::shared_ptr<Grid>()](const OperationPtr &operation) mutable {
            if (!grid) grid = std::make_shared<Grid>(*shared, *operation);
            return grid->step();
          }};
}

}  // namespace vgpu
