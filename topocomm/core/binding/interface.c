/* The table of ../interface.h. */
#include "binding.h"

#include "../src/mailbox.h"
#include "../src/timing.h"
#include "../src/trace.h"

typedef struct {
    Caller caller;
    const HostCall *call;
    bool has_warned;
} HostCaller;

static void go_on(Caller *caller) { (void)caller; }

/* As with gloo, signal handlers wait for the end of the call. */
static bool warn_of_wait(Caller *caller, Dispatcher *dispatcher) {
    HostCaller *own = (HostCaller *)caller;
    const double waited = (nanoseconds() - dispatcher->waiting_since) * 1e-9;
    char name[NAME_BYTES];
    if (own->has_warned || !dispatcher->waiting_since || waited <= dispatcher->config->state->warning_seconds) return true;
    own->call->warn(own->call->listener, name_call(dispatcher, name), dispatcher->awaited, waited);
    return own->has_warned = true;
}

static Call call_of(const HostCall *given) {
    return (Call){given->prepared,
                  .rows = (const int64_t *)given->rows,
                  .segment_count = given->segment_count,
                  .row_length = 1,
                  .shape_hash = given->tag,
                  .axes = given->segment_count && !given->has_counts,
                  .shape = {given->segment_count ? given->rows[0] : 0},
                  .has_counts = given->has_counts,
                  .places = {-1, -1},
                  .starts = {given->starts[INPUT], given->starts[OUTPUT]}};
}

static long long size_class_of_call(const HostCall *given, int collective, int itemsize, int ranks) {
    const Call call = call_of(given);
    long long longest = 0;
    for (int i = 0; i < given->segment_count; i++)
        if (given->rows[i] > longest) longest = given->rows[i];
    return size_class(message_bytes(&call, collective, itemsize, ranks), longest * itemsize);
}

static unsigned long long run(Dispatcher *dispatcher, const HostCall *given, const void *own, long long bytes, void *every) {
    HostCaller application = {{go_on, warn_of_wait}, given};
    Caller *caller = given->warn ? &application.caller : NULL;
    Call call = call_of(given);
    Array arrays[2];
    void *stream = NULL;
    for (int i = 0; i < 2; i++) arrays[i].address = given->arrays[i], arrays[i].count = given->counts[i], arrays[i].axes = 0;
    call.arrays = arrays, call.streams = &stream, dispatcher->config->state->timeout = given->timeout;
    const Outcome outcome = every ? exchange(dispatcher, &call, own, bytes, every, caller) : dispatch(dispatcher, &call, caller);
    return outcome == DONE ? 0 : call.ticket ?: UINT64_MAX;
}

static unsigned long long make_call(void *dispatcher, const HostCall *call) { return run(dispatcher, call, NULL, 0, NULL); }

static unsigned long long make_exchange(void *dispatcher, const HostCall *call, const void *own, long long bytes, void *every) {
    return run(dispatcher, call, own, bytes, every);
}

static void note(void *dispatcher, const Prepared *prepared, long long bytes, long long started) {
    const GroupConfig *config = ((Dispatcher *)dispatcher)->config;
    __atomic_add_fetch(&((Prepared *)prepared)->calls, 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(&((Prepared *)prepared)->bytes, bytes, __ATOMIC_RELAXED);
    if (!config->trace) return;
    const Call call = call_of(&(HostCall){prepared, .rows = &bytes, .segment_count = 1});
    trace_call(config, &call, 0, started, false, false);
}

static void add_waiters(void *dispatcher, int count) { ((Dispatcher *)dispatcher)->queue_waiters += count; }

static bool is_present(void *dispatcher, int rank) {
    const State *state = ((Dispatcher *)dispatcher)->config->state;
    return is_open(state, rank) && is_alive(state, rank);
}

const CoreInterface core_interface = {
    size_class_of_call, make_call,       make_exchange, note,      add_waiters, is_present,     advance_send,     advance_receive,
    post_receive,       posted_receives, has_message,   break_off, is_broken,   listen_to_bell, sleep_until_bell, ring_bell};
