#include "launch_order.h"

#include <sched.h>

#include "peers.h"
#include "timing.h"

/* A launch takes some microseconds, so a longer wait is for a thread that has lost its core. */
enum { YIELD_NANOSECONDS = 200000, SLEEP_NANOSECONDS = 50000 };

static atomic_bool has_send_threads;
/* The lock of the groups that launch on several GPUs from one thread. It has a bit for each ordinal. */
static unsigned long long local_gpus;

void add_to_launch_order(const GroupConfig *config) {
    if (config->gpu_count && config->call_headers && config->queues_gpu_calls) has_send_threads = true;
}

bool launches_sends(void) { return has_send_threads; }

static uint64_t bits_of_gpus(const GroupConfig *config) {
    uint64_t bits = 0;
    for (int g = 0; g < config->gpu_count; g++) bits |= 1ULL << config->gpus[g].ordinal % 64;
    return bits;
}

static uint64_t bit_of_process(const State *state, int process) { return 1ULL << state->launch_bits[process]; }

static bool try_to_take(unsigned long long *lock, uint64_t bits) {
    unsigned long long held = __atomic_load_n(lock, __ATOMIC_RELAXED);
    while (!(held & bits))
        if (__atomic_compare_exchange_n(lock, &held, held | bits, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) return true;
    return false;
}

/* The processes of the communicator that have not given back these bits, or else this one. */
static uint64_t holders(const State *state, const unsigned long long *lock, uint64_t bits) {
    const uint64_t held = lock == state->launch_lock ? __atomic_load_n(lock, __ATOMIC_RELAXED) & bits : 0;
    uint64_t processes = 0;
    for (int process = 0; process < state->process_count; process++)
        if (held & bit_of_process(state, process)) processes |= 1ULL << process;
    return processes ? processes : 1ULL << state->process;
}

static bool take(Dispatcher *dispatcher, unsigned long long *lock, uint64_t bits, Caller *caller) {
    if (try_to_take(lock, bits)) return true;
    State *state = dispatcher->config->state;
    for (int64_t started = nanoseconds(), polled = started; !has_failed(state);) {
        if (try_to_take(lock, bits)) return true;
        const int64_t now = nanoseconds();
        now - started < YIELD_NANOSECONDS ? sched_yield() : nanosleep(&(struct timespec){0, SLEEP_NANOSECONDS}, NULL);
        if ((now - started) * 1e-9 > dispatcher->timeout) time_out(dispatcher, STALLED, holders(state, lock, bits));
        if (!caller || now - polled < POLL_NANOSECONDS) continue;
        if (!caller->poll(caller, dispatcher)) return false;
        polled = now;
    }
    return false;
}

bool lock_launch_order(Dispatcher *dispatcher, const Call *call, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    if (config->gpu_count > 1) return take(dispatcher, &local_gpus, bits_of_gpus(config), caller);
    if (!call->needs_launch_order) return true;
    if (config->first_local) {
        if (await_first_rank(dispatcher, caller)) return true;
        /* Other communicators share the lock. The first rank either has this bit already, or will see the failure. */
        char name[NAME_BYTES];
        fail(config->state, INTERRUPTED, 1ULL << config->state->process, name_call(dispatcher, name), "");
        unlock_launch_order(dispatcher, call);
        return false;
    }
    uint64_t bits = 0;
    for (int rank = 0; rank < config->size; rank++) bits |= bit_of_process(config->state, config->processes[rank]);
    if (!take(dispatcher, config->state->launch_lock, bits, caller)) return false;
    atomic_thread_fence(memory_order_seq_cst);
    if (has_failed(config->state)) {
        __atomic_fetch_and(config->state->launch_lock, ~bits, __ATOMIC_RELEASE);
        return false;
    }
    release_other_ranks(dispatcher);
    return true;
}

void unlock_launch_order(const Dispatcher *dispatcher, const Call *call) {
    const GroupConfig *config = dispatcher->config;
    const State *state = config->state;
    if (config->gpu_count > 1)
        __atomic_fetch_and(&local_gpus, ~bits_of_gpus(config), __ATOMIC_RELEASE);
    else if (call->needs_launch_order)
        __atomic_fetch_and(state->launch_lock, ~bit_of_process(state, state->process), __ATOMIC_RELEASE);
}
