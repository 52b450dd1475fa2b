#include "nccl/group.h"

#include <utility>

#include "nccl/transfer.h"

namespace vgpu::nccl::group {
namespace {

// One communicator's part of a group.
struct Batch {
  CommunicatorPtr communicator;
  std::vector<Call> calls = {};
  std::vector<StreamPtr> streams = {};
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Batch> batches;
  std::vector<CommunicatorPtr> unconnected;
};

Group &open_group() {
  thread_local Group &group = *new Group;
  return group;
}

void order(const StreamPtr &earlier, const StreamPtr &later) {
  if (earlier == later) return;
  Event event{earlier->gpu, cudaEventDisableTiming};
  streams::record(event, *earlier);
  streams::wait_for(later, event);
}

// As in NCCL, a batch runs as one kernel that all its streams meet at, after the communicator's previous one.
void launch(const Batch &batch, uint64_t group) {
  const auto &[communicator, calls, streams] = batch;
  for (const Call &call : calls) communicator->declare(call, group);
  for (const StreamPtr &other : streams) order(other, streams[0]);
  if (!streams[0]->captured.capture) streams::wait_for(streams[0], {communicator->gpu, 0, communicator->last_operation});
  if (OperationPtr queued = streams::enqueue(*streams[0], transfer_work(communicator, calls))) {
    communicator->last_operation = queued;
  }
  for (const StreamPtr &other : streams) order(streams[0], other);
}

}  // namespace

void start() { ++open_group().depth; }

void end() {
  static uint64_t count = 0;
  if (!open_group().depth) throw Error{ncclInvalidUsage, "no group is open"};
  if (--open_group().depth) return;
  Group group = std::exchange(open_group(), {});
  if (group.error != ncclSuccess) throw Error{group.error, ""};
  for (const CommunicatorPtr &communicator : group.unconnected) communicator->connect();
  for (uint64_t number = ++count; const Batch &batch : group.batches) launch(batch, number);
}

void add(const CommunicatorPtr &communicator, const Call &call, const StreamPtr &stream) {
  start();
  auto &batches = open_group().batches;
  auto found = std::ranges::find(batches, communicator, &Batch::communicator);
  Batch &batch = found == batches.end() ? batches.emplace_back(communicator) : *found;
  batch.calls.push_back(call);
  if (!std::ranges::count(batch.streams, stream)) batch.streams.push_back(stream);
  end();
}

void connect(const CommunicatorPtr &communicator) {
  start();
  open_group().unconnected.push_back(communicator);
  end();
}

void spoil(ncclResult_t code) {
  if (open_group().depth) open_group().error = code;
}

}  // namespace vgpu::nccl::group
