/* Tables: one worker's part of a program, as a CPU or a GPU's kernel reads it.
 *
 * A table depends on no array and no exact size. Each call brings those, as `Array`s and `Segment`s. C, CUDA and Python
 * (structs.py) all take their layouts from this file. */
#ifndef TOPOCOMM_TABLE_H
#define TOPOCOMM_TABLE_H

/* A flag holds the number of a call, and in its lower bits the rounds of that call that its worker has finished. */
enum { ROUND_BITS = 24 };
/* The ends of a chunk are fractions of its segment, with this many bits. */
enum { SHARE_BITS = 24 };
/* Chunks and slices are whole grains, so that vector loads stay aligned and workers never share a cache line. */
enum { GRAIN_BYTES = 128 };
enum { INPUT = 0, OUTPUT = 1, SCRATCH = 2 };
enum { MAX_AXES = 32 };
/* Each is a block of threads. That many fill the links of today's GPUs, and leave most of the GPU to other work. */
enum { MAX_CHANNELS = 32 };
/* As schedule/staging.py has them: a GPU's streams for copies, and the rounds that a copy may take. */
enum { COPY_STREAMS = 8, COPY_LAG = 2 };
/* Low-latency calls use so many buffers in turn. */
enum { LOW_LATENCY_BUFFERS = 4, FLAGGED_LINE_BYTES = 16 };

/* The formats of scratch. With INT8, every WIRE_BLOCK values share a bfloat16 scale, and WIRE_GROUP values follow the
 * grain that holds their scales. Finite values go from -WIRE_LARGEST to WIRE_LARGEST. The next code on either side is an
 * infinity, and the one that is left is NaN. A block that has any of those three has a negative scale. */
enum { WIRE_EXACT = 0, WIRE_BF16 = 1, WIRE_INT8 = 2 };
enum { WIRE_BLOCK = 32, WIRE_GROUP = 2048, WIRE_LARGEST = 126, WIRE_NAN = -128 };
/* A shorter message is always exact. */
enum { LEAST_NARROW_BYTES = 65536 };

/* The number of a round, which may depend on the call's pieces. */
typedef struct {
    short fixed, per_piece;
} Round;

/* The header. The steps, operands, waits, posts and handshakes follow it. */
typedef struct {
    long long half; /* Odd calls use the scratch this many bytes further on. With low latency, the size of a buffer. */
    int output;     /* The worker's own array, in which a GPU sets every bit if the call fails. */
    int ring;       /* The copies of the scratch. Round k writes to copy k % ring. */
    int first_round;
    Round end_round;
    int step_count, operand_count, wait_count, post_count, handshake_count;
    int writes_to_one_peer; /* All the warps take the steps in the same order. */
    int shakes_hands_first; /* Before its first round, rather than beside it. */
    int is_sender;          /* Of a pair. It waits only until the receiver has started the call before. */
    int wire;
    int dma_count;                     /* The last so many steps are a copy engine's, and `step_count` leaves them out. */
    unsigned long long request;        /* Where this rank asks its NUMA node's threads to take part, or 0. */
    unsigned long long buffers[2];     /* The first low-latency buffer of the rank's GPU, and of its host or 0. */
    unsigned long long late_handshake; /* Its place in host memory, or 0: see kernels/handshake.cuh. */
} Table;

typedef struct {
    int segment;
    unsigned begin, end; /* Of its chunk. */
    short stage;
    unsigned short position; /* Among the chunks, and alike on every rank. It spreads small ones over the warps.
                              * For a copy engine's step, the number of its stream. */
    int first_operand;       /* Its sources, then its targets. */
    int source_count, target_count;
    short divisor;
    short is_read_later; /* Of a copy engine's step: another step reads its target. */
} Step;

typedef struct {
    unsigned long long place; /* Of scratch: where it is in the first copy. */
    unsigned stride;          /* From one copy of the scratch to the next. */
    short written_stage;
    unsigned char buffer, array;
    /* For CPUs: the distance to its twin, a slot with which it trades places after each use. It is 1 for a slot that
     * has no twin, but that its writer has just read. See runtime/host/cache_lines.py. For GPUs it is WRITER_OF
     * with low latency, and otherwise SLOTS_BEFORE. */
    int swap;
    float weight;
} Operand;

/* In rounds first <= k < end, wait until `other` has finished k + 1 - lag rounds. */
typedef struct {
    unsigned long long flag;
    Round first, end;
    int lag, other;
} Wait;

/* The flag gets the number of finished rounds whenever that is from `first` to `last`. */
typedef struct {
    unsigned long long flag;
    Round first, last;
} Post;

/* With one other rank. Each place has two words, for even and for odd launches. */
typedef struct {
    unsigned long long post, wait;
    long long other;
} Handshake;

/* One segment of a call's message. */
typedef struct {
    long long count;    /* Elements. */
    long long slice;    /* The grains of it that one channel takes in one round. */
    long long first[2]; /* Its first element in its inputs and in its outputs. */
} Segment;

typedef struct {
    long long extent, stride;
} Axis;

typedef struct {
    char *address;   /* Null if the call neither reads nor writes it. */
    char *staging;   /* Memory for a dense copy, if it is strided and NCCL makes the call. */
    long long count; /* Elements. */
    long long axes;  /* 0 if the elements are adjacent and in order. */
    Axis axis[MAX_AXES];
} Array;

/* With 512 threads, each has only 128 registers, and Blackwell's compiler spills. */
enum { KERNEL_THREADS = 384 };
/* What every GPU gives a block unasked, less the kernels' own variables. */
enum { MOST_SHARED_BYTES = 49088 };
enum { INLINE_WORDS = 256, WRITTEN_WORDS = 448 };
/* Why a kernel has set the abort word. These follow the 16 bits of the rank that it was waiting for. */
enum { KERNEL_TIMED_OUT = 1, KERNEL_MISMATCHED = 2, KERNEL_CLOSED = 3 };

/* The number of the call lives on the device, so that a launch can be replayed from a graph. */
typedef struct {
    unsigned long long calls;
    unsigned finished_blocks, failed;
    unsigned long long low_latency_calls[MAX_CHANNELS]; /* All alike. Each block has its own, so that none waits for another. */
} KernelState;

/* What every kernel that waits for peers is given. */
typedef struct {
    KernelState *states; /* One for each rank on the GPU. Null for the copy engine's arithmetic. */
    unsigned *abort;
    unsigned long long timeout, signature;
    unsigned long long *replays; /* In host memory. One kernel of a graph counts the replays there, and the rest have null. */
} Control;

/* The words are a handle for each array, the elements of each rank's output, and then the segments.
 *
 * A handle is the address of an array whose elements are adjacent and in order, or STRIDED and the address of its
 * `Array`. It is 0 for an output that is not wanted. */
typedef struct {
    Control control;
    const char *tables;
    const unsigned long long *spilled_words; /* The words in device memory, or null if they are below. */
    int table_bytes, pieces, array_count, word_count;
    int part;           /* The one round that the copy engine runs, or the one piece of a low-latency launch. */
    int channels;       /* For the copy engine's hand-overs, which one block makes for all. */
    int ranks;          /* Of this GPU. */
    int ends_call;      /* It is the last of those hand-overs. */
    unsigned job;       /* What the CPU's threads know the call by. */
    int fits_in_shared; /* The launch has shared memory for the words and a table. */
    unsigned long long words[INLINE_WORDS];
} RunArguments;

/* The parameters of kernels/short.cu. For each rank, the words are a `ShortRank`, its steps, and its handshakes. Each step
 * is followed by its sources, and by the places of its targets in scratch. */
enum { SHORT_WORDS = 500 };

typedef struct {
    Control control;
    unsigned long long words[SHORT_WORDS];
} ShortArguments;

typedef struct {
    unsigned long long half, buffers[2], late_handshake; /* As in `Table`. */
} ShortRank;

typedef struct {
    unsigned long long input, output; /* Of the step's chunk. */
    unsigned bytes;
    unsigned short first_row; /* That of the first warp. */
    unsigned char own;        /* Which source is the input. */
    unsigned char divisor;
} ShortStep;

typedef struct {
    unsigned long long place;
    float weight;
    int writer;
} ShortSource;

/* The words travel as launch parameters, which CUDA copies at once: a host buffer would have to be waited for. */
typedef struct {
    unsigned long long *target;
    unsigned long long count;
    unsigned long long words[WRITTEN_WORDS];
} WriteArguments;

typedef struct {
    unsigned long long source, target; /* Handles. */
    long long count, source_first, target_first;
} MoveArguments;

typedef struct {
    const void *rows;
    void *target;
    const float *weights;
    long long count;
    int row_count, divisor;
} CombineArguments;

/* Combines narrow rows that lie one after another. Row `exact_row` is taken from `exact` instead. Either target may be
 * null, and with both, the array gets the narrow one's values. */
typedef struct {
    const char *rows, *exact;
    char *narrow_target, *target;
    const float *weights;
    long long count;
    int row_count, exact_row, divisor;
} NarrowArguments;

#define STRIDED (1ULL << 63)
#define STEPS_OF(table) ((const Step *)((table) + 1))
#define OPERANDS_OF(table) ((const Operand *)(STEPS_OF(table) + (table)->step_count + (table)->dma_count))
#define WAITS_OF(table) ((const Wait *)(OPERANDS_OF(table) + (table)->operand_count))
#define POSTS_OF(table) ((const Post *)(WAITS_OF(table) + (table)->wait_count))
#define HANDSHAKES_OF(table) ((const Handshake *)(POSTS_OF(table) + (table)->post_count))
/* The rank to name if a low-latency source never arrives. */
#define WRITER_OF(operand) ((operand).swap)
/* Of scratch that the copy engine moves with its neighbours: how many pieces of this call lie between `place` and it. */
#define SLOTS_BEFORE(operand) ((operand).swap)
#define ROUND(round, pieces) ((round).fixed + (round).per_piece * (pieces))

#define PROGRESS(call, rounds) (((unsigned long long)(call) << ROUND_BITS) + (rounds))
/* By the difference, so that the number of calls may wrap. */
#define HAS_REACHED(flag, progress) ((long long)((flag) - (progress)) >= 0)

#ifdef __CUDACC__
#define EVERYWHERE __device__ inline
#else
#define EVERYWHERE static inline
#endif

/* The bytes from the start of a slice in scratch to the end of its first `items`. */
EVERYWHERE long long wire_bytes(int wire, long long items, int itemsize) {
    if (wire == WIRE_INT8) return items + (items + WIRE_GROUP - 1) / WIRE_GROUP * GRAIN_BYTES;
    return items * (wire == WIRE_BF16 ? 2 : itemsize);
}

/* From one channel's slice to the next. */
EVERYWHERE long long slice_bytes(int wire, long long items, int itemsize) {
    return wire ? (wire_bytes(wire, items, itemsize) + GRAIN_BYTES - 1) / GRAIN_BYTES * GRAIN_BYTES : items * itemsize;
}

/* A step's chunk in one call, in elements. `first` counts from the start of the segment. */
struct Span {
    long long first, length, slice;
};

/* A grain has 1 << `shift` elements. A short message leaves some chunks empty. */
EVERYWHERE struct Span span_of(const Step *step, const Segment *segment, int shift) {
    const long long grains = (segment->count + (1 << shift) - 1) >> shift, whole = 1LL << SHARE_BITS;
    const long long first = (grains * step->begin + whole / 2) >> SHARE_BITS << shift;
    const long long end = (grains * step->end + whole / 2) >> SHARE_BITS << shift;
    const struct Span span = {first, (end < segment->count ? end : segment->count) - first,
                              (segment->slice * (step->end - step->begin) + whole - 1) >> SHARE_BITS << shift};
    return span;
}

#endif
