#include "scheduler.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <utility>

#include "deadlock.h"
#include "facts.h"
#include "traffic.h"

namespace vgpu::scheduler {
namespace {

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock;

constexpr Time::duration kShortestNap = 20us, kLongestNap = 4ms;
constexpr int kNapPerPoll = 50;        // How much longer idle kernels sleep than they run.
constexpr size_t kIdleStepsEach = 4;   // A polling loop takes a few steps to come round.
constexpr auto kHostHeadStart = 20ms;  // In virtual time the host is infinitely fast, so the devices let it finish.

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
  std::optional<std::mt19937_64> generator;
  Time::time_point last_progress, poll_until, held_until;
  size_t idle_steps = 0;
  std::atomic<int> threads = 0;  // The application's that have called CUDA.
  int blocked_threads = 0, away = 0;
  bool in_use = false, forked = false, thread_started = false, has_hung = false;
};
State &state = *new State;

const int scheduler_fork_handler = pthread_atfork(nullptr, nullptr, [] { state.forked = state.in_use; });

template <class Count>
struct Counted {
  explicit Counted(Count &count) : count(count) { ++count; }
  ~Counted() { --count; }
  Count &count;
};

void note_progress() {
  state.last_progress = Time::now();
  state.idle_steps = 0;
  deadlock::note_progress();
}

void inherit(Operation &operation, const Operation &earlier) {
  if (!earlier.orders) return;
  operation.clock.join(earlier.clock);
  // Continuing a predecessor's timeline keeps clocks short.
  if (!operation.started) operation.stamp.timeline = earlier.stamp.timeline;
}

void finish(Operation &operation);

void note_start(Operation &operation) {
  OperationPtr marker = std::move(operation.dispatch);
  if (marker && --marker->unfinished_dependencies == 0) finish(*marker);
}

void finish(Operation &operation) {
  note_start(operation);
  if (operation.label && operation.started) operation.return_timeline();
  if (!operation.step) operation.finish_time = Time::now();
  operation.step = nullptr;
  operation.done = true;
  for (auto &dependent : std::exchange(operation.dependents, {})) {
    inherit(*dependent, operation);
    if (--dependent->unfinished_dependencies == 0) state.runnable.push_back(std::move(dependent));
  }
  if (operation.awaited) state.host_may_continue.notify_all();
}

OperationPtr take_next() {
  auto &runnable = state.runnable;
  if (!traffic::is_timed()) std::swap(runnable[random() % runnable.size()], runnable.back());
  // Going by virtual time gives a contested link to the same transfer in every run.
  auto urgency = [](const OperationPtr &operation) { return std::pair(operation->idle_steps, operation->clock.time); };
  auto chosen = traffic::is_timed() ? std::ranges::min_element(runnable, {}, urgency) : runnable.end() - 1;
  OperationPtr operation = std::move(*chosen);
  runnable.erase(chosen);
  return operation;
}

void step_one() {
  OperationPtr operation = take_next();
  if (!std::exchange(operation->started, true) && operation->label) operation->borrow_timeline();
  Progress progress = operation->step ? operation->step(operation) : Progress::kDone;
  note_start(*operation);
  if (progress == Progress::kSpinning) {
    ++operation->idle_steps, ++state.idle_steps;
  } else {
    for (size_t i = 0; traffic::is_timed() && i < state.runnable.size(); ++i) state.runnable[i]->idle_steps = 0;
    operation->idle_steps = 0;
    note_progress();
  }
  if (progress == Progress::kDone) finish(*operation);
  else if (progress == Progress::kAway) ++state.away;
  else if (progress == Progress::kHung) state.has_hung = true;
  else if (progress != Progress::kParked) state.runnable.push_back(std::move(operation));
}

deadlock::Hosts host_state() {
  if (!state.blocked_threads || state.away || state.has_hung) return deadlock::Hosts::kFree;
  return state.blocked_threads < state.threads ? deadlock::Hosts::kSomeBlocked : deadlock::Hosts::kAllBlocked;
}

// Everything only polls. Sleep, and the longer the older that news is.
void nap() {
  if (deadlock::examine(state.runnable, host_state())) {
    for (const OperationPtr &operation : state.runnable) operation->is_doomed = true;
    return note_progress();
  }
  auto length = std::clamp((Time::now() - state.last_progress) / 8, kShortestNap, kLongestNap);
  state.work_arrived.wait_for(state.mutex, length);
  state.idle_steps = 0;
  state.poll_until = Time::now() + length / kNapPerPoll;
}

[[noreturn]] void run_devices() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are the application's.
  state.mutex.lock();
  while (true) {
    if (state.runnable.empty()) {
      state.host_may_continue.notify_all();
      state.work_arrived.wait(state.mutex, [] { return !state.runnable.empty(); });
    } else if (traffic::is_timed() && !state.blocked_threads && Time::now() < state.held_until) {
      state.work_arrived.wait_until(state.mutex, Time::time_point(state.held_until));
    } else if (state.idle_steps > kIdleStepsEach * state.runnable.size() && Time::now() > state.poll_until) {
      nap();
    } else {
      step_one();
      state.mutex.let_others_in();
    }
  }
}

void end_head_start() {
  if (std::exchange(state.held_until, {}) != Time::time_point()) state.work_arrived.notify_one();
}

// Stalled devices are those that can do nothing, or have only polled for `limit`.
void wait_until_stalled_or(const bool &condition, Time::duration limit) {
  end_head_start();
  while (!condition && (state.away || !state.runnable.empty())) {
    auto is_idle = [](const OperationPtr &operation) { return operation->idle_steps > 0; };
    bool is_overdue = Time::now() > state.last_progress + limit;
    if (is_overdue && std::ranges::all_of(state.runnable, is_idle)) return;
    state.host_may_continue.wait_for(state.mutex, 20ms);
  }
}

// Work that is still queued when the program ends is checked too.
void settle_at_exit() {
  if (is_forked()) return;
  std::lock_guard held(state.mutex);
  settle();
}

void make_runnable(const OperationPtr &operation) {
  if (!std::exchange(state.thread_started, true)) {
    std::thread(run_devices).detach();
    std::atexit(settle_at_exit);
  }
  state.runnable.push_back(operation);
  note_progress();
  state.work_arrived.notify_one();
}

}  // namespace

Locked::Locked() {
  thread_local Counted this_thread(state.threads);
  state.mutex.lock();
  state.in_use = true;
}
Locked::~Locked() { state.mutex.unlock(); }

bool is_forked() { return state.forked; }

uint64_t random() {
  if (!state.generator) reseed(facts::number("seed"));
  return (*state.generator)();
}

void reseed(uint64_t seed) { state.generator.emplace(seed); }

void follow_host(Operation &operation) {
  hosts::inform(operation.clock);
  if (traffic::is_timed()) state.held_until = Time::now() + kHostHeadStart;
}

void add_dependency(const OperationPtr &operation, const OperationPtr &earlier) {
  if (!earlier) return;
  if (earlier->done) return inherit(*operation, *earlier);
  earlier->dependents.push_back(operation);
  ++operation->unfinished_dependencies;
}

void add_start_dependency(const OperationPtr &marker, Operation &operation) {
  operation.dispatch = marker;
  ++marker->unfinished_dependencies;
}

void submit(const OperationPtr &operation) {
  if (operation->unfinished_dependencies) return;
  if (operation->step) make_runnable(operation);
  else finish(*operation);  // On an idle stream an event is complete at once.
}

OperationPtr marker_after(const std::vector<OperationPtr> &earlier) {
  auto marker = std::make_shared<Operation>();
  for (const OperationPtr &operation : earlier) add_dependency(marker, operation);
  submit(marker);
  return marker;
}

void resume(const OperationPtr &operation) {
  --state.away;
  make_runnable(operation);
}

bool query(const OperationPtr &operation) {
  if (operation->done) hosts::learn(operation->clock);
  else end_head_start();
  return operation->done;
}

void wait(const OperationPtr &operation) {
  operation->awaited = true;
  Counted blocked(state.blocked_threads);
  state.host_may_continue.wait(state.mutex, [&] { return query(operation); });
}

bool wait_unless_stalled(const OperationPtr &operation) {
  operation->awaited = true;
  Counted blocked(state.blocked_threads);
  wait_until_stalled_or(operation->done, deadlock::patience() * 3 / 2);  // Long enough for a deadlock to be reported.
  return query(operation);
}

void wait_without_order(const OperationPtr &operation) {
  operation->awaited = true;
  Counted blocked(state.blocked_threads);
  while (!operation->done) {
    end_head_start();
    // The device thread examines only what spins, and a host function that never returns does not.
    if (state.runnable.empty() && !state.has_hung) deadlock::examine({}, deadlock::Hosts::kFree);
    state.host_may_continue.wait_for(state.mutex, 20ms);
  }
}

void settle() { wait_until_stalled_or(false, deadlock::patience() / 2); }

void sleep_unlocked(std::chrono::microseconds duration) {
  end_head_start();
  state.host_may_continue.wait_for(state.mutex, duration);
}

}  // namespace vgpu::scheduler
