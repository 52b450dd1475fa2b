#include "creation.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../src/libraries.h"
#include "../src/orders.h"
#include "../src/timing.h"
#include "ending.h"
#include "group.h"
#include "helper_process.h"
#include "messages.h"
#include "sockets.h"

/* This thread's ranks that have signed in, and whose communicators NCCL has yet to make. */
static __thread Rank *pending;

static int current_device(void) {
    int device = 0;
    return load_driver() && !driver.get_device(&device) ? device : 0;
}

static bool has_own_context(int device) {
    void *current = NULL, *primary = NULL;
    return device == current_device() && !driver.get_context(&current) && current && !primary_context(device, &primary) &&
           current != primary;
}

/* Null if there is no helper, or the arguments are for NCCL to refuse. */
static Rank *sign_in(Question identity) {
    if (identity.rank < 0 || identity.rank >= identity.size || !load_driver() || driver.init(0) ||
        driver.bus_id(identity.bus_id, BUS_ID_BYTES, identity.device))
        return NULL;
    Rank *rank = new_rank();
    if (!rank) return NULL;
    identity.topic = SIGN_IN, identity.has_own_context = has_own_context(identity.device);
    rank->hash = identity.lineage;
    for (int i = 0; i < ID_BYTES; i++) rank->hash = mix(rank->hash, identity.id[i]);
    rank->identity = identity, rank->next_in_group = pending, pending = rank;
    send_all(rank->questions, &identity, sizeof identity);
    return rank;
}

void before_creations(void) {
    Answer answer;
    for (Rank *rank = pending; rank; rank = rank->next_in_group)
        if (!await_answer(rank, &answer)) report_lost_helper();
}

/* NCCL's function must not run in two threads at once for one communicator. The program's own threads stay out of it while
 * they are told that the communicator, or a child of it, is not ready. */
static pthread_mutex_t polling = PTHREAD_MUTEX_INITIALIZER;

static int poll_nccl(const Rank *rank) {
    int state = 0;
    if (rank->is_made_later && (real.ncclCommGetAsyncError(rank->parent->comm, &state) || state)) return state ?: NCCL_SYSTEM_ERROR;
    void *comm = __atomic_load_n(&rank->comm, __ATOMIC_ACQUIRE);
    return !comm || real.ncclCommGetAsyncError(comm, &state) ? NCCL_SYSTEM_ERROR : state;
}

static bool is_abandoned(const Rank *rank) { return rank->is_leaving || (rank->is_made_later && rank->parent->is_leaving); }

static int real_state(const Rank *rank) {
    pthread_mutex_lock(&polling);
    const int state = is_abandoned(rank) ? NCCL_IN_PROGRESS : poll_nccl(rank);
    pthread_mutex_unlock(&polling);
    return state;
}

void stop_creation(Rank *rank) {
    pthread_mutex_lock(&polling);
    rank->is_leaving = true;
    pthread_mutex_unlock(&polling);
    if (rank->phase == JOINING) shutdown(rank->questions, SHUT_RDWR);
    await_joined(rank);
}

static void join_peers(Rank *rank) {
    Question *identity = &rank->identity;
    Answer answer;
    identity->topic = JOIN;
    if (real.ncclCommUserRank(rank->comm, &identity->rank) || real.ncclCommCount(rank->comm, &identity->size) ||
        real.ncclCommCuDevice(rank->comm, &identity->device))
        return;
    if (!ask(rank, identity, NULL, 0, &answer)) return rank->is_leaving ? (void)0 : report_lost_helper();
    if (!(rank->dispatcher.config = answer.config)) return;
    rank->ledger = answer.ledger, rank->order.is_needed = answer.may_serve;
    if (!open_dispatcher(&rank->dispatcher)) fail(answer.config->state, FROM_PYTHON, 0, "DeviceError", "No thread could be started.");
}

/* Each rank has a thread for this, as one thread may make several ranks that wait for each other. */
static void *finish(void *argument) {
    Rank *rank = argument, *parent = rank->parent;
    int state;
    while ((state = real_state(rank)) == NCCL_IN_PROGRESS && !is_abandoned(rank)) poll(NULL, 0, 1);
    if (!state) join_peers(rank);
    if (state) shutdown(rank->questions, SHUT_RDWR);
    if (parent && !state) enter_rank(rank);
    rank->phase = READY;
    if (parent) {
        __atomic_store_n(rank->destination, rank->comm, __ATOMIC_RELEASE);
        parent->unfinished_children -= rank->is_made_later;
        release_rank(parent);
    }
    /* Otherwise NCCL may yet write the handle into it. */
    if (!parent || state != NCCL_IN_PROGRESS) release_rank(rank);
    return NULL;
}

static void give_up(Rank *rank) {
    shutdown(rank->questions, SHUT_RDWR);
    if (rank->parent) release_rank(rank->parent);
    if (!rank->parent && rank->comm && take_rank(rank->comm)) release_rank(rank);
    release_rank(rank);
}

void after_creations(int result) {
    int count = 0, started = 0;
    for (Rank *rank = pending; rank; rank = rank->next_in_group) count++;
    pthread_t threads[count + 1];
    bool blocks = result != NCCL_IN_PROGRESS;
    for (Rank *rank; (rank = pending);) {
        pending = rank->next_in_group;
        if (result && result != NCCL_IN_PROGRESS) {
            give_up(rank);
            continue;
        }
        rank->is_made_later = rank->parent && (result || !__atomic_load_n(&rank->comm, __ATOMIC_ACQUIRE));
        if (rank->is_made_later) rank->parent->unfinished_children++;
        blocks &= real_state(rank) != NCCL_IN_PROGRESS;
        rank->phase = JOINING;
        start_thread(&threads[started], finish, rank) ? (void)started++ : (void)finish(rank);
    }
    while (started--) blocks ? pthread_join(threads[started], NULL) : pthread_detach(threads[started]);
}

/* The thread that it waits for has deadlines, but for NCCL's own start. */
void await_joined(Rank *rank) {
    while (rank->phase == JOINING) poll(NULL, 0, 1);
}

static void before_real_call(void) {
    if (!is_in_group()) before_creations();
}

/* NCCL gives the handle of a new communicator at once, and that of a split when it is ready. */
static void keep_handle(Rank *rank, void *comm, int result) {
    if (rank && (!result || result == NCCL_IN_PROGRESS) && (rank->comm = comm)) enter_rank(rank);
}

static int after_real_call(int result) {
    if (!is_in_group()) after_creations(result);
    return from_nccl(result);
}

static Rank *sign_in_by_id(void **comm, int size, const UniqueId *id, int rank, const NcclConfig *config) {
    Question identity = {.rank = rank, .size = size, .device = current_device(), .may_wait = !config || config->blocking};
    if (id) memcpy(identity.id, id, ID_BYTES);
    Rank *made = comm && id ? sign_in(identity) : NULL;
    before_real_call();
    return made;
}

static int made_by_id(Rank *rank, void **comm, int result) {
    keep_handle(rank, rank ? *comm : NULL, result);
    return after_real_call(result);
}

int ncclCommInitRank(void **comm, int size, UniqueId id, int rank) {
    Rank *made = sign_in_by_id(comm, size, &id, rank, NULL);
    return made_by_id(made, comm, real.ncclCommInitRank(comm, size, id, rank));
}

int ncclCommInitRankConfig(void **comm, int size, UniqueId id, int rank, NcclConfig *config) {
    Rank *made = sign_in_by_id(comm, size, &id, rank, config);
    return made_by_id(made, comm, real.ncclCommInitRankConfig(comm, size, id, rank, config));
}

int ncclCommInitRankScalable(void **comm, int size, int rank, int id_count, UniqueId *ids, NcclConfig *config) {
    Rank *made = sign_in_by_id(comm, size, id_count > 0 ? ids : NULL, rank, config);
    return made_by_id(made, comm, real.ncclCommInitRankScalable(comm, size, rank, id_count, ids, config));
}

int ncclCommInitAll(void **comms, int size, const int *devices) {
    static atomic_ullong made;
    const int count = comms && size > 0 && size <= MAX_RANKS ? size : 0;
    Question identity = {.size = size, .may_wait = true, .lineage = ++made};
    /* Containers may share a network and their process ids, but not this moment. */
    memcpy(identity.id, (int64_t[]){getpid(), nanoseconds()}, 2 * sizeof(int64_t));
    Rank *ranks[count + 1];
    for (int i = 0; i < count; i++) identity.rank = i, identity.device = devices ? devices[i] : i, ranks[i] = sign_in(identity);
    before_real_call();
    const int result = real.ncclCommInitAll(comms, size, devices);
    for (int i = 0; i < count; i++) keep_handle(ranks[i], comms[i], result);
    return after_real_call(result);
}

/* Returns where NCCL is to put the child's handle, which the program gets only once the child has joined. */
static void **sign_in_child(Rank *parent, uint64_t number, uint64_t part, void **child) {
    Question identity = parent->identity;
    identity.may_wait = false, identity.lineage = mix(mix(identity.lineage, number), part);
    Rank *rank = child ? sign_in(identity) : NULL;
    if (!rank) return child;
    hold_rank(parent);
    rank->parent = parent, rank->destination = child, *child = NULL;
    return &rank->comm;
}

int ncclCommSplit(void *comm, int color, int key, void **child, NcclConfig *config) {
    Rank *parent = find_rank(comm);
    if (parent) {
        await_joined(parent);
        parent->splits++;
        if (color != NCCL_NO_COLOR) child = sign_in_child(parent, 2 * parent->splits, color, child);
        release_rank(parent);
    }
    before_real_call();
    return after_real_call(real.ncclCommSplit(comm, color, key, child, config));
}

int ncclCommShrink(void *comm, int *excluded, int excluded_count, void **child, NcclConfig *config, int flags) {
    enum { ABORTS_PARENT = 1 };
    Rank *parent = find_rank(comm);
    if (parent) {
        uint64_t part = 0;
        for (int i = 0; excluded && i < excluded_count; i++) part += mix(1, excluded[i]);
        await_joined(parent);
        if (flags & ABORTS_PARENT) abort_kernels(parent);
        /* Those that are left out do not call, so the ranks cannot count their shrinks together. */
        child = sign_in_child(parent, 1, part, child);
        release_rank(parent);
    }
    before_real_call();
    return after_real_call(real.ncclCommShrink(comm, excluded, excluded_count, child, config, flags));
}
