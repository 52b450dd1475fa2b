/* Arrays of any strides, addressed by the position of an element in row-major order. */
#ifndef TOPOCOMM_STRIDED_H
#define TOPOCOMM_STRIDED_H

#include <stdint.h>

enum { MAX_AXES = 32 };

typedef struct {
    char *address; /* Null for an output that is not wanted. */
    int axes;      /* 0 if the elements are adjacent and in order. */
    struct {
        int64_t extent, stride;
    } axis[MAX_AXES];
} Array;

void gather(char *packed, const Array *array, int64_t first, int64_t count, int64_t itemsize);
void scatter(const Array *array, char *packed, int64_t first, int64_t count, int64_t itemsize);

#endif
