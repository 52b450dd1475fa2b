/* Makes communicators. A rank signs in with the helper, NCCL makes its communicator, and then the rank joins its peers.
 *
 * NCCL reads its settings in the middle step, so the first may test the links and choose those settings. */
#pragma once

#include "rank.h"

/* Around the real end of a group, in which NCCL makes the communicators. The second takes its result. */
void before_creations(void);
void after_creations(int result);

/* For a program that uses or ends a communicator without having asked whether it is ready. */
void await_joined(Rank *rank);
/* Afterwards no thread of ours asks NCCL about this communicator. */
void stop_creation(Rank *rank);
