#include "ending.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "../src/gpu.h"
#include "../src/libraries.h"
#include "../src/timing.h"
#include "creation.h"
#include "group.h"
#include "messages.h"

/* A kernel notices a failure within milliseconds, unless it has not started. */
static const int64_t GRACE_NANOSECONDS = 2000000000;

static bool is_idle(Dispatcher *dispatcher) {
    return queue_is_idle(&dispatcher->queue) && first_running_ticket(dispatcher) == UINT64_MAX && !are_graphs_running(dispatcher);
}

void abort_kernels(Rank *rank) {
    const GroupConfig *config = rank->dispatcher.config;
    if (!config) return;
    const bool is_in_call = pthread_mutex_trylock(&rank->lock);
    if (is_in_call || !is_idle(&rank->dispatcher)) fail(config->state, ABORTED, 1ULL << config->state->process, "", "");
    if (!is_in_call) pthread_mutex_unlock(&rank->lock);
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
    pthread_mutex_lock(&rank->lock);
    close_stream_order(rank);
    if (dispatcher->config) {
        question.has_stopped = await_kernels(rank) && close_dispatcher(dispatcher, GRACE_NANOSECONDS);
        /* Its threads still use it. */
        if (!question.has_stopped) hold_rank(rank);
        ask(rank, &question, NULL, 0, &(Answer){0});
    }
    for (Mismatch *each; (each = dispatcher->mismatches); free(each)) dispatcher->mismatches = each->next;
    shutdown(rank->questions, SHUT_RDWR);
    pthread_mutex_unlock(&rank->lock);
    release_rank(rank);
}

/* This thread's ranks that its group destroys or finalizes, after it has made their calls. */
static __thread Rank *destroyed, *finalized;

static bool has_kernels(Rank *rank) {
    pthread_mutex_lock(&rank->lock);
    const bool has_any = !rank->is_leaving && rank->dispatcher.config && !has_rank_failed(rank) && !is_idle(&rank->dispatcher);
    pthread_mutex_unlock(&rank->lock);
    return has_any;
}

/* The kernels have their own deadline, and an abort ends the wait. */
int after_endings(int result) {
    for (Rank *rank; (rank = finalized); release_rank(rank)) {
        finalized = rank->next_finalized;
        while (!result && has_kernels(rank)) poll(NULL, 0, 1);
    }
    for (Rank *rank; (rank = destroyed); leave(rank, false)) destroyed = rank->next_in_group, stop_creation(rank);
    return result;
}

static int after_real_call(int result) { return is_in_group() ? from_nccl(result) : after_endings(from_nccl(result)); }

int ncclCommFinalize(void *comm) {
    Rank *rank = find_rank(comm);
    if (rank) await_joined(rank);
    if (rank && atomic_exchange(&rank->is_finalizing, true))
        release_rank(rank);
    else if (rank)
        rank->next_finalized = finalized, finalized = rank;
    return after_real_call(real.ncclCommFinalize(comm));
}

int ncclCommDestroy(void *comm) {
    Rank *rank = take_rank(comm);
    if (rank) {
        await_joined(rank);
        if (!is_in_group()) stop_creation(rank);
        rank->next_in_group = destroyed, destroyed = rank;
    }
    return after_real_call(real.ncclCommDestroy(comm));
}

int ncclCommAbort(void *comm) {
    Rank *rank = take_rank(comm);
    if (rank) stop_creation(rank), abort_kernels(rank);
    const int result = real.ncclCommAbort(comm);
    if (rank) leave(rank, true);
    return from_nccl(result);
}

int ncclCommRevoke(void *comm, int flags) {
    Rank *rank = find_rank(comm);
    if (rank) {
        await_joined(rank);
        abort_kernels(rank);
        rank->is_revoked = true;
        release_rank(rank);
    }
    return from_nccl(real.ncclCommRevoke(comm, flags));
}

static int failure_of(Rank *rank) {
    return rank->phase == READY && has_rank_failed(rank) && !rank->is_revoked ? explain_failure(rank, NULL) : 0;
}

static int read_state(Rank *rank, int *state) {
    if (rank->phase == JOINING || rank->unfinished_children) return *state = NCCL_IN_PROGRESS, 0;
    const bool was_launching = rank->is_launching;
    TRY(from_nccl(real.ncclCommGetAsyncError(rank->comm, state)));
    if (!*state && was_launching) *state = order_streams_of(rank, end_late_launch);
    *state = failure_of(rank) ?: from_nccl(*state) ?: rank->is_finalizing && has_kernels(rank) ? NCCL_IN_PROGRESS : 0;
    return 0;
}

int ncclCommGetAsyncError(void *comm, int *state) {
    Rank *rank = state ? find_rank(comm) : NULL;
    if (!rank) return from_nccl(real.ncclCommGetAsyncError(comm, state));
    const int result = read_state(rank, state);
    release_rank(rank);
    return result;
}

const char *ncclGetLastError(void *comm) {
    Rank *rank = find_rank(comm);
    if (rank) failure_of(rank), release_rank(rank);
    return last_error() ?: real.ncclGetLastError(comm);
}
