// Stream capture, with the rules of the CUDA Programming Guide's "Creating a Graph Using Stream Capture".
#pragma once

#include <thread>

#include "graph.h"
#include "handles.h"

namespace vgpu {

inline auto &graph_handles = *new Handles<cudaGraph_t, Graph>("graph");

struct Capture {
  // Report a misuse, which also invalidates the capture.
  [[noreturn]] void fail(cudaError_t code, const std::string &problem);

  cudaStreamCaptureMode mode;
  std::vector<StreamPtr> members;  // The first one began it. Empty once it has ended.
  std::thread::id thread = std::this_thread::get_id();
  // Null once it has ended: events remember the capture, and must not keep the graph alive.
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  cudaGraph_t handle = graph_handles.add(graph);
  std::vector<size_t> captured = {};  // The nodes that streams made, which must be joined in the end.
  std::vector<size_t> cut_off = {};   // Nodes that the application took off the way to the end. They count as joined.
  bool invalidated = false;
};

namespace capture {

void begin(const StreamPtr &stream, cudaStreamCaptureMode mode);
cudaGraph_t end(Stream &stream);
void add_node(Stream &stream, Work work);
void add_event_node(Stream &stream, std::shared_ptr<Event> event, Work::Kind kind);

// Add to the nodes that the stream's next node will depend on, or replace them.
void update_dependencies(Stream &stream, const cudaGraphNode_t *nodes, size_t count, bool replaces);

// The capture that is still making this graph, or null.
Capture *making(const Graph &graph);

// Make the stream wait for a captured event, which draws it into the capture.
void join(const StreamPtr &stream, const CapturePoint &point);

// The stream is being destroyed.
void abandon(Stream &stream);

// Set which captures forbid this thread's unsafe calls, and return the setting before.
cudaStreamCaptureMode exchange_thread_mode(cudaStreamCaptureMode mode);

// Fail the present call if the stream is being captured, or if a capture's mode forbids "potentially unsafe" calls.
void forbid_on(Stream &stream);
void forbid_unsafe_call();

}  // namespace capture
}  // namespace vgpu
