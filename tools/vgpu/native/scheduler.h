// The device thread. It runs queued operations a step at a time, picking at random among those that may run.
//
// One lock guards all CUDA state. A call holds it except while it waits, and the device thread holds it for a step.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "clock.h"

namespace vgpu {

enum class Progress {
  kDone,
  kWorking,
  kSpinning,  // Polling memory, which may never change.
  kParked,    // Waiting for the dependencies that it has just added, or, with none, for ever.
  kAway,      // Running on another thread, which will resume it.
};

struct Operation;
using OperationPtr = std::shared_ptr<Operation>;
using Step = std::function<Progress(const OperationPtr &)>;
using Label = std::shared_ptr<const std::string>;

struct Operation {
  Step step;    // Empty for a marker, which only passes order on.
  Label label;  // Its name in reports. Only operations with one may touch memory.
  Clock clock;  // Grows as dependencies finish, so it also carries what their kernels acquired.
  Stamp stamp;
  int unfinished_dependencies = 0;
  std::vector<OperationPtr> dependents;
  bool started = false, done = false, awaited = false;
  std::chrono::steady_clock::time_point finish_time;  // Markers only.
};

namespace scheduler {

struct Locked {
  Locked();
  ~Locked();
};

// Whether this process was forked from one that had begun to use CUDA, and so cannot use it.
bool is_forked();

// What the host has synchronised with. All its threads count as one.
const Clock &host_clock();

void add_dependency(const OperationPtr &operation, const OperationPtr &earlier);
void submit(const OperationPtr &operation);
void resume(const OperationPtr &operation);

// Start a new tick within a running operation, so that its later accesses can be told from those it has published.
void tick(Operation &operation);

// Order the host after the operation: if it is done, once it is done, or unless the devices stall first.
bool query(const OperationPtr &operation);
void wait(const OperationPtr &operation);
void wait_unless_stalled(const OperationPtr &operation);

// Wait until the devices have done all they can. This orders nothing.
void settle();

}  // namespace scheduler
}  // namespace vgpu
