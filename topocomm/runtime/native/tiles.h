/* Runs a program whose ranks' arrays are all in this address space.
 *
 * Every step is elementwise, so a tile of a chunk can go through all of that chunk's steps on its own. Each byte then
 * comes from memory once, partial results never leave the cache, and workers need no waits: they take different tiles.
 * The tables are written by runtime/host/tiles.py. */
#ifndef TOPOCOMM_TILES_H
#define TOPOCOMM_TILES_H

#include <stdint.h>

#include "loops.h"
#include "strided.h"

enum { TILE_BYTES = 2048, MAX_OPERANDS = 4 * MAX_SOURCES, SCRATCH_BYTES_PER_THREAD = MAX_OPERANDS * TILE_BYTES };

typedef struct {
    int64_t count; /* Elements. */
    int64_t first_operand, operand_count;
    int64_t first_step, step_count;
} TileChunk;

typedef struct {
    int64_t array; /* Inputs, then outputs; -1 for scratch. */
    int64_t first; /* The chunk's first element in that array. */
    int64_t written;
} TileOperand;

/* Its sources, then its targets, lie together in `numbers`, which counts operands within the chunk. */
typedef struct {
    int64_t first, source_count, target_count;
    int64_t divisor;
} TileStep;

typedef struct {
    const TileChunk *chunks;
    int64_t chunk_count;
    const TileOperand *operands;
    const TileStep *steps;
    const int64_t *numbers;
    const float *weights; /* Beside `numbers`. */
    Loop loop;
    int64_t itemsize;
} Tiles;

/* All of the work, on this thread and its helpers. */
void run_tiles(const Tiles *tiles, const Array *arrays, char *scratch, int threads);
/* One of `parts` equal parts of the work, on this thread. */
void run_part_of_tiles(const Tiles *tiles, const Array *arrays, char *scratch, int part, int parts);

#endif
