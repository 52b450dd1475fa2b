#include "nccl_calls.h"

#include "libraries.h"
#include "watchdog.h"

static char *dense_address(const Array *array) { return array->axes ? array->staging : array->address; }

/* One rank's calls. Where NCCL has no such collective, each segment is a call of its own. */
static int enqueue_rank(const GroupConfig *config, const Call *call, const Segment *segments, int local, void *stream) {
    const Prepared *prepared = call->prepared;
    const int rank = config->first_local + local, type = prepared->nccl_type, op = prepared->nccl_op;
    const int source = source_of(prepared->collective), target = target_of(prepared->collective);
    char *input = dense_address(&call->arrays[local]), *output = dense_address(&call->arrays[config->local_count + local]);
    void *comm = config->gpus[local].nccl;

    bool is_even = true;
    for (int i = 1; i < call->segment_count; i++) is_even &= segments[i].count == segments[0].count;
    const size_t each = segments[0].count * prepared->nccl_scalars;
    if (source == EVERY && target == EVERY) return nccl.all_reduce(input, output, each, type, op, comm, stream);
    if (is_even && source == EACH && target == EVERY) return nccl.all_gather(input, output, each, type, comm, stream);
    if (is_even && source == EVERY && target == EACH) return nccl.reduce_scatter(input, output, each, type, op, comm, stream);

    const int targets = target == EACH ? config->size : 1;
    for (int i = 0; i < call->segment_count; i++) {
        const int sender = source == EACH ? i / targets : prepared->root, receiver = target == EACH ? i % targets : prepared->root;
        const size_t count = segments[i].count * prepared->nccl_scalars;
        char *from = input + segments[i].first[INPUT] * prepared->itemsize;
        /* The root of a broadcast in place has no output. */
        char *to = output ? output + segments[i].first[OUTPUT] * prepared->itemsize : from;
        if (!count) continue;
        if (source == EVERY) {
            TRY(nccl.reduce(from, rank == receiver ? to : from, count, type, op, receiver, comm, stream));
        } else if (target == EVERY) {
            TRY(nccl.broadcast(rank == sender ? from : to, to, count, type, sender, comm, stream));
        } else if (sender != receiver || from != to) {
            if (rank == sender) TRY(nccl.send(from, count, type, receiver, comm, stream));
            if (rank == receiver) TRY(nccl.recv(to, count, type, sender, comm, stream));
        }
    }
    return 0;
}

bool enqueue_nccl(Dispatcher *dispatcher, const Call *call, void *const *streams) {
    const GroupConfig *config = dispatcher->config;
    Segment segments[call->segment_count];
    cut_message(call, call->prepared, config->size, segments);
    if (!enter_nccl(dispatcher)) return false;
    int error = nccl.group_start();
    if (!error) {
        for (int local = 0; !error && local < config->local_count; local++)
            error = enqueue_rank(config, call, segments, local, streams[local]);
        const int at_the_end = nccl.group_end();
        if (!error) error = at_the_end;
    }
    leave_nccl(dispatcher);
    if (error) fail(config->state, NCCL_FAILED, 1ULL << config->state->process, "", nccl.error_text(error));
    return !error;
}
