#include "replay.h"

#include <map>
#include <utility>

#include "capture.h"

namespace vgpu {
namespace {

// By the number of each event node: the marker that it waits for, or that it is.
using Markers = std::map<size_t, OperationPtr>;

Markers resolve_events(const Graph &graph) {
  Markers markers;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const GraphNode &node = graph.nodes[index];
    if (node.work.kind == Work::kEventRecord) node.event->recorded = std::make_shared<Operation>(), node.event->captured = {};
    if (node.event && node.event->recorded) markers[index] = node.event->recorded;
  }
  return markers;
}

void follow_edges(const OperationPtr &operation, const GraphNode &node, const std::vector<OperationPtr> &operations) {
  std::vector<OperationPtr> overtaken;
  for (GraphEdge edge : node.dependencies) {
    const OperationPtr &earlier = operations[edge.from];
    bool may_overtake = edge.is_programmatic && earlier->trigger;
    scheduler::add_dependency(operation, may_overtake ? earlier->trigger : earlier);
    if (may_overtake) overtaken.push_back(earlier);
  }
  if (!overtaken.empty()) operation->prerequisite = scheduler::marker_after(overtaken);
}

// Make an operation of each node, and make the launch depend on them all.
void expand(const Graph &graph, const Markers &markers, const OperationPtr &launch) {
  std::vector<OperationPtr> operations;
  operations.reserve(graph.nodes.size());
  for (const GraphNode &node : graph.nodes) {
    auto marker = markers.find(operations.size());
    auto operation = node.work.kind == Work::kEventRecord ? marker->second : std::make_shared<Operation>();
    operation->step = node.work.step;
    operation->label = node.label;
    if (node.dependencies.empty()) operation->clock = launch->clock;
    if (node.work.kind == Work::kEventWait && marker != markers.end()) scheduler::add_dependency(operation, marker->second);
    if (node.work.kind == Work::kKernel && node.work.step) operation->trigger = std::make_shared<Operation>();
    follow_edges(operation, node, operations);
    // The graph is in its work queue until the last of its work has started.
    if (node.work.step) scheduler::add_start_dependency(launch->dispatch, *operation);
    operations.push_back(std::move(operation));
  }
  std::vector<OperationPtr> roots;
  for (const OperationPtr &operation : operations) {
    if (!operation->unfinished_dependencies) roots.push_back(operation);
    scheduler::add_dependency(launch, operation);
  }
  for (const OperationPtr &root : roots) scheduler::submit(root);
}

}  // namespace

void GraphExec::launch(Stream &stream) {
  capture::forbid_on(stream);
  auto operation = std::make_shared<Operation>();
  // Expanding only when its turn comes keeps a long queue of launches small.
  operation->step = [graph = graph, markers = resolve_events(*graph), expanded = false](const OperationPtr &self) mutable {
    if (!graph->nodes.empty() && !std::exchange(expanded, true)) {
      expand(*graph, markers, self);
      return Progress::kParked;
    }
    for (const auto &object : graph->user_objects) object->launches.join_order(self->clock);
    return Progress::kDone;
  };
  scheduler::add_dependency(operation, last_launch);  // CUDA never overlaps two launches of one executable graph.
  streams::append(stream, operation);
  last_launch = operation;
}

}  // namespace vgpu
