// All that topocomm keeps for one process group, and how that ends.
#pragma once

#include <unistd.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runner.h"
#include "transfers.h"
#include "work_queue.h"

namespace topocomm {

class Group {
   public:
    // Every way to change a group's time-out ends in its `options`.
    Group(int number, c10::intrusive_ptr<c10d::Backend::Options> options)
        : communicator(std::make_shared<Communicator>(number)),
          options(std::move(options)),
          queue(std::make_shared<WorkQueue>(communicator)),
          runner(*communicator) {
        const auto usual = [fixed = communicator->fixed_timeout, options = this->options] {
            return fixed ?: Seconds(options->timeout).count();
        };
        usual_seconds_ = usual;
        if (communicator->mailboxes.memory) transfers = std::make_shared<Transfers>(communicator, usual);
    }

    static std::shared_ptr<Group> open(int number, c10::intrusive_ptr<c10d::Backend::Options> options) {
        static const int watches_forks = pthread_atfork(nullptr, nullptr, [] { forks_++; });
        (void)watches_forks;
        auto group = std::make_shared<Group>(number, std::move(options));
        std::lock_guard lock(registry_lock_);
        return open_groups_.emplace_back(group);
    }

    // At the exit. The groups stay open, for later exit handlers and for threads that wait in them.
    static void finish_all(bool is_patient) {
        WithoutGil released;
        std::unique_lock lock(registry_lock_);
        const std::vector<std::shared_ptr<Group>> groups = open_groups_;
        lock.unlock();
        for (const auto &each : groups) {
            if (each->is_inherited() || !each->is_open()) continue;
            const double seconds = is_patient * each->seconds() + GRACE_SECONDS;
            each->queue->drain(seconds);
            if (each->transfers) each->transfers->finish_wanted_sends(seconds);
        }
    }

    double seconds(std::chrono::milliseconds own = c10d::kUnsetTimeout) const {
        return own.count() > 0 ? Seconds(own).count() : usual_seconds_();
    }
    bool is_open() const { return is_open_; }
    bool is_inherited() const { return forks_ != forks_at_start_; }

    // As with gloo, the group can still be used afterwards.
    void shut_down() {
        if (is_inherited() || !is_open()) return;
        WithoutGil released;
        queue->drain(seconds() + GRACE_SECONDS);
        communicator->ask("shut_down");
    }

    // Fails whatever still runs. If some thread goes on using the group, it stays until the exit.
    void close() {
        if (is_inherited() || !Py_IsInitialized() || !is_open_.exchange(false)) return;
        WithoutGil released;
        if (!queue->close(0) && (communicator->ask("interrupt"), !queue->close(GRACE_SECONDS))) return;
        if (transfers && !transfers->close()) return;
        communicator->ask("close");
        std::lock_guard lock(registry_lock_);
        std::erase_if(open_groups_, [&](auto &each) { return each.get() == this; });
    }

    // When torch has let go of it. Transfers outlast that, as gloo's do.
    void release() {
        if (is_inherited() || !Py_IsInitialized()) return;
        shut_down();
        if (!transfers || transfers->is_idle()) close();
    }

    const std::shared_ptr<Communicator> communicator;
    const c10::intrusive_ptr<c10d::Backend::Options> options;
    const std::shared_ptr<WorkQueue> queue;
    std::shared_ptr<Transfers> transfers; // Null on several machines.
    Runner runner;

   private:
    static constexpr double GRACE_SECONDS = 2;

    static inline std::mutex registry_lock_;
    // Never destroyed, as Python has ended by then.
    static inline auto &open_groups_ = *new std::vector<std::shared_ptr<Group>>;
    static inline int forks_ = 0;

    const int forks_at_start_ = forks_;
    std::function<double()> usual_seconds_;
    std::atomic<bool> is_open_ = true;
};

} // namespace topocomm
