/* The rules for a call's arrays and counts. They stand only here: cached_call.c applies them to the arrays that it reads,
 * and converted_call.c to those that Python has converted. group/refusals.py puts a refusal into words.
 *
 * Each defines IS_CONVERTED first, so that the usual call pays nothing for strides. */
#pragma once

#include "binding.h"

/* The name of the rule that a call breaks, or null. */
typedef const char *Refusal;

/* One call's arguments, as far as they have been read. Lists have an entry for each local rank. */
typedef struct {
    const GroupConfig *config;
    CallKey key;
    Call call;
    int local; /* Ranks. */
    bool takes_lists, splits, concatenates;
    bool has_only_output; /* In a scatter, a rank that is not the root may pass only that. */
    PyObject *counts;
    ParsedArray *arrays; /* The inputs, then the outputs. */
    const ParsedArray *example;
    int64_t *rows;
    PyObject *converter; /* Only if IS_CONVERTED. */
    int culprits[2];     /* Of a refusal: the positions of arrays, or a rank. */
} ParsedCall;

static inline void begin_parsing(ParsedCall *r, const GroupConfig *config, int collective, int local, bool takes_lists) {
    r->config = config, r->key = (CallKey){.collective = collective}, r->local = local, r->takes_lists = takes_lists;
    r->splits = target_of(collective) == EACH, r->concatenates = source_of(collective) == EACH;
    r->call.segment_count = segment_count_of(collective, config->size);
    r->has_only_output = false;
}

static inline Refusal refuse(ParsedCall *r, Refusal rule, int culprit) { return r->culprits[0] = culprit, rule; }

static inline bool sends(const ParsedCall *r, int rank) { return source_of(r->key.collective) != ROOT || rank == r->key.root; }
static inline bool receives(const ParsedCall *r, int rank) { return target_of(r->key.collective) != ROOT || rank == r->key.root; }
static inline bool is_scatter(const ParsedCall *r) { return r->splits && source_of(r->key.collective) == ROOT; }
/* Its arrays are neither split nor concatenated. */
static inline bool is_whole(const ParsedCall *r) { return !r->splits && !r->concatenates; }
static inline int device_of(const GroupConfig *config, int local) {
    return config->gpus ? config->gpus[config->gpu_of[local]].ordinal : -1;
}
static inline int64_t length_of(const ParsedArray *array) { return array->axes ? array->shape[0] : 1; }
static inline int layout_of(const ParsedArray *array) { return IS_CONVERTED ? array->layout : 0; }

static inline bool is_list_of(PyObject *object, Py_ssize_t length) {
    return (PyList_CheckExact(object) || PyTuple_CheckExact(object)) && PySequence_Fast_GET_SIZE(object) == length;
}

/* An array without axes counts as one row. */
static inline bool has_rows_like(const ParsedArray *array, const ParsedArray *example) {
    bool is_alike = array->type == example->type && (array->axes == example->axes || (array->axes < 2 && example->axes < 2));
    for (int axis = 1; is_alike && axis < array->axes; axis++) is_alike = array->shape[axis] == example->shape[axis];
    return is_alike;
}

static inline Refusal check_inputs(ParsedCall *r) {
    const bool has_one_input = is_scatter(r) && r->takes_lists;
    r->example = &r->arrays[has_one_input ? r->key.root : 0];
    for (const ParsedArray *each = r->arrays + 1; !has_one_input && each < r->arrays + r->local; each++)
        if (!has_rows_like(each, r->example) ||
            (!r->concatenates && (each->axes != r->example->axes || length_of(each) != length_of(r->example))))
            return "unlike";
    return NULL;
}

static inline bool read_counts(PyObject *counts, int size, int64_t *rows) {
    PyObject *list =
        PyList_CheckExact(counts) || PyTuple_CheckExact(counts) ? Py_NewRef(counts) : PyObject_CallMethod(counts, "tolist", NULL);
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

/* The rows of an input that go to each rank. `counts` is null for an even split. */
static inline Refusal split_rows(ParsedCall *r, int position, PyObject *counts, int64_t *rows) {
    const int size = r->config->size;
    const int64_t length = length_of(&r->arrays[position]);
    if (counts && !read_counts(counts, size, rows)) return refuse(r, "bad counts", position);
    if (!r->arrays[position].axes) return refuse(r, "no axes", position);
    int64_t total = 0;
    for (int i = 0; i < size; i++) total += counts ? rows[i] : (rows[i] = length / size);
    return total == length ? NULL : refuse(r, counts ? "wrong total" : "uneven", position);
}

/* An all_to_all among processes, in which each knows only the rows that it sends. */
static inline bool must_exchange_counts(const ParsedCall *r) {
    return r->splits && r->concatenates && r->call.has_counts && !r->takes_lists;
}

/* The rows of each segment. Gathers concatenate arrays on axis 0, and scatters split them there. */
static inline Refusal find_rows(ParsedCall *r) {
    const int size = r->config->size, own = r->config->first_local;
    PyObject *counts = (r->call.has_counts = r->counts != Py_None) ? r->counts : NULL;
    Refusal refusal = NULL;
    if (is_whole(r)) return r->rows[0] = length_of(r->example), NULL;
    if (r->splits && r->concatenates && r->takes_lists) {
        const bool is_nested = counts && is_list_of(counts, size) && !PyLong_Check(PySequence_Fast_GET_ITEM(counts, 0));
        for (int i = 0; !refusal && i < size; i++)
            refusal = split_rows(r, i, is_nested ? PySequence_Fast_GET_ITEM(counts, i) : counts, r->rows + i * size);
        return refusal;
    }
    if (r->splits && !r->has_only_output) {
        refusal = split_rows(r, r->example - r->arrays, counts, r->rows);
        for (int i = size; !refusal && !counts && i < r->call.segment_count; i++) r->rows[i] = r->rows[0];
        return refusal;
    }
    /* Each local array is one segment. */
    if (counts && !read_counts(counts, size, r->rows)) return refuse(r, "bad counts", 0);
    for (int i = 0; !counts && i < size; i++) r->rows[i] = length_of(r->takes_lists ? &r->arrays[i] : r->example);
    for (int i = 0; i < r->local; i++)
        if (r->rows[own + i] != length_of(&r->arrays[i])) return refuse(r, "wrong count", i);
    return NULL;
}

/* The shape on which the ranks must agree. Where their arrays may differ, that is the whole array's. */
static inline void find_shape(ParsedCall *r) {
    set_shape(&r->call, r->example->shape, r->example->axes);
    if (!r->has_only_output && !(r->concatenates && r->call.has_counts)) return;
    r->call.axes += !r->call.axes;
    r->call.shape[0] = r->splits && r->concatenates ? ANY_LENGTH : 0;
    for (int i = 0; !(r->splits && r->concatenates) && i < r->call.segment_count; i++) r->call.shape[0] += r->rows[i];
}

static inline int output_axes(const ParsedCall *r) { return r->example->axes + (!r->example->axes && !is_whole(r)); }

static inline int64_t output_rows(const ParsedCall *r, int local) {
    const int first = r->splits ? r->config->first_local + local : 0, step = r->splits ? r->config->size : 1;
    int64_t rows = 0;
    for (int i = first; i < r->call.segment_count; i += step) rows += r->rows[i];
    return rows;
}

static inline PyObject *output_shape(const ParsedCall *r, int local) {
    PyObject *shape = PyTuple_New(output_axes(r));
    for (int axis = 0; shape && axis < output_axes(r); axis++)
        PyTuple_SET_ITEM(shape, axis, PyLong_FromLongLong(axis ? r->example->shape[axis] : output_rows(r, local)));
    return shape;
}

static inline Refusal check_memory(const ParsedArray *array, int device, bool is_output, int alignment) {
    if (!array->count) return NULL;
    if (array->device != device) return "wrong device";
    if (is_output && !array->is_writable) return "read-only";
    return device >= 0 && (uintptr_t)array->address % alignment ? "unaligned" : NULL;
}

/* Enters what a local rank reads and writes in the call. `output` is null if it gets no result. */
static inline Refusal place_arrays(ParsedCall *r, int local, const ParsedArray *output) {
    const ParsedArray *input = sends(r, r->config->first_local + local) ? &r->arrays[local] : NULL;
    if (output && output != &r->arrays[local] &&
        !(has_rows_like(output, r->example) && output->axes == output_axes(r) && length_of(output) == output_rows(r, local)))
        return refuse(r, "wrong output", r->local + local);
    /* The root of a broadcast in place has nothing to write. */
    if (r->key.collective == BROADCAST && input && output->address == input->address && layout_of(output) == layout_of(input))
        output = NULL;
    const ParsedArray *used[] = {[INPUT] = input, [OUTPUT] = output};
#pragma GCC unroll 2
    for (int buffer = INPUT; buffer <= OUTPUT; buffer++) {
        const ParsedArray *array = used[buffer];
        Array *placed = &r->call.arrays[buffer * r->local + local];
        placed->axes = 0, placed->address = array ? array->address : NULL, placed->count = array ? array->count : 0;
        if (!array || (buffer == INPUT && input == output)) continue;
        const Refusal refusal = check_memory(array, device_of(r->config, local), buffer, IS_CONVERTED ? array->alignment : array->itemsize);
        if (refusal) return refuse(r, refusal, buffer * r->local + local);
    }
    return NULL;
}

/* Whether a rank's input and output overlap in the one way that the collective allows. */
static inline bool is_in_place(const ParsedCall *r, int local) {
    const char *input = r->call.arrays[local].address, *output = r->call.arrays[r->local + local].address;
    const int input_layout = layout_of(&r->arrays[local]), output_layout = layout_of(&r->arrays[r->local + local]);
    if (r->splits == r->concatenates) return !r->splits && input == output && input_layout == output_layout;
    int64_t offset = 0;
    for (int i = 0; i < r->config->first_local + local; i++) offset += r->rows[i] * r->call.row_length * r->example->itemsize;
    return !input_layout && !output_layout && (r->splits ? output == input + offset : input == output + offset);
}

static inline bool share_memory(const ParsedCall *r, int first, int second) {
    const Array *one = &r->call.arrays[first], *other = &r->call.arrays[second];
    if (!one->count || !other->count) return false;
    if (!layout_of(&r->arrays[first]) && !layout_of(&r->arrays[second]))
        return one->address < other->address + other->count * r->example->itemsize &&
               other->address < one->address + one->count * r->example->itemsize;
    PyObject *answer = PyObject_CallMethod(r->converter, "share_memory", "ii", first, second);
    Py_XDECREF(answer);
    return answer != Py_False;
}

static inline Refusal check_overlap(ParsedCall *r) {
    for (int output = r->local; output < 2 * r->local; output++)
        for (int other = 0; other < output; other++)
            if (!(other == output - r->local && is_in_place(r, other)) && share_memory(r, other, output))
                return r->culprits[1] = output, refuse(r, "overlap", other);
    return NULL;
}

static inline int64_t bytes_of(const ParsedCall *r) {
    return message_bytes(&r->call, r->key.collective, r->example->itemsize, r->config->size);
}

static inline int64_t size_class_of(const ParsedCall *r) {
    int64_t longest = 0;
    for (int i = 0; i < r->call.segment_count; i++)
        if (r->rows[i] > longest) longest = r->rows[i];
    return size_class(bytes_of(r), longest * r->call.row_length * r->example->itemsize);
}
