/* NCCL's collectives, sends and receives. */
#include <stdatomic.h>

#include "creation.h"
#include "group.h"
#include "messages.h"

/* A call that is neither counted nor compared. */
static __attribute__((noinline)) int pass_on(const Request *request) {
    static atomic_bool has_warned;
    int size = 0;
    if (reduces(request) && request->count && request->comm && is_switched_on("TOPOCOMM_DETERMINISTIC") &&
        !real.ncclCommCount(request->comm, &size) && size > 1) {
        const char *text = "TOPOCOMM_DETERMINISTIC is set, but only NCCL could make this reduction.";
        if (!atomic_exchange(&has_warned, true)) warn("%s", text);
        return remember_error(NCCL_INVALID_USAGE, text);
    }
    return forward(request);
}

/* NCCL has the errors for the others, or knows a type that is new. */
static bool is_known(const Request *request) {
    return request->count && request->count < 1ULL << 48 && (unsigned)request->type < NCCL_TYPES && request->op >= 0 &&
           (unsigned)request->root < (unsigned)request->rank->identity.size;
}

static int make_alone(Request *request) {
    int result = add_to_launch(request) ?: begin_request(request, false);
    if (!result && !is_served(request)) result = order_streams_of(request->rank, before_nccl_launch) ?: forward(request);
    end_request(request);
    return after_launch(request->rank, result);
}

static int make_request(Request *request) {
    Rank *rank = request->rank = find_rank(request->comm);
    if (!rank) return fail_group(pass_on(request));
    await_joined(rank);
    int result;
    if (!rank->dispatcher.config || rank->is_revoked || !is_known(request))
        result = pass_on(request);
    else if (!(result = classify(request)) && is_in_group())
        return fail_group(add_to_group(request));
    else if (!result)
        result = make_alone(request);
    release_rank(rank);
    return fail_group(result);
}

int ncclAllReduce(const void *input, void *output, size_t count, int type, int op, void *comm, void *stream) {
    return make_request(&(Request){ALL_REDUCE, input, output, count, type, op, 0, comm, stream});
}

int ncclReduce(const void *input, void *output, size_t count, int type, int op, int root, void *comm, void *stream) {
    return make_request(&(Request){REDUCE, input, output, count, type, op, root, comm, stream});
}

int ncclReduceScatter(const void *input, void *output, size_t count, int type, int op, void *comm, void *stream) {
    return make_request(&(Request){REDUCE_SCATTER, input, output, count, type, op, 0, comm, stream});
}

int ncclBroadcast(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream) {
    return make_request(&(Request){BROADCAST, input, output, count, type, 0, root, comm, stream});
}

int ncclBcast(void *buffer, size_t count, int type, int root, void *comm, void *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllGather(const void *input, void *output, size_t count, int type, void *comm, void *stream) {
    return make_request(&(Request){ALL_GATHER, input, output, count, type, 0, 0, comm, stream});
}

int ncclAlltoAll(const void *input, void *output, size_t count, int type, void *comm, void *stream) {
    return make_request(&(Request){ALL_TO_ALL, input, output, count, type, 0, 0, comm, stream});
}

int ncclGather(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream) {
    return make_request(&(Request){GATHER, input, output, count, type, 0, root, comm, stream});
}

int ncclScatter(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream) {
    return make_request(&(Request){SCATTER, input, output, count, type, 0, root, comm, stream});
}

int ncclSend(const void *input, size_t count, int type, int peer, void *comm, void *stream) {
    return make_request(&(Request){SEND, input, NULL, count, type, 0, peer, comm, stream});
}

int ncclRecv(void *output, size_t count, int type, int peer, void *comm, void *stream) {
    return make_request(&(Request){RECEIVE, NULL, output, count, type, 0, peer, comm, stream});
}

/* All the ranks make this call, so they go on choosing alike. */
int ncclCommWindowRegister(void *comm, void *buffer, size_t bytes, void **window, int flags) {
    Rank *rank = find_rank(comm);
    if (rank) rank->has_windows = true, release_rank(rank);
    return from_nccl(real.ncclCommWindowRegister(comm, buffer, bytes, window, flags));
}
