#include "dispatcher.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call_log.h"
#include "gpu.h"
#include "launch_order.h"
#include "peers.h"
#include "proxy.h"
#include "rounding.h"
#include "tiles.h"
#include "timing.h"
#include "trace.h"
#include "watchdog.h"

/* With this much in a rank's arrays, a call on the host is long enough to let other threads run. */
enum { LONG_BYTES = 65536 };

const char *name_call(const Dispatcher *dispatcher, char name[NAME_BYTES]) {
    const char *suffix = dispatcher->config->name_suffix;
    snprintf(name, NAME_BYTES, "%s #%llu%s", suffix ? "send" : dispatcher->call_name, (unsigned long long)dispatcher->calls,
             suffix ? suffix : "");
    return name;
}

Mismatch *new_mismatch(const Dispatcher *dispatcher, const Call *call) {
    Mismatch *mismatch = malloc(sizeof(Mismatch) + dispatcher->config->size * sizeof(Description));
    if (mismatch) mismatch->ticket = call->ticket, name_call(dispatcher, mismatch->call);
    return mismatch;
}

void add_mismatch(Dispatcher *dispatcher, Mismatch *mismatch) {
    mismatch->next = dispatcher->mismatches;
    while (!atomic_compare_exchange_weak(&dispatcher->mismatches, &mismatch->next, mismatch)) continue;
}

void time_out(const Dispatcher *dispatcher, int cause, uint64_t processes) {
    char name[NAME_BYTES];
    State with_deadline = *dispatcher->config->state;
    with_deadline.timeout = dispatcher->timeout;
    fail(&with_deadline, cause, processes, name_call(dispatcher, name), "");
}

static Outcome give_up(Dispatcher *dispatcher) {
    char name[NAME_BYTES];
    State *state = dispatcher->config->state;
    fail(state, INTERRUPTED, 1ULL << state->process, name_call(dispatcher, name), "");
    return FAILED;
}

static int64_t place_of(const Dispatcher *dispatcher, const Array *array) {
    if (!array->address || !array->count) return NO_ARRAY;
    for (int64_t block = 0; !array->axes && block < dispatcher->block_count; block++) {
        const uint64_t offset = array->address - dispatcher->blocks[block].start;
        if (offset < (uint64_t)dispatcher->blocks[block].bytes) return block << OFFSET_BITS | offset;
    }
    return -1;
}

bool find_in_heap(const Dispatcher *dispatcher, Call *call) {
    const int local = dispatcher->config->local_count;
    bool are_all = dispatcher->block_count;
    for (int i = 0; are_all && i < 2 * local; i++) are_all = place_of(dispatcher, &call->arrays[i]) >= 0;
    for (int i = 0; i < 2; i++) call->places[i] = are_all ? place_of(dispatcher, &call->arrays[i * local]) : -1;
    return are_all;
}

/* On the host, for ranks that all belong to this process, or whose arrays it can all address. */
static bool run_tiled(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    const int threads = config->call_headers ? 1 : prepared->channels;
    if (threads > dispatcher->tile_threads) {
        free(dispatcher->tile_scratch);
        dispatcher->tile_scratch = aligned_alloc(LINE_BYTES, (size_t)threads * TILE_SCRATCH_BYTES);
        dispatcher->tile_threads = dispatcher->tile_scratch ? threads : 0;
        if (!dispatcher->tile_scratch) return false;
    }
    Segment segments[call->segment_count];
    const Pipeline pipeline = cut_message(call, prepared, config->size, segments);
    if (!config->call_headers) {
        run_tiles(prepared, &pipeline, call->arrays, dispatcher->tile_scratch, threads);
        return true;
    }
    Array arrays[2 * config->size];
    for (int i = 0; i < 2 * config->size; i++) {
        if (!find_peer_array(dispatcher, i % config->size, i / config->size, &arrays[i].address)) return false;
        arrays[i].axes = 0;
    }
    run_part_of_tiles(prepared, &pipeline, arrays, dispatcher->tile_scratch, config->first_local, config->size);
    return finish_together(dispatcher, caller);
}

static bool launch_in_order(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, Caller *caller) {
    if (!lock_launch_order(dispatcher, call, caller)) return false;
    const bool has_launched = launch_on_gpus(dispatcher, call, prepared);
    unlock_launch_order(dispatcher, call);
    return has_launched;
}

static Outcome launch_deferred(Dispatcher *dispatcher, Call *call) {
    return order_side_streams(dispatcher, call) && launch_on_gpus(dispatcher, call, call->prepared) ? DONE : FAILED;
}

static Outcome run_call(Dispatcher *dispatcher, Call *call, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    const Prepared *prepared = call->prepared;
    if (!prepared->zero_copy) call->places[INPUT] = call->places[OUTPUT] = -1;
    const bool is_on_host = prepared->kind == TILES || prepared->kind == ROUNDS;
    if (caller && is_on_host && (call->arrays[0].count + call->arrays[config->local_count].count) * prepared->itemsize >= LONG_BYTES)
        caller->will_block(caller);

    if (config->agreement == DEFERRED) return launch_deferred(dispatcher, call);
    if (prepared->kind != ROUNDS) announce(dispatcher, call, 0);
    /* Now, while the announcements travel. It is harmless if the ranks disagree. */
    if (config->gpu_count && prepared->kind != AGREE_ONLY && !order_side_streams(dispatcher, call)) return FAILED;
    bool are_in_heap;
    const Outcome outcome = prepared->may_pull && !dispatcher->cannot_pull ? agree_and_pull(dispatcher, call, &are_in_heap, caller)
                            : prepared->kind == ROUNDS                     ? agree_and_run_rounds(dispatcher, call, &are_in_heap, caller)
                                                                           : agree(dispatcher, call, &are_in_heap, caller);
    if (outcome != DONE) return outcome;
    if (are_in_heap) prepared = prepared->zero_copy;
    if (prepared->kind == AGREE_ONLY || prepared->kind == ROUNDS) return DONE;
    if (prepared->kind == TILES) return run_tiled(dispatcher, call, prepared, caller) ? DONE : FAILED;
    if (caller) caller->will_block(caller);
    if (config->gpu_count) return launch_in_order(dispatcher, call, prepared, caller) ? DONE : FAILED;
    return dispatcher->hooks->enqueue(dispatcher, call, NULL) ? DONE : FAILED;
}

static Outcome begin_call(Dispatcher *dispatcher, Call *call) {
    const GroupConfig *config = dispatcher->config;
    call->needs_launch_order = config->gpu_count && config->call_headers && launches_sends();
    dispatcher->calls++;
    dispatcher->call_name = call->prepared->name, dispatcher->timeout = call->timeout;
    if (has_failed(config->state)) return FAILED;
    return config->agreement == DEFERRED ? log_call(dispatcher, call) : DONE;
}

/* The groups of a process write one `LastCall` from their own threads. Labels are padded, so that this takes a few moves. */
static void store_label(char *target, const char *label) {
    for (uint64_t at = 0, word; at < LABEL_BYTES; at += sizeof word)
        memcpy(&word, label + at, sizeof word), __atomic_store_n((uint64_t *)(target + at), word, __ATOMIC_RELAXED);
}

static void count_call(const Dispatcher *dispatcher, const Call *call) {
    const GroupConfig *config = dispatcher->config;
    Prepared *prepared = (Prepared *)call->prepared;
    LastCall *last = config->state->last_call;
    const int64_t bytes = bytes_of_call(dispatcher, call);
    __atomic_store_n(&last->number, dispatcher->calls + 1, __ATOMIC_RELAXED), __atomic_store_n(&last->bytes, bytes, __ATOMIC_RELAXED);
    store_label(last->name, config->name ? config->name : prepared->name), store_label(last->group, config->label);
    prepared->calls++, prepared->bytes += bytes;
}

static Outcome end_call(Dispatcher *dispatcher, const Call *call, Outcome outcome) {
    if (outcome == FAILED) {
        give_up(dispatcher);
        if (!dispatcher->first_failed) dispatcher->first_failed = call->ticket;
    } else if (dispatcher->config->call_headers) {
        mark_finished(dispatcher);
    }
    atomic_store_explicit(&dispatcher->launched, call->ticket, memory_order_release);
    return outcome;
}

static Outcome make_call(Dispatcher *dispatcher, Call *call, Caller *caller) {
    const bool is_users = call->prepared->trace_fields && !call->is_forced, is_traced = is_users && dispatcher->config->trace;
    if (is_users) count_call(dispatcher, call);
    const int64_t started = is_traced ? nanoseconds() : 0;
    const uint64_t callers = use_default_rounding();
    Outcome outcome = begin_call(dispatcher, call);
    if (outcome == DONE) outcome = run_call(dispatcher, call, caller);
    restore_rounding(callers);
    if (is_traced) trace_call(dispatcher->config, call, dispatcher->calls, started, outcome == DISAGREED, outcome == FAILED);
    return end_call(dispatcher, call, outcome);
}

/* A copy of a call. Its arrays, streams, events and rows follow it. */
typedef struct {
    QueuedTask task;
    Dispatcher *dispatcher;
    Call call;
} QueuedCall;

static void run_queued(QueuedTask *task) {
    QueuedCall *queued = (QueuedCall *)task;
    make_call(queued->dispatcher, &queued->call, NULL);
    drop_ready_events(queued->dispatcher, &queued->call);
    free(queued);
}

static Outcome queue_call(Dispatcher *dispatcher, const Call *call) {
    const int local = dispatcher->config->local_count, gpus = dispatcher->config->gpu_count;
    const size_t array_bytes = 2 * local * sizeof(Array), row_bytes = call->segment_count * sizeof(int64_t);
    QueuedCall *queued = calloc(1, sizeof(QueuedCall) + array_bytes + (local + gpus) * sizeof(void *) + row_bytes);
    if (!queued) return give_up(dispatcher);
    *queued = (QueuedCall){{.run = run_queued}, dispatcher, *call};
    Call *copy = &queued->call;
    copy->arrays = memcpy(queued + 1, call->arrays, array_bytes);
    copy->streams = memcpy(copy->arrays + 2 * local, call->streams, local * sizeof(void *));
    copy->ready = copy->streams + local;
    copy->rows = memcpy(copy->ready + gpus, call->rows, row_bytes);
    if ((call->prepared->kind == AGREE_ONLY || record_ready_events(dispatcher, copy)) && queue_push(&dispatcher->queue, &queued->task))
        return DONE;
    free(queued);
    return give_up(dispatcher);
}

bool await_launch(Dispatcher *dispatcher, uint64_t ticket, double seconds, Caller *caller) {
    Queue *queue = &dispatcher->queue;
    for (int64_t started = 0, polled = 0;;) {
        const uint64_t finished = queue->finished;
        if (dispatcher->launched >= ticket || queue_is_idle(queue)) return true;
        if (!started) started = polled = nanoseconds();
        const double left = seconds * 1e9 - (nanoseconds() - started);
        if (left <= 0) return false;
        if (caller) caller->will_block(caller);
        dispatcher->queue_waiters++;
        queue_wait(queue, finished, fmin(left, POLL_NANOSECONDS));
        dispatcher->queue_waiters--;
        if (nanoseconds() - polled < POLL_NANOSECONDS) continue;
        if (caller && !caller->poll(caller, dispatcher)) return false;
        polled = nanoseconds();
    }
}

/* Queued calls come first. Each of their waits has its own deadline. */
static bool await_queue(Dispatcher *dispatcher, Caller *caller) {
    return queue_is_idle(&dispatcher->queue) || await_launch(dispatcher, dispatcher->issued, INFINITY, caller);
}

Outcome dispatch(Dispatcher *dispatcher, Call *call, Caller *caller) {
    const GroupConfig *config = dispatcher->config;
    call->prepared = prepared_for(dispatcher, call);
    /* On GPUs a collective only waits for the other hosts, which is not worth a thread. */
    const bool is_queued =
        call->is_async && !call->is_captured && (!config->gpu_count || config->queues_gpu_calls || call->prepared->kind == AGREE_ONLY);
    if (!is_queued && !await_queue(dispatcher, caller)) return give_up(dispatcher);
    call->ticket = ++dispatcher->issued, call->timeout = config->state->timeout;
    return is_queued ? queue_call(dispatcher, call) : make_call(dispatcher, call, caller);
}

Outcome follow_call(Dispatcher *dispatcher, Call *call, bool is_collective) {
    call->ticket = dispatcher->issued, call->timeout = dispatcher->config->state->timeout;
    count_call(dispatcher, call);
    return is_collective ? begin_call(dispatcher, call) : has_failed(dispatcher->config->state) ? FAILED : DONE;
}

Outcome exchange(Dispatcher *dispatcher, Call *call, const void *own, int64_t bytes, void *every, Caller *caller) {
    if (!await_queue(dispatcher, caller)) return give_up(dispatcher);
    call->ticket = ++dispatcher->issued, call->timeout = dispatcher->config->state->timeout;
    const Outcome outcome = begin_call(dispatcher, call);
    return end_call(dispatcher, call, outcome == DONE ? agree_and_gather(dispatcher, call, own, bytes, every, caller) : outcome);
}

uint64_t finished_ticket(Dispatcher *dispatcher) {
    /* In this order, as the queue's thread puts a call on its streams before it counts it. */
    const uint64_t launched = dispatcher->launched, running = first_running_ticket(dispatcher);
    return running <= launched ? running - 1 : launched;
}

bool open_dispatcher(Dispatcher *dispatcher) {
    add_to_launch_order(dispatcher->config);
    return open_gpus(dispatcher) && open_proxies(dispatcher) && (!dispatcher->config->is_watched || start_watchdog(dispatcher));
}

bool close_dispatcher(Dispatcher *dispatcher, int64_t nanoseconds) {
    if (!queue_stop(&dispatcher->queue, nanoseconds) || !close_proxies(dispatcher, nanoseconds) || !stop_watchdog(dispatcher, nanoseconds))
        return false;
    close_gpus(dispatcher);
    free(dispatcher->tile_scratch);
    free(dispatcher->blocks);
    free(dispatcher->peer_blocks);
    return true;
}
