/* The copy engine: issues a program round by round, as copies and short kernels. It may all be captured.
 *
 * In each round, the call's stream runs one block that posts and waits, and then the round's arithmetic. The round's
 * copies follow on streams of their own, and have until COPY_LAG rounds later. So the links always have a round in hand.
 *
 * Streams wait for each other only where the data demands it, as each wait takes calls of the driver. A copy of an input
 * into fresh scratch waits for nothing, and only the end of the call waits for the last copy into an output.
 *
 * A GPU waits for its peers only in that one block, which has a deadline. Nothing that a peer then waits for can be queued
 * behind it, however CUDA maps streams or a graph's branches to its work queues. schedule/copy_order.py models all this. */
#pragma once

#include "copy_streams.h"
#include "dispatcher.h"

/* One call on one GPU. */
typedef struct {
    const GroupConfig *config;
    const Call *call;
    const Prepared *prepared;
    const Pipeline *pipeline;
    int g;
    void *stream, *marker;
    CopyStreams *copies;
    /* A bit for each copy stream: that the call has used, that has copies with no event after them, that has waited for
     * the latest kernel, and that the call's stream must wait for, by round. */
    unsigned used, unmarked, caught_up, awaited[COPY_LAG];
} CopyCall;

/* The program's rounds, and those after them in which the last copies end. */
int count_copy_rounds(const GroupConfig *config, const Prepared *prepared, const Pipeline *pipeline);
/* Issues round `round` of those `count`. It returns a CUDA error or 0. */
int issue_copy_round(CopyCall *call, RunArguments *arguments, int round, int count);
