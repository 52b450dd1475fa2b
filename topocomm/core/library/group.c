#include "group.h"

#include <math.h>
#include <stdlib.h>

#include "creation.h"
#include "ending.h"
#include "messages.h"

static __thread struct Group {
    int depth, error, count, capacity;
    Request *requests;
} group;

bool is_in_group(void) { return group.depth; }

int fail_group(int error) {
    if (group.depth && error != NCCL_IN_PROGRESS && !group.error) group.error = error;
    return error;
}

int add_to_group(const Request *request) {
    if (group.count == group.capacity) {
        Request *grown = realloc(group.requests, (2 * group.capacity + MAX_RANKS / 8) * sizeof(Request));
        if (!grown) return release_rank(request->rank), remember_error(NCCL_SYSTEM_ERROR, "There is no memory for the group.");
        group.requests = grown, group.capacity = 2 * group.capacity + MAX_RANKS / 8;
    }
    group.requests[group.count++] = *request;
    return is_served(request) ? 0 : forward(request);
}

/* NCCL makes one kernel of a rank's collectives. That takes at least as long as the longest, and ours add up. */
static int leave_many_calls_to_nccl(const struct Group *ended) {
    for (Request *each = ended->requests; each < ended->requests + ended->count; each++) {
        if (!is_served(each) || !each->rank->in_group.is_slower) continue;
        each->kind.circumstance = AMONG_MANY;
        const int error = look_up_kind(each) ?: forward(each);
        if (error) return error;
    }
    return 0;
}

/* Numbers each rank's calls, and adds up their times. Returns how many ranks there are. */
static int add_up(const struct Group *ended) {
    int ranks = 0;
    for (int i = 0; i < ended->count; i++) ended->requests[i].rank->in_group = (GroupTotals){0};
    for (Request *each = ended->requests; each < ended->requests + ended->count; each++) {
        GroupTotals *own = &each->rank->in_group;
        ranks += !(each->position = own->collectives) && is_collective(each);
        own->collectives += is_collective(each);
        if (!is_served(each)) continue;
        own->seconds += each->prepared->seconds, own->nccl_seconds = fmax(own->nccl_seconds, each->prepared->nccl_seconds);
        own->is_slower = ++own->served > 1 && own->seconds > own->nccl_seconds;
    }
    return ranks;
}

/* Ranks may list their communicators in any order, as NCCL sorts them too. Stable, as the requests lie in one array. */
static int by_communicator_and_position(const void *first, const void *second) {
    const Request *one = *(Request *const *)first, *other = *(Request *const *)second;
    if (one->rank->hash != other->rank->hash) return one->rank->hash > other->rank->hash ? 1 : -1;
    return one->position - other->position ?: (one > other) - (one < other);
}

static bool are_one_call(const Request *one, const Request *other) {
    return one->rank->hash == other->rank->hash && one->position == other->position;
}

/* Every rank's first call, then every rank's second. So no GPU's queue fills while another's has nothing. */
static int launch(const struct Group *ended, bool has_more_ranks) {
    Request **order = malloc(ended->count * sizeof(Request *));
    int error = order ? 0 : remember_error(NCCL_SYSTEM_ERROR, "There is no memory for the group.");
    for (int i = 0; !error && i < ended->count; i++) error = add_to_launch(order[i] = &ended->requests[i]);
    if (!error && has_more_ranks) qsort(order, ended->count, sizeof *order, by_communicator_and_position);
    for (int first = 0, end = 0; !error && first < ended->count; first = end) {
        while (!error && end < ended->count && are_one_call(order[end], order[first])) error = begin_request(order[end++], has_more_ranks);
        for (int i = first; i < end; i++) error = end_request(order[i]) ?: error;
    }
    for (int i = 0; !error && i < ended->count; i++) error = order_streams_of(order[i]->rank, before_nccl_launch);
    free(order);
    return error;
}

static void forget(const struct Group *ended) {
    for (int i = 0; i < ended->count; i++) release_rank(ended->requests[i].rank);
    free(ended->requests);
}

int ncclGroupStart(void) {
    const int result = real.ncclGroupStart();
    group.depth += !result;
    return from_nccl(result);
}

int ncclGroupEnd(void) {
    if (!group.depth || --group.depth) return from_nccl(real.ncclGroupEnd());
    const struct Group ended = group;
    group = (struct Group){0};
    const bool has_more_ranks = add_up(&ended) > 1;
    int error = ended.error ?: !ended.count ? 0 : leave_many_calls_to_nccl(&ended) ?: launch(&ended, has_more_ranks);
    before_creations();
    const int result = real.ncclGroupEnd();
    error = error ?: from_nccl(result);
    for (int i = 0; i < ended.count; i++) error = after_launch(ended.requests[i].rank, error);
    forget(&ended);
    after_creations(result);
    return after_endings(error);
}

/* Nothing is launched. The estimate is NCCL's, for all the calls. */
int ncclGroupSimulateEnd(void *estimate) {
    if (group.depth && !--group.depth) {
        for (int i = 0; i < group.count; i++)
            if (is_served(&group.requests[i])) forward(&group.requests[i]);
        forget(&group);
        group = (struct Group){0};
    }
    return from_nccl(real.ncclGroupSimulateEnd(estimate));
}
