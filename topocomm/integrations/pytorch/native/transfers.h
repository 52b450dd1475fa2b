// A group's sends and receives, through the core's mailboxes.
//
// As with gloo, a send ends only once its receive has been posted, a message may be shorter than its buffer, and only a
// wait has a deadline. Whoever starts a transfer or waits for one moves them all along, and a thread does so in between.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "work.h"

namespace topocomm {

class Transfers;

class TransferWork : public Work {
   public:
    using Work::Work;
    bool wait(std::chrono::milliseconds timeout) override;
    bool isCompleted() override;
    int sourceRank() const override { return state.peer; }

    static constexpr int ANYONE = -1;

    bool is_send;
    Tensors tensors;
    std::optional<Buffer> buffer;
    Scratch scratch;
    c::Transfer state{};
    uint64_t number; // Of a send, among those to its peer.
    long long started = nanoseconds_now();
    std::string problem;
    std::atomic<bool> has_ended = false;
    std::shared_ptr<Transfers> transfers;
};

class Transfers : public std::enable_shared_from_this<Transfers> {
    using Pointer = c10::intrusive_ptr<TransferWork>;
    using Pointers = c10::SmallVector<Pointer, 4>;

   public:
    Transfers(std::shared_ptr<Communicator> communicator, std::function<double()> usual_seconds)
        : communicator_(std::move(communicator)),
          boxes_(&communicator_->mailboxes),
          usual_seconds_(std::move(usual_seconds)),
          peers_(communicator_->size) {}

    void start(const Pointer &work, int peer) {
        hold_memory(work->tensors);
        Buffer &buffer = work->buffer.emplace(work->tensors, !work->is_send, false, 1);
        // A receive is read too, as a shorter message leaves the rest as it is.
        if (!buffer.is_in_place) buffer.stage_in(work->scratch), buffer.read();
        work->state = {peer, buffer.address, buffer.bytes}, work->transfers = shared_from_this();
        std::unique_lock lock(mutex_);
        TORCH_CHECK(!is_closed_, "topocomm: The process group has been destroyed.");
        if (!has_thread_) std::thread(&Transfers::work, shared_from_this()).detach(), has_thread_ = true;
        if (work->is_send)
            work->number = ++peers_[peer].sent, peers_[peer].sends.push_back(work);
        else if (peer == TransferWork::ANYONE)
            from_anyone_.push_back(work);
        else
            post(work);
        pending_++, starts_++;
        if (is_thread_asleep_) changed_.notify_all();
        lock.unlock();
        // A long receive is left to its wait, or the thread.
        for (int step = 0; step < STEPS_AT_START && (work->is_send || buffer.bytes < LONG_BYTES) && advance();) step++;
    }

    // False if nothing has moved.
    bool advance(bool looks_for_losses = false) {
        if (!pending_) return false;
        Pointers ended;
        bool has_moved = false;
        std::unique_lock lock(mutex_);
        for (int i = 0; pending_ && i < communicator_->size; i++) {
            const int rank = (first_peer_ + i) % communicator_->size;
            // Before the last look at its messages, as it may send and end at any moment.
            peers_[rank].is_lost |= looks_for_losses && !communicator_->is_present(rank);
            has_moved |= advance_sends(rank, ended) | advance_receives(rank, ended);
        }
        if (looks_for_losses && std::ranges::count_if(peers_, &Peer::is_lost) == communicator_->size - 1 && !has_moved)
            end_all(from_anyone_, "PeerLostError: Connection closed by peer. recv: all the other ranks have ended.", ended);
        return finish(lock, ended) || has_moved;
    }

    void wait(TransferWork &work, std::chrono::milliseconds timeout) {
        const double seconds = timeout == kNoTimeout ? usual_seconds_() : Seconds(timeout).count();
        waiters_++;
        const auto stop = c10::make_scope_exit([&] { waiters_--; });
        if (!advance_until([&] { return work.has_ended.load(); }, seconds, true)) give_up(work, seconds);
    }

    bool is_idle() const { return !pending_; }

    // Those whose receives have been posted.
    void finish_wanted_sends(double seconds) {
        advance_until([&] { return !has_wanted_send(); }, seconds, true);
    }

    // Fails the transfers that are left. False if a thread still uses the mailboxes.
    bool close() {
        Pointers ended;
        std::unique_lock lock(mutex_);
        const char *problem = "PeerLostError: The process group was closed before this transfer had ended.";
        for (int rank = 0; rank < communicator_->size; rank++)
            break_off(rank, true, problem, ended), break_off(rank, false, problem, ended);
        end_all(from_anyone_, problem, ended);
        is_closed_ = true;
        changed_.notify_all(), core->ring(boxes_, communicator_->rank);
        finish(lock, ended);
        lock.lock();
        const auto is_unused = [&] { return !has_thread_ && !finishing_ && !waiters_; };
        for (int i = 0; i < CLOSING_SECONDS / DOZE_SECONDS && !is_unused(); i++) changed_.wait_for(lock, Seconds(DOZE_SECONDS));
        return is_unused();
    }

   private:
    // So many steps fill a ring.
    static constexpr int STEPS_AT_START = 16, LONG_BYTES = 64 << 10, SPINS = 100, DOZES = 200;
    static constexpr double YIELD_SECONDS = 1e-3, DOZE_SECONDS = 5e-4, POLL_SECONDS = 0.05, CLOSING_SECONDS = 2;

    struct Peer {
        std::deque<Pointer> sends, unclaimed, receives; // An `unclaimed` send is in the ring, and waits only for its receive to be posted.
        uint64_t sent = 0;
        bool is_lost = false;
    };

    void post(const Pointer &work) { peers_[work->state.peer].receives.push_back(work), core->post_receive(boxes_, work->state.peer); }

    bool advance_sends(int rank, Pointers &ended) {
        Peer &peer = peers_[rank];
        if (peer.sends.empty() && peer.unclaimed.empty()) return false;
        const bool was_broken = core->is_broken(boxes_, communicator_->rank, rank);
        const c::Advance step = peer.sends.empty() ? c::STUCK : core->advance_send(boxes_, &peer.sends.front()->state);
        if (step == c::FINISHED) peer.unclaimed.push_back(take_first(peer.sends));
        while (!peer.unclaimed.empty() && peer.unclaimed.front()->number <= core->posted_receives(boxes_, rank))
            ended.push_back(take_first(peer.unclaimed));
        if (step == c::MOVED || step == c::FINISHED) return true;
        if (was_broken || peer.is_lost) break_off(rank, true, loss("send", rank), ended);
        return false;
    }

    bool advance_receives(int rank, Pointers &ended) {
        Peer &peer = peers_[rank];
        if (peer.receives.empty() && !from_anyone_.empty() && core->has_message(boxes_, rank))
            from_anyone_.front()->state.peer = rank, post(take_first(from_anyone_)), next_first_peer_ = rank + 1;
        if (peer.receives.empty()) return false;
        c::Transfer &state = peer.receives.front()->state;
        const c::Advance step = core->advance_receive(boxes_, &state);
        if (step == c::FINISHED)
            ended.push_back(take_first(peer.receives));
        else if (step == c::TOO_LONG)
            break_off(rank, false,
                      c10::str("MismatchError: recv: rank ", communicator_->global_ranks[rank], " sends ", state.length,
                               " bytes, but the tensor has ", state.bytes, "."),
                      ended);
        else if (step == c::BROKEN || (step == c::STUCK && peer.is_lost))
            break_off(rank, false, loss("recv", rank), ended);
        return step == c::MOVED;
    }

    std::string loss(const char *name, int rank) const {
        return c10::str("PeerLostError: Connection closed by peer. ", name, ": rank ", communicator_->global_ranks[rank],
                        peers_[rank].is_lost ? " ended, or closed the group." : " or this one has given up on a transfer between them.");
    }

    void break_off(int rank, bool is_send, const std::string &problem, Pointers &ended) {
        Peer &peer = peers_[rank];
        if (is_send ? peer.sends.empty() && peer.unclaimed.empty() : peer.receives.empty()) return;
        is_send ? core->break_off(boxes_, communicator_->rank, rank) : core->break_off(boxes_, rank, communicator_->rank);
        end_all(is_send ? peer.sends : peer.receives, problem, ended);
        if (is_send) end_all(peer.unclaimed, problem, ended);
    }

    void give_up(TransferWork &work, double seconds) {
        const std::string last_calls = communicator_->ask<std::string>("last_calls");
        Pointers ended;
        std::unique_lock lock(mutex_);
        const auto is_it = [&](const Pointer &each) { return each.get() == &work; };
        const int rank = work.state.peer;
        const std::string who = rank == TransferWork::ANYONE ? "any other rank" : c10::str("rank ", communicator_->global_ranks[rank]);
        const std::string problem = c10::str("CollectiveTimeoutError: Timed out (the operation timed out, as its timeout has passed). ",
                                             work.is_send ? "send: " : "recv: ", who, work.is_send ? " did not receive" : " did not send",
                                             " within ", seconds, " s. ", last_calls);
        if (rank == TransferWork::ANYONE) {
            end_all(from_anyone_, problem, ended);
        } else if (const Peer &peer = peers_[rank]; std::ranges::any_of(peer.sends, is_it) || std::ranges::any_of(peer.unclaimed, is_it) ||
                                                    std::ranges::any_of(peer.receives, is_it)) {
            break_off(rank, work.is_send, problem, ended);
        }
        finish(lock, ended);
    }

    static Pointer take_first(std::deque<Pointer> &works) {
        Pointer first = std::move(works.front());
        works.pop_front();
        return first;
    }

    static void end_all(std::deque<Pointer> &works, const std::string &problem, Pointers &ended) {
        while (!works.empty()) ended.push_back(take_first(works)), ended.back()->problem = problem;
    }

    // Gives up the lock first, as copies, callbacks and letting go of tensors may need the GIL.
    bool finish(std::unique_lock<std::mutex> &lock, Pointers &ended) {
        first_peer_ = next_first_peer_;
        if (ended.empty()) return lock.unlock(), false;
        pending_ -= ended.size(), finishing_++;
        lock.unlock();
        for (const Pointer &work : ended) {
            std::exception_ptr error;
            try {
                if (!work->problem.empty()) fail(work->problem);
                if (!work->is_send && !work->buffer->is_in_place) work->buffer->write();
                communicator_->note(work->is_send ? "send" : "recv", work->state.peer, {}, "uint8", work->state.length, work->started);
            } catch (...) {
                error = std::current_exception();
            }
            work->end(error), work->has_ended = true;
        }
        ended.clear();
        lock.lock();
        finishing_--;
        core->ring(boxes_, communicator_->rank);
        return lock.unlock(), true;
    }

    bool has_wanted_send() {
        std::lock_guard lock(mutex_);
        for (int rank = 0; rank < communicator_->size; rank++)
            if (!peers_[rank].sends.empty() && peers_[rank].sends.front()->number <= core->posted_receives(boxes_, rank)) return true;
        return false;
    }

    // False if it is not done within so long. The application spins and yields before it sleeps.
    template <typename Condition>
    bool advance_until(const Condition &is_done, double seconds, bool is_application) {
        const Clock::time_point started = Clock::now();
        Clock::time_point moved = started, polled = started;
        for (int spins = 0; !is_done();) {
            const Clock::time_point now = Clock::now();
            const bool polls = now - polled > Seconds(POLL_SECONDS);
            if (polls) polled = now;
            if (advance(polls))
                moved = now, spins = 0;
            else if (now - started > Seconds(seconds))
                return false;
            else if (spins++ < SPINS)
                continue;
            else if (is_application && now - moved < Seconds(YIELD_SECONDS))
                std::this_thread::yield();
            else
                sleep(is_done, std::min(POLL_SECONDS, seconds));
        }
        return true;
    }

    template <typename Condition>
    void sleep(const Condition &is_done, double seconds) {
        const unsigned heard = core->listen(boxes_);
        core->sleep(boxes_, heard, advance() || is_done() ? 0 : seconds * 1e9);
    }

    // It dozes while transfers come and go, so that starting one takes no system call.
    void work() {
        pthread_setname_np(pthread_self(), "topocomm sends");
        std::unique_lock lock(mutex_);
        for (uint64_t seen = 0, dozes = 0; !is_closed_;) {
            dozes = std::exchange(seen, starts_) == starts_ ? dozes + 1 : 0;
            is_thread_asleep_ = dozes > DOZES && !pending_;
            changed_.wait_for(lock, Seconds(is_thread_asleep_ ? 3600 : dozes > DOZES && waiters_ ? POLL_SECONDS : DOZE_SECONDS));
            is_thread_asleep_ = false;
            lock.unlock();
            advance_until([&] { return !pending_ || waiters_; }, 3600, false);
            lock.lock();
        }
        has_thread_ = false;
        changed_.notify_all();
    }

    const std::shared_ptr<Communicator> communicator_;
    const c::Mailboxes *const boxes_;
    const std::function<double()> usual_seconds_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<Peer> peers_;
    std::deque<Pointer> from_anyone_;
    int first_peer_ = 0, next_first_peer_ = 0; // So that no sender is always passed over by a receive from anyone.
    int finishing_ = 0;
    uint64_t starts_ = 0;
    std::atomic<int> pending_ = 0, waiters_ = 0;
    bool has_thread_ = false, is_thread_asleep_ = false, is_closed_ = false;
};

inline bool TransferWork::wait(std::chrono::milliseconds timeout) {
    WithoutGil released;
    if (!has_ended) transfers->wait(*this, timeout);
    // A daemon thread that went back to Python now would abort the process.
    while (!Py_IsInitialized() && syscall(SYS_gettid) != getpid()) pause();
    return Work::wait(kNoTimeout);
}

inline bool TransferWork::isCompleted() {
    if (!has_ended) transfers->advance();
    return Work::isCompleted();
}

} // namespace topocomm
