/* The call log lets a rank launch a call on its GPU without waiting for the other hosts, as NCCL does.
 *
 * Each rank writes a hash of each call to its ring in shared memory, and then reads the others' rings. So the last rank
 * to make a call always sees whether all have made the same, and fails the communicator if not. The kernel of a rank
 * that was earlier then spoils its output, as its handshake fails. Calls that do wait for the others are logged too, and
 * afterwards use the call headers of peers.h. */
#pragma once

#include "dispatcher.h"

/* Logs the current call, and compares those that all have logged. It waits for the others unless the call `is_deferred`. */
Outcome log_call(Dispatcher *dispatcher, const Call *call, Caller *caller);
/* Fails the communicator if a rank has left without making this rank's latest call. Any thread may ask. */
void look_for_ranks_that_left(Dispatcher *dispatcher);
