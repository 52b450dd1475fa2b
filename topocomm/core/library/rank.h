/* What the library keeps for one of NCCL's communicator handles, which is one rank.
 *
 * Each has a dispatcher of its own, as if it were a process. So it does not matter which threads call for which ranks. */
#pragma once

#include "../src/dispatcher.h"
#include "nccl.h"
#include "stream_order.h"

enum { KIND_BUCKETS = 64, KEPT_FILES = 2 };
typedef enum { SIGNED_IN, JOINING, READY } Phase;

typedef struct KnownKind {
    struct KnownKind *next;
    CallKind kind;
    const Prepared *prepared;
} KnownKind;

/* A rank's calls in the group that is ending. */
typedef struct {
    int collectives, served;
    double seconds, nccl_seconds;
    bool is_slower;
} GroupTotals;

typedef struct Rank {
    struct Rank *next_in_table;
    atomic_int references;
    void *comm;
    Question identity; /* As it has signed in, and then as it has joined. */
    _Atomic Phase phase;
    atomic_bool is_leaving, is_revoked, is_finalizing;
    uint64_t hash; /* Of the communicator, and the same in all its ranks. */

    /* While it is being made or ended. */
    struct Rank *next_in_group, *next_finalized, *parent;
    void **destination; /* Where the program expects the handle of a split. */
    uint64_t splits;
    bool is_made_later; /* By a split that does not block, whose progress NCCL reports for the parent. */
    atomic_int unfinished_children;

    int questions, orders;
    pthread_mutex_t asking;
    void *mapping;
    size_t mapped_bytes;
    int files[KEPT_FILES], file_count;
    bool may_unmap;

    /* Without a `config`, every call goes to NCCL and none is counted. */
    Dispatcher dispatcher;
    pthread_mutex_t lock; /* Keeps an abort from closing the dispatcher under another thread's call. */
    StreamOrder order;
    atomic_bool is_launching; /* NCCL is, in a thread of its own. */
    Ledger *ledger;
    KnownKind *kinds[KIND_BUCKETS];
    bool has_windows;
    GroupTotals in_group;
    atomic_int error; /* Once the helper has explained a failure. */
    char error_text[ANSWER_BYTES];
} Rank;

/* It comes with one reference, and its thread for orders. Null if there is no helper. */
Rank *new_rank(void);
void hold_rank(Rank *rank);
void release_rank(Rank *rank);

/* The table holds a reference, and these give one, or null. */
void enter_rank(Rank *rank);
Rank *find_rank(void *comm);
Rank *take_rank(void *comm);

/* Makes one of the steps of stream_order.h, unless the communicator has been ended. */
int order_streams_of(Rank *rank, int (*step)(Rank *));
/* Takes the result of NCCL's launch, and returns it. */
int after_launch(Rank *rank, int result);
/* The step that `after_launch` has put off, if any. */
int end_late_launch(Rank *rank);

/* Each is false if the helper has ended, or does not answer. */
bool await_answer(Rank *rank, Answer *answer);
bool ask(Rank *rank, const Question *question, const void *data, size_t bytes, Answer *answer);

static inline bool has_rank_failed(const Rank *rank) { return rank->dispatcher.config && has_failed(rank->dispatcher.config->state); }
/* NCCL's code for the communicator's failure, whose text is then the last error. It fails it for a `mismatch`. */
int explain_failure(Rank *rank, const Mismatch *mismatch);
