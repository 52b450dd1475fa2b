// Runs a group's collectives one at a time, in the order in which they were made.
//
// Any thread may take the turn. The application's does for a blocking call, and for one that it waits for before a worker has
// begun it. A worker gives the turn up before it runs a future's callbacks, so those may make calls and wait for them.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "work.h"

namespace topocomm {

class WorkQueue;

class QueuedWork : public Work {
   public:
    using Work::Work;
    bool wait(std::chrono::milliseconds timeout) override;

    std::function<void()> task;
    double seconds;
    std::shared_ptr<WorkQueue> queue;
};

class WorkQueue : public std::enable_shared_from_this<WorkQueue> {
   public:
    explicit WorkQueue(std::shared_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {}

    // Runs a blocking call in this thread. False, with nothing done, if others are ahead of it.
    template <typename Task>
    bool run_now(Work &work, double seconds, const Task &task) {
        std::unique_lock lock(mutex_);
        if (!waiting_.empty() || !may_take_turn()) return false;
        run(lock, work, seconds, true, task);
        return true;
    }

    void push(const c10::intrusive_ptr<QueuedWork> &work) {
        work->queue = shared_from_this();
        std::unique_lock lock(mutex_);
        TORCH_CHECK(!is_closed_, "topocomm: The process group has been destroyed.");
        waiting_.push_back(work);
        if (!has_turn_) call_worker(lock);
    }

    // Counts the waiter, unless it has run the call itself.
    bool help(QueuedWork &work, bool may_run) {
        std::unique_lock lock(mutex_);
        if (may_run && !waiting_.empty() && waiting_.front().get() == &work && may_take_turn()) return run_first(lock, true), true;
        add_waiters(1);
        return false;
    }

    void stop_waiting() {
        std::lock_guard lock(mutex_);
        add_waiters(-1);
    }

    // Waits for the calls and their callbacks, and then takes no more. False if some are left after so long.
    bool close(double seconds) {
        std::unique_lock lock(mutex_);
        const auto is_idle = [&] { return waiting_.empty() && !has_turn_ && running_ <= (current_ == this); };
        // Each call has its own deadline, so this one starts again whenever the queue has moved.
        for (uint64_t seen = begun_ - 1; !is_idle() && std::exchange(seen, begun_) != begun_;)
            changed_.wait_for(lock, Seconds(seconds), is_idle);
        is_closed_ = is_idle();
        has_work_.notify_all();
        return is_closed_;
    }

   private:
    // Callbacks that wait keep their threads.
    static constexpr int MOST_WORKERS = 16;

    // Across machines a call runs Python, and the application's thread would run signal handlers in it.
    bool may_take_turn() const { return !has_turn_ && !is_closed_ && communicator_->is_one_machine; }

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
        const WorkQueue *outer = std::exchange(current_, this);
        run(lock, *work, work->seconds, is_application, work->task);
        // Outside the lock, as letting go of a tensor may need the GIL.
        work->task = nullptr, work.reset(), current_ = outer;
        lock.lock();
        running_--;
        changed_.notify_all();
    }

    // It returns without the lock.
    template <typename Task>
    void run(std::unique_lock<std::mutex> &lock, Work &work, double seconds, bool is_application, const Task &task) {
        std::exception_ptr error;
        has_turn_ = true, begun_++;
        lock.unlock();
        try {
            communicator_->begin_turn(seconds, is_application);
            task();
        } catch (...) {
            error = std::current_exception();
        }
        lock.lock();
        has_turn_ = false;
        changed_.notify_all();
        waiting_.empty() ? lock.unlock() : call_worker(lock);
        work.end(error);
    }

    static inline thread_local const WorkQueue *current_ = nullptr;

    const std::shared_ptr<Communicator> communicator_;
    std::mutex mutex_;
    std::condition_variable has_work_, changed_;
    std::deque<c10::intrusive_ptr<QueuedWork>> waiting_;
    bool has_turn_ = false, is_closed_ = false;
    int workers_ = 0, idle_workers_ = 0, running_ = 0;
    uint64_t begun_ = 0;
};

inline bool QueuedWork::wait(std::chrono::milliseconds timeout) {
    WithoutGil released;
    if (isCompleted() || queue->help(*this, timeout == kNoTimeout)) return Work::wait(timeout);
    const auto stop = c10::make_scope_exit([&] { queue->stop_waiting(); });
    return Work::wait(timeout);
}

} // namespace topocomm
