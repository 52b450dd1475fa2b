/* The failure of a communicator, and which of its processes are alive. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "../dispatch.h"

static inline bool has_failed(const State *state) { return __atomic_load_n(&state->shared->abort, __ATOMIC_ACQUIRE); }

/* Fails the communicator on every rank. The first report stands. */
void fail(State *state, int cause, uint64_t processes, const char *call, const char *text);
bool is_alive(const State *state, int process);
static inline bool is_open(const State *state, int process) { return __atomic_load_n(&state->statuses[process], __ATOMIC_ACQUIRE) == OPEN; }
