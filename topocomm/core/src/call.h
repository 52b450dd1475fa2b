/* One call of a collective, and the geometry of its message. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "../dispatch.h"

typedef struct {
    const Prepared *prepared;
    Array *arrays;              /* The local ranks' inputs, then their outputs. */
    void **streams;             /* Of each local rank. */
    const int64_t *rows;        /* Of each segment, along axis 0. */
    const long long *starts[2]; /* As `HostCall` has them. */
    int segment_count;
    int64_t row_length; /* In elements. */
    int axes;           /* The shape, as far as errors show it. */
    int64_t shape[SHOWN_AXES];
    uint64_t shape_hash; /* Of all but axis 0. */
    bool has_counts, is_async, is_captured;
    bool is_forced;              /* It is being measured, and traces leave it out. */
    bool needs_launch_order;     /* Once the ranks have agreed: whether any of them has a thread that launches sends. */
    int64_t places[2];           /* Where peers find the first local rank's arrays, if all its arrays are in the heap; or -1. */
    uint64_t ticket;             /* Counts this process's calls. */
    double timeout;              /* In seconds: the communicator's, when the call was made. */
    void **ready;                /* Of a call that is queued: for each GPU, an event of when its arrays are ready. */
    unsigned long long *replays; /* As `Control` has it. */
} Call;

/* A call's message, cut up for its tables. */
typedef struct {
    const Segment *segments;
    int pieces, shift;
} Pipeline;

/* The place of an array that this rank does not need. It counts as being in the heap. */
static const int64_t NO_ARRAY = INT64_MAX;

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int source_of(int collective) { return collective / 3; }
static inline int target_of(int collective) { return collective % 3; }
static inline int segment_count_of(int collective, int ranks) {
    return (source_of(collective) == EACH ? ranks : 1) * (target_of(collective) == EACH ? ranks : 1);
}
static inline int grain_shift(int itemsize) { return __builtin_ctz(GRAIN_BYTES) - __builtin_ctz(itemsize); }
static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static inline uint64_t kernel_timeout(const Call *call) { return call->timeout * 1e9 < 0x1p62 ? call->timeout * 1e9 : 0x1p62; }
/* Of all that the ranks must agree on. */
static inline uint64_t hash_of(const Call *call) {
    uint64_t hash = call->prepared->signature ^ call->shape_hash;
    for (int i = 0; i < call->segment_count; i++) hash = mix(hash, call->rows[i]);
    return hash;
}

void describe_call(const Call *call, Description *description);
/* The bytes of a rank's largest array, on average over the ranks. */
int64_t message_bytes(const Call *call, int collective, int itemsize, int ranks);
/* 0 for an empty message, TINY_BYTES for a tiny one, and otherwise the nearest power of two. */
int64_t size_class(int64_t message_bytes, int64_t longest_segment_bytes);
Pipeline cut_message(const Call *call, const Prepared *prepared, int ranks, Segment *segments);
