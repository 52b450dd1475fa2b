#include "peers.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pull.h"
#include "rounds.h"
#include "timing.h"

enum { SPINS = 200, YIELD_NANOSECONDS = 1000000, CROWDED_YIELD_NANOSECONDS = 200000, FIRST_SLEEP_NANOSECONDS = 50000 };
/* Linux's shortest time slice is about this long. */
enum { TIME_SLICE_NANOSECONDS = 700000, CORE_SHARED_NANOSECONDS = 100000000 };
/* The progress that says that a description has been written. An announcement says 0 or 1. */
enum { DESCRIBED = 2 };
/* Each trial of a kind of store takes a whole, long call. */
enum { OUTPUT_TRIALS = 6 };
/* The last bits of a signature, in which the ranks may differ. */
enum { NEEDS_LAUNCH_ORDER = 1 };

typedef struct {
    /* One cache line carries all that a tiny call needs. */
    atomic_ullong progress;
    uint64_t signature;
    int64_t places[2];
    char tiny[TINY_BYTES];
    union {
        char payload[PAYLOAD_BYTES];
        Offer offer;
    };
    bool has_pulled;
    /* The rest is read by others only when something takes long or goes wrong. */
    _Alignas(128) atomic_uint sleepers;
    atomic_ullong finished_call;
    Description description;
} CallHeader;
_Static_assert(sizeof(CallHeader) <= CALL_HEADER_BYTES && offsetof(CallHeader, tiny) == TINY_OFFSET, "Python places scratch by these");

static CallHeader *header_of(const Dispatcher *dispatcher, int rank) {
    return (CallHeader *)(dispatcher->config->call_headers + (2 * rank + (dispatcher->calls & 1)) * dispatcher->config->half);
}

static CallHeader *own_header(const Dispatcher *dispatcher) { return header_of(dispatcher, dispatcher->config->first_local); }

/* A futex is 32 bits: these are the ones that change with every post. */
static void futex(CallHeader *header, int operation, uint32_t value, const struct timespec *timeout) {
    uint32_t *low = (uint32_t *)&header->progress + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__);
    syscall(SYS_futex, low, operation, value, timeout);
}

/* Without a fence, which would wait for the cache line. So it can miss a rank that is just falling asleep. */
static void post(Dispatcher *dispatcher, int rounds) {
    CallHeader *own = own_header(dispatcher);
    atomic_store_explicit(&own->progress, PROGRESS(dispatcher->calls, rounds), memory_order_release);
    if (atomic_load_explicit(&own->sleepers, memory_order_relaxed)) futex(own, FUTEX_WAKE, INT_MAX, NULL);
}

static bool has_reached(CallHeader *header, uint64_t progress) {
    return HAS_REACHED(atomic_load_explicit(&header->progress, memory_order_acquire), progress);
}

/* False if the communicator has failed, or fails now because a rank is gone or the deadline has passed. */
static bool may_go_on_waiting(Dispatcher *dispatcher, int awaited, int64_t started) {
    const GroupConfig *config = dispatcher->config;
    State *state = config->state;
    uint64_t lost = 0, absent = 0;
    bool have_closed = true;
    char name[NAME_BYTES];
    for (int rank = 0; rank < config->size; rank++) {
        const int process = config->processes[rank];
        const bool is_gone = !is_open(state, process) || !is_alive(state, process);
        /* Read after that: a rank may finish the call and leave at any moment. */
        if (is_gone && header_of(dispatcher, rank)->finished_call != dispatcher->calls)
            lost |= 1ULL << process, have_closed &= !is_open(state, process);
        if (!has_reached(header_of(dispatcher, rank), PROGRESS(dispatcher->calls, 0))) absent |= 1ULL << process;
    }
    dispatcher->awaited = absent ? absent : 1ULL << config->processes[awaited];
    dispatcher->waiting_since = started;
    if (lost) fail(state, have_closed ? LEFT : ENDED, lost, name_call(dispatcher, name), "");
    if ((nanoseconds() - started) * 1e-9 > dispatcher->timeout) time_out(dispatcher, absent ? ABSENT : STALLED, dispatcher->awaited);
    return !has_failed(state);
}

/* Whether the rank came while this thread yielded.
 *
 * A yield to a thread that computes loses a whole time slice, whereas a sleeper gets its core back when it is woken. So
 * once that has happened to the queue's thread, it does not yield for a while, unless the application waits for it. */
static bool await_yielding(Dispatcher *dispatcher, CallHeader *header, uint64_t progress, int64_t started, bool is_queued) {
    if (is_queued && started < dispatcher->core_shared_until && !dispatcher->queue_waiters) return false;
    const int64_t end = started + (dispatcher->config->is_crowded ? CROWDED_YIELD_NANOSECONDS : YIELD_NANOSECONDS);
    for (int64_t before = started, now; before < end; before = now) {
        sched_yield();
        now = nanoseconds();
        if (is_queued && now - before > TIME_SLICE_NANOSECONDS) dispatcher->core_shared_until = now + CORE_SHARED_NANOSECONDS;
        if (has_reached(header, progress)) return true;
    }
    return false;
}

static __attribute__((cold, noinline)) bool await_slowly(Dispatcher *dispatcher, int rank, uint64_t progress, Caller *caller) {
    CallHeader *header = header_of(dispatcher, rank);
    if (caller) caller->will_block(caller);
    const int64_t started = nanoseconds();
    if (await_yielding(dispatcher, header, progress, started, !caller)) return true;
    bool may_go_on = true;
    atomic_fetch_add(&header->sleepers, 1);
    /* The first sleep is short, as a post at this very moment may not see the sleeper. */
    for (int64_t polled = started, longest = FIRST_SLEEP_NANOSECONDS; may_go_on; longest = POLL_NANOSECONDS) {
        const uint64_t seen = atomic_load(&header->progress);
        if (!HAS_REACHED(seen, progress)) futex(header, FUTEX_WAIT, seen, &(struct timespec){0, longest});
        if (has_reached(header, progress)) break;
        if (nanoseconds() - polled < POLL_NANOSECONDS) continue;
        polled = nanoseconds();
        may_go_on = may_go_on_waiting(dispatcher, rank, started) && (!caller || caller->poll(caller, dispatcher));
    }
    atomic_fetch_sub(&header->sleepers, 1);
    dispatcher->waiting_since = 0;
    return may_go_on;
}

static inline bool await(Dispatcher *dispatcher, int rank, int rounds, Caller *caller) {
    const uint64_t progress = PROGRESS(dispatcher->calls, rounds);
    CallHeader *header = header_of(dispatcher, rank);
    for (int spins = dispatcher->config->is_crowded ? SPINS : 0; !has_reached(header, progress); spins++) {
        if (spins == SPINS) return await_slowly(dispatcher, rank, progress, caller);
        relax();
    }
    return true;
}

static bool await_all(Dispatcher *dispatcher, int rounds, Caller *caller) {
    for (int rank = 0; rank < dispatcher->config->size; rank++)
        if (rank != dispatcher->config->first_local && !await(dispatcher, rank, rounds, caller)) return false;
    return true;
}

static uint64_t signature_of(const Call *call) { return hash_of(call) << 1 | call->needs_launch_order * NEEDS_LAUNCH_ORDER; }

/* All ranks have seen that their calls differ, so all come here, to tell each other how. */
static __attribute__((cold, noinline)) Outcome describe(Dispatcher *dispatcher, const Call *call, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    Description own = {0};
    describe_call(call, &own);
    Mismatch *mismatch = new_mismatch(dispatcher, call);
    bool has_all = mismatch;
    if (has_all && config->call_headers) {
        own_header(dispatcher)->description = own;
        post(dispatcher, DESCRIBED);
        has_all = await_all(dispatcher, DESCRIBED, caller);
        for (int rank = 0; rank < config->size; rank++) mismatch->descriptions[rank] = header_of(dispatcher, rank)->description;
    } else if (has_all) {
        has_all = dispatcher->hooks->all_gather(dispatcher, &own, sizeof own, mismatch->descriptions);
    }
    if (!has_all) {
        free(mismatch);
        return FAILED;
    }
    add_mismatch(dispatcher, mismatch);
    return DISAGREED;
}

static Outcome compare_across_machines(Dispatcher *dispatcher, Call *call, Caller *caller) {
    const uint64_t own = signature_of(call);
    uint64_t every[dispatcher->config->size];
    if (!dispatcher->hooks->all_gather(dispatcher, &own, sizeof own, every)) return FAILED;
    for (int rank = 0; rank < dispatcher->config->size; rank++)
        if ((every[rank] ^ own) > NEEDS_LAUNCH_ORDER) return describe(dispatcher, call, caller);
    return DONE;
}

void announce(Dispatcher *dispatcher, const Call *call, int rounds) {
    if (!dispatcher->config->call_headers) return;
    CallHeader *own = own_header(dispatcher);
    own->signature = dispatcher->signature = signature_of(call);
    own->places[INPUT] = call->places[INPUT];
    own->places[OUTPUT] = call->places[OUTPUT];
    post(dispatcher, rounds);
}

static inline Outcome compare(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller) {
    const int size = dispatcher->config->size, own = dispatcher->config->first_local;
    uint64_t differences = 0;
    *are_in_heap = call->places[INPUT] >= 0;
    for (int rank = 0; rank < size; rank++) {
        if (rank == own) continue;
        const CallHeader *theirs = header_of(dispatcher, rank);
        if (!await(dispatcher, rank, 0, caller)) return FAILED;
        differences |= theirs->signature ^ dispatcher->signature;
        *are_in_heap &= theirs->places[INPUT] >= 0;
    }
    call->needs_launch_order |= !!(differences & NEEDS_LAUNCH_ORDER);
    return differences & ~NEEDS_LAUNCH_ORDER ? describe(dispatcher, call, caller) : DONE;
}

Outcome agree(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    if (config->call_headers) return compare(dispatcher, call, are_in_heap, caller);
    *are_in_heap = call->places[INPUT] >= 0;
    return config->local_count == config->size ? DONE : compare_across_machines(dispatcher, call, caller);
}

Outcome agree_and_gather(Dispatcher *dispatcher, Call *call, const void *own, int64_t bytes, void *every, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    bool unused;
    if (config->call_headers) memcpy(own_header(dispatcher)->payload, own, bytes);
    announce(dispatcher, call, 0);
    const Outcome outcome = agree(dispatcher, call, &unused, caller);
    if (outcome != DONE) return outcome;
    if (config->call_headers)
        for (int rank = 0; rank < config->size; rank++) memcpy((char *)every + rank * bytes, header_of(dispatcher, rank)->payload, bytes);
    else if (config->local_count == config->size)
        memcpy(every, own, bytes);
    else if (!dispatcher->hooks->all_gather(dispatcher, own, bytes, every))
        return FAILED;
    return DONE;
}

__attribute__((flatten)) Outcome agree_and_run_rounds(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller) {
    const Prepared *prepared = call->prepared;
    const Table *table = prepared->table;
    Segment segments[call->segment_count];
    unsigned char *swaps = &dispatcher->swaps[dispatcher->calls & 1][prepared->swap_group % SWAP_GROUPS];
    Run run = {prepared,
               table,
               cut_message(call, prepared, dispatcher->config->size, segments),
               call->arrays,
               dispatcher->calls,
               *swaps,
               dispatcher->store_costs};
    const int pieces = run.pipeline.pieces;
    const bool has_output = prepared->has_first_output && call->arrays[OUTPUT].address;
    const bool is_early = call->places[INPUT] < 0 && (!has_output || prepared->splits_first_round);
    run.skipped = 1 << OUTPUT;
    if (is_early) run_round(&run, 0, 0);
    announce(dispatcher, call, is_early);
    const Outcome outcome = compare(dispatcher, call, are_in_heap, caller);
    if (outcome != DONE || *are_in_heap) return outcome;

    /* Whole calls are timed, as an ordinary store's line is written back long after its round. */
    StoreCosts *output_costs = prepared->has_uncached_output ? &dispatcher->output_costs[prepared->collective] : NULL;
    const int64_t started = output_costs ? nanoseconds() : 0;
    run.streams_output = output_costs && should_stream(output_costs, 1, OUTPUT_TRIALS);
    run.skipped = 1 << SCRATCH;
    if (is_early && has_output) run_round(&run, 0, 0);
    run.skipped = 0;
    *swaps += pieces == 1 ? 1 : (pieces - 1) / table->ring + 1;
    for (int round = is_early ? 1 : table->first_round; round < ROUND(table->end_round, pieces); round++) {
        for (const Wait *wait = WAITS_OF(table); wait < WAITS_OF(table) + table->wait_count; wait++)
            if (is_due(wait, round, pieces) && !await(dispatcher, wait->other, round + 1 - wait->lag, caller)) return FAILED;
        run_round(&run, round, 0);
        /* All ranks read the one flag. */
        const Post *wanted = POSTS_OF(table), *end = wanted + table->post_count;
        while (wanted < end && !is_wanted(wanted, round + 1, pieces)) wanted++;
        if (wanted < end) post(dispatcher, round + 1);
    }
    if (output_costs && segments[0].slice)
        record_cost(output_costs, run.streams_output, nanoseconds() - started, pieces * segments[0].slice);
    return DONE;
}

static bool pull_together(Dispatcher *dispatcher, const Call *call, const Segment *segments, bool *has_pulled, Caller *caller) {
    const int size = dispatcher->config->size;
    const Offer *offers[size];
    for (int rank = 0; rank < size; rank++)
        if (!(offers[rank] = &header_of(dispatcher, rank)->offer)->is_dense) return true;
    StoreCosts *costs = call->prepared->has_uncached_output ? &dispatcher->own_copy_costs : NULL;
    own_header(dispatcher)->has_pulled = pull_segments(call, segments, dispatcher->config->first_local, size, offers, costs);
    /* A rank that has given up may have freed its input while it was being read. */
    if (has_failed(dispatcher->config->state) || !finish_together(dispatcher, caller)) return false;
    for (int rank = 0; rank < size; rank++) dispatcher->cannot_pull |= !header_of(dispatcher, rank)->has_pulled;
    *has_pulled = !dispatcher->cannot_pull;
    return true;
}

Outcome agree_and_pull(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller) {
    const Prepared *prepared = call->prepared;
    const int size = dispatcher->config->size;
    const int64_t bytes = bytes_of_call(dispatcher, call);
    PullChoice *choice = &dispatcher->pull_choices[prepared->collective][range_of_pull(bytes)];
    const unsigned turn = choice->turn % PULL_TURNS;
    Outcome outcome;
    if (turn > PULL_TRIALS && choice->is_slower) {
        choice->turn += (outcome = agree_and_run_rounds(dispatcher, call, are_in_heap, caller)) == DONE;
        return outcome;
    }
    Offer *offer = &own_header(dispatcher)->offer;
    Segment segments[call->segment_count];
    cut_message(call, prepared, size, segments);
    make_offer(call, segments, dispatcher->config->first_local, size, offer);
    /* In a trial the rounds start only after the agreement, which costs them about this much. */
    offer->finds_it_slower = choice->costs.nanoseconds_per_byte[true] > 0.9f * choice->costs.nanoseconds_per_byte[false];
    announce(dispatcher, call, 0);
    if ((outcome = compare(dispatcher, call, are_in_heap, caller)) != DONE || *are_in_heap) return outcome;

    /* The judge is a rank that receives. */
    const int judge = (prepared->root + (source_of(prepared->collective) == ROOT)) % size;
    const int64_t started = nanoseconds();
    bool has_pulled = false;
    choice->turn++;
    if (turn <= PULL_TRIALS)
        choice->is_slower = turn < PULL_TRIALS ? turn < PULL_TRIALS / 2 : header_of(dispatcher, judge)->offer.finds_it_slower;
    if (!choice->is_slower && !pull_together(dispatcher, call, segments, &has_pulled, caller)) return FAILED;
    /* All the ranks then make it again, as their next call. */
    if (!has_pulled) dispatcher->calls++, outcome = agree_and_run_rounds(dispatcher, call, are_in_heap, caller);
    if (turn < PULL_TRIALS) record_cost(&choice->costs, has_pulled, nanoseconds() - started, bytes);
    return outcome;
}

bool find_peer_array(Dispatcher *dispatcher, int rank, int buffer, char **address) {
    const int64_t place = header_of(dispatcher, rank)->places[buffer], block = place >> OFFSET_BITS;
    *address = NULL;
    if (place == NO_ARRAY) return true;
    if (!dispatcher->peer_blocks[rank][block] && !dispatcher->hooks->open_block(dispatcher, rank, block)) return false;
    *address = dispatcher->peer_blocks[rank][block] + (place - (block << OFFSET_BITS));
    return true;
}

bool finish_together(Dispatcher *dispatcher, Caller *caller) {
    post(dispatcher, 1);
    return await_all(dispatcher, 1, caller);
}

void release_other_ranks(Dispatcher *dispatcher) { post(dispatcher, 1); }
bool await_first_rank(Dispatcher *dispatcher, Caller *caller) { return await(dispatcher, 0, 1, caller); }

void mark_finished(Dispatcher *dispatcher) {
    atomic_store_explicit(&own_header(dispatcher)->finished_call, dispatcher->calls, memory_order_release);
}
