/* Does the work of one round of a table on the CPU. Waiting is left to the caller. */
#ifndef TOPOCOMM_ROUNDS_H
#define TOPOCOMM_ROUNDS_H

#include "loops.h"
#include "streaming.h"
#include "strided.h"
#include "table.h"

typedef struct {
    const Table *table;
    Loop loop;
    int64_t itemsize;
} Lane;

/* One call on one lane. */
typedef struct {
    const Lane *lane;
    const Array *arrays; /* The lane's own input and output: a lane on the CPU touches no others. */
    uint64_t call;
    unsigned swaps;    /* How often the slots have traded places before this call. The same in every rank. */
    StoreCosts *costs; /* The thread's for copies and for reductions. Without them it never streams to scratch. */
} Run;

void run_round(const Run *run, int round, int channel);

#endif
