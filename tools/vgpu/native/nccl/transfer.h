// One rank's calls of one group, as work for the scheduler.
#pragma once

#include "nccl/communicator.h"

namespace vgpu::nccl {

Work transfer_work(const CommunicatorPtr &communicator, const std::vector<Call> &calls);

}  // namespace vgpu::nccl
