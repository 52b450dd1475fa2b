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

/* `arrays` is the lane's own input and output: a lane on the CPU touches no others. `costs` are the thread's for
 * copies and for reductions; without them it never streams to scratch. */
void run_round(const Lane *lane, const Array *arrays, uint64_t call, int round, int channel, StoreCosts *costs);

#endif
