/* Runs a collective that only moves data with one copy: each rank reads its segments from their senders' own arrays. */
#pragma once

#include "call.h"
#include "peer_memory.h"

/* What a rank tells the others: where the segment for each of them is. */
typedef struct {
    bool is_dense;
    ProcessKey key;
    const char *sources[MAX_RANKS];
} Offer;

void make_offer(const Call *call, const Segment *segments, int rank, int ranks, Offer *offer);
/* False if the kernel refuses. The input is then as it was. */
bool pull_segments(const Call *call, const Segment *segments, int rank, int ranks, const Offer *const *offers);
