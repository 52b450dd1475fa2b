#include "server.h"

#include <sched.h>
#include <stdbool.h>

#include "patience.h"
#include "rounding.h"

/* A GPU cannot wake a futex, so a long wait becomes a series of naps. */
enum { YIELD_NANOSECONDS = 2000000, NAP_NANOSECONDS = 50000 };

static bool await(uint64_t address, uint64_t progress, const atomic_uint *abort) {
    const atomic_ullong *flag = (const atomic_ullong *)address;
    for (int64_t started = 0; !HAS_REACHED(atomic_load_explicit(flag, memory_order_acquire), progress);) {
        if (atomic_load_explicit(abort, memory_order_relaxed)) return false;
        if (!started) started = nanoseconds();
        if (nanoseconds() - started < YIELD_NANOSECONDS)
            sched_yield();
        else
            nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
    }
    return true;
}

static bool serve_round(const Lane *lane, uint64_t call, int round, int channel, const atomic_uint *abort) {
    const Table *table = lane->table;
    const uint64_t offset = channel * sizeof(uint64_t);
    for (const Wait *wait = WAITS_OF(table); wait < WAITS_OF(table) + table->wait_count; wait++)
        if (round >= wait->first && round < wait->end &&
            !await(wait->flag + offset, PROGRESS(call - wait->calls_back, round + 1 - wait->lag), abort))
            return false;
    run_round(&(Run){.lane = lane, .call = call}, round, channel);
    for (const Post *post = POSTS_OF(table); post < POSTS_OF(table) + table->post_count; post++)
        if (round + 1 >= post->first && round + 1 <= post->last)
            atomic_store_explicit((atomic_ullong *)(post->flag + offset), PROGRESS(call, round + 1), memory_order_release);
    return true;
}

uint64_t serve_lane(const Lane *lane, uint64_t served, int thread, int threads, const atomic_uint *abort) {
    const Table *table = lane->table;
    const uint64_t first_flag = WAITS_OF(table)->flag + thread * sizeof(uint64_t);
    if (!await(first_flag, PROGRESS(served + 1, 0), abort)) return 0;
    uint64_t call = atomic_load((const atomic_ullong *)first_flag) >> ROUND_BITS;
    const uint64_t callers = use_default_rounding();
    for (int round = table->first_round; call && round < table->end_round; round++)
        for (int channel = thread; call && channel < table->channels; channel += threads)
            if (!serve_round(lane, call, round, channel, abort)) call = 0;
    restore_rounding(callers);
    return call;
}
