/* The rows of a sparse table: an index from 64-bit ids, and the values that a row starts with. See _native.pyi. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

int64_t find_rows(const uint32_t *slots, int64_t slot_count, const uint64_t *ids, int64_t row_count, const uint64_t *wanted, int64_t count,
                  int64_t *rows, int threads);
void index_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, atomic_ullong *indexed, int64_t end);
void unindex_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, int64_t row_count, const int64_t *rows, int64_t count);
void renumber_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, const int64_t *from, const int64_t *to, int64_t count);
void take_rows(const char *values, int64_t row_bytes, int64_t *rows, int64_t count, char *target, int threads);
void put_rows(const char *values, int64_t row_bytes, int64_t *rows, int64_t count, char *target, int threads);
void draw_rows(const uint64_t *ids, int64_t count, int64_t width, uint64_t seed, int is_normal, double scale, float *target);
