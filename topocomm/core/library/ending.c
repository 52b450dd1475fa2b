#include "ending.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "../src/gpu.h"
#include "../src/timing.h"
#include "creation.h"
#include "messages.h"

/* A kernel notices a failure within milliseconds, unless it has not started. */
static const int64_t GRACE_NANOSECONDS = 2000000000;

static bool is_idle(Dispatcher *dispatcher) {
    return queue_is_idle(&dispatcher->queue) && first_running_ticket(dispatcher) == UINT64_MAX && !are_graphs_running(dispatcher);
}

void cut_short(Rank *rank) {
    const GroupConfig *config = rank->dispatcher.config;
    if (!config) return;
    const bool is_in_call = pthread_mutex_trylock(&rank->turn);
    if (is_in_call || !is_idle(&rank->dispatcher)) fail(config->state, ABORTED, 1ULL << config->state->process, "", "");
    if (!is_in_call) pthread_mutex_unlock(&rank->turn);
}

/* The kernels have their own deadline. False if they go on after a failure. */
static bool await_kernels(Rank *rank) {
    for (int64_t end = INT64_MAX; !is_idle(&rank->dispatcher); poll(NULL, 0, 1)) {
        if (end == INT64_MAX && has_rank_failed(rank)) end = nanoseconds() + GRACE_NANOSECONDS;
        if (nanoseconds() > end) return false;
    }
    return true;
}

static void leave(Rank *rank, bool is_abort) {
    Dispatcher *dispatcher = &rank->dispatcher;
    Question question = {LEAVE, .is_abort = is_abort};
    pthread_mutex_lock(&rank->turn);
    if (dispatcher->config) {
        question.has_stopped = await_kernels(rank) && close_dispatcher(dispatcher, GRACE_NANOSECONDS);
        /* Its threads still use it. */
        if (!question.has_stopped) hold_rank(rank);
        ask(rank, &question, NULL, 0, &(Answer){0});
    }
    for (Mismatch *each; (each = dispatcher->mismatches); free(each)) dispatcher->mismatches = each->next;
    shutdown(rank->questions, SHUT_RDWR);
    pthread_mutex_unlock(&rank->turn);
    release_rank(rank);
}

/* Afterwards no thread of ours asks NCCL about this communicator. */
static void stop_creation(Rank *rank) {
    rank->is_leaving = true;
    if (rank->phase == JOINING) shutdown(rank->questions, SHUT_RDWR);
    await_joined(rank);
    while (rank->unfinished_children) poll(NULL, 0, 1);
}

static int end(void *comm, bool is_abort) {
    Rank *rank = take_rank(comm);
    if (rank && !is_abort) await_joined(rank);
    if (rank) stop_creation(rank);
    if (rank && is_abort) cut_short(rank);
    const int result = (is_abort ? real.ncclCommAbort : real.ncclCommDestroy)(comm);
    if (rank) leave(rank, is_abort);
    return from_nccl(result);
}

int ncclCommDestroy(void *comm) { return end(comm, false); }
int ncclCommAbort(void *comm) { return end(comm, true); }

int ncclCommRevoke(void *comm, int flags) {
    Rank *rank = find_rank(comm);
    if (rank) {
        await_joined(rank);
        cut_short(rank);
        rank->is_revoked = true;
        release_rank(rank);
    }
    return from_nccl(real.ncclCommRevoke(comm, flags));
}

/* 0 if there is nothing to add to NCCL's own state. */
static int own_state(void *comm) {
    Rank *rank = find_rank(comm);
    int state = 0;
    if (!rank) return 0;
    if (rank->phase == JOINING || rank->unfinished_children)
        state = NCCL_IN_PROGRESS;
    else if (has_rank_failed(rank) && !rank->is_revoked)
        state = explain_failure(rank, NULL);
    release_rank(rank);
    return state;
}

int ncclCommGetAsyncError(void *comm, int *error) {
    const int own = own_state(comm), result = real.ncclCommGetAsyncError(comm, error);
    if (result) return from_nccl(result);
    *error = own && (own != NCCL_IN_PROGRESS || !*error) ? own : from_nccl(*error);
    return 0;
}

const char *ncclGetLastError(void *comm) {
    own_state(comm);
    return last_error() ?: real.ncclGetLastError(comm);
}
