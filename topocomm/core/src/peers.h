/* How the processes of a group compare their calls, and on the host run their rounds.
 *
 * Each process has two halves of shared memory, for even and odd calls: a call header, then its scratch. None finishes a call
 * before all have announced it, so whoever starts call n knows that all are done with call n - 2, and with that half. */
#pragma once

#include "dispatcher.h"

/* How often a long wait looks for dead ranks, its deadline and signals. */
enum { POLL_NANOSECONDS = 50000000 };

/* Tells the others of the call, of which so many rounds are finished. */
void announce(Dispatcher *dispatcher, const Call *call, int rounds);
/* After `announce`. If the calls differ, every rank adds a `Mismatch` to its dispatcher. */
Outcome agree(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller);
/* The rounds are left out if the arrays `are_in_heap`. */
Outcome agree_and_run_rounds(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller);
/* See pull.h. It runs the rounds instead if some rank's arrays are strided, or the kernel refuses, or those are faster. */
Outcome agree_and_pull(Dispatcher *dispatcher, Call *call, bool *are_in_heap, Caller *caller);
/* At most PAYLOAD_BYTES from each rank. */
Outcome agree_and_gather(Dispatcher *dispatcher, Call *call, const void *own, int64_t bytes, void *every, Caller *caller);

/* After an agreement in which all arrays were in the heap: where this process finds one of them. */
bool find_peer_array(Dispatcher *dispatcher, int rank, int buffer, char **address);
/* Waits until every rank has come here, in the same call. */
bool finish_together(Dispatcher *dispatcher, Caller *caller);
/* After an agreement on GPUs: rank 0 lets the others go on, and they wait for that. */
void release_other_ranks(Dispatcher *dispatcher);
bool await_first_rank(Dispatcher *dispatcher, Caller *caller);
/* From now on this process may end without failing the call. */
void mark_finished(Dispatcher *dispatcher);
