// A kernel launch, as work for the scheduler.
#pragma once

#include "kernel/block.h"
#include "kernel/residency.h"
#include "streams.h"

namespace vgpu {

// The most blocks of any launch, since it was last reset.
inline u64 largest_grid = 0;
// How often each kernel has been launched or captured, with each set of attributes.
inline auto &launch_counts = *new std::map<std::pair<const KernelCode *, LaunchAttributes>, u64>;

Work kernel_work(Launch launch);

}  // namespace vgpu
