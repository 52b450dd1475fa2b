// Entry points for graphs, and for the user objects that they keep alive.
#include <climits>

#include "api/call.h"
#include "capture.h"
#include "replay.h"

using namespace vgpu;

namespace {

// A user object's handle holds for as long as anything has a reference to it.
struct References {
  std::weak_ptr<UserObject> object;
  std::shared_ptr<UserObject> own;  // Null if the application has none.
  uint64_t own_count;
};

auto &exec_handles = *new Handles<cudaGraphExec_t, GraphExec>("executable graph");
auto &object_handles = *new Handles<CUuserObject, References>("user object");

void check_count(unsigned count) {
  if (!count || count > INT_MAX) misuse(cudaErrorInvalidValue, "a bad count of references");
}

void give_up(References &references, unsigned count) {
  if (count > references.own_count) misuse(cudaErrorInvalidValue, "the caller does not own that many references");
  if (!(references.own_count -= count)) references.own = nullptr;
}

CUgraphNode add_event_node(CUgraph handle, const CUgraphNode *dependencies, size_t count, CUevent event, Work::Kind kind) {
  Graph &graph = *graph_handles.at(handle);
  return graph.handle_of(graph.add_event_node(kind, event_handles.at(event), "added directly", graph.find(dependencies, count)));
}

}  // namespace

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *exec, cudaGraph_t graph, unsigned long long) {
  return runtime_call(__func__, [&] { output(exec) = exec_handles.add(std::make_shared<GraphExec>(*graph_handles.at(graph))); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *exec, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(exec, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  return runtime_call(__func__, [&] {
    if (nodes) misuse(cudaErrorNotSupported, "access to the nodes of a graph is not modelled");
    output(count) = graph_handles.at(graph)->nodes.size();
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t exec, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    exec_handles.at(exec);
    capture::forbid_on(*streams::resolve(stream));
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream) {
  return runtime_call(__func__, [&] { exec_handles.at(exec)->launch(*streams::resolve(stream)); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, [&] {
    if (capture::making(*graph_handles.at(graph))) misuse(cudaErrorIllegalState, "the graph is still being captured");
    graph_handles.remove(graph);
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) {
  return runtime_call(__func__, [&] { exec_handles.remove(exec); });
}

CUresult cuGraphAddEventWaitNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count, CUevent event) {
  return driver_call(__func__, [&] { output(node) = add_event_node(graph, dependencies, count, event, Work::kEventWait); });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count, CUevent event) {
  return driver_call(__func__, [&] { output(node) = add_event_node(graph, dependencies, count, event, Work::kEventRecord); });
}

// CUDA 13's header has only the second version, which takes data for the edges, but its driver still exports this.
#undef cuGraphAddDependencies

extern "C" CUresult cuGraphAddDependencies(CUgraph handle, const CUgraphNode *from, const CUgraphNode *to, size_t count) {
  return driver_call(__func__, [&] {
    Graph &graph = *graph_handles.at(handle);
    std::vector<size_t> sources = graph.find(from, count), targets = graph.find(to, count);
    for (size_t i = 0; i < count; ++i) graph.add_edge(sources[i], targets[i]);
  });
}

CUresult cuUserObjectCreate(CUuserObject *handle, void *data, CUhostFn destructor, unsigned count, unsigned flags) {
  return driver_call(__func__, [&] {
    check_count(count);
    if (!destructor) misuse(cudaErrorInvalidValue, "a null pointer for the destructor");
    if (flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) misuse(cudaErrorInvalidValue, "the flag must be NO_DESTRUCTOR_SYNC");
    CUuserObject &result = output(handle);
    auto object = std::make_shared<UserObject>(destructor, data);
    result = object_handles.add(std::make_shared<References>(object, object, count));
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return driver_call(__func__, [&] {
    check_count(count);
    give_up(*object_handles.at(handle), count);
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count, unsigned flags) {
  return driver_call(__func__, [&] {
    check_count(count);
    if (flags & ~CU_GRAPH_USER_OBJECT_MOVE) misuse(cudaErrorInvalidValue, "unknown flags");
    auto &held = graph_handles.at(graph)->user_objects;
    References &references = *object_handles.at(handle);
    auto object = references.object.lock();
    if (!object) misuse(cudaErrorInvalidValue, "the user object was destroyed");
    if (flags) give_up(references, count);
    held.push_back(object);
  });
}
