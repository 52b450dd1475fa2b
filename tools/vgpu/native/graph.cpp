#include "graph.h"

#include <utility>

#include "capture.h"

namespace vgpu {
namespace {

// Make an operation of each node, and make the launch depend on those that nothing else does.
void expand(const Graph &graph, const OperationPtr &launch) {
  std::vector<OperationPtr> operations;
  operations.reserve(graph.size());
  for (const GraphNode &node : graph) {
    auto operation = std::make_shared<Operation>();
    operation->step = node.step;
    operation->label = node.label;
    if (node.dependencies.empty()) operation->clock = launch->clock;
    for (size_t earlier : node.dependencies) scheduler::add_dependency(operation, operations[earlier]);
    operations.push_back(std::move(operation));
  }
  for (const OperationPtr &operation : operations) {
    if (operation->dependents.empty()) scheduler::add_dependency(launch, operation);
    scheduler::submit(operation);
  }
}

}  // namespace

void GraphExec::launch(Stream &stream) {
  capture::forbid_on(stream);
  auto operation = std::make_shared<Operation>();
  // Expanding only when its turn comes keeps a long queue of launches small.
  operation->step = [graph = graph, expanded = false](const OperationPtr &self) mutable {
    if (graph->empty() || std::exchange(expanded, true)) return Progress::kDone;
    expand(*graph, self);
    return Progress::kParked;
  };
  scheduler::add_dependency(operation, last_launch);  // CUDA never overlaps two launches of one executable graph.
  streams::append(stream, operation);
  last_launch = operation;
}

}  // namespace vgpu
