#include "pull.h"

#include <string.h>

#include "timing.h"

static const Segment *segment_between(const Call *call, const Segment *segments, int sender, int receiver, int ranks) {
    const int collective = call->prepared->collective, targets = target_of(collective) == EACH ? ranks : 1;
    if (source_of(collective) == ROOT && sender != call->prepared->root) return NULL;
    if (target_of(collective) == ROOT && receiver != call->prepared->root) return NULL;
    return &segments[(source_of(collective) == EACH) * sender * targets + receiver % targets];
}

void make_offer(const Call *call, const Segment *segments, int rank, int ranks, Offer *offer) {
    offer->is_dense = !call->arrays[INPUT].axes && !call->arrays[OUTPUT].axes, offer->key = own_process_key();
    for (int receiver = 0; receiver < ranks; receiver++) {
        const Segment *segment = segment_between(call, segments, rank, receiver, ranks);
        if (segment && segment->count)
            offer->sources[receiver] = call->arrays[INPUT].address + segment->first[INPUT] * call->prepared->itemsize;
    }
}

/* `costs` is null unless the output would not stay in the caches anyway. It is timed in parts, to learn within one call. */
static void copy_own(char *target, const char *source, int64_t bytes, StoreCosts *costs) {
    enum { PART_BYTES = 2 << 20, TRIALS = 8 };
    if (!costs) memcpy(target, source, bytes);
    for (int64_t done = 0; costs && done < bytes; done += PART_BYTES) {
        const int64_t started = nanoseconds(), part = lesser(PART_BYTES, bytes - done);
        const bool streams = should_stream(costs, 1, TRIALS);
        streams ? stream(target + done, source + done, part) : (void)memcpy(target + done, source + done, part);
        finish_streaming();
        record_cost(costs, streams, nanoseconds() - started, part);
    }
}

/* Each rank starts with another sender, as the readers of one process share a lock in the kernel. */
bool pull_segments(const Call *call, const Segment *segments, int rank, int ranks, const Offer *const *offers, StoreCosts *output_costs) {
    for (int step = 1; call->arrays[OUTPUT].address && step <= ranks; step++) {
        const int sender = (rank + step) % ranks, itemsize = call->prepared->itemsize;
        const Segment *segment = segment_between(call, segments, sender, rank, ranks);
        if (!segment || !segment->count) continue;
        char *target = call->arrays[OUTPUT].address + segment->first[OUTPUT] * itemsize;
        const char *source = offers[sender]->sources[rank];
        if (sender == rank && source != target) copy_own(target, source, segment->count * itemsize, output_costs);
        if (sender != rank && !read_peer_memory(&offers[sender]->key, target, source, segment->count * itemsize)) return false;
    }
    return true;
}
