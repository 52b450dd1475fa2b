/* The path of nearly every call: read the arguments, find the prepared call in the cache, and dispatch it.
 *
 * It never explains anything. Whatever is unusual, wrong or not cached goes to Python's `Group.call`, before any rank
 * has been told of it. The one exception is an all_to_all whose counts have been exchanged, which Python is then given. */
#include "binding.h"

#include "../src/gpu.h"

enum { COLLECTIVE, OP, ROOT_RANK, ARRAYS, OUT, COUNTS, STREAM, ASYNC_OP, FORCED, ARGUMENT_COUNT = FORCED };
typedef enum { DECLINED, MADE, RAISED } Attempt;

/* One call's arguments, as far as they have been read. Lists have an entry for each local rank. */
typedef struct {
    PyDispatcher *self;
    const GroupConfig *config;
    PyObject *const *arguments;
    CallKey key;
    Call call;
    int local; /* Ranks. */
    bool takes_lists, splits, concatenates, has_exchanged;
    PyObject **objects; /* The inputs, then the outputs. */
    DenseArray *arrays;
    const DenseArray *example;
    int64_t *rows;
} ParsedCall;

static bool sends(const ParsedCall *r, int rank) { return source_of(r->key.collective) != ROOT || rank == r->key.root; }
static bool receives(const ParsedCall *r, int rank) { return target_of(r->key.collective) != ROOT || rank == r->key.root; }
static int device_of(const GroupConfig *config, int local) { return config->gpus ? config->gpus[config->gpu_of[local]].ordinal : -1; }
static bool is_list_of(PyObject *object, Py_ssize_t length) {
    return (PyList_CheckExact(object) || PyTuple_CheckExact(object)) && PySequence_Fast_GET_SIZE(object) == length;
}

/* Takes a reference to each, as reading a tensor runs Python, during which another thread could change the list. */
static bool take_objects(ParsedCall *r, PyObject *given, bool may_be_one, PyObject **objects) {
    const int local = r->local;
    const bool is_list = r->takes_lists && is_list_of(given, local);
    if (r->takes_lists && !is_list && (!may_be_one || PyList_Check(given) || PyTuple_Check(given))) return false;
    for (int i = 0; i < local; i++) objects[i] = Py_NewRef(is_list ? PySequence_Fast_GET_ITEM(given, i) : given);
    return true;
}

static bool read_array(const ParsedCall *r, int position, int device) {
    DenseArray *array = &r->arrays[position];
    return read_dense_array(r->objects[position], array) && array->device == device &&
           (device < 0 || (uintptr_t)array->address % array->itemsize == 0);
}

static bool has_rows_like(const DenseArray *array, const DenseArray *example) {
    bool is_alike = array->type == example->type && array->is_tensor == example->is_tensor && array->axes == example->axes;
    for (int axis = 1; is_alike && axis < array->axes; axis++) is_alike = array->shape[axis] == example->shape[axis];
    return is_alike;
}

static int64_t length_of(const DenseArray *array) { return array->axes ? array->shape[0] : 1; }

static bool read_inputs(ParsedCall *r) {
    const GroupConfig *config = r->config;
    const int local = r->local;
    const bool is_scatter = r->splits && source_of(r->key.collective) == ROOT;
    if (!take_objects(r, r->arguments[ARRAYS], is_scatter, r->objects)) return false;
    if (r->arguments[OUT] != Py_None && !take_objects(r, r->arguments[OUT], target_of(r->key.collective) == ROOT, r->objects + local))
        return false;
    if (is_scatter && r->takes_lists) {
        for (int i = 0; i < local; i++) Py_SETREF(r->objects[i], Py_NewRef(r->objects[r->key.root]));
        r->example = &r->arrays[r->key.root];
        return read_array(r, r->key.root, device_of(config, r->key.root)) && r->example->axes;
    }
    /* In a scatter, a rank that is not the root may pass only its output. */
    if (is_scatter && r->objects[0] == Py_None && !sends(r, config->first_local) && r->objects[1])
        Py_SETREF(r->objects[0], Py_NewRef(r->objects[1]));
    r->example = &r->arrays[0];
    for (int i = 0; i < local; i++) {
        if (!read_array(r, i, device_of(config, i)) || !has_rows_like(&r->arrays[i], r->example)) return false;
        if (!r->concatenates && length_of(&r->arrays[i]) != length_of(r->example)) return false;
    }
    return r->example->axes || !(r->splits || r->concatenates);
}

static bool read_counts(PyObject *counts, int size, int64_t *rows) {
    PyObject *list = PyList_CheckExact(counts) || PyTuple_CheckExact(counts) ? Py_NewRef(counts) : PyObject_CallMethod(counts, "tolist", NULL);
    bool is_read = list && is_list_of(list, size);
    for (int i = 0; is_read && i < size; i++) {
        PyObject *count = PySequence_Fast_GET_ITEM(list, i);
        rows[i] = PyBool_Check(count) ? -1 : PyLong_AsLongLong(count);
        is_read = rows[i] >= 0 && rows[i] < 1LL << 48;
    }
    Py_XDECREF(list);
    PyErr_Clear();
    return is_read;
}

/* The rows of an array that go to each rank. */
static bool split_rows(PyObject *counts, int64_t length, int size, int64_t *rows) {
    if (counts != Py_None && !read_counts(counts, size, rows)) return false;
    int64_t total = 0;
    for (int i = 0; i < size; i++) total += counts == Py_None ? rows[i] = length / size : rows[i];
    return total == length;
}

static Attempt exchange_counts(ParsedCall *r) {
    const int size = r->config->size;
    CallKey key = {r->key.collective, .type = r->key.type, .size_class = COUNTS_EXCHANGE};
    r->call.shape[0] = ANY_LENGTH;
    Call call = r->call;
    if (!(call.prepared = cache_find(&r->self->cache, &key))) return DECLINED;
    call.segment_count = call.has_counts = 0;
    int64_t own[size];
    memcpy(own, r->rows, sizeof own);
    return (r->has_exchanged = run_exchange(r->self, &call, own, sizeof own, r->rows)) ? MADE : RAISED;
}

static Attempt read_rows(ParsedCall *r) {
    const GroupConfig *config = r->config;
    PyObject *counts = r->arguments[COUNTS];
    const int size = config->size, own = config->first_local;
    const int64_t length = length_of(r->example);
    r->call.has_counts = counts != Py_None;
    if (!r->splits && !r->concatenates) return r->rows[0] = length, MADE;
    if (r->splits && r->concatenates && r->takes_lists) {
        const bool is_nested = is_list_of(counts, size) && !PyLong_Check(PySequence_Fast_GET_ITEM(counts, 0));
        for (int i = 0; i < size; i++) {
            PyObject *row = is_nested ? PySequence_Fast_GET_ITEM(counts, i) : counts;
            if ((is_nested && row == Py_None) || !split_rows(row, length_of(&r->arrays[i]), size, r->rows + i * size)) return DECLINED;
        }
        return MADE;
    }
    if (r->splits && r->arguments[ARRAYS] != Py_None) {
        if (!split_rows(counts, length, size, r->rows)) return DECLINED;
        if (r->concatenates && r->call.has_counts) return exchange_counts(r);
        for (int i = size; i < r->call.segment_count; i++) r->rows[i] = r->rows[0];
        return MADE;
    }
    /* Each local array is one segment. */
    if (r->call.has_counts && !read_counts(counts, size, r->rows)) return DECLINED;
    for (int i = 0; !r->call.has_counts && i < size; i++) r->rows[i] = r->takes_lists ? length_of(&r->arrays[i]) : length;
    for (int i = 0; i < r->local; i++)
        if (r->rows[own + i] != length_of(&r->arrays[i])) return DECLINED;
    return MADE;
}

static int64_t output_rows(const ParsedCall *r, int rank) {
    const int first = r->splits ? rank : 0, step = r->splits ? r->config->size : 1;
    int64_t rows = 0;
    for (int i = first; i < r->call.segment_count; i += step) rows += r->rows[i];
    return rows;
}

static bool allocate_output(ParsedCall *r, int local) {
    PyObject *shape = PyTuple_New(r->example->axes);
    for (int axis = 0; shape && axis < r->example->axes; axis++)
        PyTuple_SET_ITEM(shape, axis, PyLong_FromLongLong(axis ? r->example->shape[axis] : output_rows(r, r->config->first_local + local)));
    PyObject *made = shape ? PyObject_CallMethod(r->self->group, "allocate", "ONiK", r->objects[r->example - r->arrays], shape,
                                                 local, (unsigned long long)(uintptr_t)r->call.streams[local])
                           : NULL;
    PyErr_Clear();
    return (r->objects[r->local + local] = made);
}

static bool read_outputs(ParsedCall *r) {
    const GroupConfig *config = r->config;
    const int local = r->local;
    const bool is_whole = !r->splits && !r->concatenates;
    for (int i = 0; i < local; i++) {
        const int rank = config->first_local + i;
        const DenseArray *output = &r->arrays[i];
        Array *read = &r->call.arrays[i], *written = &r->call.arrays[local + i];
        read->axes = written->axes = written->count = 0, written->address = NULL;
        read->address = sends(r, rank) ? r->arrays[i].address : NULL, read->count = sends(r, rank) ? r->arrays[i].count : 0;
        if (!receives(r, rank)) continue;
        if (r->objects[local + i] || !is_whole) {
            output = &r->arrays[local + i];
            if ((!r->objects[local + i] && !allocate_output(r, i)) || !read_array(r, local + i, device_of(config, i)) ||
                !has_rows_like(output, r->example) || length_of(output) != output_rows(r, rank))
                return false;
        }
        /* The root of a broadcast in place has nothing to write. */
        if (is_whole && source_of(r->key.collective) == ROOT && output->address == read->address) continue;
        if (!output->is_writable) return false;
        written->address = output->address, written->count = output->count;
    }
    return true;
}

/* Whether a rank's input and output overlap in the one way that the collective allows. */
static bool is_in_place(const ParsedCall *r, int local) {
    const char *input = r->call.arrays[local].address, *output = r->call.arrays[r->local + local].address;
    if (r->splits == r->concatenates) return !r->splits && input == output;
    int64_t offset = 0;
    for (int i = 0; i < r->config->first_local + local; i++) offset += r->rows[i] * r->call.row_length * r->example->itemsize;
    return r->splits ? output == input + offset : input == output + offset;
}

static bool has_overlap(const ParsedCall *r) {
    const int local = r->local, itemsize = r->example->itemsize;
    for (int i = local; i < 2 * local; i++) {
        const Array *output = &r->call.arrays[i];
        for (const Array *other = r->call.arrays; output->count && other < output; other++)
            if (other->count && other->address < output->address + output->count * itemsize &&
                output->address < other->address + other->count * itemsize && !(other == output - local && is_in_place(r, i - local)))
                return true;
    }
    return false;
}

static bool read_streams(ParsedCall *r) {
    const GroupConfig *config = r->config;
    PyObject *chosen = r->arguments[STREAM];
    for (int i = 0; i < r->local; i++) r->call.streams[i] = NULL;
    if (!config->gpu_count) return chosen == Py_None;
    const bool is_list = is_list_of(chosen, r->local);
    if (chosen != Py_None && !is_list && config->gpu_count > 1) return false;
    for (int i = 0; i < r->local; i++)
        if (!read_stream(is_list ? PySequence_Fast_GET_ITEM(chosen, i) : chosen, r->objects[i], device_of(config, i), &r->call.streams[i]))
            return false;
    r->key.is_captured = are_captured(r->self->core, r->call.streams);
    r->call.is_captured = r->key.is_captured > 0;
    /* A chosen stream waits for PyTorch's current one, as it does when a tensor is read by DLPack. */
    for (int i = 0; chosen != Py_None && !r->key.is_captured && i < r->local; i++) {
        void *current;
        if (r->example->is_tensor && !(read_stream(Py_None, r->objects[i], device_of(config, i), &current) &&
                                       order_callers_streams(r->self->core, i, current, r->call.streams[i])))
            return false;
    }
    return r->key.is_captured >= 0;
}

static bool read_key(ParsedCall *r) {
    const int collective = r->key.collective;
    if (source_of(collective) == EVERY && !read_op(r->arguments[OP], &r->key.op)) return false;
    if (source_of(collective) != ROOT && target_of(collective) != ROOT) return true;
    int overflows = !PyLong_CheckExact(r->arguments[ROOT_RANK]);
    const long root = overflows ? -1 : PyLong_AsLongAndOverflow(r->arguments[ROOT_RANK], &overflows);
    r->key.root = root;
    return root >= 0 && root < r->config->size;
}

static bool find_prepared(ParsedCall *r) {
    int64_t longest = 0;
    for (int i = 0; i < r->call.segment_count; i++)
        if (r->rows[i] > longest) longest = r->rows[i];
    const int itemsize = r->example->itemsize;
    r->key.size_class = size_class(message_bytes(&r->call, r->key.collective, itemsize, r->config->size), longest * r->call.row_length * itemsize);
    if (r->config->sole_size_class) r->key.size_class = r->config->sole_size_class;
    r->call.places[INPUT] = r->call.places[OUTPUT] = -1;
    r->key.is_in_heap = r->self->core->block_count && find_in_heap(r->self->core, &r->call);
    return r->call.prepared || (r->call.prepared = cache_find(&r->self->cache, &r->key));
}

/* What the public method returns. */
static PyObject *result_of(const ParsedCall *r) {
    const GroupConfig *config = r->config;
    PyObject *out = r->arguments[OUT], *const *outputs = r->objects + r->local;
    if (!r->splits && !r->concatenates) return Py_NewRef(out == Py_None ? r->arguments[ARRAYS] : out);
    if (!r->takes_lists) return Py_NewRef(receives(r, config->first_local) ? outputs[0] : Py_None);
    if (out != Py_None) return Py_NewRef(out);
    PyObject *list = PyList_New(config->size);
    for (int i = 0; list && i < config->size; i++) PyList_SET_ITEM(list, i, Py_NewRef(outputs[i] ? outputs[i] : Py_None));
    return list;
}

static PyObject *tuple_of_objects(const ParsedCall *r) {
    /* A loop passes the same arrays again and again. */
    PyObject *tuple = r->self->oldest_kept ? r->self->newest_kept->arrays : NULL;
    bool is_same = tuple && PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == 2 * r->local;
    for (int i = 0; is_same && i < 2 * r->local; i++)
        is_same = PyTuple_GET_ITEM(tuple, i) == (r->objects[i] ? r->objects[i] : Py_None);
    if (is_same) return Py_NewRef(tuple);
    tuple = PyTuple_New(2 * r->local);
    for (int i = 0; tuple && i < 2 * r->local; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(r->objects[i] ? r->objects[i] : Py_None));
    return tuple;
}

static PyObject *new_work(const ParsedCall *r, PyObject *result, PyObject *arrays) {
    static PyObject *name;
    PyObject *ticket = PyLong_FromUnsignedLongLong(r->call.is_captured ? 0 : r->call.ticket);
    PyObject *call = ticket ? PyTuple_Pack(4, r->self->progress, ticket, result, arrays) : NULL;
    PyObject *work = call ? PyType_GenericAlloc((PyTypeObject *)r->self->work_type, 0) : NULL;
    if (work && ((!name && !(name = PyUnicode_InternFromString("_call"))) || PyObject_SetAttr(work, name, call))) Py_CLEAR(work);
    Py_XDECREF(ticket), Py_XDECREF(call);
    return work;
}

static Attempt attempt(ParsedCall *r, PyObject **result) {
    if (!read_key(r) || !read_inputs(r) || !read_streams(r)) return DECLINED;
    r->key.type = r->example->type;
    set_shape(&r->call, r->example->shape, r->example->axes);
    const Attempt rows = read_rows(r);
    if (rows != MADE) return rows;
    /* The shape on which the ranks must agree is the whole array's. */
    if (r->splits ? r->arguments[ARRAYS] == Py_None : r->concatenates && r->call.has_counts) {
        r->call.shape[0] = 0;
        for (int i = 0; i < r->call.segment_count; i++) r->call.shape[0] += r->rows[i];
    }
    if (!read_outputs(r) || has_overlap(r) || !find_prepared(r)) return DECLINED;

    const bool outlasts_call = r->call.is_async || r->config->gpu_count;
    PyObject *kept = outlasts_call ? tuple_of_objects(r) : NULL;
    if ((kept || !outlasts_call) && run_dispatch(r->self, &r->call, kept)) *result = result_of(r);
    if (*result && r->call.is_async) Py_SETREF(*result, new_work(r, *result, kept));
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
    DenseArray dense[2 * local];
    Array arrays[2 * local];
    void *streams[local];
    int64_t rows[segment_count];
    for (int i = 0; i < 2 * local; i++) objects[i] = NULL;
    ParsedCall r;
    r.self = self, r.config = config, r.arguments = arguments, r.key = (CallKey){.collective = collective, .is_async = is_async};
    r.splits = target_of(collective) == EACH, r.concatenates = source_of(collective) == EACH, r.has_exchanged = false;
    r.local = local, r.takes_lists = takes_lists, r.objects = objects, r.arrays = dense, r.rows = rows;
    Call *call = &r.call;
    call->prepared = forced, call->arrays = arrays, call->streams = streams, call->rows = rows, call->segment_count = segment_count;
    call->is_async = is_async, call->is_forced = forced, call->is_captured = false, call->ready = NULL;
    const Attempt outcome = attempt(&r, &result);
    for (int i = 0; i < 2 * local; i++) Py_XDECREF(objects[i]);
    if (outcome != DECLINED) return result;
    if (forced) return PyErr_Format(PyExc_ValueError, "A call with a forced candidate needs plain, dense arrays.");
    return call_in_python(self, arguments, r.has_exchanged ? rows : NULL, segment_count);
}

__attribute__((flatten)) PyObject *cached_call(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    PyDispatcher *self = (PyDispatcher *)object;
    const Prepared *forced = NULL;
    if (count < ARGUMENT_COUNT) return PyErr_Format(PyExc_TypeError, "too few arguments");
    if ((count > FORCED && !(forced = prepared_of(arguments[FORCED]))) || !take_turn(self)) return NULL;
    const GroupConfig *config = self->core->config;
    const int collective = PyLong_AsLong(arguments[COLLECTIVE]);
    /* Constants let the compiler drop the loops and most branches, for the calls that take well under a microsecond. */
#define OF_ONE_RANK(code) !config->takes_lists && collective == (code) ? call_in_turn(self, arguments, forced, code, 1, false)
    PyObject *result = OF_ONE_RANK(ALL_REDUCE) : OF_ONE_RANK(REDUCE_SCATTER) : OF_ONE_RANK(ALL_GATHER) : OF_ONE_RANK(BROADCAST)
                     : call_in_turn(self, arguments, forced, collective, config->local_count, config->takes_lists);
    end_turn(self);
    return result;
}
