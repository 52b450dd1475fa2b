#include "tiles.h"

#include <fenv.h>
#include <stdatomic.h>
#include <string.h>

#include "pool.h"

/* What a thread claims at a time: long enough for the prefetcher, short enough to share out evenly. */
enum { BLOCK_BYTES = 64 * 1024 };

typedef struct {
    const Tables *tables;
    const Array *arrays;
    char *scratch;
    atomic_llong next_block;
} Job;

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static void run_step(const Tables *tables, const Step *step, char *const *places, size_t bytes) {
    char *target = places[step->target];
    if (!target) return;
    const int64_t *numbers = tables->sources + step->first_source;
    if (step->source_count == 1) {
        memcpy(target, places[numbers[0]], bytes);
        return;
    }
    const char *sources[MAX_SOURCES];
    for (int source = 0; source < step->source_count; source++) sources[source] = places[numbers[source]];
    Reduction reduction = {target, sources, tables->weights + step->first_source, step->source_count, step->divisor};
    tables->loop(&reduction, bytes);
}

static void run_tile(const Job *job, const Chunk *chunk, int64_t first, int64_t count, char *scratch) {
    const Tables *tables = job->tables;
    const Operand *operands = tables->operands + chunk->first_operand;
    char *places[MAX_OPERANDS];
    for (int i = 0; i < chunk->operand_count; i++) {
        const Array *array = operands[i].array < 0 ? NULL : &job->arrays[operands[i].array];
        if (array && !array->axes) {
            places[i] = array->address ? array->address + (operands[i].first + first) * tables->itemsize : NULL;
            continue;
        }
        places[i] = scratch + i * TILE_BYTES;
        if (array && !operands[i].written) gather(places[i], array, operands[i].first + first, count, tables->itemsize);
    }
    for (int i = 0; i < chunk->step_count; i++)
        run_step(tables, &tables->steps[chunk->first_step + i], places, count * tables->itemsize);
    for (int i = 0; i < chunk->operand_count; i++)
        if (operands[i].written && operands[i].array >= 0 && job->arrays[operands[i].array].axes)
            scatter(&job->arrays[operands[i].array], places[i], operands[i].first + first, count, tables->itemsize);
}

static void take_blocks(void *context, int seat) {
    Job *job = context;
    const Tables *tables = job->tables;
    const int64_t block_items = BLOCK_BYTES / tables->itemsize, tile_items = TILE_BYTES / tables->itemsize;
    char *scratch = job->scratch + (size_t)seat * SCRATCH_BYTES_PER_THREAD;

    /* Another library may have told this thread to flush subnormals, which would make results depend on the thread. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);

    int64_t block = job->next_block++, blocks_before = 0;
    for (const Chunk *chunk = tables->chunks; chunk < tables->chunks + tables->chunk_count; chunk++) {
        const int64_t blocks = (chunk->count + block_items - 1) / block_items;
        for (; block < blocks_before + blocks; block = job->next_block++) {
            const int64_t start = (block - blocks_before) * block_items;
            const int64_t stop = lesser(start + block_items, chunk->count);
            for (int64_t first = start; first < stop; first += tile_items)
                run_tile(job, chunk, first, lesser(tile_items, stop - first), scratch);
        }
        blocks_before += blocks;
    }
    fesetenv(&callers);
}

void run_tiles(const Tables *tables, const Array *arrays, char *scratch, int threads) {
    Job job = {tables, arrays, scratch, 0};
    run_together(take_blocks, &job, threads);
}
