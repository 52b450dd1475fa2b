/* Runs a program whose ranks share this address space.
 *
 * Every step is elementwise, so a tile of a chunk can go through all of that chunk's steps on its own. Each byte then
 * comes from memory once, partial results never leave the cache, and threads need no waits: they take different tiles.
 * The tables are written by runtime/host/engine.py. */
#ifndef TOPOCOMM_TILES_H
#define TOPOCOMM_TILES_H

#include <stdint.h>

#include "loops.h"
#include "strided.h"

enum { TILE_BYTES = 2048, MAX_OPERANDS = 3 * MAX_SOURCES, SCRATCH_BYTES_PER_THREAD = MAX_OPERANDS * TILE_BYTES };

typedef struct {
    int64_t count; /* Elements. */
    int64_t first_operand, operand_count;
    int64_t first_step, step_count;
} Chunk;

typedef struct {
    int64_t array; /* Inputs, then outputs; -1 for scratch. */
    int64_t first; /* The chunk's first element in that array. */
    int64_t written;
} Operand;

/* With one source, a copy. Operands are numbered within the chunk. */
typedef struct {
    int64_t target;
    int64_t first_source, source_count;
    int64_t divisor;
} Step;

typedef struct {
    const Chunk *chunks;
    int64_t chunk_count;
    const Operand *operands;
    const Step *steps;
    const int64_t *sources;
    const float *weights; /* Beside `sources`. */
    Loop loop;
    int64_t itemsize;
} Tables;

void run_tiles(const Tables *tables, const Array *arrays, char *scratch, int threads);

#endif
