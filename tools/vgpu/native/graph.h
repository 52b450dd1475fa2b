// Graphs, and launching them.
#pragma once

#include "streams.h"

namespace vgpu {

struct GraphNode {
  Label label;
  Step step;
  std::vector<size_t> dependencies;  // Always earlier nodes.
};
using Graph = std::vector<GraphNode>;

struct GraphExec {
  void launch(Stream &stream);

  std::shared_ptr<const Graph> graph;
  OperationPtr last_launch = nullptr;
};

}  // namespace vgpu
