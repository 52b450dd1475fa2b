// One group's dispatcher in the C core, and the Python object that prepares its calls and words its errors.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <pybind11/stl.h>

#include <chrono>
#include <future>
#include <map>
#include <mutex>

namespace topocomm {

namespace c {
#include "../../../core/interface.h"
}

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

namespace py = pybind11;

inline const c::CoreInterface *core;
// served.py's `answer`, which calls a method of a group's `Served`.
inline py::handle answer;

// The kind of error that torch's own back ends raise, which is what scripts catch.
template <typename... Words>
[[noreturn]] void fail(const Words &...words) {
    C10_THROW_ERROR(DistBackendError, c10::str("topocomm: ", words...));
}

template <typename... Words>
void require(bool holds, const Words &...words) {
    if (!holds) fail("ArgumentError: ", words...);
}

// For a wait on a thread that may need Python. torch mostly has let go of the GIL already.
struct WithoutGil {
    PyThreadState *const dropped = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;

    ~WithoutGil() {
        if (dropped) PyEval_RestoreThread(dropped);
    }
};

inline long long nanoseconds_now() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }

// What is prepared once. The op and the type are named as in Python, by literals.
struct Kind {
    int collective;
    const char *op = "sum", *type = "uint8";
    int itemsize = 1, root = 0;
};

class Communicator {
   public:
    explicit Communicator(int number) : number_(number) {
        uintptr_t dispatcher, barrier, memory;
        std::tie(dispatcher, barrier, memory, rank, global_ranks, is_one_machine, fixed_timeout) =
            ask<std::tuple<uintptr_t, uintptr_t, uintptr_t, int, std::vector<int>, bool, double>>("describe");
        size = global_ranks.size(), dispatcher_ = (void *)dispatcher, barrier_ = (c::Prepared *)barrier;
        mailboxes = {(char *)memory, rank, size};
    }

    // In a thread of its own, as Python would run the script's signal handlers in the main one, in the middle of a call.
    template <typename Result = void, typename... Arguments>
    Result ask(const char *method, const Arguments &...arguments) const {
        if (!Py_IsInitialized()) fail("Python has ended.");
        WithoutGil released;
        return std::async(std::launch::async,
                          [&] {
                              py::gil_scoped_acquire gil;
                              const py::tuple outcome = answer(number_, method, arguments...);
                              if (!outcome[1].is_none()) fail(outcome[1].cast<std::string>());
                              if constexpr (!std::is_void_v<Result>) return outcome[0].cast<Result>();
                          })
            .get();
    }

    // These three make a call, and only the thread whose turn it is may use them.
    void call(const Kind &kind, c::HostCall &call) {
        const long long size_class = core->size_class(&call, kind.collective, kind.itemsize, size);
        const c::Prepared *&prepared = prepared_[{size_class, kind.collective, kind.root, kind.op, kind.type}];
        if (!prepared) prepared = (c::Prepared *)ask<uintptr_t>("prepare", kind.collective, kind.op, kind.type, kind.root, size_class);
        check(core->call(dispatcher_, &fill(call, prepared)));
    }

    void barrier() {
        c::HostCall call{};
        check(core->call(dispatcher_, &fill(call, barrier_)));
    }

    // Each rank's numbers, one rank after another.
    std::vector<long long> exchange(const char *name, const std::vector<long long> &own) {
        const c::Prepared *&prepared = prepared_[{-1, 0, 0, name, nullptr}];
        if (!prepared) prepared = (c::Prepared *)ask<uintptr_t>("agreement", name);
        std::vector<long long> every(own.size() * size);
        c::HostCall call{};
        check(core->exchange(dispatcher_, &fill(call, prepared), own.data(), own.size() * sizeof own[0], every.data()));
        return every;
    }

    void begin_turn(double timeout, bool is_application, uint64_t overtaken_chain) {
        if (!is_one_machine && timeout != timeout_) ask("set_timeout", timeout);
        timeout_ = timeout, is_application_ = is_application, overtaken_chain_ = overtaken_chain;
    }

    // For the summary and the trace: a send or a receive with this peer, or a call that gloo makes for this reason.
    void note(const char *name, int peer, const std::string &why, const char *type, long long bytes, long long started) {
        const auto key = std::tuple(name, peer, why, type);
        std::unique_lock lock(noting_);
        const c::Prepared *prepared = noted_[key];
        lock.unlock();
        if (!prepared) {
            prepared = (c::Prepared *)ask<uintptr_t>("counter", name, peer, why, type);
            lock.lock(), noted_[key] = prepared, lock.unlock();
        }
        core->note(dispatcher_, prepared, bytes, started);
    }

    void add_waiters(int count) const { core->add_waiters(dispatcher_, count); }
    bool is_present(int peer) const { return core->is_present(dispatcher_, peer); }

    int rank, size;
    bool is_one_machine;
    double fixed_timeout; // TOPOCOMM_TIMEOUT, or 0.
    std::vector<int> global_ranks;
    c::Mailboxes mailboxes; // Its memory is null on several machines.

   private:
    static void warn(void *self, const char *call, unsigned long long awaited, double seconds) noexcept try {
        static_cast<Communicator *>(self)->ask("warn_of_wait", call, awaited, seconds);
    } catch (const std::exception &) {
        // The call goes on without its warning.
    }

    c::HostCall &fill(c::HostCall &call, const c::Prepared *prepared) {
        call.prepared = prepared, call.timeout = timeout_, call.warn = is_application_ ? warn : nullptr, call.listener = this;
        call.tag = overtaken_chain_;
        return call;
    }

    void check(unsigned long long failed_ticket) const {
        if (failed_ticket) ask("raise_error", failed_ticket, overtaken_chain_ != 0);
    }

    const int number_;
    void *dispatcher_;
    const c::Prepared *barrier_;
    double timeout_ = 0;
    uint64_t overtaken_chain_ = 0;
    bool is_application_ = false;
    std::map<std::tuple<long long, int, int, const char *, const char *>, const c::Prepared *> prepared_;
    std::mutex noting_;
    std::map<std::tuple<const char *, int, std::string, const char *>, const c::Prepared *> noted_;
};

} // namespace topocomm
