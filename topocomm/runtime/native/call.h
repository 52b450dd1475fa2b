/* `Call`: everything about one kind of call that does not depend on the arrays. _native.pyi describes it. */
#ifndef TOPOCOMM_CALL_H
#define TOPOCOMM_CALL_H

#include <stdbool.h>

#include "intake.h"
#include "rounds.h"
#include "tiles.h"

enum { SIZE_CLASSES = 8 };

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* Owns the bytes that the rest points to. */
    uint64_t signature;
    const char *description;
    Py_ssize_t description_bytes;
    Lane lane;
    Tiles tiles;      /* For arrays that every rank can address, if `tiles.loop` is set. */
    bool starts_early; /* Round 0 writes no output, so it need not wait for the ranks to agree. */
    bool is_long;
    int size_class;
} Call;

extern PyTypeObject CallType;

/* "O&" converters. */
int read_loop(PyObject *capsule, Loop *loop);
int read_tiles(PyObject *tables, Tiles *tiles);
int read_array(PyObject *region, Array *array);

#endif
