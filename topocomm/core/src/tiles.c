#include "tiles.h"

#include <stdatomic.h>

#include "pool.h"
#include "rounding.h"
#include "strided.h"

/* What a thread claims at a time: long enough for the prefetcher, short enough to share out evenly. */
enum { BLOCK_BYTES = 128 * 1024 };

typedef struct {
    const Prepared *prepared;
    const Pipeline *pipeline;
    const Array *arrays;
    char *scratch;
    atomic_llong next_block;
} Job;

typedef struct {
    const Step *steps, *end;
    const Segment *segment;
    struct Span span;
} Chunk;

/* Moves on to the next chunk. False after the last. */
static bool next_chunk(const Job *job, Chunk *chunk) {
    const Step *first = chunk->end, *last = STEPS_OF(job->prepared->table) + job->prepared->table->step_count;
    if (first == last) return false;
    while (chunk->end < last && chunk->end->segment == first->segment && chunk->end->begin == first->begin && chunk->end->end == first->end)
        chunk->end++;
    chunk->steps = first, chunk->segment = &job->pipeline->segments[first->segment];
    chunk->span = span_of(first, chunk->segment, job->pipeline->shift);
    return true;
}

/* For a step with a narrow wire, or with an operand that is strided or not wanted, whose place is null.
 * `first` counts within the segment. */
static void run_irregular(const Job *job, const Chunk *chunk, const Operand *operands, Reduction reduction, int64_t first, int64_t count,
                          char *spare) {
    const int itemsize = job->prepared->itemsize, source_count = reduction.source_count, target_count = reduction.target_count;
    char *const *places = reduction.targets;
    char *sources[MAX_SOURCES], *targets[MAX_TARGETS + 1];
    for (int i = 0; i < source_count; i++) {
        if ((sources[i] = (char *)reduction.sources[i])) continue;
        sources[i] = spare + (1 + i) * TILE_BYTES;
        gather(sources[i], &job->arrays[operands[i].array], chunk->segment->first[INPUT] + first, count, itemsize);
    }
    reduction.sources = (const char *const *)sources, reduction.targets = targets, reduction.target_count = 0;
    bool scatters = false, is_narrow[MAX_SOURCES + MAX_TARGETS + 1], narrows_outputs = false;
    for (int i = 0; i < source_count; i++) is_narrow[i] = operands[i].buffer == SCRATCH;
    for (int i = 0; i < target_count; i++) {
        narrows_outputs |= is_narrow[source_count + reduction.target_count] = operands[source_count + i].buffer == SCRATCH;
        if (places[i]) targets[reduction.target_count++] = places[i];
        scatters |= !places[i] && job->arrays[operands[source_count + i].array].address;
    }
    is_narrow[source_count + reduction.target_count] = false;
    if (scatters) targets[reduction.target_count++] = spare;
    if (job->prepared->table->wire)
        ((NarrowLoop)job->prepared->loop)(&(NarrowReduction){reduction, is_narrow, narrows_outputs}, count);
    else
        combine(job->prepared->loop, &reduction, count * itemsize);
    for (int i = 0; scatters && i < target_count; i++) {
        const Array *array = &job->arrays[operands[source_count + i].array];
        if (!places[i] && array->address) scatter(array, spare, chunk->segment->first[OUTPUT] + first, count, itemsize);
    }
}

/* The elements of a chunk from `start` up to `stop`. */
static void run_range(const Job *job, const Chunk *chunk, int64_t start, int64_t stop, char *scratch) {
    const Step *last = chunk->end - 1;
    const Operand *operands = OPERANDS_OF(job->prepared->table) + chunk->steps->first_operand;
    const int operand_count = last->first_operand + last->source_count + last->target_count - chunk->steps->first_operand;
    const int itemsize = job->prepared->itemsize;
    char *places[operand_count];
    float weights[operand_count];
    int advances[operand_count];
    bool needs_tiles = false, is_regular = !job->prepared->table->wire;
    for (int i = 0; i < operand_count; i++) {
        const Array *array = operands[i].buffer == SCRATCH ? NULL : &job->arrays[operands[i].array];
        const bool is_dense = array && array->address && !array->axes;
        places[i] = array ? NULL : scratch + operands[i].place * TILE_BYTES;
        if (is_dense) places[i] = array->address + (chunk->segment->first[operands[i].buffer] + chunk->span.first + start) * itemsize;
        weights[i] = operands[i].weight, advances[i] = is_dense * TILE_BYTES;
        needs_tiles |= !array || array->axes;
        is_regular &= places[i] != NULL;
    }
    for (const int64_t most = needs_tiles ? TILE_BYTES / itemsize : stop - start; start < stop; start += most) {
        const int64_t count = lesser(most, stop - start);
        for (const Step *step = chunk->steps; step < chunk->end; step++) {
            const int at = step->first_operand - chunk->steps->first_operand;
            const Reduction reduction = {
                places + at + step->source_count, (const char *const *)places + at, weights + at, step->source_count, step->target_count,
                .divisor = step->divisor};
            if (is_regular)
                combine(job->prepared->loop, &reduction, count * itemsize);
            else
                run_irregular(job, chunk, operands + at, reduction, chunk->span.first + start, count, scratch + SLOT_TILES * TILE_BYTES);
        }
        for (int i = 0; i < operand_count; i++) places[i] += advances[i];
    }
}

static void take_blocks(void *context, int thread) {
    Job *job = context;
    const int64_t block_items = BLOCK_BYTES / job->prepared->itemsize;
    char *scratch = job->scratch + (size_t)thread * TILE_SCRATCH_BYTES;
    const uint64_t callers = use_default_rounding();
    int64_t block = job->next_block++, blocks_before = 0;
    for (Chunk chunk = {.end = STEPS_OF(job->prepared->table)}; next_chunk(job, &chunk);) {
        const int64_t blocks = chunk.span.length > 0 ? (chunk.span.length + block_items - 1) / block_items : 0;
        for (; block < blocks_before + blocks; block = job->next_block++) {
            const int64_t start = (block - blocks_before) * block_items;
            run_range(job, &chunk, start, lesser(start + block_items, chunk.span.length), scratch);
        }
        blocks_before += blocks;
    }
    restore_rounding(callers);
}

void run_tiles(const Prepared *prepared, const Pipeline *pipeline, const Array *arrays, char *scratch, int threads) {
    Job job = {prepared, pipeline, arrays, scratch, 0};
    run_together(take_blocks, &job, threads);
}

void run_part_of_tiles(const Prepared *prepared, const Pipeline *pipeline, const Array *arrays, char *scratch, int part, int parts) {
    const Job job = {prepared, pipeline, arrays, scratch, 0};
    const int64_t line_items = LINE_BYTES / prepared->itemsize;
    for (Chunk chunk = {.end = STEPS_OF(prepared->table)}; next_chunk(&job, &chunk);) {
        const int64_t each = (chunk.span.length + parts * line_items - 1) / (parts * line_items) * line_items;
        if (part * each < chunk.span.length) run_range(&job, &chunk, part * each, lesser((part + 1) * each, chunk.span.length), scratch);
    }
}
