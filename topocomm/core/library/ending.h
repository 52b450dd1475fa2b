/* Reports a communicator's failure, and ends it. No rank waits for another to do the same. */
#pragma once

#include "rank.h"

/* Ends the rank's kernels, if any are unfinished. That fails the communicator on every rank. */
void abort_kernels(Rank *rank);
/* After the real end of a group, which may have finalized or destroyed communicators. Takes its result, and returns it. */
int after_endings(int result);
