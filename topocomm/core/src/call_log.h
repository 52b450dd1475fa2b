/* The call log lets a rank launch a call on its GPU without waiting for the other hosts, as NCCL does.
 *
 * Each rank writes a hash of each call to its ring in shared memory, and then reads the others' rings. So the last rank
 * to make a call always sees whether all have made the same, and fails the communicator if not. The kernel of a rank
 * that was earlier then spoils its output, as its handshake fails. */
#pragma once

#include "dispatcher.h"

/* Logs the current call, and compares those that all have logged. It waits only for a rank that is a whole ring behind. */
Outcome log_call(Dispatcher *dispatcher, const Call *call);
/* Fails the communicator if a rank has left without making this rank's latest call. Any thread may ask.
 *
 * Returns a bit for each rank that has left, and the cause to give for them. */
uint64_t look_for_ranks_that_left(Dispatcher *dispatcher, int *cause);
