/* The reduction loops, built once for each instruction set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A step writes to every rank at most, and to a few hosts. */
enum { MAX_SOURCES = 64, MAX_TARGETS = 2 * MAX_SOURCES };

/* The processor's own prefetcher stops at the end of each page, and shared memory has small ones. */
enum { PREFETCH_BYTES = 2048, LINE_BYTES = 64 };

typedef struct {
    char *const *targets; /* May be among the sources. */
    const char *const *sources;
    const float *weights; /* Of each source, in a mean. */
    int source_count, target_count;
    int divisor;     /* Of a finished sum; 1 for none. */
    uint64_t reused; /* A bit for each source that another core wrote, and that this one will write next. */
    bool streams;    /* The results bypass the caches, as streaming.h describes. The targets start on a line. */
} Reduction;

/* A reduction of one source is a copy. Several take turns, a few lines each, so that one's wait for memory overlaps
 * another's wait for a peer's cache. At each offset, they keep their order. */
typedef void (*Loop)(const Reduction *reductions, int count, size_t bytes);

void combine(Loop loop, const Reduction *reduction, size_t bytes);
/* Copies what lies from `at` up to `bytes`. */
void copy_from(const Reduction *reduction, size_t at, size_t bytes);

/* A reduction some of whose operands are in a wire format. Each of those points to the start of a group of values. */
typedef struct {
    Reduction reduction;
    const bool *is_narrow; /* For the sources, and then the targets. */
    bool narrows_outputs;  /* Arrays get the narrowed result, as the other ranks do. */
} NarrowReduction;

/* These are in the tables below too, under names such as f32_sum_int8. */
typedef void (*NarrowLoop)(const NarrowReduction *narrow, int64_t items);

typedef struct {
    const char *name;
    Loop loop;
} NamedLoop;

/* Null if there is none of that name, or the processor lacks the instruction set. */
Loop find_loop(const char *instruction_set, const char *name);

/* Each table ends with a null name. */
extern const NamedLoop baseline_loops[];
#if defined(__x86_64__)
extern const NamedLoop avx2_loops[];
#endif
