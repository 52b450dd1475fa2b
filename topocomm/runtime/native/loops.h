/* The reduction loops, built once for each instruction set. */
#ifndef TOPOCOMM_LOOPS_H
#define TOPOCOMM_LOOPS_H

#include <stddef.h>

/* A step writes to every rank at most, and to a few hosts. */
enum { MAX_SOURCES = 64, MAX_TARGETS = 2 * MAX_SOURCES };

/* The processor's own prefetcher stops at the end of each page, and shared memory has small ones. */
enum { PREFETCH_BYTES = 2048 };

typedef struct {
    char *const *targets; /* May be among the sources. */
    const char *const *sources;
    const float *weights; /* Of each source, in a mean. */
    int source_count, target_count;
    int divisor; /* Of a finished sum; 1 for none. */
} Reduction;

typedef void (*Loop)(const Reduction *reduction, size_t bytes);

/* With one source, a copy. */
void combine(Loop loop, const Reduction *reduction, size_t bytes);

typedef struct {
    const char *name;
    Loop loop;
} NamedLoop;

/* Each table ends with a null name. */
extern const NamedLoop baseline_loops[];
#if defined(__x86_64__)
extern const NamedLoop avx2_loops[];
#endif

#endif
