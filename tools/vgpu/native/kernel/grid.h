// A kernel launch, as work for the scheduler.
#pragma once

#include "kernel/block.h"
#include "streams.h"

namespace vgpu {

constexpr u32 kThreadsPerMultiprocessor = 2048, kBlocksPerMultiprocessor = 32, kMaxSharedBytes = 48 << 10;

u32 blocks_per_multiprocessor(u64 threads, u64 shared_bytes);

Work kernel_work(Launch launch);

}  // namespace vgpu
