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

    // When the process exits. After an exception it waits for nothing.
    static void close_all(bool waits) {
        std::unique_lock lock(registry_lock_);
        const std::vector<std::shared_ptr<Group>> groups(open_groups_.rbegin(), open_groups_.rend());
        lock.unlock();
        for (const auto &each : groups) each->close(waits, true);
    }

    double seconds(std::chrono::milliseconds own = c10d::kUnsetTimeout) const {
        return own.count() > 0 ? Seconds(own).count() : usual_seconds_();
    }
    bool is_open() const { return is_open_; }
    bool is_inherited() const { return forks_ != forks_at_start_; }

    // With gloo, transfers go on after their group has been destroyed. So a group that has some stays until the exit.
    void close(bool waits, bool is_exit) {
        if (is_inherited()) return;
        WithoutGil released;
        if (is_closing_.exchange(true)) return;
        const auto end = c10::make_scope_exit([&] { is_closing_ = is_closed_; });
        bool is_idle = queue->close(waits ? seconds() + GRACE_SECONDS : 0);
        if (!is_idle) communicator->ask("interrupt"), is_idle = queue->close(GRACE_SECONDS);
        is_open_ = false;
        if (!is_idle || (!is_exit && transfers && !transfers->is_idle())) return;
        if (transfers && !transfers->close(waits ? seconds() : 0)) return;
        is_closed_ = true;
        communicator->ask("close");
        std::lock_guard lock(registry_lock_);
        std::erase_if(open_groups_, [&](auto &each) { return each.get() == this; });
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
    std::atomic<bool> is_open_ = true, is_closing_ = false;
    bool is_closed_ = false;
};

} // namespace topocomm
