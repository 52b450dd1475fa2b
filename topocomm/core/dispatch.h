/* What Python sets up for the C core: a group of ranks, and the calls that it has prepared for that group.
 *
 * Python owns this memory, and takes the layouts from this file (structs.py). */
#pragma once

#include "table.h"

enum { MAX_RANKS = 64, MAX_HEAP_BLOCKS = 256, OFFSET_BITS = 48 };
/* A message whose segments are no longer than this has its own size class, and shares a cache line with its flag. */
enum { TINY_BYTES = 32, LEAST_CLASS_BYTES = 1024 };
enum { TEXT_BYTES = 832, NAME_BYTES = 96, SHOWN_AXES = 16, PAYLOAD_BYTES = 1024 };

/* A collective is known by who sends its segments and who receives them: 3 * source + target. An end is all the ranks
 * together (EVERY), the ROOT, or one rank for each segment (EACH). So a reduce-scatter goes from EVERY to EACH. */
enum { EVERY = 0, ROOT = 1, EACH = 2 };
enum { ALL_REDUCE = 0, REDUCE = 1, REDUCE_SCATTER = 2, BROADCAST = 3, SCATTER = 5, ALL_GATHER = 6, GATHER = 7, ALL_TO_ALL = 8 };

/* FORWARDED: the NCCL library passes it on, and the core only counts and compares it. */
enum { AGREE_ONLY = 0, TILES = 1, ROUNDS = 2, KERNEL = 3, NCCL = 4, CALLBACK = 5, COPIES = 6, FORWARDED = 7 };

/* One GPU's part of a prepared call. */
typedef struct {
    void *run, *write, *move, *hand_over; /* Kernels. */
    void *run_short;                      /* One that is compiled for the shapes of these tables' steps, or null. */
    const char *tables;                   /* One for each rank on the GPU. The first launch copies them to `device_tables`. */
    char *device_tables;
    const int *arrays;   /* The arrays that the tables know, each as buffer * ranks + rank. */
    const int *segments; /* The segments that they know. */
    int table_bytes, array_count, segment_count, is_uploaded;
} Launch;

/* Everything about one kind of call that depends on neither its arrays nor its exact size. */
typedef struct Prepared {
    int kind, collective, root, itemsize;
    unsigned long long signature; /* The ranks compare this, mixed with the shape. */
    const char *description;      /* JSON, for the error if they differ. */
    const char *name;
    const char *trace_fields;        /* JSON members for its events. Null if it is neither traced nor counted. */
    unsigned long long calls, bytes; /* That it has served. */
    int pieces, channels;            /* A call takes more pieces if a segment's slice would exceed `slice_limit` grains. */
    long long slice_limit;
    const struct Prepared *zero_copy; /* Serves instead if every rank's arrays come from `empty`. */
    const struct Prepared *exact;     /* Serves instead of a narrow wire below LEAST_NARROW_BYTES. */
    void *loop;
    /* TILES and ROUNDS. With TILES, `channels` is the number of threads. */
    const Table *table;
    int has_first_output;   /* Round 0 writes an output, so it must wait for the ranks to agree. */
    int splits_first_round; /* Even so its scratch is written at once, and only the output waits. */
    int swap_group;         /* Calls of like size count their swaps together. */
    int has_uncached_output;
    int may_pull; /* See src/pull.h. */
    /* KERNEL, COPIES and NCCL. */
    Launch *launches;           /* One for each GPU. */
    const Table **proxy_tables; /* One for each NUMA node that this process reduces for, or null. */
    int low_latency_blocks;     /* If not 0, `channels` is 1, and each piece is a launch of so many blocks. */
    int nccl_type, nccl_op, nccl_scalars;
    double seconds, nccl_seconds; /* As measured, for the NCCL library. They are 0 if NCCL must not have the call. */
    void *callback;               /* CALLBACK: a Python function. */
} Prepared;

/* How the ranks of one GPU are launched. */
typedef struct {
    void *context, *side_stream, *nccl;
    KernelState *states;
    unsigned long long *spilled_words;
    Array *strided; /* Two for each of its ranks. */
    int ordinal, rank_count;
    int launch_attributes; /* How many it takes of these two: the remote domain, and dependent launch. */
} Gpu;

/* KEPT: it is closed, but a graph still needs its buffers and its peers'. */
enum { OPEN = 0, CLOSING = 1, CLOSED = 2, KEPT = 3 };
enum { FROM_PYTHON = 0, ENDED = 1, LEFT = 2, ABSENT = 3, STALLED = 4, INTERRUPTED = 5, CUDA_FAILED = 6 };
enum { NCCL_FAILED = 7, NCCL_STALLED = 8, ABORTED = 9, LOST_HELPER = 10 };

/* Why a communicator has failed. Python puts it into words. */
typedef struct {
    int cause;
    unsigned long long processes; /* A bit for each that is to blame. */
    double seconds;
    char call[NAME_BYTES];
    char text[TEXT_BYTES];
} Failure;

enum { LABEL_BYTES = 56 };

/* A process's latest call, for the error when others have waited too long. Each has two cache lines to itself. */
typedef struct {
    char name[LABEL_BYTES], group[LABEL_BYTES];
    unsigned long long number;
    long long bytes;
} LastCall;

/* The start of the memory that all the processes of a communicator share. */
typedef struct {
    unsigned abort;   /* Not 0 once it has failed. Kernels poll it, and set it when their deadline passes. */
    unsigned failure; /* One more than the process whose report came first. */
    unsigned char statuses[MAX_RANKS];
    Failure reports[MAX_RANKS];
    unsigned long long launch_lock; /* Far from `abort`, so that kernels do not poll its cache line. */
} SharedHeader;

/* One process's view of that. It is alive for as long as it holds a lock on its own byte of the file `locks`. */
typedef struct {
    SharedHeader *shared;
    unsigned *abort_on_gpus;
    /* These two may be in another communicator's memory. */
    const unsigned char *statuses;
    LastCall *last_call;
    /* The lock of src/launch_order.h, which may be another communicator's, and the number of each process's bit. */
    unsigned long long *launch_lock;
    unsigned char launch_bits[MAX_RANKS];
    int locks, process, process_count;
    double timeout, warning_seconds;
    /* Counts the graphs that hold its calls. It is made at the first capture and never freed, as CUDA may lower it at exit. */
    int *live_graphs;
} State;

typedef struct {
    long long length;
    int file, rank, error;
} Trace;

/* In a shape: the ranks need not agree on this length. */
enum { ANY_LENGTH = -1 };

/* A rank's call, for the error if the ranks' calls differ. */
typedef struct {
    char text[TEXT_BYTES];
    int axes, count_count;
    long long shape[SHOWN_AXES];
    long long counts[MAX_RANKS];
} Description;

enum { CPU_WORDS = 16 };

/* One of the threads that reduce for a NUMA node's GPUs. It takes every `threads`th channel from `number` on. */
typedef struct {
    unsigned long long request;         /* The address of the word in which the node's first rank asks for work. */
    unsigned long long cpus[CPU_WORDS]; /* A bit for each that it may run on, or none for any. */
    int node, number, threads;          /* `node` counts those of this process. */
} ProxyConfig;

/* A call header is what a process tells the others about its call. Its scratch follows it. */
enum { CALL_HEADER_BYTES = 3072, TINY_OFFSET = 32 };

/* One rank's part of a call log: see src/call_log.h. A word has the number of its call at the top, and then a hash of
 * the call. */
enum { LOGGED_CALLS = 1024, LOG_NUMBER_SHIFT = 40 };

typedef struct {
    unsigned long long words[LOGGED_CALLS];
    unsigned long long latest; /* The number of the rank's latest call. */
    Description descriptions[LOGGED_CALLS];
} CallLog;

/* When the ranks compare their calls: before they launch them, or afterwards, as under the NCCL library. */
enum { AT_ONCE = 0, DEFERRED = 1 };

typedef struct {
    State *state;
    Trace *trace;
    char label[LABEL_BYTES];        /* What `LastCall` calls the group. */
    const char *name, *name_suffix; /* For sends, which errors and traces do not call by their collective. */
    int size, first_local, local_count;
    int takes_lists; /* A call has an array for each rank, and threads take turns. */
    int is_crowded;  /* There are more ranks than cores, so spinning would only keep the awaited one from running. */
    /* Processes that share memory have two call headers each, for even and odd calls, `half` bytes apart. */
    char *call_headers;
    long long half;
    const int *processes; /* Of each rank. */
    int agreement;
    CallLog *logs; /* One for each rank, if the agreement is DEFERRED. */
    int gpu_count, proxy_count;
    const ProxyConfig *proxies;
    int queues_gpu_calls; /* An asynchronous call returns before the ranks have agreed. */
    int orders_replays;   /* Graphs get nodes that order their replays with all other calls: see src/captures.h. */
    int is_watched;       /* By a watchdog thread. */
    Gpu *gpus;
    const int *gpu_of; /* For each local rank. */
} GroupConfig;
