// Executable graphs, and launching them.
#pragma once

#include "graph.h"

namespace vgpu {

struct GraphExec {
  explicit GraphExec(const Graph &source) : graph(std::make_shared<Graph>(source.sorted())) {}
  void launch(Stream &stream);

  std::shared_ptr<const Graph> graph;
  OperationPtr last_launch = nullptr;
};

}  // namespace vgpu
