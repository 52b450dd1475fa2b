/* The path of nearly every call: read the arguments, find the prepared call in the cache, and dispatch it.
 *
 * It never explains anything. Whatever is unusual, refused or not cached goes to Python's `Group.call`, before any rank
 * has been told of it. The one exception is an all_to_all whose counts have been exchanged, which Python is then given. */
#define IS_CONVERTED false

#include "../src/gpu.h"
#include "rules.h"

enum { COLLECTIVE, OP, ROOT_RANK, ARRAYS, OUT, COUNTS, STREAM, ASYNC_OP, FORCED, ARGUMENT_COUNT = FORCED };
typedef enum { DECLINED, MADE, RAISED } Attempt;

/* A call, with the objects that it is read from. */
typedef struct {
    ParsedCall parsed;
    PyDispatcher *self;
    PyObject *const *arguments;
    PyObject **objects; /* The inputs, then the outputs. */
    bool has_exchanged;
} Reading;

/* Takes a reference to each, as reading a tensor runs Python, during which another thread could change the list. */
static bool take_objects(ParsedCall *r, PyObject *given, bool may_be_one, PyObject **objects) {
    const int local = r->local;
    const bool is_list = r->takes_lists && is_list_of(given, local);
    if (r->takes_lists && !is_list && (!may_be_one || PyList_Check(given) || PyTuple_Check(given))) return false;
    for (int i = 0; i < local; i++) objects[i] = Py_NewRef(is_list ? PySequence_Fast_GET_ITEM(given, i) : given);
    return true;
}

/* One call has arrays of one library, as that decides its streams and its results. */
static bool read_array(Reading *reading, int position, int first) {
    ParsedCall *r = &reading->parsed;
    return read_dense_array(reading->objects[position], &r->arrays[position]) &&
           r->arrays[position].is_tensor == r->arrays[first].is_tensor;
}

static bool read_inputs(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    PyObject **objects = reading->objects, *out = reading->arguments[OUT];
    if (!take_objects(r, reading->arguments[ARRAYS], is_scatter(r), objects)) return false;
    if (out != Py_None && !take_objects(r, out, target_of(r->key.collective) == ROOT, objects + r->local)) return false;
    if (is_scatter(r) && r->takes_lists) {
        for (int i = 0; i < r->local; i++) Py_SETREF(objects[i], Py_NewRef(objects[r->key.root]));
        return read_array(reading, r->key.root, r->key.root);
    }
    if ((r->has_only_output = is_scatter(r) && objects[0] == Py_None && !sends(r, r->config->first_local) && objects[1]))
        Py_SETREF(objects[0], Py_NewRef(objects[1]));
    for (int i = 0; i < r->local; i++)
        if (!read_array(reading, i, 0)) return false;
    return true;
}

static Attempt exchange_counts(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    CallKey key = {r->key.collective, .type = r->key.type, .size_class = COUNTS_EXCHANGE};
    Call call = r->call;
    if (!(call.prepared = cache_find(&reading->self->cache, &key))) return DECLINED;
    call.segment_count = call.has_counts = 0;
    int64_t own[r->config->size];
    memcpy(own, r->rows, sizeof own);
    return (reading->has_exchanged = run_exchange(reading->self, &call, own, sizeof own, r->rows)) ? MADE : RAISED;
}

static bool allocate_output(Reading *reading, int local) {
    ParsedCall *r = &reading->parsed;
    PyObject *made = PyObject_CallMethod(reading->self->group, "allocate", "ONiK", reading->objects[r->example - r->arrays],
                                         output_shape(r, local), local, (unsigned long long)(uintptr_t)r->call.streams[local]);
    PyErr_Clear();
    return (reading->objects[r->local + local] = made);
}

static bool read_outputs(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    for (int i = 0, position = r->local; i < r->local; i++, position++) {
        const ParsedArray *output = receives(r, r->config->first_local + i) ? &r->arrays[i] : NULL;
        if (output && (reading->objects[position] || !is_whole(r))) {
            output = &r->arrays[position];
            if ((!reading->objects[position] && !allocate_output(reading, i)) || !read_array(reading, position, r->example - r->arrays))
                return false;
        }
        if (place_arrays(r, i, output)) return false;
    }
    return true;
}

static bool read_streams(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    const GroupConfig *config = r->config;
    PyObject *chosen = reading->arguments[STREAM];
    for (int i = 0; i < r->local; i++) r->call.streams[i] = NULL;
    if (!config->gpu_count) return chosen == Py_None;
    const bool is_list = is_list_of(chosen, r->local);
    if (chosen != Py_None && !is_list && config->gpu_count > 1) return false;
    for (int i = 0; i < r->local; i++)
        if (!read_stream(is_list ? PySequence_Fast_GET_ITEM(chosen, i) : chosen, reading->objects[i], device_of(config, i),
                         &r->call.streams[i]))
            return false;
    r->key.is_captured = are_captured(reading->self->core, r->call.streams);
    r->call.is_captured = r->key.is_captured > 0;
    /* A chosen stream waits for PyTorch's current one, as it does when a tensor is read by DLPack. */
    for (int i = 0; chosen != Py_None && !r->key.is_captured && i < r->local; i++) {
        void *current;
        if (r->example->is_tensor && !(read_stream(Py_None, reading->objects[i], device_of(config, i), &current) &&
                                       order_callers_streams(reading->self->core, i, current, r->call.streams[i])))
            return false;
    }
    return r->key.is_captured >= 0;
}

static bool read_key(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    const int collective = r->key.collective;
    if (source_of(collective) == EVERY && !read_op(reading->arguments[OP], &r->key.op)) return false;
    if (source_of(collective) != ROOT && target_of(collective) != ROOT) return true;
    int overflows = !PyLong_CheckExact(reading->arguments[ROOT_RANK]);
    const long root = overflows ? -1 : PyLong_AsLongAndOverflow(reading->arguments[ROOT_RANK], &overflows);
    r->key.root = root;
    return root >= 0 && root < r->config->size;
}

static bool find_prepared(Reading *reading) {
    ParsedCall *r = &reading->parsed;
    r->key.size_class = size_class_of(r);
    r->call.places[INPUT] = r->call.places[OUTPUT] = -1;
    r->key.is_in_heap = reading->self->core->block_count && find_in_heap(reading->self->core, &r->call);
    return r->call.prepared || (r->call.prepared = cache_find(&reading->self->cache, &r->key));
}

/* What the public method returns. */
static PyObject *result_of(const Reading *reading) {
    const ParsedCall *r = &reading->parsed;
    const GroupConfig *config = r->config;
    PyObject *out = reading->arguments[OUT], *const *outputs = reading->objects + r->local;
    if (is_whole(r)) return Py_NewRef(out == Py_None ? reading->arguments[ARRAYS] : out);
    if (!r->takes_lists) return Py_NewRef(receives(r, config->first_local) ? outputs[0] : Py_None);
    if (out != Py_None) return Py_NewRef(out);
    PyObject *list = PyList_New(config->size);
    for (int i = 0; list && i < config->size; i++) PyList_SET_ITEM(list, i, Py_NewRef(outputs[i] ? outputs[i] : Py_None));
    return list;
}

static PyObject *tuple_of_objects(const Reading *reading) {
    const ParsedCall *r = &reading->parsed;
    /* A loop passes the same arrays again and again. */
    PyObject *tuple = reading->self->oldest_kept ? reading->self->newest_kept->arrays : NULL;
    bool is_same = tuple && PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == 2 * r->local;
    for (int i = 0; is_same && i < 2 * r->local; i++)
        is_same = PyTuple_GET_ITEM(tuple, i) == (reading->objects[i] ? reading->objects[i] : Py_None);
    if (is_same) return Py_NewRef(tuple);
    tuple = PyTuple_New(2 * r->local);
    for (int i = 0; tuple && i < 2 * r->local; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(reading->objects[i] ? reading->objects[i] : Py_None));
    return tuple;
}

static PyObject *new_work(const Reading *reading, PyObject *result, PyObject *arrays) {
    const ParsedCall *r = &reading->parsed;
    static PyObject *name;
    PyObject *ticket = PyLong_FromUnsignedLongLong(r->call.is_captured ? 0 : r->call.ticket);
    PyObject *call = ticket ? PyTuple_Pack(4, reading->self->progress, ticket, result, arrays) : NULL;
    PyObject *work = call ? PyType_GenericAlloc((PyTypeObject *)reading->self->work_type, 0) : NULL;
    if (work && ((!name && !(name = PyUnicode_InternFromString("_call"))) || PyObject_SetAttr(work, name, call))) Py_CLEAR(work);
    Py_XDECREF(ticket), Py_XDECREF(call);
    return work;
}

static Attempt attempt(Reading *reading, PyObject **result) {
    ParsedCall *r = &reading->parsed;
    if (!read_key(reading) || !read_inputs(reading) || check_inputs(r) || !read_streams(reading) || find_rows(r)) return DECLINED;
    r->key.type = r->example->type;
    find_shape(r);
    const Attempt exchange = must_exchange_counts(r) ? exchange_counts(reading) : MADE;
    if (exchange != MADE) return exchange;
    if (!read_outputs(reading) || check_overlap(r) || !find_prepared(reading)) return DECLINED;

    const bool outlasts_call = r->call.is_async || r->config->gpu_count;
    PyObject *kept = outlasts_call ? tuple_of_objects(reading) : NULL;
    if ((kept || !outlasts_call) && run_dispatch(reading->self, &r->call, kept)) *result = result_of(reading);
    if (*result && r->call.is_async) Py_SETREF(*result, new_work(reading, *result, kept));
    Py_XDECREF(kept);
    return *result ? MADE : RAISED;
}

static PyObject *call_in_python(PyDispatcher *self, PyObject *const *arguments, const int64_t *exchanged, int count) {
    PyObject *rows = exchanged ? PyBytes_FromStringAndSize((const char *)exchanged, count * sizeof(int64_t)) : Py_NewRef(Py_None);
    return rows ? PyObject_CallMethod(self->group, "call", "OOOOOOOON", arguments[0], arguments[1], arguments[2], arguments[3],
                                      arguments[4], arguments[5], arguments[6], arguments[7], rows)
                : NULL;
}

static inline __attribute__((always_inline)) PyObject *call_in_turn(PyDispatcher *self, PyObject *const *arguments, const Prepared *forced,
                                                                    int collective, int local, bool takes_lists) {
    const GroupConfig *config = self->core->config;
    const int is_async = arguments[ASYNC_OP] != Py_False && PyObject_IsTrue(arguments[ASYNC_OP]);
    const int segment_count = segment_count_of(collective, config->size);
    if ((collective < 0 || is_async) && PyErr_Occurred()) return NULL;
    /* Only an all_to_all among many machines has more segments. */
    if (segment_count > MAX_RANKS * MAX_RANKS) return call_in_python(self, arguments, NULL, 0);

    PyObject *objects[2 * local], *result = NULL;
    ParsedArray dense[2 * local];
    Array arrays[2 * local];
    void *streams[local];
    int64_t rows[segment_count];
    for (int i = 0; i < 2 * local; i++) objects[i] = NULL;
    Reading reading;
    ParsedCall *r = &reading.parsed;
    reading.self = self, reading.arguments = arguments, reading.objects = objects, reading.has_exchanged = false;
    begin_parsing(r, config, collective, local, takes_lists);
    r->key.is_async = is_async, r->counts = arguments[COUNTS], r->arrays = dense, r->rows = rows;
    Call *call = &r->call;
    call->prepared = forced, call->arrays = arrays, call->streams = streams, call->rows = rows;
    call->is_async = is_async, call->is_forced = forced, call->is_captured = false, call->ready = NULL, call->replays = NULL;
    call->starts[INPUT] = call->starts[OUTPUT] = NULL;
    const Attempt outcome = attempt(&reading, &result);
    for (int i = 0; i < 2 * local; i++) Py_XDECREF(objects[i]);
    if (outcome != DECLINED) return result;
    if (forced) return PyErr_Format(PyExc_ValueError, "A call with a forced candidate needs plain, dense arrays.");
    return call_in_python(self, arguments, reading.has_exchanged ? rows : NULL, segment_count);
}

__attribute__((flatten)) PyObject *cached_call(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    PyDispatcher *self = (PyDispatcher *)object;
    const Prepared *forced = NULL;
    if (count < ARGUMENT_COUNT) return PyErr_Format(PyExc_TypeError, "too few arguments");
    if ((count > FORCED && !(forced = prepared_of(arguments[FORCED]))) || !take_turn(self)) return NULL;
    const GroupConfig *config = self->core->config;
    const int collective = PyLong_AsLong(arguments[COLLECTIVE]);
    /* Constants let the compiler drop the loops and most branches, for the calls that take well under a microsecond. */
#define OF_ONE_RANK(code) !config->takes_lists &&collective == (code) ? call_in_turn(self, arguments, forced, code, 1, false)
    PyObject *result = OF_ONE_RANK(ALL_REDUCE)
        : OF_ONE_RANK(REDUCE_SCATTER)
        : OF_ONE_RANK(ALL_GATHER)
        : OF_ONE_RANK(BROADCAST) : call_in_turn(self, arguments, forced, collective, config->local_count, config->takes_lists);
    end_turn(self);
    return result;
}
