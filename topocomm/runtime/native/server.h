/* Runs a host's lane of a program whose other lanes are kernels on GPUs. */
#ifndef TOPOCOMM_SERVER_H
#define TOPOCOMM_SERVER_H

#include <stdatomic.h>

#include "rounds.h"

/* Serves every `threads`th channel from `thread` on, of the first call after `served` that the table's first flag shows.
 * Returns that call, or 0 once `*abort` is set. The kernels set that when their deadline passes. */
uint64_t serve_lane(const Lane *lane, uint64_t served, int thread, int threads, const atomic_uint *abort);

#endif
