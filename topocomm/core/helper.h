/* What the NCCL library (library/) and its helper (integrations/nccl/) say to each other.
 *
 * Each rank of a communicator has two sockets. On one the library asks, and the helper answers. On the other the helper
 * gives the orders of resources.h. Python takes the layouts from this file. */
#pragma once

#include "dispatch.h"
#include "resources.h"

/* SIGN_IN comes before NCCL makes the communicator, and JOIN afterwards. */
enum { SIGN_IN = 0, JOIN = 1, PREPARE = 2, EXPLAIN = 3, LEAVE = 4 };
/* These follow the collectives of dispatch.h. */
enum { SEND = 9, RECEIVE = 10 };
/* This follows NCCL's own ops, and stands for all that a program makes. */
enum { PREMULTIPLIED = 5 };
/* NCCL's result codes. */
enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5, NCCL_REMOTE_ERROR = 6 };
enum { ID_BYTES = 128, BUS_ID_BYTES = 32, ANSWER_BYTES = 2048 };

/* What may make NCCL faster than it was measured to be: other calls in the same group, or memory registered as a window. */
enum { AS_MEASURED = 0, AMONG_MANY = 1, WITH_WINDOWS = 2 };

/* What is prepared once. The type and the op are NCCL's numbers, and are 0 unless the call reduces. */
typedef struct {
    long long size_class;
    int collective, type, op, root, is_captured;
    int circumstance;
} CallKind;

/* A `Description` for each rank follows an EXPLAIN that names a call. */
typedef struct {
    int topic;
    /* SIGN_IN and JOIN. A communicator that is split from another signs in with the rank and the size of that one. */
    int rank, size, device;
    int may_wait;        /* For the other ranks, before NCCL starts. */
    int has_own_context; /* Rather than the device's primary one. */
    char bus_id[BUS_ID_BYTES];
    unsigned char id[ID_BYTES];
    unsigned long long lineage; /* Tells apart the communicators that descend from one id. */
    CallKind kind;              /* PREPARE */
    char call[NAME_BYTES];      /* EXPLAIN: the one on which the ranks differ, if any. */
    int has_stopped, is_abort;  /* LEAVE: whether its kernels have ended, and whether the program will not wait. */
} Question;

/* Some calls of one kind in one graph. */
typedef struct {
    unsigned long long capture, calls, bytes;
    const Prepared *prepared;
    int counts_replays;
} CapturedCalls;

enum { LEDGER_LINES = 65536 };

/* The calls that graphs hold. The first kernel of ours in a graph counts its replays, at the number of its line. */
typedef struct {
    unsigned long long replays[LEDGER_LINES];
    unsigned long long *replays_on_gpus;
    int line_count;
    CapturedCalls lines[LEDGER_LINES];
} Ledger;

/* The addresses are in memory that the helper shares with the program. */
typedef struct {
    int error; /* One of NCCL's result codes, which the text explains. */
    const GroupConfig *config;
    Ledger *ledger;
    int may_serve; /* Some call. If not, none needs ordering with ours. */
    const Prepared *prepared;
    char text[ANSWER_BYTES];
} Answer;

/* More actions. The first two come with a file, and give 0 if they fail. */
enum {
    SHARE_FILE = 32,   /* bytes. Gives an address. */
    KEEP_FILE = 33,    /* Gives one more than its descriptor. */
    SET_VARIABLE = 34, /* NAME=value as the data. */
    ALLOW_UNMAP = 35   /* No GPU uses the mapping any more. */
};

/* The data follows it. The library sends it back without. */
typedef struct {
    Order order;
    long long data_bytes;
} SentOrder;
