/* Reports a communicator's failure, and ends it. No rank waits for another to do the same. */
#pragma once

#include "rank.h"

/* Ends the rank's kernels, if any are unfinished. That fails the communicator on every rank. */
void cut_short(Rank *rank);
