#include "graph.h"

#include <set>

#include "facts.h"
#include "failure.h"
#include "traffic.h"

namespace vgpu {

size_t Graph::add_node(Work work, const std::string &origin, const std::vector<size_t> &dependencies) {
  std::vector<GraphEdge> edges;
  for (size_t from : dependencies) {
    if (std::ranges::count(dependencies, from) > 1) misuse(cudaErrorInvalidValue, "a dependency is given twice");
    edges.push_back({from, work.is_dependent && nodes[from].work.kind == Work::kKernel});
  }
  auto label = std::make_shared<std::string>(concat(work.name, " (graph node ", nodes.size(), ", ", origin, ")"));
  nodes.push_back({std::move(work), label, std::move(edges)});
  return nodes.size() - 1;
}

size_t Graph::add_event_node(Work::Kind kind, std::shared_ptr<Event> event, const std::string &origin,
                             const std::vector<size_t> &dependencies) {
  auto step = [](const OperationPtr &operation) {
    operation->clock.time += traffic::kEventNodeLatency;
    return Progress::kDone;
  };
  size_t node = add_node({"an event node", step, kind}, origin, dependencies);
  nodes[node].event = std::move(event);
  return node;
}

void Graph::add_edge(size_t from, size_t to) {
  if (from == to) misuse(cudaErrorInvalidValue, *nodes[to].label + " would depend on itself");
  if (std::ranges::count(nodes[to].dependencies, from, &GraphEdge::from)) {
    misuse(cudaErrorInvalidValue, *nodes[to].label + " already depends on " + *nodes[from].label);
  }
  nodes[to].dependencies.push_back({from});
}

cudaGraphNode_t Graph::handle_of(size_t node) const { return cudaGraphNode_t(id << 32 | node); }

std::vector<size_t> Graph::find(const cudaGraphNode_t *handles, size_t count) const {
  if (count && !handles) misuse(cudaErrorInvalidValue, "a null pointer for the nodes");
  std::vector<size_t> found;
  for (size_t i = 0; i < count; ++i) {
    size_t node = uint32_t(uintptr_t(handles[i]));
    if (node >= nodes.size() || handles[i] != handle_of(node)) misuse(cudaErrorInvalidValue, "not a node of this graph");
    found.push_back(node);
  }
  return found;
}

Graph Graph::sorted() const {
  std::vector<std::vector<size_t>> dependents(nodes.size());
  std::vector<size_t> missing(nodes.size()), place(nodes.size());
  std::set<size_t> ready;
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (GraphEdge edge : nodes[node].dependencies) dependents[edge.from].push_back(node), ++missing[node];
    if (!missing[node]) ready.insert(node);
  }
  Graph copy{id, {}, user_objects};
  while (!ready.empty()) {
    size_t node = ready.extract(ready.begin()).value();
    place[node] = copy.nodes.size();
    for (GraphEdge &edge : copy.nodes.emplace_back(nodes[node]).dependencies) edge.from = place[edge.from];
    for (size_t later : dependents[node]) {
      if (--missing[later] == 0) ready.insert(later);
    }
  }
  if (copy.nodes.size() < nodes.size()) misuse(cudaErrorInvalidValue, "the graph has a cycle");
  return copy;
}

}  // namespace vgpu
