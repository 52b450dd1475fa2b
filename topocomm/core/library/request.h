/* One of the program's calls: which path it takes, and how it is made on either. */
#pragma once

#include "rank.h"

typedef struct {
    /* As NCCL takes them. The root of a send or a receive is its peer. */
    int collective;
    const void *input;
    void *output;
    size_t count;
    int type, op, root;
    void *comm, *stream;

    Rank *rank;
    CallKind kind;
    const Prepared *prepared;
    unsigned long long capture;
    int64_t started;
    uint64_t number, ticket; /* The ticket is that of a call that the rank's own thread is launching. */
    int position;            /* Among its rank's calls in the group. */
} Request;

static inline bool is_collective(const Request *request) { return request->collective < SEND; }
static inline bool reduces(const Request *request) { return source_of(request->collective) == EVERY; }
static inline bool is_served(const Request *request) { return request->prepared->kind != FORWARDED; }

/* All of these return one of NCCL's result codes. */

/* Sets `kind`, and then `prepared`. The first call of a kind asks the helper. */
int classify(Request *request);
int look_up_kind(Request *request);

/* For each call of a launch, before any is begun. */
int add_to_launch(const Request *request);
/* Counts it and compares it with the other ranks' calls. It launches one that `is_served`. With `has_more_ranks`, this thread
 * has yet to launch for other ranks, and must call `end_request` only after that. */
int begin_request(Request *request, bool has_more_ranks);
int end_request(Request *request);

int forward(const Request *request);
