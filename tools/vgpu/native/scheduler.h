// The device thread. It runs queued operations a step at a time, picking at random among those that may run.
//
// One lock guards all CUDA state. A call holds it except while it waits, and the device thread holds it for a step.
#pragma once

#include <chrono>
#include <functional>

#include "clock.h"

namespace vgpu {

enum class Progress {
  kDone,
  kWorking,
  kSpinning,  // Polling memory, which may never change.
  kParked,    // Waiting for the dependencies that it has just added.
  kHung,      // Stopped for ever by a fault.
  kAway,      // Running on another thread, which will resume it.
};

// Why an operation spins.
struct Spin {
  uint64_t address = 0;      // What it polls, if that is the application's memory.
  bool has_way_out = false;  // The passing of time, or a CPU thread, could end the wait.
  bool lacks_room = false;   // Some of its blocks cannot become resident.
  bool is_faulted = false;   // A fault has hung some of its blocks.
};

struct Operation;
using OperationPtr = std::shared_ptr<Operation>;
using Step = std::function<Progress(const OperationPtr &)>;

// Its clock grows as dependencies finish, so it also carries what their kernels acquired. Only an operation with a
// label may touch memory.
struct Operation : Actor {
  Step step;  // Empty for a marker, which only passes order on.
  int unfinished_dependencies = 0;
  std::vector<OperationPtr> dependents;
  bool started = false, done = false, awaited = false;
  bool orders = true;     // If not, it delays its dependents but passes no clock on to them.
  OperationPtr dispatch;  // A marker that counts this operation among its dependencies, but only until it starts.
  // Markers for dependent launch. A kernel's trigger is done once a dependent kernel may start. The prerequisite of a
  // dependent kernel is done once all that it may overtake has ended.
  OperationPtr trigger, prerequisite;
  bool is_doomed = false;  // It is in a deadlock, and its next step must end it.
  Spin spin;
  uint64_t idle_steps = 0;
  std::chrono::steady_clock::time_point finish_time;  // Markers only.
};

namespace scheduler {

struct Locked {
  Locked();
  ~Locked();
};

// Whether this process was forked from one that had begun to use CUDA, and so cannot use it.
bool is_forked();

// The source of every choice in the schedule.
uint64_t random();
void reseed(uint64_t seed);

// Order an operation that the host is issuing after all that the hosts know of.
void follow_host(Operation &operation);
void add_dependency(const OperationPtr &operation, const OperationPtr &earlier);
// Make the marker wait for the operation to start. The operation must not have been submitted yet.
void add_start_dependency(const OperationPtr &marker, Operation &operation);
void submit(const OperationPtr &operation);
// A submitted marker that is done once these operations are.
OperationPtr marker_after(const std::vector<OperationPtr> &earlier);
void resume(const OperationPtr &operation);

// Order the host after the operation: if it is done, once it is done, or unless the devices stall first.
bool query(const OperationPtr &operation);
void wait(const OperationPtr &operation);
bool wait_unless_stalled(const OperationPtr &operation);

// Block the host until the operation is done. This orders nothing.
void wait_without_order(const OperationPtr &operation);

// Wait until the devices have done all they can. This orders nothing.
void settle();

// Let other threads and the devices run for a moment, in a call that waits for something else.
void sleep_unlocked(std::chrono::microseconds duration);

}  // namespace scheduler
}  // namespace vgpu
