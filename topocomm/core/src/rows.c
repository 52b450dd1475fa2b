/* The index is open addressing. A slot holds a row's number plus one, and the row's id is kept beside the rows. */
#include "rows.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "pool.h"

/* Each look-up misses the caches several times, so this many are kept in flight. */
enum { AHEAD = 12, BATCH = 512, LINE_BYTES = 64, MOST_PREFETCHED_BYTES = 512 };

/* The finaliser of SplitMix64. Checkpoints rely on it, through the values of rows that were never written. */
static inline uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* One core cannot keep enough misses in flight, so threads share a call, by batches. */
typedef struct Work {
    void (*batch)(struct Work *, int64_t first, int64_t end);
    const uint32_t *slots;
    const uint64_t *ids, *wanted;
    const char *values;
    char *target;
    int64_t *rows;
    int64_t slot_count, row_count, row_bytes, count;
    atomic_llong next, missing;
} Work;

static void take_batches(void *context, int thread __attribute__((unused))) {
    Work *work = context;
    for (int64_t first; (first = atomic_fetch_add(&work->next, BATCH)) < work->count;)
        work->batch(work, first, first + BATCH < work->count ? first + BATCH : work->count);
}

static void share(Work *work, int threads) { run_together(take_batches, work, work->count < 4 * BATCH ? 1 : threads); }

static void find_batch(Work *work, int64_t first, int64_t end) {
    const uint32_t *slots = work->slots;
    const uint64_t mask = work->slot_count - 1, *ids = work->ids, *wanted = work->wanted;
    long long missing = 0;
    for (int64_t i = first; i < end; i++) {
        if (i + 2 * AHEAD < end) __builtin_prefetch(&slots[mixed(wanted[i + 2 * AHEAD]) & mask]);
        if (i + AHEAD < end) __builtin_prefetch(&ids[slots[mixed(wanted[i + AHEAD]) & mask]] - 1);
        uint64_t at = mixed(wanted[i]) & mask;
        /* A slot beyond the rows is what a killed process has left of one. */
        while (slots[at] && (slots[at] > work->row_count || ids[slots[at] - 1] != wanted[i])) at = (at + 1) & mask;
        work->rows[i] = (int64_t)slots[at] - 1;
        missing += !slots[at];
    }
    work->missing += missing;
}

int64_t find_rows(const uint32_t *slots, int64_t slot_count, const uint64_t *ids, int64_t row_count, const uint64_t *wanted, int64_t count,
                  int64_t *rows, int threads) {
    Work work = {find_batch, slots, ids, wanted, .rows = rows, .slot_count = slot_count, .row_count = row_count, .count = count};
    share(&work, threads);
    return work.missing;
}

void index_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, atomic_ullong *indexed, int64_t end) {
    const uint64_t mask = slot_count - 1;
    for (int64_t row = *indexed; row < end; row++) {
        if (row + AHEAD < end) __builtin_prefetch(&slots[mixed(ids[row + AHEAD]) & mask], 1);
        uint64_t at = mixed(ids[row]) & mask;
        while (slots[at]) at = (at + 1) & mask;
        slots[at] = row + 1;
        atomic_store_explicit(indexed, row + 1, memory_order_release);
    }
}

/* The slot of a row that the index has. */
static uint64_t slot_of(const uint32_t *slots, uint64_t mask, const uint64_t *ids, int64_t row) {
    uint64_t at = mixed(ids[row]) & mask;
    while (slots[at] != row + 1) at = (at + 1) & mask;
    return at;
}

/* Later entries move back into the gap, so that deleted ones never lengthen a search. */
void unindex_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, int64_t row_count, const int64_t *rows, int64_t count) {
    const uint64_t mask = slot_count - 1;
    for (int64_t i = 0; i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(&slots[mixed(ids[rows[i + AHEAD]]) & mask], 1);
        uint64_t gap = slot_of(slots, mask, ids, rows[i]);
        for (uint64_t at = (gap + 1) & mask; slots[at]; at = (at + 1) & mask) {
            if (slots[at] > row_count || ((at - mixed(ids[slots[at] - 1])) & mask) < ((at - gap) & mask)) continue;
            slots[gap] = slots[at];
            gap = at;
        }
        slots[gap] = 0;
    }
}

void renumber_rows(uint32_t *slots, int64_t slot_count, const uint64_t *ids, const int64_t *from, const int64_t *to, int64_t count) {
    for (int64_t i = 0; i < count; i++) slots[slot_of(slots, slot_count - 1, ids, from[i])] = to[i] + 1;
}

static void take_batch(Work *work, int64_t first, int64_t end) {
    const int64_t row_bytes = work->row_bytes;
    const int64_t *rows = work->rows;
    for (int64_t i = first; i < end; i++) {
        for (int64_t at = 0; i + AHEAD < end && at < row_bytes && at < MOST_PREFETCHED_BYTES; at += LINE_BYTES) {
            __builtin_prefetch(work->values + rows[i + AHEAD] * row_bytes + at, 0, 2);
            __builtin_prefetch(work->target + (i + AHEAD) * row_bytes + at, 1, 2);
        }
        if (rows[i] >= 0) memcpy(work->target + i * row_bytes, work->values + rows[i] * row_bytes, row_bytes);
    }
}

void take_rows(const char *values, int64_t row_bytes, int64_t *rows, int64_t count, char *target, int threads) {
    Work work = {take_batch, .values = values, .target = target, .rows = rows, .row_bytes = row_bytes, .count = count};
    share(&work, threads);
}

static void put_batch(Work *work, int64_t first, int64_t end) {
    const int64_t row_bytes = work->row_bytes;
    const int64_t *rows = work->rows;
    for (int64_t i = first; i < end; i++) {
        for (int64_t at = 0; i + AHEAD < end && at < row_bytes && at < MOST_PREFETCHED_BYTES; at += LINE_BYTES)
            __builtin_prefetch(work->target + rows[i + AHEAD] * row_bytes + at, 1, 2);
        memcpy(work->target + rows[i] * row_bytes, work->values + i * row_bytes, row_bytes);
    }
}

void put_rows(const char *values, int64_t row_bytes, int64_t *rows, int64_t count, char *target, int threads) {
    Work work = {put_batch, .values = values, .target = target, .rows = rows, .row_bytes = row_bytes, .count = count};
    share(&work, threads);
}

void draw_rows(const uint64_t *ids, int64_t count, int64_t width, uint64_t seed, int is_normal, double scale, float *target) {
    for (int64_t row = 0; row < count; row++) {
        uint64_t state = mixed(mixed(seed + 0x9e3779b97f4a7c15) ^ ids[row]);
        for (int64_t column = 0; column < width; column++) {
            const uint64_t bits = mixed(state += 0x9e3779b97f4a7c15);
            const double first = ((bits >> 32) + 0.5) * 0x1p-32, second = ((uint32_t)bits + 0.5) * 0x1p-32;
            *target++ = scale * (is_normal ? sqrt(-2 * log(first)) * cos(2 * M_PI * second) : 2 * first - 1);
        }
    }
}
