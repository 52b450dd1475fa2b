/* Reads another process's own memory through the kernel, so that data is copied once. Containers and Yama may forbid it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* In another namespace the id is some other process's, so each read also fetches a word that only this one has. */
typedef struct {
    int64_t pid;
    const uint64_t *word_address;
    uint64_t word;
} ProcessKey;

ProcessKey own_process_key(void);
/* If it is false, the target may hold anything. */
bool read_peer_memory(const ProcessKey *peer, char *target, const char *source, int64_t bytes);
