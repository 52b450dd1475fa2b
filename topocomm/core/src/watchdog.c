#include "watchdog.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "call_log.h"
#include "gpu.h"
#include "libraries.h"
#include "timing.h"

enum { PERIOD_NANOSECONDS = 100000000, NCCL_IN_PROGRESS = 7 };
/* After this, the thread that is in NCCL is taken to be stuck there. */
static const int64_t ENQUEUE_NANOSECONDS = 2000000000;
static const int64_t DESERTED_NANOSECONDS = 2000000000;

typedef struct Watchdog {
    QueuedTask task;
    Queue thread;
    Dispatcher *dispatcher;
    atomic_bool has_nccl;
    atomic_llong in_nccl_since;
    uint64_t running_ticket;
    int64_t running_since, deserted_since;
} Watchdog;

static void look_for_dead_ranks(State *state) {
    uint64_t lost = 0;
    /* In this order, since a rank may close and end at any moment. */
    for (int process = 0; process < state->process_count; process++)
        lost |= (uint64_t)(!is_alive(state, process) && is_open(state, process)) << process;
    if (lost) fail(state, ENDED, lost, "On the GPUs", "");
}

/* As with NCCL, a rank may end without a word once its calls are done. The others' kernels are then about to end too. */
static void look_for_deserters(Watchdog *watchdog) {
    Dispatcher *dispatcher = watchdog->dispatcher;
    int cause;
    const uint64_t gone = look_for_ranks_that_left(dispatcher, &cause);
    const int64_t now = nanoseconds();
    if (!gone || (first_running_ticket(dispatcher) == UINT64_MAX && !are_graphs_running(dispatcher)))
        watchdog->deserted_since = 0;
    else if (now - (watchdog->deserted_since ?: (watchdog->deserted_since = now)) > DESERTED_NANOSECONDS)
        fail(dispatcher->config->state, cause, gone, "On the GPUs", "");
}

/* The caller may be waiting in CUDA, and would go on with whatever its arrays then hold. */
static void tell_of_abort(const char *cause) { fprintf(stderr, "topocomm: NCCL was aborted (%s). The outputs are undefined.\n", cause); }

static bool give_up(State *state, int cause, const char *text) {
    tell_of_abort(text);
    fail(state, cause, 1ULL << state->process, "", text);
    return true;
}

/* A replay has no deadline of its own, as a busy GPU may well be making progress. But not once a rank has closed. */
static int64_t replaying_alone_since(Watchdog *watchdog, int64_t now) {
    const State *state = watchdog->dispatcher->config->state;
    bool has_left = false;
    for (int process = 0; process < state->process_count; process++) has_left |= !is_open(state, process);
    if (!has_left || !are_graphs_running(watchdog->dispatcher)) watchdog->deserted_since = now;
    return watchdog->deserted_since ?: (watchdog->deserted_since = now);
}

/* True if it has given up. */
static bool look_at_nccl(Watchdog *watchdog) {
    const GroupConfig *config = watchdog->dispatcher->config;
    for (int g = 0; g < config->gpu_count; g++) {
        int error = 0;
        const int refusal = nccl.async_error(config->gpus[g].nccl, &error);
        if (refusal || (error && error != NCCL_IN_PROGRESS))
            return give_up(config->state, NCCL_FAILED, nccl.error_text(refusal ? refusal : error));
    }
    const int64_t now = nanoseconds(), entered = watchdog->in_nccl_since;
    const uint64_t running = first_running_ticket(watchdog->dispatcher);
    if (running != watchdog->running_ticket || running == UINT64_MAX) watchdog->running_ticket = running, watchdog->running_since = now;
    int64_t since = replaying_alone_since(watchdog, now);
    if (watchdog->running_since < since) since = watchdog->running_since;
    if (entered && entered < since) since = entered;
    return (now - since) * 1e-9 > config->state->timeout && give_up(config->state, NCCL_STALLED, "a call has passed its deadline");
}

static void watch(QueuedTask *task) {
    Watchdog *watchdog = (Watchdog *)task;
    const GroupConfig *config = watchdog->dispatcher->config;
    /* Otherwise what NCCL does in this thread could end a capture in another. */
    driver.exchange_capture_mode(&(int){CU_CAPTURE_RELAXED});
    bool has_told = false;
    while (!watchdog->thread.is_stopping && !(has_failed(config->state) && watchdog->has_nccl)) {
        config->agreement == DEFERRED ? look_for_deserters(watchdog) : look_for_dead_ranks(config->state);
        if (watchdog->has_nccl) has_told |= look_at_nccl(watchdog);
        if (!has_failed(config->state) || !watchdog->has_nccl) queue_sleep(&watchdog->thread, PERIOD_NANOSECONDS);
    }
    if (!atomic_exchange(&watchdog->has_nccl, false)) return;
    for (int64_t entered; (entered = watchdog->in_nccl_since) && nanoseconds() - entered < ENQUEUE_NANOSECONDS;) poll(NULL, 0, 1);
    /* A graph may still replay NCCL's calls. Python then ends NCCL later. */
    if (!has_failed(config->state) && config->state->live_graphs && *config->state->live_graphs) return;
    const bool is_running = first_running_ticket(watchdog->dispatcher) != UINT64_MAX || are_graphs_running(watchdog->dispatcher);
    if (!has_told && has_failed(config->state) && is_running) tell_of_abort("a rank has failed, and the next call says why");
    /* Also after a clean close, because destroying a communicator waits for the other ranks. */
    for (int g = 0; g < config->gpu_count; g++) nccl.abort(config->gpus[g].nccl), config->gpus[g].nccl = NULL;
}

bool start_watchdog(Dispatcher *dispatcher) {
    Watchdog *watchdog = dispatcher->watchdog = calloc(1, sizeof(Watchdog));
    if (!watchdog) return false;
    watchdog->task.run = watch, watchdog->dispatcher = dispatcher;
    return queue_push(&watchdog->thread, &watchdog->task);
}

bool watch_nccl(Dispatcher *dispatcher) {
    if (!load_nccl() || (!dispatcher->watchdog && !start_watchdog(dispatcher))) return false;
    return dispatcher->watchdog->has_nccl = true;
}

bool stop_watchdog(Dispatcher *dispatcher, int64_t nanoseconds) {
    Watchdog *watchdog = dispatcher->watchdog;
    if (!watchdog) return true;
    if (!queue_stop(&watchdog->thread, nanoseconds)) return false;
    free(watchdog);
    dispatcher->watchdog = NULL;
    return true;
}

bool enter_nccl(Dispatcher *dispatcher) {
    /* Both in one total order with the watchdog's two steps, so that either it sees this or this sees it. */
    dispatcher->watchdog->in_nccl_since = nanoseconds();
    if (dispatcher->watchdog->has_nccl) return true;
    leave_nccl(dispatcher);
    return false;
}

void leave_nccl(Dispatcher *dispatcher) { dispatcher->watchdog->in_nccl_since = 0; }
