#include "scheduler.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "facts.h"

namespace vgpu::scheduler {
namespace {

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock;

constexpr auto kStallTime = 1s;  // Kernels that only poll for this long are taken to be waiting for the host.

// A mutex that the device thread, which always wants it, hands over between steps.
class CourteousMutex {
 public:
  void lock() {
    ++contenders_;
    mutex_.lock();
    --contenders_;
  }
  void unlock() { mutex_.unlock(); }

  void let_others_in() {
    if (!contenders_) return;
    unlock();
    while (contenders_) std::this_thread::yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;
};

struct State {
  CourteousMutex mutex;
  std::condition_variable_any work_arrived, host_may_continue;
  std::vector<OperationPtr> runnable;
  Timelines timelines;
  Clock host;
  uint64_t useful_steps = 0;
  int away = 0;
  bool in_use = false, forked = false, thread_started = false;
};
State &state = *new State;

const int scheduler_fork_handler = pthread_atfork(nullptr, nullptr, [] { state.forked = state.in_use; });

void inherit(Operation &operation, const Operation &earlier) {
  operation.clock.join(earlier.clock);
  // Continuing a predecessor's timeline keeps clocks short.
  if (!operation.started) operation.stamp.timeline = earlier.stamp.timeline;
}

void finish(Operation &operation) {
  if (operation.label) state.timelines.give_back(operation.stamp.timeline);
  if (!operation.step) operation.finish_time = Time::now();
  operation.step = nullptr;
  operation.done = true;
  for (auto &dependent : std::exchange(operation.dependents, {})) {
    inherit(*dependent, operation);
    if (--dependent->unfinished_dependencies == 0) state.runnable.push_back(std::move(dependent));
  }
  if (operation.awaited) state.host_may_continue.notify_all();
}

Progress step_one(size_t index) {
  std::swap(state.runnable[index], state.runnable.back());
  OperationPtr operation = std::move(state.runnable.back());
  state.runnable.pop_back();
  if (!std::exchange(operation->started, true) && operation->label) {
    operation->stamp = state.timelines.borrow(operation->clock, operation->stamp.timeline);
    operation->clock.advance_to(operation->stamp);
  }
  Progress progress = operation->step ? operation->step(operation) : Progress::kDone;
  if (progress == Progress::kDone) finish(*operation);
  else if (progress == Progress::kAway) ++state.away;
  else if (progress != Progress::kParked) state.runnable.push_back(std::move(operation));
  return progress;
}

[[noreturn]] void run_devices() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are the application's.
  std::mt19937_64 random(facts::number("seed"));
  state.mutex.lock();
  while (true) {
    if (state.runnable.empty()) {
      state.host_may_continue.notify_all();
      state.work_arrived.wait(state.mutex, [] { return !state.runnable.empty(); });
    }
    if (step_one(random() % state.runnable.size()) == Progress::kSpinning) std::this_thread::yield();
    else ++state.useful_steps;
    state.mutex.let_others_in();
  }
}

template <class Condition>
void wait_until_stalled_or(Condition condition) {
  auto may_continue = [&] { return (state.runnable.empty() && !state.away) || condition(); };
  uint64_t steps;
  do {
    steps = state.useful_steps;
  } while (!state.host_may_continue.wait_for(state.mutex, kStallTime, may_continue) && steps != state.useful_steps);
}

// Work that is still queued when the program ends is checked too.
void settle_at_exit() {
  if (is_forked()) return;
  Locked locked;
  settle();
}

void make_runnable(const OperationPtr &operation) {
  if (!std::exchange(state.thread_started, true)) {
    std::thread(run_devices).detach();
    std::atexit(settle_at_exit);
  }
  state.runnable.push_back(operation);
  state.work_arrived.notify_one();
}

}  // namespace

Locked::Locked() {
  state.mutex.lock();
  state.in_use = true;
}
Locked::~Locked() { state.mutex.unlock(); }

bool is_forked() { return state.forked; }
const Clock &host_clock() { return state.host; }

void add_dependency(const OperationPtr &operation, const OperationPtr &earlier) {
  if (!earlier) return;
  if (earlier->done) return inherit(*operation, *earlier);
  earlier->dependents.push_back(operation);
  ++operation->unfinished_dependencies;
}

void submit(const OperationPtr &operation) {
  if (operation->unfinished_dependencies) return;
  if (operation->step) make_runnable(operation);
  else finish(*operation);  // On an idle stream an event is complete at once.
}

void resume(const OperationPtr &operation) {
  --state.away;
  make_runnable(operation);
}

void tick(Operation &operation) {
  operation.stamp = state.timelines.tick(operation.stamp.timeline);
  operation.clock.advance_to(operation.stamp);
}

bool query(const OperationPtr &operation) {
  if (operation->done) state.host.join(operation->clock);
  return operation->done;
}

void wait(const OperationPtr &operation) {
  operation->awaited = true;
  state.host_may_continue.wait(state.mutex, [&] { return query(operation); });
}

void wait_unless_stalled(const OperationPtr &operation) {
  operation->awaited = true;
  wait_until_stalled_or([&] { return operation->done; });
  query(operation);
}

void settle() {
  wait_until_stalled_or([] { return false; });
}

}  // namespace vgpu::scheduler
