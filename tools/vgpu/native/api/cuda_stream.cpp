// Entry points for streams, their capture, events and host functions.
#include <utility>

#include "api/call.h"
#include "capture.h"
#include "devices.h"
#include "traffic.h"

using namespace vgpu;

namespace {

constexpr int kLeastPriority = 0, kGreatestPriority = -5;

cudaEvent_t create_event(unsigned flags) { return event_handles.add(std::make_shared<Event>(devices::current(), flags)); }

// NVIDIA's CCCL documents that this may not be asked during a capture.
unsigned long long id_of(cudaStream_t stream) {
  capture::forbid_on(*streams::resolve(stream));
  return streams::resolve(stream)->id;
}

// The event's marker, or null if it was never recorded.
OperationPtr marker_of(cudaEvent_t handle) {
  const Event &event = *event_handles.at(handle);
  if (event.captured.capture) event.captured.capture->fail(cudaErrorCapturedEvent, "the event was recorded in a capture");
  return event.recorded;
}

void query_event(cudaEvent_t event) {
  capture::forbid_unsafe_call();
  if (OperationPtr marker = marker_of(event); marker && !scheduler::query(marker)) refuse(cudaErrorNotReady);
}

void wait_for_event(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (flags) return capture::add_event_node(*streams::resolve(stream), event_handles.at(event), Work::kEventWait);
  streams::wait_for(streams::resolve(stream), *event_handles.at(event));
}

void record_event(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags) return capture::add_event_node(*streams::resolve(stream), event_handles.at(event), Work::kEventRecord);
  streams::record(*event_handles.at(event), *streams::resolve(stream));
}

void exchange_capture_mode(cudaStreamCaptureMode *mode) {
  if (unsigned(output(mode)) > cudaStreamCaptureModeRelaxed) misuse(cudaErrorInvalidValue, "an unknown mode");
  *mode = capture::exchange_thread_mode(*mode);
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
  auto capture = streams::resolve(stream)->captured.capture;
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

// The array of dependencies holds until the stream's next call.
template <class Id>
cudaStreamCaptureStatus capture_info(cudaStream_t stream, Id *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes, size_t *count) {
  cudaStreamCaptureStatus status = capture_status(stream);
  if (status != cudaStreamCaptureStatusActive) return status;
  StreamPtr found = streams::resolve(stream);
  const CapturePoint &point = found->captured;
  found->dependencies.clear();
  for (size_t tail : point.tails) found->dependencies.push_back(point.capture->graph->handle_of(tail));
  if (nodes) *nodes = found->dependencies.data();
  if (count) *count = found->dependencies.size();
  if (graph) *graph = point.capture->handle;
  if (id) *id = point.capture->graph->id;
  return status;
}

// A host function gets a thread of its own: it may block, or need a lock that the caller of a CUDA function holds.
Work host_work(std::function<void()> function) {
  return {"a host function", [function, called = false](const OperationPtr &operation) mutable {
            if (std::exchange(called, true)) return Progress::kDone;
            std::thread([function, operation] {
              function();
              scheduler::Locked locked;
              scheduler::resume(operation);
            }).detach();
            return Progress::kAway;
          }, Work::kHostFunction};
}

}  // namespace

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  return runtime_call(__func__, [&] { output(stream) = streams::create(cudaStreamDefault, 0); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return runtime_call(__func__, [&] { output(stream) = streams::create(flags, 0); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return runtime_call(__func__, [&] {
    output(stream) = streams::create(flags, std::clamp(priority, kGreatestPriority, kLeastPriority));
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return runtime_call(__func__, [&] {
    if (least) *least = kLeastPriority;
    if (greatest) *greatest = kGreatestPriority;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&] { streams::destroy(stream); });
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
  return runtime_call(__func__, [&] { output(flags) = streams::resolve(stream)->flags; });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return runtime_call(__func__, [&] { output(priority) = streams::resolve(stream)->priority; });
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) {
  return runtime_call(__func__, [&] { output(id) = id_of(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&] { scheduler::wait(streams::end_of(*streams::resolve(stream))); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    if (!scheduler::query(streams::end_of(*streams::resolve(stream)))) refuse(cudaErrorNotReady);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, [&] { wait_for_event(stream, event, flags); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  return runtime_call(__func__, [&] { streams::enqueue(*streams::resolve(stream), host_work([=] { function(data); })); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data, unsigned) {
  return runtime_call(__func__, [&] {
    capture::forbid_on(*streams::resolve(stream));
    streams::enqueue(*streams::resolve(stream), host_work([=] { callback(stream, cudaSuccess, data); }));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  return runtime_call(__func__, [&] { output(event) = create_event(cudaEventDefault); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return runtime_call(__func__, [&] { output(event) = create_event(flags); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&] { event_handles.remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&] { streams::record(*event_handles.at(event), *streams::resolve(stream)); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return runtime_call(__func__, [&] { record_event(event, stream, flags); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, [&] { query_event(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&] {
    capture::forbid_unsafe_call();
    if (OperationPtr marker = marker_of(event)) scheduler::wait(marker);
  });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&] {
    const Event &first = *event_handles.at(start), &second = *event_handles.at(end);
    auto require = [](bool condition, const char *problem) {
      if (!condition) misuse(cudaErrorInvalidResourceHandle, problem);
    };
    require(marker_of(start) && marker_of(end), "an event was never recorded");
    require(!((first.flags | second.flags) & cudaEventDisableTiming), "an event has timing disabled");
    require(first.gpu == second.gpu, "wrong device: the events belong to different devices");
    if (!scheduler::query(first.recorded) || !scheduler::query(second.recorded)) refuse(cudaErrorNotReady);
    std::chrono::duration<float, std::milli> elapsed = second.recorded->finish_time - first.recorded->finish_time;
    auto modelled = int64_t(second.recorded->clock.time - first.recorded->clock.time);
    output(milliseconds) = traffic::is_timed() ? modelled / (1e3 * traffic::kMicrosecond) : elapsed.count();
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, [&] { capture::begin(streams::resolve(stream), mode); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return runtime_call(__func__, [&] { output(status) = capture_status(stream); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return runtime_call(__func__, [&] {
    if (edges) misuse(cudaErrorNotSupported, "the data of a graph's edges is not modelled");
    output(status) = capture_info(stream, id, graph, nodes, count);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return runtime_call(__func__, [&] { exchange_capture_mode(mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return runtime_call(__func__, [&] {
    output(graph) = nullptr;
    *graph = capture::end(*streams::resolve(stream));
  });
}

// The driver's streams and events are the runtime's.

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return driver_call(__func__, [&] { output(stream) = streams::create(flags, 0); });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return driver_call(__func__, [&] { streams::destroy(stream); });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  return driver_call(__func__, [&] { output(id) = id_of(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return driver_call(__func__, [&] { scheduler::wait(streams::end_of(*streams::resolve(stream))); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return driver_call(__func__, [&] { wait_for_event(stream, event, flags); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return driver_call(__func__, [&] { output(status) = CUstreamCaptureStatus(capture_status(stream)); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return driver_call(__func__, [&] { streams::record(*event_handles.at(event), *streams::resolve(stream)); });
}

CUresult cuEventQuery(CUevent event) {
  return driver_call(__func__, [&] { query_event(event); });
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return driver_call(__func__, [&] { record_event(event, stream, flags); });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return driver_call(__func__, [&] { output(event) = create_event(flags); });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return driver_call(__func__, [&] { event_handles.remove(event); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return driver_call(__func__, [&] { exchange_capture_mode(reinterpret_cast<cudaStreamCaptureMode *>(mode)); });
}

// CUDA 13's header has only the third version, but its driver still exports this one.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                              const CUgraphNode **nodes, size_t *count) {
  return driver_call(__func__, [&] { output(status) = CUstreamCaptureStatus(capture_info(stream, id, graph, nodes, count)); });
}

// Nor has the header this first version, which takes no data for the edges.
#undef cuStreamUpdateCaptureDependencies
extern "C" CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags) {
  return driver_call(__func__, [&] {
    if (flags > CU_STREAM_SET_CAPTURE_DEPENDENCIES) misuse(cudaErrorInvalidValue, "unknown flags");
    capture::update_dependencies(*streams::resolve(stream), nodes, count, flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  });
}
