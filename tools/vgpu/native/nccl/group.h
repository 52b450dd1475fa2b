// The calling thread's group. A call outside any is a group of its own.
#pragma once

#include "nccl/communicator.h"

namespace vgpu::nccl::group {

void start();
// If its communicators do not block, a thread carries the group out, and this throws ncclInProgress.
void end();

void add(const CommunicatorPtr &communicator, const Call &call, const StreamPtr &stream);

// Work that may wait for other ranks. Those of one group run side by side, before its calls.
void add_job(const CommunicatorPtr &communicator, std::function<void()> job);

// A call has failed, so the open group, if there is one, is dropped and fails too.
void spoil(ncclResult_t code);

}  // namespace vgpu::nccl::group
