#include "rounds.h"

#include <stdbool.h>

#include "strided.h"
#include "timing.h"

enum { TILE_BYTES = 8192, LEAST_STREAMED_BYTES = 2048, MOST_TOGETHER = 4, SCRATCH_TRIALS = 16 };

/* The reader of streamed scratch has to fetch it from memory, which the writer's clock does not show. So between
 * processes, streaming must win by this margin. A GPU reads from memory either way, so for one it need only win. */
static const float SCRATCH_MARGIN = 1.5f;

/* One step's slice. */
typedef struct {
    const Step *step;
    int piece;
    int64_t start, length; /* In elements of the segment. */
    int64_t in_slot;       /* The bytes of the other channels' slices that come before it. */
} Slice;

/* Where the operand's slice begins. Null for a strided array, or for an output that is not wanted. */
static inline char *place_of(const Run *run, const Slice *slice, const Operand *operand) {
    if (operand->buffer != SCRATCH) {
        const Array *array = &run->arrays[operand->buffer];
        const int64_t first = run->pipeline.segments[slice->step->segment].first[operand->buffer] + slice->start;
        return array->address && !array->axes ? array->address + first * run->prepared->itemsize : NULL;
    }
    const int ring = run->table->ring, piece = slice->piece, round = piece + operand->written_stage;
    const bool is_swapped = (run->swaps + (piece < ring ? 0 : piece / ring)) & 1;
    return (char *)operand->place + is_swapped * (operand->swap & ~1) + (run->call & 1) * run->table->half +
           (int64_t)(round < ring ? round : round % ring) * operand->stride + slice->in_slot;
}

static bool is_skipped(const Run *run, const Operand *target) { return run->skipped >> target->buffer & 1; }
/* A slot that is swapped is in this core's cache already. */
static bool is_cold_scratch(const Operand *target) { return target->buffer == SCRATCH && !target->swap; }

/* Whatever is strided or streamed goes by way of a tile in the first cache. `streamed` has a bit for each buffer. */
static __attribute__((noinline)) void run_in_tiles(const Run *run, Slice slice, unsigned streamed) {
    const Step *step = slice.step;
    const Operand *sources = OPERANDS_OF(run->table) + step->first_operand, *targets = sources + step->source_count;
    const long long *first = run->pipeline.segments[step->segment].first;
    const int64_t itemsize = run->prepared->itemsize, most = TILE_BYTES / itemsize;
    _Alignas(64) char gathered[TILE_BYTES], spare[TILE_BYTES];
    char *from[MAX_SOURCES], *to[MAX_TARGETS], *places[MAX_SOURCES + MAX_TARGETS], **ends = places + step->source_count;
    float weights[MAX_SOURCES];
    bool streams[MAX_TARGETS];
    for (int i = 0; i < step->source_count; i++) places[i] = place_of(run, &slice, &sources[i]), weights[i] = sources[i].weight;
    for (int i = 0; i < step->target_count; i++) {
        ends[i] = is_skipped(run, &targets[i]) ? NULL : place_of(run, &slice, &targets[i]);
        streams[i] = streamed >> targets[i].buffer & 1 && (targets[i].buffer != SCRATCH || is_cold_scratch(&targets[i]));
    }
    for (int64_t done = 0; done < slice.length; done += most) {
        const int64_t count = lesser(most, slice.length - done), at = done * itemsize, start = slice.start + done;
        Reduction reduction = {to, (const char *const *)from, weights, step->source_count, .divisor = step->divisor};
        for (int i = 0; i < step->source_count; i++) {
            from[i] = places[i] ? places[i] + at : gathered;
            if (!places[i]) gather(gathered, &run->arrays[INPUT], first[INPUT] + start, count, itemsize);
        }
        for (int i = 0; i < step->target_count; i++)
            if (ends[i] && !streams[i]) to[reduction.target_count++] = ends[i] + at;
        if (step->source_count > 1 && !reduction.target_count) to[reduction.target_count++] = spare;
        combine(run->prepared->loop, &reduction, count * itemsize);

        char *result = step->source_count > 1 ? to[0] : from[0];
        for (int i = 0; i < step->target_count; i++) {
            if (ends[i] && streams[i] && ends[i] + at != result)
                stream(ends[i] + at, result, count * itemsize);
            else if (!ends[i] && !is_skipped(run, &targets[i]) && run->arrays[OUTPUT].address)
                scatter(&run->arrays[OUTPUT], result, first[OUTPUT] + start, count, itemsize);
        }
    }
    if (streamed) finish_streaming();
}

/* With a narrow wire. Strided arrays go by way of a tile, a group of values at a time. */
static __attribute__((noinline)) void run_narrow(const Run *run, const Slice *slice) {
    const Step *step = slice->step;
    const Operand *operands = OPERANDS_OF(run->table) + step->first_operand;
    const long long *first = run->pipeline.segments[step->segment].first;
    const int itemsize = run->prepared->itemsize;
    _Alignas(64) char gathered[4 * WIRE_GROUP], scattered[4 * WIRE_GROUP];
    char *places[MAX_SOURCES + MAX_TARGETS];
    float weights[MAX_SOURCES];
    bool is_narrow[MAX_SOURCES + MAX_TARGETS];
    for (int64_t done = 0; done < slice->length; done += WIRE_GROUP) {
        const int64_t count = lesser(WIRE_GROUP, slice->length - done), start = slice->start + done;
        NarrowReduction narrow = {{places + step->source_count, (const char *const *)places, weights, step->source_count, 0, step->divisor},
                                  is_narrow};
        bool scatters = false;
        for (int i = 0, used = 0; i < step->source_count + step->target_count; i++) {
            const bool is_source = i < step->source_count, in_scratch = operands[i].buffer == SCRATCH;
            char *place = place_of(run, slice, &operands[i]);
            narrow.narrows_outputs |= !is_source && in_scratch;
            if (!is_source && (is_skipped(run, &operands[i]) || (!in_scratch && !run->arrays[OUTPUT].address))) continue;
            if (is_source) weights[i] = operands[i].weight;
            if (is_source && !place) gather(gathered, &run->arrays[INPUT], first[INPUT] + start, count, itemsize);
            scatters |= !is_source && !place;
            narrow.reduction.target_count += !is_source;
            is_narrow[used] = in_scratch;
            places[used++] = place       ? place + wire_bytes(in_scratch ? run->table->wire : WIRE_EXACT, done, itemsize)
                             : is_source ? gathered
                                         : scattered;
        }
        ((NarrowLoop)run->prepared->loop)(&narrow, count);
        if (scatters) scatter(&run->arrays[OUTPUT], scattered, first[OUTPUT] + start, count, itemsize);
    }
}

/* Steps of one length on dense operands, which wait to be run together. */
typedef struct {
    int count;
    int64_t bytes;
    Reduction reductions[MOST_TOGETHER];
    char *places[MOST_TOGETHER][MAX_SOURCES + MAX_TARGETS];
    float weights[MOST_TOGETHER][MAX_SOURCES];
} Batch;

static void run_batch(const Run *run, Batch *batch) {
    if (batch->count) ((Loop)run->prepared->loop)(batch->reductions, batch->count, batch->bytes);
    batch->count = 0;
}

static inline __attribute__((always_inline)) void add_to_batch(const Run *run, Batch *batch, const Slice *slice, bool streams) {
    const Step *step = slice->step;
    const Operand *operand = OPERANDS_OF(run->table) + step->first_operand;
    const int64_t bytes = slice->length * run->prepared->itemsize;
    if (batch->count == MOST_TOGETHER || batch->bytes != bytes) run_batch(run, batch);
    char **sources = batch->places[batch->count], **targets = sources + step->source_count;
    float *weights = batch->weights[batch->count];
    uint64_t reused = 0;
    int written = 0;
    for (int i = 0; i < step->source_count; i++, operand++) {
        sources[i] = place_of(run, slice, operand), weights[i] = operand->weight;
        reused |= (uint64_t)(operand->buffer == SCRATCH && operand->swap) << i;
    }
    for (int i = 0; i < step->target_count; i++, operand++)
        if (!is_skipped(run, operand) && (targets[written] = place_of(run, slice, operand))) written++;
    batch->reductions[batch->count++] =
        (Reduction){targets, (const char *const *)sources, weights, step->source_count, written, step->divisor, reused, streams};
    batch->bytes = bytes;
}

/* For a slice that is long or strided. It may be worth streaming, which is found out by timing both ways. */
static __attribute__((noinline)) void run_or_stream(const Run *run, Batch *batch, Slice slice) {
    const Step *step = slice.step;
    const Operand *operands = OPERANDS_OF(run->table) + step->first_operand;
    const int64_t bytes = slice.length * run->prepared->itemsize;
    /* A reduction also waits for its sources, so its times say nothing about a copy's. */
    StoreCosts *costs = run->costs ? run->costs + (step->source_count > 1) : NULL;
    bool is_timed = false, is_strided = false, has_output = false, writes_only_cold_scratch = true;
    for (int i = 0; i < step->source_count + step->target_count; i++) {
        const bool is_written = i >= step->source_count && !is_skipped(run, &operands[i]);
        is_strided |= operands[i].buffer != SCRATCH && run->arrays[operands[i].buffer].axes;
        has_output |= is_written && operands[i].buffer == OUTPUT;
        writes_only_cold_scratch &= !is_written || is_cold_scratch(&operands[i]);
        is_timed |= is_written && costs && is_cold_scratch(&operands[i]) && bytes >= LEAST_STREAMED_BYTES;
    }
    const bool streams_scratch = is_timed && should_stream(costs, run->arrays ? SCRATCH_MARGIN : 1, SCRATCH_TRIALS);
    const unsigned streamed = streams_scratch << SCRATCH | (run->streams_output && has_output) << OUTPUT;
    /* The steps keep their order, as one may write the slot that an earlier one reads. */
    if (is_timed || is_strided || streamed) run_batch(run, batch);
    const int64_t started = is_timed ? nanoseconds() : 0;
    const bool loop_streams = streams_scratch && writes_only_cold_scratch && step->source_count > 1;
    is_strided || (streamed && !loop_streams) ? run_in_tiles(run, slice, streamed) : add_to_batch(run, batch, &slice, loop_streams);
    if (!is_timed || is_strided) return;
    run_batch(run, batch);
    finish_streaming();
    record_cost(costs, streams_scratch, nanoseconds() - started, bytes);
}

void run_round(const Run *run, int round, int channel) {
    const Table *table = run->table;
    const bool is_dense = !run->arrays || !(run->arrays[INPUT].axes | run->arrays[OUTPUT].axes);
    const int64_t itemsize = run->prepared->itemsize;
    Batch batch;
    batch.count = batch.bytes = 0;
    for (const Step *step = STEPS_OF(table), *end = step + table->step_count; step < end; step++) {
        const unsigned piece = round - step->stage, pieces = run->pipeline.pieces;
        if (piece >= pieces) continue;
        const struct Span span = span_of(step, &run->pipeline.segments[step->segment], run->pipeline.shift);
        const int64_t before = ((int64_t)piece * run->prepared->channels + channel) * span.slice;
        const Slice slice = {step, piece, span.first + before, lesser(span.slice, span.length - before),
                             channel * slice_bytes(table->wire, span.slice, itemsize)};
        if (slice.length <= 0) continue;
        if (table->wire)
            run_narrow(run, &slice);
        else if (is_dense && slice.length * itemsize < LEAST_STREAMED_BYTES)
            add_to_batch(run, &batch, &slice, false);
        else
            run_or_stream(run, &batch, slice);
    }
    run_batch(run, &batch);
}
