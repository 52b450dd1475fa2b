// Runs a group's collectives one at a time, in the order in which they were made.
//
// Any thread may take the turn. The application's does for a blocking call, and for one that it waits for before a worker has
// begun it. A worker gives the turn up before it runs a future's callbacks, so those may make calls and wait for them.
//
// On one rank a callback's call may come before the script's next call, and on another after it. Calls of one size would then be
// paired wrongly with no error. So one that has been overtaken says whose callback made it, and the ranks compare that too.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "work.h"

namespace topocomm {

class WorkQueue;

// A call of the script, with all the calls that its callbacks make.
struct Chain {
    uint64_t number;
    bool is_overtaken = false;
};

// What the queue needs to know of any call.
struct Turn {
    double seconds;
    std::shared_ptr<Chain> chain;
    uint64_t overtaken_chain = 0;
};

class QueuedWork : public Work {
   public:
    using Work::Work;
    bool wait(std::chrono::milliseconds timeout) override;
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

    std::function<void()> task;
    std::shared_ptr<WorkQueue> queue; // It guards the rest.
    Turn turn;
    bool is_watched = false, has_left_queue = false;
};

class WorkQueue : public std::enable_shared_from_this<WorkQueue> {
   public:
    explicit WorkQueue(std::shared_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {}

    // Runs a blocking call in this thread. False, with nothing done, if others are ahead of it.
    template <typename Task>
    bool run_now(double seconds, const Task &task) {
        std::unique_lock lock(mutex_);
        if (!waiting_.empty() || !may_take_turn()) return false;
        Turn turn{seconds};
        enter(turn);
        if (const std::exception_ptr error = run(lock, turn, true, task)) std::rethrow_exception(error);
        return true;
    }

    void push(const c10::intrusive_ptr<QueuedWork> &work) {
        work->queue = shared_from_this();
        std::unique_lock lock(mutex_);
        TORCH_CHECK(!is_closed_, "topocomm: The process group has been destroyed.");
        enter(work->turn);
        if (!work->turn.chain) work->turn.chain = std::make_shared<Chain>(Chain{entered_});
        waiting_.push_back(work);
        if (!has_turn_) call_worker(lock);
    }

    // For a call whose future has been given out.
    void watch(QueuedWork &work) {
        std::lock_guard lock(mutex_);
        if (!work.has_left_queue && !std::exchange(work.is_watched, true)) watched_.push_back(&work);
    }

    // Counts the waiter, unless it has run the call itself.
    bool run_or_begin_waiting(QueuedWork &work, bool may_run) {
        std::unique_lock lock(mutex_);
        if (may_run && !waiting_.empty() && waiting_.front().get() == &work && may_take_turn()) return run_first(lock, true), true;
        add_waiters(1);
        return false;
    }

    void stop_waiting() {
        std::lock_guard lock(mutex_);
        add_waiters(-1);
    }

    // Waits for the queued calls and their callbacks. False if some are left when the queue has stood still for so long.
    bool drain(double seconds) {
        std::unique_lock lock(mutex_);
        const auto is_drained = [&] { return waiting_.empty() && running_ <= is_in_callback(); };
        for (uint64_t seen = begun_ - 1; !is_drained() && std::exchange(seen, begun_) != begun_;)
            changed_.wait_for(lock, Seconds(seconds), is_drained);
        return is_drained();
    }

    // Takes no more calls. False, with nothing done, if one is still running after so long.
    bool close(double seconds) {
        std::unique_lock lock(mutex_);
        is_closed_ = changed_.wait_for(lock, Seconds(seconds), [&] { return waiting_.empty() && !has_turn_; });
        has_work_.notify_all();
        return is_closed_;
    }

   private:
    // Callbacks that wait keep their threads.
    static constexpr int MOST_WORKERS = 16;

    // Across machines a call runs Python, and the application's thread would run signal handlers in it.
    bool may_take_turn() const { return !has_turn_ && !is_closed_ && communicator_->is_one_machine; }

    bool is_in_callback() const { return current_ && current_->queue.get() == this; }

    void enter(Turn &turn) {
        entered_++;
        if (is_in_callback()) turn.chain = current_->turn.chain, turn.overtaken_chain = turn.chain->is_overtaken * turn.chain->number;
        if (!watched_.empty())
            std::erase_if(watched_, [&](QueuedWork *each) {
                return each->turn.chain != turn.chain && each->has_callbacks() && (each->turn.chain->is_overtaken = true);
            });
    }

    void add_waiters(int count) {
        if (!is_closed_) communicator_->add_waiters(count);
    }

    void call_worker(std::unique_lock<std::mutex> &lock) {
        if (!idle_workers_ && workers_ < MOST_WORKERS)
            std::thread(&WorkQueue::work, shared_from_this()).detach(), workers_++, idle_workers_++;
        lock.unlock();
        has_work_.notify_one();
    }

    void work() {
        pthread_setname_np(pthread_self(), "topocomm");
        std::unique_lock lock(mutex_);
        while (has_work_.wait(lock, [&] { return is_closed_ || (!has_turn_ && !waiting_.empty()); }), !is_closed_) {
            idle_workers_--;
            run_first(lock, false);
            idle_workers_++;
        }
    }

    void run_first(std::unique_lock<std::mutex> &lock, bool is_application) {
        c10::intrusive_ptr<QueuedWork> work = std::move(waiting_.front());
        waiting_.pop_front();
        running_++;
        const QueuedWork *outer = std::exchange(current_, work.get());
        work->end(run(lock, work->turn, is_application, work->task));
        lock.lock();
        if (work->has_left_queue = true; work->is_watched) std::erase(watched_, work.get());
        lock.unlock();
        // Outside the lock, as letting go of a tensor may need the GIL.
        work->task = nullptr, current_ = outer, work.reset();
        lock.lock();
        running_--;
        changed_.notify_all();
    }

    // It returns without the lock.
    template <typename Task>
    std::exception_ptr run(std::unique_lock<std::mutex> &lock, const Turn &turn, bool is_application, const Task &task) {
        std::exception_ptr error;
        has_turn_ = true, begun_++;
        lock.unlock();
        try {
            communicator_->begin_turn(turn.seconds, is_application, turn.overtaken_chain);
            task();
        } catch (...) {
            error = std::current_exception();
        }
        lock.lock();
        has_turn_ = false;
        changed_.notify_all();
        waiting_.empty() ? lock.unlock() : call_worker(lock);
        return error;
    }

    static inline thread_local const QueuedWork *current_ = nullptr;

    const std::shared_ptr<Communicator> communicator_;
    std::mutex mutex_;
    std::condition_variable has_work_, changed_;
    std::deque<c10::intrusive_ptr<QueuedWork>> waiting_;
    bool has_turn_ = false, is_closed_ = false;
    int workers_ = 0, idle_workers_ = 0, running_ = 0;
    std::vector<QueuedWork *> watched_;
    uint64_t entered_ = 0, begun_ = 0;
};

inline c10::intrusive_ptr<c10::ivalue::Future> QueuedWork::getFuture() {
    queue->watch(*this);
    return Work::getFuture();
}

inline bool QueuedWork::wait(std::chrono::milliseconds timeout) {
    WithoutGil released;
    if (isCompleted() || queue->run_or_begin_waiting(*this, timeout == kNoTimeout)) return Work::wait(timeout);
    const auto stop = c10::make_scope_exit([&] { queue->stop_waiting(); });
    return Work::wait(timeout);
}

} // namespace topocomm
