#include "call_log.h"

#include <sched.h>
#include <stdio.h>

#include "loops.h"
#include "peers.h"
#include "timing.h"

enum { YIELD_NANOSECONDS = 1000000, SLEEP_NANOSECONDS = 100000, USUAL_TEXT_BYTES = 192 };

/* Negative if the word is of an earlier call than `own`, and 0 if it is of the same. The numbers may wrap. */
static int64_t calls_ahead(uint64_t word, uint64_t own) {
    return (int64_t)(((word >> LOG_NUMBER_SHIFT) - (own >> LOG_NUMBER_SHIFT)) << LOG_NUMBER_SHIFT) >> LOG_NUMBER_SHIFT;
}

/* A rank overwrites a word only once it has itself seen all agree on that call. */
static bool confirms(uint64_t word, uint64_t own) { return word == own || calls_ahead(word, own) > 0; }

static uint64_t word_of(const Dispatcher *dispatcher, int rank, uint64_t number) {
    return __atomic_load_n(&dispatcher->config->logs[rank].words[number % LOGGED_CALLS], __ATOMIC_SEQ_CST);
}

static uint64_t own_word(const Dispatcher *dispatcher, uint64_t number) {
    return word_of(dispatcher, dispatcher->config->first_local, number);
}

/* A bit for each process that has not made this call. */
static uint64_t absent_from(const Dispatcher *dispatcher, uint64_t number) {
    uint64_t absent = 0;
    for (int rank = 0; rank < dispatcher->config->size; rank++)
        if (calls_ahead(word_of(dispatcher, rank, number), number << LOG_NUMBER_SHIFT) < 0)
            absent |= 1ULL << dispatcher->config->processes[rank];
    return absent;
}

/* Goes as far as all the ranks have come. False if it stops at a call on which they differ. */
static bool compare_calls(Dispatcher *dispatcher) {
    for (uint64_t number; (number = dispatcher->confirmed + 1) <= dispatcher->logged && !absent_from(dispatcher, number);
         dispatcher->confirmed++)
        for (int rank = 0; rank < dispatcher->config->size; rank++)
            if (!confirms(word_of(dispatcher, rank, number), own_word(dispatcher, number))) return false;
    return true;
}

static __attribute__((cold, noinline)) Outcome report_difference(Dispatcher *dispatcher, const Call *call) {
    const GroupConfig *config = dispatcher->config;
    const uint64_t number = dispatcher->confirmed + 1;
    Mismatch *mismatch = new_mismatch(dispatcher, call);
    if (!mismatch) return FAILED;
    for (int rank = 0; rank < config->size; rank++) mismatch->descriptions[rank] = config->logs[rank].descriptions[number % LOGGED_CALLS];
    if (number != dispatcher->calls) snprintf(mismatch->call, NAME_BYTES, "The earlier call #%llu", (unsigned long long)number);
    add_mismatch(dispatcher, mismatch);
    return DISAGREED;
}

/* A bit for each process that has ended or closed the communicator. `cause` is ENDED unless all have closed it. */
static uint64_t gone_processes(const State *state, int *cause) {
    uint64_t gone = 0, closed = 0;
    for (int process = 0; process < state->process_count; process++) {
        const bool is_gone = !is_alive(state, process) || !is_open(state, process);
        gone |= (uint64_t)is_gone << process, closed |= (uint64_t)!is_open(state, process) << process;
    }
    *cause = gone & ~closed ? ENDED : LEFT;
    return gone;
}

/* Returns those that are gone. */
static uint64_t fail_if_gone(Dispatcher *dispatcher, uint64_t number, const char *call, int *cause) {
    const uint64_t gone = gone_processes(dispatcher->config->state, cause);
    /* Read after that: a rank may make the call and leave at any moment. */
    const uint64_t missing = gone && number ? gone & absent_from(dispatcher, number) : 0;
    if (missing) fail(dispatcher->config->state, *cause, missing, call, "");
    return gone;
}

uint64_t look_for_ranks_that_left(Dispatcher *dispatcher, int *cause) {
    return fail_if_gone(dispatcher, dispatcher->logged, "On the GPUs", cause);
}

static Outcome await_confirmed(Dispatcher *dispatcher, const Call *call, uint64_t number) {
    char name[NAME_BYTES];
    Outcome outcome = DONE;
    for (int64_t started = 0, polled = 0; outcome == DONE;) {
        if (!compare_calls(dispatcher)) outcome = report_difference(dispatcher, call);
        if (outcome != DONE || dispatcher->confirmed >= number) break;
        const int64_t now = nanoseconds();
        if (!started) started = polled = now;
        now - started < YIELD_NANOSECONDS ? sched_yield() : nanosleep(&(struct timespec){0, SLEEP_NANOSECONDS}, NULL);
        if (now - polled < POLL_NANOSECONDS) continue;
        polled = now;
        const uint64_t absent = absent_from(dispatcher, number);
        fail_if_gone(dispatcher, number, name_call(dispatcher, name), &(int){0});
        if (absent && (now - started) * 1e-9 > call->timeout) time_out(dispatcher, ABSENT, absent);
        if (has_failed(dispatcher->config->state)) outcome = FAILED;
    }
    return outcome;
}

Outcome log_call(Dispatcher *dispatcher, const Call *call) {
    CallLog *own = &dispatcher->config->logs[dispatcher->config->first_local];
    const uint64_t number = dispatcher->calls;
    /* One more than this call's place needs: a rank that is still in a call may have yet to describe it. */
    if (number - dispatcher->confirmed >= LOGGED_CALLS) {
        const Outcome outcome = await_confirmed(dispatcher, call, number - LOGGED_CALLS + 1);
        if (outcome != DONE) return outcome;
    }
    describe_call(call, &own->descriptions[number % LOGGED_CALLS]);
    const uint64_t hash = hash_of(call) >> (64 - LOG_NUMBER_SHIFT);
    __atomic_store_n(&own->words[number % LOGGED_CALLS], number << LOG_NUMBER_SHIFT | hash, __ATOMIC_SEQ_CST);
    atomic_store_explicit(&dispatcher->logged, own->latest = number, memory_order_release);
    /* The ring is larger than the nearer caches, and the store above waits for the description's lines. */
    const Description *next = &own->descriptions[(number + 1) % LOGGED_CALLS];
    for (int at = 0; at < USUAL_TEXT_BYTES; at += LINE_BYTES) __builtin_prefetch(next->text + at, true);
    __builtin_prefetch(next->shape, true);
    return await_confirmed(dispatcher, call, 0);
}
