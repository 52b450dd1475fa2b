/* Runs a collective that only moves data with one copy: each rank reads its segments from their senders' own arrays.
 *
 * The kernel pins each page, and only the receivers copy, so two copies through scratch are often faster. One rank times both. */
#pragma once

#include "call.h"
#include "peer_memory.h"

/* For one collective and range of sizes. The first turns try each way, and the others keep to the faster. */
enum { PULL_TURNS = 256 };

typedef struct {
    unsigned turn; /* These two are the same in every rank. */
    bool is_slower;
    StoreCosts costs;
} PullChoice;

/* What a rank tells the others: where the segment for each of them is. */
typedef struct {
    bool is_dense, finds_it_slower;
    ProcessKey key;
    const char *sources[MAX_RANKS];
} Offer;

void make_offer(const Call *call, const Segment *segments, int rank, int ranks, Offer *offer);
/* False if the kernel refuses. The input is then as it was. */
bool pull_segments(const Call *call, const Segment *segments, int rank, int ranks, const Offer *const *offers, StoreCosts *output_costs);
