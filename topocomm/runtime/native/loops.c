#include "loops.h"

#include <stdint.h>
#include <string.h>

/* Short enough that the source is still in the first cache for its second target. */
enum { COPY_BYTES = 8192 };
enum { PAGE_BYTES = 4096, LINE_BYTES = 64, CLOSE_BYTES = 256 };

/* On AMD's Zen, memcpy is several times slower if the target lies just after the source within a page. */
static void copy(char *target, const char *source, size_t bytes) {
    size_t at = 0;
    if ((uintptr_t)(target - source) % PAGE_BYTES < CLOSE_BYTES)
        for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) {
            memcpy(target + at, source + at, LINE_BYTES);
            __asm__ volatile("" ::: "memory"); /* Or the compiler turns the loop back into one call. */
        }
    memcpy(target + at, source + at, bytes - at);
}

void combine(Loop loop, const Reduction *reduction, size_t bytes) {
    if (reduction->source_count > 1) {
        loop(reduction, bytes);
        return;
    }
    const char *source = reduction->sources[0];
    const size_t most = reduction->target_count == 1 ? bytes : COPY_BYTES;
    for (size_t at = 0; at < bytes; at += most)
        for (int target = 0; target < reduction->target_count; target++)
            if (reduction->targets[target] != source)
                copy(reduction->targets[target] + at, source + at, bytes - at < most ? bytes - at : most);
}
