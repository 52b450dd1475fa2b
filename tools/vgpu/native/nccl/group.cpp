#include "nccl/group.h"

#include <thread>
#include <utility>

#include "failure.h"
#include "journal.h"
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
  std::vector<std::function<void()>> jobs;
  std::vector<CommunicatorPtr> communicators;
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

// The thread has the lock, as an entry point does, and reports what the caller cannot be told.
void in_background(std::function<void()> work, std::function<void(ncclResult_t)> then) {
  std::thread([work = std::move(work), then = std::move(then)]() mutable {
    scheduler::Locked locked;
    Error outcome{ncclSuccess, ""};
    try {
      work();
    } catch (const Error &error) {
      outcome = error;
    } catch (const Failure &failure) {
      outcome = {ncclUnhandledCudaError, failure.problem};
    }
    if (!outcome.problem.empty()) journal::report("ncclGroupEnd: " + outcome.problem);
    then(outcome.code);
    work = nullptr, then = nullptr;
  }).detach();
}

void run_jobs(const std::vector<std::function<void()>> &jobs) {
  if (jobs.size() == 1) return jobs[0]();
  size_t running = jobs.size();
  ncclResult_t error = ncclSuccess;
  for (const auto &job : jobs) in_background(job, [&](ncclResult_t code) { --running, error = error ? error : code; });
  while (running) scheduler::sleep_unlocked(std::chrono::milliseconds(1));
  if (error) throw Error{error, ""};
}

void carry_out(const Group &group) {
  static uint64_t count = 0;
  run_jobs(group.jobs);
  for (uint64_t number = ++count; const Batch &batch : group.batches) launch(batch, number);
}

// Opens a group for the communicator's call.
Group &start_with(const CommunicatorPtr &communicator) {
  auto &communicators = open_group().communicators;
  if (!communicators.empty() && communicators[0]->blocks != communicator->blocks) {
    throw Error{ncclInvalidArgument, "a group has communicators that block, and others that do not"};
  }
  communicators.push_back(communicator);
  start();
  return open_group();
}

}  // namespace

void start() { ++open_group().depth; }

void end() {
  if (!open_group().depth) throw Error{ncclInvalidUsage, "no group is open"};
  if (--open_group().depth) return;
  Group group = std::exchange(open_group(), {});
  if (group.error != ncclSuccess) throw Error{group.error, ""};
  if (group.communicators.empty() || group.communicators[0]->blocks) return carry_out(group);
  for (const CommunicatorPtr &each : group.communicators) each->is_busy = true;
  in_background([group] { carry_out(group); }, [communicators = group.communicators](ncclResult_t code) {
    for (const CommunicatorPtr &each : communicators) each->is_busy = false, each->state = code;
  });
  throw Error{ncclInProgress, ""};
}

void add(const CommunicatorPtr &communicator, const Call &call, const StreamPtr &stream) {
  auto &batches = start_with(communicator).batches;
  auto found = std::ranges::find(batches, communicator, &Batch::communicator);
  Batch &batch = found == batches.end() ? batches.emplace_back(communicator) : *found;
  batch.calls.push_back(call);
  if (!std::ranges::count(batch.streams, stream)) batch.streams.push_back(stream);
  end();
}

void add_job(const CommunicatorPtr &communicator, std::function<void()> job) {
  start_with(communicator).jobs.push_back(std::move(job));
  end();
}

void spoil(ncclResult_t code) {
  if (open_group().depth) open_group().error = code;
}

}  // namespace vgpu::nccl::group
