// Streams and events: which earlier operations each new one depends on.
#pragma once

#include <driver_types.h>

#include "handles.h"
#include "scheduler.h"

namespace vgpu {

struct Capture;
struct WorkQueue;

// A place in a capture: the nodes that whatever comes next depends on.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::vector<size_t> tails;
};

inline uint64_t last_stream_id = 0;

struct Stream {
  int gpu;
  std::string name;
  unsigned flags = cudaStreamDefault;
  int priority = 0;
  bool is_legacy = false;
  uint64_t id = ++last_stream_id;
  OperationPtr last = nullptr;
  OperationPtr early = nullptr;  // What a dependent launch follows in place of `last`. Null unless the last work was a kernel.
  WorkQueue *queue = nullptr;
  CapturePoint captured = {};
  std::vector<cudaGraphNode_t> dependencies = {};  // As cudaStreamGetCaptureInfo last gave them.
};
using StreamPtr = std::shared_ptr<Stream>;

struct Event {
  int gpu;
  unsigned flags;
  OperationPtr recorded = nullptr;
  CapturePoint captured = {};
};

inline auto &event_handles = *new Handles<cudaEvent_t, Event>("event");

// Something to run. A graph keeps it, and runs a copy of the step at each launch.
struct Work {
  enum Kind { kOther, kKernel, kCopy, kMemset, kHostFunction, kEventWait, kEventRecord };

  std::string name;
  Step step;
  Kind kind = kOther;
  bool is_dependent = false;  // A kernel that may start before the kernel ahead of it has ended.
};

namespace streams {

cudaStream_t create(unsigned flags, int priority);
void destroy(cudaStream_t handle);
StreamPtr resolve(cudaStream_t handle);
StreamPtr resolve(cudaStream_t handle, int gpu);  // As if that GPU were current.

// Queue the work and return its operation, or add it to the stream's capture and return null.
OperationPtr enqueue(Stream &stream, Work work);
void append(Stream &stream, const OperationPtr &operation, bool is_dependent = false);

void record(Event &event, Stream &stream);
void wait_for(const StreamPtr &stream, const Event &event);

// Markers that finish with the work queued so far.
OperationPtr end_of(Stream &stream);
OperationPtr end_of_device(int gpu);

// Order what `issue` puts on the current legacy stream after all earlier work of these GPUs, and before all later.
void serialise(const std::vector<int> &gpus, const std::function<void()> &issue);

void forbid_capture_on_device(int gpu);

}  // namespace streams
}  // namespace vgpu
