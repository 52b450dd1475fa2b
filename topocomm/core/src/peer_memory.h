/* Reads another process's own memory through the kernel, so that data is copied once. Containers and Yama may forbid it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "streaming.h"

/* In another namespace the id is some other process's, so each read also fetches a word that only this one has. */
typedef struct {
    int64_t pid;
    const uint64_t *word_address;
    uint64_t word;
} ProcessKey;

/* Whether it is the faster way is timed for each range of sizes. Its costs take the place of a streamed store's. */
enum { PULL_RANGES = 8, PULL_TRIALS = 8 };

static inline int range_of_pull(int64_t bytes) {
    const int range = (64 - __builtin_clzll(bytes >> 17 | 1)) / 2;
    return range < PULL_RANGES ? range : PULL_RANGES - 1;
}

ProcessKey own_process_key(void);
/* If it is false, the target may hold anything. */
bool read_peer_memory(const ProcessKey *peer, char *target, const char *source, int64_t bytes);
