#include "call.h"

#include <string.h>

void describe_call(const Call *call, Description *description) {
    const size_t length = strnlen(call->prepared->description, TEXT_BYTES - 1);
    memcpy(description->text, call->prepared->description, length);
    description->text[length] = 0, description->axes = call->axes;
    description->count_count = call->has_counts ? lesser(call->segment_count, MAX_RANKS) : 0;
    memcpy(description->shape, call->shape, call->axes * sizeof(int64_t));
    for (int i = 0; i < description->count_count; i++) description->counts[i] = call->rows[i];
}

int64_t message_bytes(const Call *call, int collective, int itemsize, int ranks) {
    int64_t rows = 0;
    for (int i = 0; i < call->segment_count; i++) rows += call->rows[i];
    const int64_t bytes = rows * call->row_length * itemsize;
    return collective == ALL_TO_ALL ? (bytes + ranks - 1) / ranks : bytes;
}

int64_t size_class(int64_t bytes, int64_t longest_segment_bytes) {
    if (longest_segment_bytes <= TINY_BYTES) return longest_segment_bytes ? TINY_BYTES : 0;
    if (bytes <= LEAST_CLASS_BYTES) return LEAST_CLASS_BYTES;
    const int64_t below = 1LL << (63 - __builtin_clzll(bytes));
    return below << (below < 1LL << 62 && (__int128)bytes * bytes > (__int128)2 * below * below);
}

Pipeline cut_message(const Call *call, const Prepared *prepared, int ranks, Segment *segments) {
    const int shift = grain_shift(prepared->itemsize), targets = target_of(prepared->collective) == EACH ? ranks : 1;
    const bool splits = target_of(prepared->collective) == EACH, concatenates = source_of(prepared->collective) == EACH;
    int64_t most = 0, read = 0;
    for (int i = 0, target = 0; i < call->segment_count; i++, target++) {
        if (target == targets) target = read = 0;
        const Segment *above = concatenates && i >= targets ? &segments[i - targets] : 0;
        const int64_t count = call->rows[i] * call->row_length, grains = (count + (1 << shift) - 1) >> shift;
        segments[i] = (Segment){count, grains, {read, above ? above->first[OUTPUT] + above->count : 0}};
        if (call->starts[INPUT]) segments[i].first[INPUT] = call->starts[INPUT][target];
        if (call->starts[OUTPUT]) segments[i].first[OUTPUT] = call->starts[OUTPUT][i / targets];
        read += splits * count;
        if (grains > most) most = grains;
    }
    const int64_t piece_limit = prepared->slice_limit * prepared->channels;
    const int pieces = most > piece_limit * prepared->pieces ? (most + piece_limit - 1) / piece_limit : prepared->pieces;
    const int64_t slices = (int64_t)pieces * prepared->channels;
    for (int i = 0; slices > 1 && i < call->segment_count; i++) segments[i].slice = (segments[i].slice + slices - 1) / slices;
    return (Pipeline){segments, pieces, shift};
}
