// Graphs, and changing their shape.
#pragma once

#include "streams.h"
#include "user_object.h"

namespace vgpu {

struct GraphEdge {
  size_t from;
  bool is_programmatic = false;  // It leads from a kernel to a dependent launch.
};

struct GraphNode {
  Work work;
  Label label;
  std::vector<GraphEdge> dependencies;
  // An event node waits for the event, or records it, as a call at the time of the launch would.
  std::shared_ptr<Event> event = nullptr;
};

inline uint64_t last_graph_id = 0;

// Nodes are known by their numbers, which count them in the order in which they were made.
struct Graph {
  // `origin` says in reports where the node came from.
  size_t add_node(Work work, const std::string &origin, const std::vector<size_t> &dependencies);
  size_t add_event_node(Work::Kind kind, std::shared_ptr<Event> event, const std::string &origin,
                        const std::vector<size_t> &dependencies);
  void add_edge(size_t from, size_t to);

  cudaGraphNode_t handle_of(size_t node) const;
  std::vector<size_t> find(const cudaGraphNode_t *handles, size_t count) const;

  // A copy in which each node comes after its dependencies.
  Graph sorted() const;

  uint64_t id = ++last_graph_id;
  std::vector<GraphNode> nodes;
  std::vector<std::shared_ptr<UserObject>> user_objects;
};

}  // namespace vgpu
