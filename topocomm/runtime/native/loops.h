/* The reduction loops, built once for each instruction set. */
#ifndef TOPOCOMM_LOOPS_H
#define TOPOCOMM_LOOPS_H

#include <stddef.h>

enum { MAX_SOURCES = 64 };

typedef struct {
    char *target; /* May be one of the sources. */
    const char *const *sources;
    const float *weights; /* Of each source, in a mean. */
    int source_count;
    int divisor; /* Of a finished sum; 1 for none. */
} Reduction;

typedef void (*Loop)(const Reduction *reduction, size_t bytes);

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
