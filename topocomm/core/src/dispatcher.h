/* A dispatcher makes the calls of one group of ranks: it compares each with the peers' calls, and then runs or launches it. */
#pragma once

#include "call.h"
#include "pull.h"
#include "queue.h"
#include "state.h"
#include "streaming.h"

typedef enum { DONE, DISAGREED, FAILED } Outcome;

typedef struct Dispatcher Dispatcher;

/* The application's thread, while it is in a call. The dispatcher's own threads have none. */
typedef struct Caller {
    void (*will_block)(struct Caller *);
    /* Runs now and then during a long wait. False ends the wait. */
    bool (*poll)(struct Caller *, Dispatcher *);
} Caller;

/* What only Python can do. Each returns false if that has failed. */
typedef struct {
    bool (*all_gather)(Dispatcher *, const void *own, int64_t bytes, void *every); /* For ranks that share no memory. */
    bool (*enqueue)(Dispatcher *, const Call *, void *const *streams);             /* Runs a CALLBACK. */
    bool (*open_block)(Dispatcher *, int rank, int block);                         /* Fills in `peer_blocks`. */
} Hooks;

/* What each rank called, when they disagreed. */
typedef struct Mismatch {
    struct Mismatch *next;
    uint64_t ticket;
    char call[NAME_BYTES];
    Description descriptions[];
} Mismatch;

enum { SWAP_GROUPS = 8 };

struct Dispatcher {
    const GroupConfig *config;
    const Hooks *hooks;
    void *owner;
    uint64_t calls;        /* Counts the calls that the ranks have compared, so it is the same in all of them. */
    const char *call_name; /* Of the latest. */
    double timeout;        /* Of the latest. */
    uint64_t signature;
    atomic_ullong logged;   /* The latest call in the call log, */
    uint64_t confirmed;     /* and the latest up to which all the ranks' logs are known to agree. */
    uint64_t issued;        /* The latest ticket. */
    atomic_ullong launched; /* Calls up to this ticket have run on the host, or are on their streams. */
    atomic_ullong first_failed;
    _Atomic(Mismatch *) mismatches; /* The newest first. */
    Queue queue;
    atomic_int queue_waiters;  /* The application's threads that sleep until the queue has moved. */
    int64_t core_shared_until; /* Until then, the queue's thread expects a busy thread on its core. */
    /* While a wait for peers is long: since when, and a bit for each process that it waits for. */
    atomic_llong waiting_since;
    atomic_ullong awaited;
    /* The memory of `empty`: this process's blocks, and for each rank where this process has its blocks. */
    int block_count;
    struct {
        char *start;
        int64_t bytes;
    } *blocks;
    char *(*peer_blocks)[MAX_HEAP_BLOCKS];
    bool cannot_pull; /* The kernel has refused some rank. */
    char *tile_scratch;
    int tile_threads;
    StoreCosts store_costs[2], output_costs[ALL_TO_ALL + 1], own_copy_costs;
    PullChoice pull_choices[ALL_TO_ALL + 1][PULL_RANGES];
    /* How often twin slots have traded places. Each range of sizes counts by itself, since it has its own slots. */
    unsigned char swaps[2][SWAP_GROUPS];
    struct GpuQueue *gpus;
    struct Proxy *proxies;
    unsigned eager_jobs, captured_jobs; /* Those that the proxies have been given. */
    struct Watchdog *watchdog;
};

/* False if that fails for want of memory or threads, or in CUDA. */
bool open_dispatcher(Dispatcher *dispatcher);
/* False if a thread is still at work after so long. Nothing that the dispatcher uses may then be freed. */
bool close_dispatcher(Dispatcher *dispatcher, int64_t nanoseconds);

static inline int64_t bytes_of_call(const Dispatcher *dispatcher, const Call *call) {
    return message_bytes(call, call->prepared->collective, call->prepared->itemsize, dispatcher->config->size);
}

/* The call's own, unless that has a narrow wire and the message is too short for one. */
static inline const Prepared *prepared_for(const Dispatcher *dispatcher, const Call *call) {
    return call->prepared->exact && bytes_of_call(dispatcher, call) < LEAST_NARROW_BYTES ? call->prepared->exact : call->prepared;
}

/* Counts a call that is FORWARDED, and logs it if it is a collective. */
Outcome follow_call(Dispatcher *dispatcher, Call *call, bool is_collective);
/* Makes the call, or queues a copy of it. */
Outcome dispatch(Dispatcher *dispatcher, Call *call, Caller *caller);
/* A call that gives every rank the bytes of each, in order with the others. */
Outcome exchange(Dispatcher *dispatcher, Call *call, const void *own, int64_t bytes, void *every, Caller *caller);
/* Waits until the queue has got as far as the ticket. False if the time is over, or the caller has ended the wait. */
bool await_launch(Dispatcher *dispatcher, uint64_t ticket, double seconds, Caller *caller);
/* Calls up to this ticket no longer use their arrays. */
uint64_t finished_ticket(Dispatcher *dispatcher);

/* Sets the call's places. True if all its arrays are in the heap. */
bool find_in_heap(const Dispatcher *dispatcher, Call *call);
/* For the current call, with room for every rank's description. Null if there is no memory. */
Mismatch *new_mismatch(const Dispatcher *dispatcher, const Call *call);
void add_mismatch(Dispatcher *dispatcher, Mismatch *mismatch);
/* Fails the communicator, as the current call has passed its deadline. */
void time_out(const Dispatcher *dispatcher, int cause, uint64_t processes);
/* Such as "all_reduce #7". */
const char *name_call(const Dispatcher *dispatcher, char name[NAME_BYTES]);
