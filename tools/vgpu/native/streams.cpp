#include "streams.h"

#include <map>

#include "capture.h"
#include "devices.h"
#include "handles.h"
#include "utilization.h"
#include "work_queues.h"

namespace vgpu::streams {
namespace {

struct DeviceStreams {
  StreamPtr legacy;
  std::vector<StreamPtr> others;
  std::vector<StreamPtr> destroyed;  // Their work still belongs to the device.
};

auto &stream_handles = *new Handles<cudaStream_t, Stream>("stream", Reuse::kAtOnce);

DeviceStreams &streams_of(int gpu) {
  static auto &all = *new std::map<int, DeviceStreams>;
  DeviceStreams &found = all[gpu];
  if (!found.legacy) {
    Stream legacy{.gpu = gpu, .name = "the legacy stream of " + devices::name(gpu), .is_legacy = true};
    found.legacy = std::make_shared<Stream>(legacy);
  }
  return found;
}

StreamPtr make_stream(const char *kind, int gpu, unsigned flags, int priority) {
  static int count = 0;
  Stream stream{gpu, concat(kind, " ", ++count, " of ", devices::name(gpu)), flags, priority};
  return streams_of(gpu).others.emplace_back(std::make_shared<Stream>(stream));
}

bool is_blocking(const Stream &stream) { return !(stream.flags & cudaStreamNonBlocking); }

void follow_blocking_streams(const OperationPtr &operation, int gpu) {
  for (const auto *group : {&streams_of(gpu).others, &streams_of(gpu).destroyed}) {
    for (const StreamPtr &other : *group) {
      if (!is_blocking(*other)) continue;
      if (other->captured.capture) {
        other->captured.capture->fail(cudaErrorStreamCaptureImplicit,
                                      "the legacy stream would wait for " + other->name + ", which is being captured");
      }
      scheduler::add_dependency(operation, other->last);
    }
  }
}

void follow_stream(Stream &stream, const OperationPtr &operation, bool is_dependent = false) {
  scheduler::follow_host(*operation);
  if (stream.is_legacy) follow_blocking_streams(operation, stream.gpu);
  else if (is_blocking(stream)) scheduler::add_dependency(operation, streams_of(stream.gpu).legacy->last);
  bool may_overtake = is_dependent && stream.early;
  scheduler::add_dependency(operation, may_overtake ? stream.early : stream.last);
  if (may_overtake) operation->prerequisite = scheduler::marker_after({stream.last});
}

void submit_as_last(Stream &stream, const OperationPtr &operation) {
  stream.last = operation;
  scheduler::submit(operation);
}

}  // namespace

cudaStream_t create(unsigned flags, int priority) {
  if (flags & ~cudaStreamNonBlocking) misuse(cudaErrorInvalidValue, "unknown flags");
  return stream_handles.add(make_stream("stream", devices::current(), flags, priority));
}

void destroy(cudaStream_t handle) {
  StreamPtr stream = stream_handles.at(handle);
  stream_handles.remove(handle);
  capture::abandon(*stream);
  DeviceStreams &device = streams_of(stream->gpu);
  std::erase(device.others, stream);
  device.destroyed.push_back(stream);
  Clock known = hosts::knowledge();
  std::erase_if(device.destroyed, [&](const StreamPtr &old) {
    return !old->last || (old->last->done && known.covers(old->last->clock));
  });
}

StreamPtr resolve(cudaStream_t handle) { return resolve(handle, devices::current()); }

StreamPtr resolve(cudaStream_t handle, int gpu) {
  if (!handle || handle == cudaStreamLegacy) return streams_of(gpu).legacy;
  if (handle != cudaStreamPerThread) return stream_handles.at(handle);
  thread_local auto &per_thread = *new std::map<int, StreamPtr>;
  StreamPtr &stream = per_thread[gpu];
  if (!stream) stream = make_stream("per-thread stream", gpu, cudaStreamDefault, 0);
  return stream;
}

OperationPtr enqueue(Stream &stream, Work work) {
  if (stream.captured.capture) {
    capture::add_node(stream, std::move(work));
    return nullptr;
  }
  auto operation = std::make_shared<Operation>();
  operation->step = std::move(work.step);
  operation->label = std::make_shared<std::string>(work.name + " on " + stream.name);
  if (work.kind == Work::kKernel) operation->trigger = std::make_shared<Operation>();
  append(stream, operation, work.is_dependent);
  return operation;
}

void append(Stream &stream, const OperationPtr &operation, bool is_dependent) {
  follow_stream(stream, operation, is_dependent);
  utilization::note_work(stream.gpu);
  work_queues::add_work(stream, operation);
  stream.early = operation->trigger;
  submit_as_last(stream, operation);
}

void record(Event &event, Stream &stream) {
  if (event.gpu != stream.gpu) {
    misuse(cudaErrorInvalidResourceHandle,
           concat("wrong device: an event of ", devices::name(event.gpu), " is recorded on ", stream.name));
  }
  OperationPtr marker = stream.captured.capture ? nullptr : std::make_shared<Operation>();
  if (marker) {
    follow_stream(stream, marker);
    if (event.flags & cudaEventDisableTiming) work_queues::add_record(stream, marker);
    else work_queues::add_work(stream, marker);  // Taking the time waits for the stream's earlier work.
    submit_as_last(stream, marker);
  }
  event.recorded = marker;
  event.captured = stream.captured;
}

void wait_for(const StreamPtr &stream, const Event &event) {
  if (event.captured.capture) return capture::join(stream, event.captured);
  if (!event.recorded) return;
  if (stream->captured.capture) {
    stream->captured.capture->fail(cudaErrorStreamCaptureIsolation,
                                   stream->name + " is being captured, and waits for an event from outside");
  }
  auto marker = std::make_shared<Operation>();
  scheduler::add_dependency(marker, event.recorded);
  follow_stream(*stream, marker);
  work_queues::add_wait(*stream, marker, event.recorded);
  if (stream->early) stream->early = scheduler::marker_after({stream->early, event.recorded});
  submit_as_last(*stream, marker);
}

OperationPtr end_of(Stream &stream) {
  capture::forbid_on(stream);
  if (stream.last && !stream.is_legacy) return stream.last;
  auto marker = std::make_shared<Operation>();
  if (stream.is_legacy) follow_blocking_streams(marker, stream.gpu);
  scheduler::add_dependency(marker, stream.last);
  scheduler::submit(marker);
  return marker;
}

OperationPtr end_of_device(int gpu) {
  auto marker = std::make_shared<Operation>();
  const DeviceStreams &device = streams_of(gpu);
  scheduler::add_dependency(marker, device.legacy->last);
  for (const auto *group : {&device.others, &device.destroyed}) {
    for (const StreamPtr &stream : *group) scheduler::add_dependency(marker, stream->last);
  }
  scheduler::submit(marker);
  return marker;
}

void serialise(const std::vector<int> &gpus, const std::function<void()> &issue) {
  StreamPtr legacy = resolve(cudaStreamLegacy);
  for (int gpu : gpus) {
    forbid_capture_on_device(gpu);
    wait_for(legacy, {gpu, 0, end_of_device(gpu)});
  }
  issue();
  Event issued{legacy->gpu, 0, legacy->last};
  for (int gpu : gpus) {
    wait_for(streams_of(gpu).legacy, issued);
    for (const StreamPtr &stream : streams_of(gpu).others) wait_for(stream, issued);
  }
}

void forbid_capture_on_device(int gpu) {
  for (const StreamPtr &stream : streams_of(gpu).others) capture::forbid_on(*stream);
}

}  // namespace vgpu::streams
