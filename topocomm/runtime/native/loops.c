#include "loops.h"

#include <string.h>

/* Short enough that the source is still in the first cache for its second target. */
enum { COPY_BYTES = 8192 };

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
                memcpy(reduction->targets[target] + at, source + at, bytes - at < most ? bytes - at : most);
}
