// The calling thread's group. A call outside any is a group of its own.
#pragma once

#include "nccl/communicator.h"

namespace vgpu::nccl::group {

void start();
void end();

void add(const CommunicatorPtr &communicator, const Call &call, const StreamPtr &stream);
void connect(const CommunicatorPtr &communicator);

// A call has failed, so the open group, if there is one, is dropped and fails too.
void spoil(ncclResult_t code);

}  // namespace vgpu::nccl::group
