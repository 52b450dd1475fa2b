#include "copy_engine.h"

#include "kernel_launch.h"
#include "rounds.h"

enum { HAND_OVER_THREADS = 128 };

#define FOR_EACH_BIT(index, bits)                      \
    for (int index = 0; index < COPY_STREAMS; index++) \
        if ((bits) >> index & 1)

int count_copy_rounds(const GroupConfig *config, const Prepared *prepared, const Pipeline *pipeline) {
    int end = 0;
    for (int g = 0; g < config->gpu_count; g++)
        for (int rank = 0; rank < config->gpus[g].rank_count; rank++) {
            const int own = ROUND(table_of(&prepared->launches[g], rank)->end_round, pipeline->pieces);
            if (own > end) end = own;
        }
    return end + COPY_LAG;
}

/* The items of a step's piece in this round, which start at `*start` in the segment. */
static int64_t items_of(const CopyCall *call, const Step *step, int round, int64_t *start, int64_t *slice) {
    const unsigned piece = round - step->stage;
    if (piece >= (unsigned)call->pipeline->pieces) return 0;
    const int segment = call->prepared->launches[call->g].segments[step->segment];
    const struct Span span = span_of(step, &call->pipeline->segments[segment], call->pipeline->shift);
    const int64_t whole = span.slice * call->prepared->channels;
    *start = span.first + piece * whole, *slice = span.slice;
    return lesser(whole, span.length - piece * whole);
}

/* A copy whose issue is put off, as the next may continue it at both ends. `piece_bytes` has the gap after a short piece. */
typedef struct {
    char *target;
    const char *source;
    int64_t bytes, piece_bytes;
} Copy;

static int flush(const Copy *copy, void *stream) { return copy->bytes ? driver.copy(copy->target, copy->source, copy->bytes, stream) : 0; }

/* A copy's source or target: a handle, and the first item there. The handle is 0 for an output that is not wanted. */
static void locate(const CopyCall *call, const Table *table, const Step *step, const Operand *operand, int round, int64_t start,
                   int64_t piece_bytes, unsigned long long *handle, long long *first) {
    const Launch *launch = &call->prepared->launches[call->g];
    if (operand->buffer == SCRATCH) {
        const uint64_t copy = (round - step->stage + operand->written_stage) % table->ring;
        *handle = operand->place + copy * operand->stride + SLOTS_BEFORE(*operand) * piece_bytes, *first = 0;
        return;
    }
    *first = call->pipeline->segments[launch->segments[step->segment]].first[operand->buffer] + start;
    /* The descriptions of strided arrays lie in the order of the launch's arrays. */
    const Array *description = call->config->gpus[call->g].strided,
                *array = local_array(call->config, call->call, launch->arrays[operand->array]);
    for (int i = 0; i < operand->array; i++) description += local_array(call->config, call->call, launch->arrays[i])->axes > 0;
    *handle = array->axes ? STRIDED | (uintptr_t)description : (uintptr_t)array->address;
}

/* Makes a copy stream wait for the kernels so far. */
static int catch_up(CopyCall *call, int index) {
    if (call->caught_up >> index & 1) return 0;
    TRY(open_copy_stream(call->copies, index));
    if (!call->caught_up) TRY(driver.record(call->marker, call->stream, 0));
    call->caught_up |= 1 << index;
    return driver.wait(call->copies->streams[index], call->marker, 0);
}

static int issue_copy(CopyCall *call, const Table *table, const Step *step, int round, Copy *pending) {
    int64_t start, slice;
    MoveArguments move = {.count = items_of(call, step, round, &start, &slice)};
    if (move.count <= 0) return 0;
    const Operand *source = OPERANDS_OF(table) + step->first_operand, *target = source + 1;
    const int piece = round - step->stage, bit = 1 << step->position, itemsize = call->prepared->itemsize;
    const int64_t each = slice_bytes(table->wire, slice, itemsize), piece_bytes = each * call->prepared->channels;
    locate(call, table, step, source, round, start, piece_bytes, &move.source, &move.source_first);
    locate(call, table, step, target, round, start, piece_bytes, &move.target, &move.target_first);
    if (!move.target) return 0;

    if (source->buffer != INPUT || piece >= table->ring || !(call->used & bit)) TRY(catch_up(call, step->position));
    if (step->is_read_later || piece + table->ring < call->pipeline->pieces) call->awaited[round % COPY_LAG] |= bit;
    call->used |= bit, call->unmarked |= bit;
    void *stream = call->copies->streams[step->position];
    /* A copy engine takes no strides. */
    if ((move.source | move.target) & STRIDED)
        return launch_move(&call->prepared->launches[call->g], stream, &move, call->prepared->channels);
    const int64_t bytes = move.count / slice * each + wire_bytes(table->wire, move.count % slice, itemsize);
    const Copy copy = {(char *)move.target + move.target_first * itemsize, (char *)move.source + move.source_first * itemsize, bytes,
                       piece_bytes};
    Copy *last = &pending[step->position];
    if (SLOTS_BEFORE(*source) && last->target + last->piece_bytes == copy.target && last->source + last->piece_bytes == copy.source) {
        last->bytes = last->piece_bytes + bytes, last->piece_bytes += piece_bytes;
        return 0;
    }
    TRY(flush(last, stream));
    *last = copy;
    return 0;
}

static bool has_arithmetic(const CopyCall *call, const Table *table, int round) {
    int64_t start, slice;
    for (int i = 0; i < table->step_count; i++)
        if (items_of(call, STEPS_OF(table) + i, round, &start, &slice) > 0) return true;
    return false;
}

static bool has_hand_over(const Table *table, int round, int pieces) {
    for (int i = 0; i < table->post_count; i++)
        if (is_wanted(POSTS_OF(table) + i, round + 1 - COPY_LAG, pieces)) return true;
    for (int i = 0; i < table->wait_count; i++)
        if (is_due(WAITS_OF(table) + i, round, pieces)) return true;
    return false;
}

static int mark(CopyCall *call, unsigned streams, int round) {
    FOR_EACH_BIT(i, streams) TRY(driver.record(call->copies->ends[i][round % COPY_LAG], call->copies->streams[i], 0));
    call->unmarked &= ~streams, call->awaited[round % COPY_LAG] |= streams;
    return 0;
}

int issue_copy_round(CopyCall *call, RunArguments *arguments, int round, int count) {
    const Launch *launch = &call->prepared->launches[call->g];
    const bool is_last = round == count - 1;
    bool computes = false, hands_over = round == 0 || is_last;
    for (int rank = 0; rank < arguments->ranks; rank++) {
        computes |= has_arithmetic(call, table_of(launch, rank), round);
        hands_over |= has_hand_over(table_of(launch, rank), round, call->pipeline->pieces);
    }
    if (is_last) TRY(mark(call, call->unmarked, round));
    FOR_EACH_BIT(i, call->awaited[round % COPY_LAG]) TRY(driver.wait(call->stream, call->copies->ends[i][round % COPY_LAG], 0));
    if (hands_over || computes || call->awaited[round % COPY_LAG]) call->caught_up = 0;
    call->awaited[round % COPY_LAG] = 0;

    arguments->part = round, arguments->ends_call = is_last;
    if (hands_over) TRY(launch_kernel(launch->hand_over, 1, HAND_OVER_THREADS, call->stream, arguments));
    KernelState *states = arguments->control.states;
    arguments->control.states = NULL;
    if (computes) TRY(launch_run(&call->config->gpus[call->g], launch, call->prepared->channels, call->stream, arguments));
    arguments->control.states = states;

    Copy pending[COPY_STREAMS] = {0};
    for (int rank = 0; rank < arguments->ranks; rank++) {
        const Table *table = table_of(launch, rank);
        for (int i = 0; i < table->dma_count; i++) TRY(issue_copy(call, table, STEPS_OF(table) + table->step_count + i, round, pending));
    }
    for (int i = 0; i < COPY_STREAMS; i++) TRY(flush(&pending[i], call->copies->streams[i]));
    return mark(call, call->awaited[round % COPY_LAG], round);
}
