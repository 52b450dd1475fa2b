/* Does the work of one round of a table on the CPU. Waiting is left to the caller. */
#pragma once

#include "call.h"
#include "loops.h"
#include "streaming.h"

/* One call on one worker. */
typedef struct {
    const Prepared *prepared;
    const Table *table;
    Pipeline pipeline;
    const Array *arrays; /* The worker's own input and output: a worker on the CPU touches no others. */
    uint64_t call;
    unsigned swaps;    /* How often the slots have traded places before this call. The same in every rank. */
    StoreCosts *costs; /* The thread's for copies and for reductions. Without them it never streams to scratch. */
    bool streams_output;
    unsigned skipped; /* A bit for each buffer that is not written. */
} Run;

static inline bool is_due(const Wait *wait, int round, int pieces) {
    return round >= ROUND(wait->first, pieces) && round < ROUND(wait->end, pieces);
}

static inline bool is_wanted(const Post *post, int finished_rounds, int pieces) {
    return finished_rounds >= ROUND(post->first, pieces) && finished_rounds <= ROUND(post->last, pieces);
}

void run_round(const Run *run, int round, int channel);
