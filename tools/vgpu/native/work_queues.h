// The work queues through which a GPU's streams reach it. CUDA_DEVICE_MAX_CONNECTIONS gives their number.
//
// A queue is first in, first out: an entry that cannot start yet blocks those behind it, whatever their streams. That
// delays them but orders nothing, as an entry leaves the queue when it starts.
#pragma once

#include "streams.h"

namespace vgpu::work_queues {

// Each puts an operation in the stream's queue. Call it before the operation becomes the stream's last.

// It blocks the queue until it starts.
void add_work(Stream &stream, const OperationPtr &operation);
// It blocks the queue until the event's marker is done.
void add_wait(Stream &stream, const OperationPtr &operation, const OperationPtr &awaited);
// It blocks nothing: with one queue, a kernel and an event without timing still overlap the next kernel of another stream.
void add_record(Stream &stream, const OperationPtr &operation);

// For each queue, the first entry that only the queue keeps from starting.
std::vector<std::string> describe_blocked();

}  // namespace vgpu::work_queues
