#include "strided.h"

#include <stdbool.h>
#include <string.h>

static inline void copy_items(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count, size_t itemsize) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, itemsize);
}

static void copy_row(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count, int64_t itemsize) {
    if (to_stride == from_stride) {
        memcpy(to, from, count * itemsize);
        return;
    }
    /* With a constant size, each memcpy is one move. */
    switch (itemsize) {
        case 1:
            copy_items(to, to_stride, from, from_stride, count, 1);
            break;
        case 2:
            copy_items(to, to_stride, from, from_stride, count, 2);
            break;
        case 4:
            copy_items(to, to_stride, from, from_stride, count, 4);
            break;
        case 8:
            copy_items(to, to_stride, from, from_stride, count, 8);
            break;
        default:
            copy_items(to, to_stride, from, from_stride, count, 16);
    }
}

static void transfer(const Array *array, char *packed, int64_t first, int64_t count, int64_t itemsize, bool to_array) {
    const int last = array->axes - 1;
    int64_t index[MAX_AXES], offset = 0;
    for (int axis = last; axis >= 0; axis--) {
        index[axis] = first % array->axis[axis].extent;
        first /= array->axis[axis].extent;
        offset += index[axis] * array->axis[axis].stride;
    }
    const int64_t stride = array->axis[last].stride;
    while (count > 0) {
        int64_t run = array->axis[last].extent - index[last];
        if (run > count) run = count;
        if (to_array)
            copy_row(array->address + offset, stride, packed, itemsize, run, itemsize);
        else
            copy_row(packed, itemsize, array->address + offset, stride, run, itemsize);
        packed += run * itemsize;
        count -= run;
        offset -= index[last] * stride;
        index[last] = 0;
        for (int axis = last - 1; axis >= 0; axis--) {
            offset += array->axis[axis].stride;
            if (++index[axis] < array->axis[axis].extent) break;
            offset -= index[axis] * array->axis[axis].stride;
            index[axis] = 0;
        }
    }
}

void gather(char *packed, const Array *array, int64_t first, int64_t count, int64_t itemsize) {
    transfer(array, packed, first, count, itemsize, false);
}

void scatter(const Array *array, char *packed, int64_t first, int64_t count, int64_t itemsize) {
    transfer(array, packed, first, count, itemsize, true);
}
