/* The Python face of the C core, and the only part that includes Python.h. _native.pyi describes what it offers. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../interface.h"
#include "../src/dispatcher.h"

/* What is prepared once. Exact counts and addresses come with each call. */
typedef struct {
    int collective, op, root, type;
    long long size_class; /* Or COUNTS_EXCHANGE. */
    int is_in_heap, is_captured, is_async;
} CallKey;

/* The size class of the call in which the ranks of an all_to_all tell each other their counts. */
enum { COUNTS_EXCHANGE = 1 };

/* The call cache: open addressing, by the bits of a `CallKey`. */
typedef struct {
    struct CacheEntry *entries;
    size_t capacity, count;
} CallCache;

const Prepared *cache_find(const CallCache *cache, const CallKey *key);
/* The caller keeps `prepared` alive. False if there is no memory. */
bool cache_add(CallCache *cache, const CallKey *key, const Prepared *prepared);
void cache_clear(CallCache *cache);

/* The arrays of a call that may not have finished. */
typedef struct HeldArrays {
    struct HeldArrays *next;
    uint64_t ticket;
    PyObject *arrays;
} HeldArrays;

typedef struct {
    PyObject_HEAD
    Dispatcher *core; /* Null once it is closed. */
    PyObject *group, *work_type, *progress;
    CallCache cache;
    HeldArrays *oldest_kept, *newest_kept;
    int64_t kept_bytes; /* Since it last asked which calls have finished. */
    /* Whose turn it is. The GIL guards these, and threads wait for their turn on `lock`. */
    unsigned long owner;
    int depth, generation;
    PyThread_type_lock lock;
    bool is_in_core;
    int waiters; /* Threads that wait for a queued call, which takes no turn. */
    uint64_t warned_call;
} PyDispatcher;

extern PyTypeObject DispatcherType;
extern const CoreInterface core_interface;

/* False, with an exception set, if the dispatcher cannot be used now. */
bool take_turn(PyDispatcher *self);
void end_turn(PyDispatcher *self);
/* These two run the core, and let go of the GIL if that blocks. They give false with an exception set. */
bool run_dispatch(PyDispatcher *self, Call *call, PyObject *kept);
bool run_exchange(PyDispatcher *self, Call *call, const void *own, int64_t bytes, void *every);
/* Hashes a shape into the call, and works out the length of its rows. */
void set_shape(Call *call, const Py_ssize_t *shape, int axes);
const Prepared *prepared_of(PyObject *object);

PyObject *cached_call(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *parse_inputs(PyObject *self, PyObject *arguments);
PyObject *parse_outputs(PyObject *self, PyObject *arguments);
PyObject *refusal_of_memory(PyObject *module, PyObject *arguments);

enum { MOST_READ_AXES = 16 };

typedef struct {
    char *address;
    Py_ssize_t count;
    int axes, type, itemsize, device; /* The device is -1 for the host. */
    bool is_writable, is_tensor;
    /* Only if Python has converted it. Arrays with the same strides have the same layout, which is 0 if they are dense. */
    int alignment, layout;
    Py_ssize_t *shape, own_shape[MOST_READ_AXES];
} ParsedArray;

/* These give false, with no exception, for whatever they leave to Python. */
bool read_dense_array(PyObject *object, ParsedArray *array);
/* `chosen` is a stream, or None for the current one of the array's library. */
bool read_stream(PyObject *chosen, PyObject *array, int device, void **stream);
bool read_op(PyObject *name, int *op);
bool add_array_registry(PyObject *module);

PyObject *address_of(PyObject *module, PyObject *array);
PyObject *read_dlpack(PyObject *module, PyObject *capsule);
extern PyMethodDef row_functions[];
