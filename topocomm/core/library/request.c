#include "request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../src/gpu.h"
#include "../src/libraries.h"
#include "../src/orders.h"
#include "../src/proxy.h"
#include "../src/timing.h"
#include "../src/trace.h"
#include "messages.h"

/* From this size on, the launches of one call could fill a GPU's queue. */
enum { MANY_LAUNCHES_BYTES = 4 << 20, SEARCHED_LINES = 64 };
#define CU_STREAM_PER_THREAD ((void *)2)

static int64_t segment_bytes(const Request *request) {
    static const int itemsizes[NCCL_TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return request->count * itemsizes[request->type];
}

static bool is_rooted(int collective) { return collective < SEND && (source_of(collective) == ROOT || target_of(collective) == ROOT); }

static int read_capture(Request *request) {
    void *before = NULL, *own;
    int status = 0;
    if (request->stream <= CU_STREAM_LEGACY) return 0;
    const bool needs_context = request->stream == CU_STREAM_PER_THREAD;
    if (needs_context) TRY(driver.get_context(&before) ?: primary_context(request->rank->identity.device, &own) ?: driver.set_context(own));
    const int error = driver.capture_info(request->stream, &status, &request->capture, NULL, NULL, NULL);
    if (needs_context) driver.set_context(before);
    request->kind.is_captured = status != 0;
    return error;
}

int classify(Request *request) {
    const int collective = request->collective, size = request->rank->identity.size;
    const int64_t each = segment_bytes(request);
    const bool has_parts = source_of(collective) == EACH || target_of(collective) == EACH;
    request->kind = (CallKind){is_collective(request) ? size_class(each * (has_parts ? size : 1), each) : 0, collective};
    if (request->rank->has_windows) request->kind.circumstance = WITH_WINDOWS;
    if (reduces(request)) request->kind.type = request->type, request->kind.op = lesser(request->op, PREMULTIPLIED);
    if (is_rooted(collective)) request->kind.root = request->root;
    if (read_capture(request)) return remember_error(NCCL_CUDA_ERROR, "CUDA does not accept the call's stream.");
    return look_up_kind(request);
}

/* The first call that we serve brings the GPU's streams, events and threads. */
static bool take_config(Rank *rank, const GroupConfig *config) {
    Dispatcher *dispatcher = &rank->dispatcher;
    pthread_mutex_lock(&rank->lock);
    bool is_open = !rank->is_leaving;
    if (is_open && config != dispatcher->config) dispatcher->config = config, is_open = open_gpus(dispatcher) && open_proxies(dispatcher);
    pthread_mutex_unlock(&rank->lock);
    return is_open;
}

static __attribute__((cold, noinline)) int prepare(Request *request, KnownKind **bucket) {
    Rank *rank = request->rank;
    State *state = rank->dispatcher.config->state;
    Answer answer;
    /* Loading a kernel would wait for those that the failure has left stuck. */
    if (has_failed(state) || !ask(rank, &(Question){PREPARE, .kind = request->kind}, NULL, 0, &answer)) return explain_failure(rank, NULL);
    if (answer.error) return remember_error(answer.error, answer.text);
    KnownKind *known = malloc(sizeof(KnownKind));
    if (!known || !take_config(rank, answer.config)) {
        free(known);
        fail(state, INTERRUPTED, 1ULL << state->process, "Preparing a call", "");
        return explain_failure(rank, NULL);
    }
    *known = (KnownKind){*bucket, request->kind, request->prepared = answer.prepared};
    *bucket = known;
    return 0;
}

int look_up_kind(Request *request) {
    const CallKind *kind = &request->kind;
    KnownKind **bucket = &request->rank->kinds[mix(kind->size_class, kind->collective << 8 | kind->type << 4 | kind->op) % KIND_BUCKETS];
    for (const KnownKind *each = *bucket; each; each = each->next)
        if (memcmp(&each->kind, kind, sizeof *kind) == 0) return request->prepared = each->prepared, 0;
    return prepare(request, bucket);
}

/* Enters a captured call in the ledger. Returns where its kernel is to count the graph's replays, if it is the one to. */
static unsigned long long *enter_in_ledger(const Request *request, const Prepared *prepared, int64_t bytes) {
    Ledger *ledger = request->rank->ledger;
    CapturedCalls *own = NULL;
    bool is_counted = false;
    for (int i = ledger->line_count - 1; i >= 0 && i >= ledger->line_count - SEARCHED_LINES; i--) {
        CapturedCalls *line = &ledger->lines[i];
        if (line->capture != request->capture) continue;
        is_counted |= line->counts_replays;
        if (line->prepared == prepared) own = line;
    }
    if (!own && ledger->line_count == LEDGER_LINES) return NULL;
    if (!own) *(own = &ledger->lines[ledger->line_count++]) = (CapturedCalls){request->capture, .prepared = prepared};
    own->calls++, own->bytes += bytes;
    if (is_counted || !is_served(request)) return NULL;
    own->counts_replays = true;
    return ledger->replays_on_gpus + (own - ledger->lines);
}

/* NCCL ignores the buffers that a rank does not need. False if one that it needs is null. */
static bool place_arrays(const Request *request, int64_t items, Array arrays[2]) {
    const int source = source_of(request->collective), target = target_of(request->collective), size = request->rank->identity.size;
    const bool is_root = request->root == request->rank->identity.rank, sends = source != ROOT || is_root;
    const bool receives =
        (target != ROOT || is_root) && !(request->collective == BROADCAST && is_root && request->input == request->output);
    arrays[INPUT].address = sends ? (char *)request->input : NULL, arrays[INPUT].count = sends * items * (target == EACH ? size : 1);
    arrays[OUTPUT].address = receives ? request->output : NULL, arrays[OUTPUT].count = receives * items * (source == EACH ? size : 1);
    arrays[INPUT].axes = arrays[OUTPUT].axes = 0;
    return (!sends || request->input) && (!receives || request->output);
}

static Call call_of(const Request *request, int64_t *rows, int segment_count) {
    const int64_t items = segment_bytes(request) / request->prepared->itemsize;
    for (int i = 0; i < segment_count; i++) rows[i] = items;
    return (Call){request->prepared, .rows = rows,     .segment_count = segment_count,           .row_length = 1,
                  .axes = 1,         .shape = {items}, .is_captured = request->kind.is_captured, .places = {-1, -1}};
}

/* With more than MAX_RANKS, the helper describes every call as a broadcast, which has one. */
static int segments_of(const Request *request) { return segment_count_of(request->prepared->collective, request->rank->identity.size); }

static Outcome make(Request *request, Call *call, bool has_more_ranks) {
    Dispatcher *dispatcher = &request->rank->dispatcher;
    const Prepared *prepared = call->prepared = prepared_for(dispatcher, call);
    const int64_t bytes = call->is_captured || has_more_ranks ? bytes_of_call(dispatcher, call) : 0;
    if (call->is_captured) call->replays = enter_in_ledger(request, prepared, bytes);
    if (!is_served(request)) {
        const Outcome outcome = follow_call(dispatcher, call, is_collective(request));
        request->number = is_collective(request) ? dispatcher->calls : 0;
        return outcome;
    }
    /* A launch into a full queue would wait for the ranks that this thread has yet to launch. */
    call->is_async =
        has_more_ranks && !call->is_captured && bytes >= MANY_LAUNCHES_BYTES && (prepared->kind == COPIES || prepared->low_latency_blocks);
    const Outcome outcome = dispatch(dispatcher, call, NULL);
    if (call->is_async) request->ticket = call->ticket;
    return outcome;
}

int add_to_launch(const Request *request) {
    Rank *rank = request->rank;
    pthread_mutex_lock(&rank->lock);
    /* The program has not asked whether NCCL's last launch is done. */
    if (rank->is_launching && !rank->is_leaving) end_late_launch(rank);
    const int error = rank->is_leaving ? 0
                                       : add_stream(rank, request->stream, is_served(request), request->kind.is_captured,
                                                    request->kind.is_captured ? request->capture : 0);
    pthread_mutex_unlock(&rank->lock);
    return error;
}

int begin_request(Request *request, bool has_more_ranks) {
    Rank *rank = request->rank;
    const int segment_count = segments_of(request);
    int64_t rows[segment_count];
    Array arrays[2];
    Call call = call_of(request, rows, segment_count);
    call.arrays = arrays, call.streams = &request->stream;
    if (is_served(request) && !place_arrays(request, rows[0], arrays)) return remember_error(NCCL_INVALID_ARGUMENT, "A buffer is null.");
    if (rank->dispatcher.config->trace) request->started = nanoseconds();
    pthread_mutex_lock(&rank->lock);
    int error = rank->is_leaving     ? remember_error(NCCL_INVALID_USAGE, "The communicator has been ended.")
                : is_served(request) ? before_own_call(rank, request->stream)
                                     : 0;
    if (!error && make(request, &call, has_more_ranks) != DONE) error = explain_failure(rank, rank->dispatcher.mismatches);
    pthread_mutex_unlock(&rank->lock);
    return error;
}

static __attribute__((noinline)) int await_own_thread(Request *request) {
    Rank *rank = request->rank;
    pthread_mutex_lock(&rank->lock);
    const bool is_launched = !rank->is_leaving && await_launch(&rank->dispatcher, request->ticket, INFINITY, NULL) &&
                             !rank->dispatcher.mismatches && order_after_call(&rank->dispatcher, request->ticket, &request->stream);
    const int error = is_launched && !has_rank_failed(rank) ? 0 : explain_failure(rank, rank->dispatcher.mismatches);
    pthread_mutex_unlock(&rank->lock);
    return error;
}

int end_request(Request *request) {
    if (request->ticket) return await_own_thread(request);
    if (request->started && !is_served(request)) {
        int64_t rows[segments_of(request)];
        const Call call = call_of(request, rows, segments_of(request));
        trace_call(request->rank->dispatcher.config, &call, request->number, request->started, false, false);
    }
    return 0;
}

static int call_nccl(const Request *r) {
    switch (r->collective) {
        case ALL_REDUCE:
            return real.ncclAllReduce(r->input, r->output, r->count, r->type, r->op, r->comm, r->stream);
        case REDUCE:
            return real.ncclReduce(r->input, r->output, r->count, r->type, r->op, r->root, r->comm, r->stream);
        case REDUCE_SCATTER:
            return real.ncclReduceScatter(r->input, r->output, r->count, r->type, r->op, r->comm, r->stream);
        case BROADCAST:
            return real.ncclBroadcast(r->input, r->output, r->count, r->type, r->root, r->comm, r->stream);
        case SCATTER:
            return real.ncclScatter(r->input, r->output, r->count, r->type, r->root, r->comm, r->stream);
        case ALL_GATHER:
            return real.ncclAllGather(r->input, r->output, r->count, r->type, r->comm, r->stream);
        case GATHER:
            return real.ncclGather(r->input, r->output, r->count, r->type, r->root, r->comm, r->stream);
        case ALL_TO_ALL:
            return real.ncclAlltoAll(r->input, r->output, r->count, r->type, r->comm, r->stream);
        case SEND:
            return real.ncclSend(r->input, r->count, r->type, r->root, r->comm, r->stream);
        default:
            return real.ncclRecv(r->output, r->count, r->type, r->root, r->comm, r->stream);
    }
}

int forward(const Request *request) { return from_nccl(call_nccl(request)); }
