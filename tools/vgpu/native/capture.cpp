#include "capture.h"

#include <utility>

#include "facts.h"
#include "failure.h"

namespace vgpu {

void Capture::fail(cudaError_t code, const std::string &problem) {
  invalidated = true;
  misuse(code, problem);
}

namespace capture {
namespace {

auto &open_captures = *new std::vector<std::shared_ptr<Capture>>;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void close(std::shared_ptr<Capture> capture, bool keeps_graph) {
  for (const StreamPtr &member : std::exchange(capture->members, {})) member->captured = {};
  std::erase(open_captures, capture);
  capture->graph = nullptr;
  if (!keeps_graph) graph_handles.remove(capture->handle);
}

// The label of the last captured node that does not lead to one of the tails, or null.
Label find_unjoined(const Capture &capture, std::vector<size_t> tails) {
  const auto &nodes = capture.graph->nodes;
  std::vector<bool> joined(nodes.size());
  tails.insert(tails.end(), capture.cut_off.begin(), capture.cut_off.end());
  while (!tails.empty()) {
    size_t node = tails.back();
    tails.pop_back();
    if (joined[node]) continue;
    joined[node] = true;
    for (GraphEdge edge : nodes[node].dependencies) tails.push_back(edge.from);
  }
  auto found = std::find_if(capture.captured.rbegin(), capture.captured.rend(), [&](size_t node) { return !joined[node]; });
  return found == capture.captured.rend() ? nullptr : nodes[*found].label;
}

void add_tails(Stream &stream, const std::vector<size_t> &nodes) {
  for (size_t node : nodes) {
    if (!std::ranges::count(stream.captured.tails, node)) stream.captured.tails.push_back(node);
  }
}

Capture &capture_of(Stream &stream) {
  if (!stream.captured.capture) misuse(cudaErrorIllegalState, stream.name + " is not being captured");
  if (stream.captured.capture->invalidated) refuse(cudaErrorStreamCaptureInvalidated);
  return *stream.captured.capture;
}

void move_past(Stream &stream, size_t node) {
  stream.captured.capture->captured.push_back(node);
  stream.captured.tails = {node};
}

}  // namespace

void begin(const StreamPtr &stream, cudaStreamCaptureMode mode) {
  if (stream->is_legacy) misuse(cudaErrorStreamCaptureUnsupported, "the legacy stream cannot be captured");
  if (stream->captured.capture) misuse(cudaErrorIllegalState, stream->name + " is already being captured");
  stream->captured.capture = open_captures.emplace_back(new Capture{mode, {stream}});
}

cudaGraph_t end(Stream &stream) {
  auto [capture, tails] = stream.captured;
  if (!capture) misuse(cudaErrorIllegalState, stream.name + " is not being captured");
  if (capture->members[0].get() != &stream) {
    capture->fail(cudaErrorStreamCaptureUnmatched, "the capture began on " + capture->members[0]->name);
  }
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id()) {
    capture->fail(cudaErrorStreamCaptureWrongThread, "the capture began on another thread");
  }
  Label unjoined = find_unjoined(*capture, tails);
  close(capture, !capture->invalidated && !unjoined);
  if (capture->invalidated) refuse(cudaErrorStreamCaptureInvalidated);
  if (unjoined) misuse(cudaErrorStreamCaptureUnjoined, *unjoined + " was not joined to " + stream.name);
  return capture->handle;
}

void add_node(Stream &stream, Work work) {
  move_past(stream, capture_of(stream).graph->add_node(std::move(work), "from " + stream.name, stream.captured.tails));
}

void add_event_node(Stream &stream, std::shared_ptr<Event> event, Work::Kind kind) {
  if (!stream.captured.capture) misuse(cudaErrorIllegalState, "an external event is only for a stream that is being captured");
  move_past(stream, capture_of(stream).graph->add_event_node(kind, event, "from " + stream.name, stream.captured.tails));
}

void update_dependencies(Stream &stream, const cudaGraphNode_t *nodes, size_t count, bool replaces) {
  Capture &capture = capture_of(stream);
  std::vector<size_t> found = capture.graph->find(nodes, count);
  if (replaces) {
    for (size_t tail : std::exchange(stream.captured.tails, {})) {
      if (!std::ranges::count(found, tail)) capture.cut_off.push_back(tail);
    }
  }
  add_tails(stream, found);
}

Capture *making(const Graph &graph) {
  auto found = std::ranges::find(open_captures, &graph, [](const auto &capture) { return capture->graph.get(); });
  return found == open_captures.end() ? nullptr : found->get();
}

void join(const StreamPtr &stream, const CapturePoint &point) {
  auto &capture = stream->captured.capture;
  if (point.capture->members.empty()) misuse(cudaErrorInvalidValue, "the event was recorded in a capture that has ended");
  if (point.capture->invalidated) refuse(cudaErrorStreamCaptureInvalidated);
  if (stream->is_legacy) point.capture->fail(cudaErrorStreamCaptureImplicit, "the legacy stream cannot join a capture");
  if (capture && capture != point.capture) {
    point.capture->invalidated = true;
    capture->fail(cudaErrorStreamCaptureMerge, stream->name + " would merge two captures");
  }
  if (!capture) {
    capture = point.capture;
    capture->members.push_back(stream);
  }
  add_tails(*stream, point.tails);
}

void abandon(Stream &stream) {
  if (stream.captured.capture && stream.captured.capture->members[0].get() == &stream) close(stream.captured.capture, false);
}

cudaStreamCaptureMode exchange_thread_mode(cudaStreamCaptureMode mode) { return std::exchange(thread_mode, mode); }

void forbid_on(Stream &stream) {
  if (!stream.captured.capture) return;
  stream.captured.capture->fail(cudaErrorStreamCaptureUnsupported, "not allowed while " + stream.name + " is captured");
}

void forbid_unsafe_call() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return;
  for (const auto &capture : open_captures) {
    bool is_own = capture->thread == std::this_thread::get_id();
    bool is_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_global || (is_own && capture->mode != cudaStreamCaptureModeRelaxed)) {
      capture->fail(cudaErrorStreamCaptureUnsupported, "not allowed during a capture that is not in relaxed mode");
    }
  }
}

}  // namespace capture
}  // namespace vgpu
