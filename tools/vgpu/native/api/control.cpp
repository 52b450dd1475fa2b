// The entry points that are not NVIDIA's: those for inprocess.py, and the one that the generated stubs call.
#include "allocations.h"
#include "capture.h"
#include "devices.h"
#include "facts.h"
#include "journal.h"
#include "kernel/grid.h"
#include "scheduler.h"

using namespace vgpu;

namespace {

void settle_if_possible() {
  if (scheduler::is_forked()) return;
  scheduler::Locked locked;
  scheduler::settle();
}

const char *keep_for_caller(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

extern "C" {

void vgpu_attach(const char *folder) { facts::attach(folder); }

void vgpu_not_modelled(const char *function) { journal::report(concat(function, " is not modelled")); }

const char *vgpu_take_problems() {
  settle_if_possible();
  return keep_for_caller(journal::take_problems());
}

const char *vgpu_settled_counters() {
  settle_if_possible();
  return keep_for_caller(journal::counters_path());
}

void vgpu_reseed(uint64_t seed) {
  if (scheduler::is_forked()) return;
  scheduler::Locked locked;
  scheduler::reseed(seed);
}

int vgpu_take_largest_grid() {
  scheduler::Locked locked;
  return std::exchange(largest_grid, 0);
}

const char *vgpu_launches() {
  if (scheduler::is_forked()) return "";
  scheduler::Locked locked;
  std::string lines;
  for (const auto &[key, count] : launch_counts) {
    lines += concat(key.first->name, "\t", key.second.is_remote, "\t", key.second.is_dependent, "\t", count, "\n");
  }
  return keep_for_caller(lines);
}

// A line for each node: its kind, its name and its dependencies. Null if there is no such graph.
const char *vgpu_nodes_of(cudaGraph_t graph) {
  if (scheduler::is_forked()) return nullptr;
  scheduler::Locked locked;
  std::string lines;
  try {
    for (const GraphNode &node : graph_handles.at(graph)->nodes) {
      lines += concat(node.work.kind, "\t", node.work.name);
      for (GraphEdge edge : node.dependencies) lines += concat("\t", edge.from);
      lines += "\n";
    }
  } catch (const Failure &) {
    return nullptr;
  }
  return keep_for_caller(lines);
}

int64_t vgpu_allocated_bytes(int ordinal) {
  if (scheduler::is_forked()) return -1;
  scheduler::Locked locked;
  return size_t(ordinal) < devices::visible().size() ? allocations::bytes_in_use(devices::gpu_of(ordinal)) : -1;
}

}  // extern "C"
