/* NCCL orders a communicator's calls across streams, and makes a group wait for all its streams and hold them all.
 *
 * It does so among its own calls, and the dispatcher among ours. This does it between the two, with an event after NCCL's
 * latest launch. Once there is a graph, NCCL's calls take their turn in the GPU's queue as ours do, replays included. Each
 * function is called with the rank's lock, and returns one of NCCL's result codes. */
#pragma once

#include <stdbool.h>

#include "../src/captures.h"

typedef struct {
    bool is_needed;
    /* Of the eager calls, until the queue orders them: whose was the last, and an event after NCCL's. */
    bool is_nccl_last, is_ours_last;
    void *after_nccl, *marker;
    /* Of the call or the group that is being launched: its streams, and one that NCCL uses and one that we do. */
    void **streams, *nccl_stream, *own_stream;
    int stream_count, stream_capacity;
    bool has_nccl, has_own, is_captured;
    unsigned long long capture_id;
    Capture *capture;
} StreamOrder;

struct Rank;

/* For each of a launch's calls, before any is made. */
int add_stream(struct Rank *rank, void *stream, bool is_served, bool is_captured, unsigned long long capture_id);
int before_own_call(struct Rank *rank, void *stream);
int before_nccl_launch(struct Rank *rank);
/* Once NCCL has launched, which a communicator that does not block reports later. */
int end_launch(struct Rank *rank);
/* Before the dispatcher is closed. */
void close_stream_order(struct Rank *rank);
