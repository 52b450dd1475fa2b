/* One lane's part of a program, fitted to a message. runtime/table.py writes it; C and the GPUs' kernel read it.
 *
 * A table is a header, then its steps, operands, waits and posts. */
#ifndef TOPOCOMM_TABLE_H
#define TOPOCOMM_TABLE_H

/* A flag holds the number of a call, and below it the rounds of that call that its lane has finished. */
enum { ROUND_BITS = 24 };

typedef struct {
    long long half; /* Odd calls use the scratch this many bytes further on. */
    long long output_length;
    int output; /* The lane's own array, which a GPU spoils if the call fails. */
    int pieces, ring, channels;
    int first_round, end_round;
    int last_post; /* Nobody waits for more rounds than this. */
    int step_count, operand_count, wait_count, post_count, padding;
} Table;

typedef struct {
    long long length, slice; /* In elements. */
    int stage;
    int first_operand; /* Its sources, then its targets. */
    short source_count, target_count;
    int divisor;
} Step;

typedef struct {
    unsigned long long place; /* An address in the first copy of the scratch, or an element of the array. */
    unsigned int stride;      /* From one copy of the scratch to the next. */
    short written_stage;
    short array; /* Inputs, then outputs; -1 for scratch. */
    /* Only for CPUs. Scratch lies this much further on every other time it is used; 1 means that it stays, but is warm.
     * An output is streamed if this is set. */
    int swap;
    float weight;
} Operand;

/* In rounds first <= k < end, wait until the other lane has finished k + 1 - lag rounds of the call `calls_back` ago. */
typedef struct {
    unsigned long long flag;
    int first, end, lag;
    short calls_back, other;
} Wait;

/* The flag gets the number of finished rounds whenever that is from `first` to `last`. */
typedef struct {
    unsigned long long flag;
    int first, last;
} Post;

#define STEPS_OF(table) ((const Step *)((table) + 1))
#define OPERANDS_OF(table) ((const Operand *)(STEPS_OF(table) + (table)->step_count))
#define WAITS_OF(table) ((const Wait *)(OPERANDS_OF(table) + (table)->operand_count))
#define POSTS_OF(table) ((const Post *)(WAITS_OF(table) + (table)->wait_count))

#define PROGRESS(call, rounds) (((unsigned long long)(call) << ROUND_BITS) + (rounds))
/* By the difference, so that the number of calls may wrap. */
#define HAS_REACHED(flag, progress) ((long long)((flag) - (progress)) >= 0)

#endif
