#include "loops.h"

#include <string.h>

/* Short enough that the source is still in the first cache for its second target. */
enum { COPY_BYTES = 8192 };

/* Not one memcpy: on AMD's Zen that is several times slower if the target lies just after the source within a page. */
static void copy(char *target, const char *source, size_t bytes) {
    size_t at = 0;
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) {
        if (at + PREFETCH_BYTES < bytes) __builtin_prefetch(source + at + PREFETCH_BYTES);
        memcpy(target + at, source + at, LINE_BYTES);
    }
    memcpy(target + at, source + at, bytes - at);
}

void copy_from(const Reduction *reduction, size_t at, size_t bytes) {
    const char *source = reduction->sources[0];
    const size_t most = reduction->target_count == 1 ? bytes : COPY_BYTES;
    for (; at < bytes; at += most)
        for (int target = 0; target < reduction->target_count; target++)
            if (reduction->targets[target] != source)
                copy(reduction->targets[target] + at, source + at, bytes - at < most ? bytes - at : most);
}

void combine(Loop loop, const Reduction *reduction, size_t bytes) {
    if (reduction->source_count > 1)
        loop(reduction, 1, bytes);
    else
        copy_from(reduction, 0, bytes);
}

Loop find_loop(const char *instruction_set, const char *name) {
    const NamedLoop *entry = strcmp(instruction_set, "baseline") == 0 ? baseline_loops : NULL;
#if defined(__x86_64__)
    /* Every processor with AVX2 also has F16C. */
    if (strcmp(instruction_set, "avx2") == 0 && __builtin_cpu_supports("avx2")) entry = avx2_loops;
#endif
    while (entry && entry->name && strcmp(entry->name, name)) entry++;
    return entry ? entry->loop : NULL;
}
