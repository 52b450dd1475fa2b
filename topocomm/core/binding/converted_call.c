/* Applies the rules to a call whose arrays Python has converted. _native.pyi describes the converter. */
#define IS_CONVERTED true

#include "rules.h"

/* NumPy's limit. */
enum { MOST_AXES = 64 };

#define SELF ((PyDispatcher *)self)

static int read_converted(PyObject *tuple, ParsedArray *array) {
    PyObject *shape;
    int is_writable;
    if (!PyArg_ParseTuple(tuple, "KO!iiiipi", &array->address, &PyTuple_Type, &shape, &array->type, &array->itemsize, &array->alignment,
                          &array->device, &is_writable, &array->layout))
        return false;
    if ((array->axes = PyTuple_GET_SIZE(shape)) > MOST_AXES) return PyErr_Format(PyExc_ValueError, "too many axes"), false;
    array->is_writable = is_writable, array->count = 1;
    for (int axis = 0; axis < array->axes; axis++) array->count *= array->shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
    return !PyErr_Occurred();
}

static PyObject *raise_refusal(const ParsedCall *r, Refusal refusal) {
    return PyErr_Occurred() ? NULL : PyObject_CallMethod(r->converter, "refuse", "sii", refusal, r->culprits[0], r->culprits[1]);
}

static PyObject *rows_and_shape(ParsedCall *r, PyObject *Py_UNUSED(rows)) {
    const Refusal refusal = find_rows(r);
    if (refusal) return raise_refusal(r, refusal);
    find_shape(r);
    const Py_ssize_t count = must_exchange_counts(r) ? r->config->size : r->call.segment_count;
    return Py_BuildValue("y#y#", r->rows, count * sizeof *r->rows, r->call.shape, (Py_ssize_t)((r->call.axes > 0) * sizeof *r->call.shape));
}

static PyObject *uses_and_size(ParsedCall *r, PyObject *rows) {
    if (PyBytes_Size(rows) != (Py_ssize_t)(r->call.segment_count * sizeof *r->rows)) return PyErr_Format(PyExc_ValueError, "wrong rows");
    memcpy(r->rows, PyBytes_AS_STRING(rows), PyBytes_GET_SIZE(rows));
    set_shape(&r->call, r->example->shape, r->example->axes);
    Refusal refusal = NULL;
    for (int i = 0; !refusal && i < r->local; i++) {
        ParsedArray *output = receives(r, r->config->first_local + i) ? &r->arrays[r->local + i] : NULL;
        PyObject *converted = output ? PyObject_CallMethod(r->converter, "output", "iN", i, output_shape(r, i)) : NULL;
        const bool is_read = converted && read_converted(converted, output);
        Py_XDECREF(converted);
        if (output && !is_read) return NULL;
        refusal = place_arrays(r, i, output);
    }
    if (refusal || (refusal = check_overlap(r))) return raise_refusal(r, refusal);
    char is_used[2 * r->local];
    for (int i = 0; i < 2 * r->local; i++) is_used[i] = r->call.arrays[i].count > 0;
    return Py_BuildValue("y#LL", is_used, (Py_ssize_t)sizeof is_used, (long long)bytes_of(r), (long long)size_class_of(r));
}

static PyObject *parse(PyObject *self, PyObject *arguments, PyObject *(*finish)(ParsedCall *, PyObject *)) {
    PyObject *converter, *inputs, *counts_or_rows, *result = NULL;
    int collective, root, has_only_output;
    if (!PyArg_ParseTuple(arguments, "OiiO!pO", &converter, &collective, &root, &PyList_Type, &inputs, &has_only_output, &counts_or_rows))
        return NULL;
    if (!SELF->core || PyList_GET_SIZE(inputs) != SELF->core->config->local_count) return PyErr_Format(PyExc_ValueError, "wrong inputs");
    const GroupConfig *config = SELF->core->config;
    ParsedArray parsed[2 * config->local_count];
    Array arrays[2 * config->local_count];
    ParsedCall r = {0};
    begin_parsing(&r, config, collective, config->local_count, config->takes_lists);
    r.key.root = root, r.converter = converter, r.counts = counts_or_rows, r.has_only_output = has_only_output;
    r.arrays = memset(parsed, 0, sizeof parsed), r.call.arrays = arrays;
    Py_ssize_t shapes[2 * r.local][MOST_AXES];
    for (int i = 0; i < 2 * r.local; i++) parsed[i].shape = shapes[i];
    for (int i = 0; i < r.local; i++)
        if (!read_converted(PyList_GET_ITEM(inputs, i), &parsed[i])) return NULL;
    /* An all_to_all among many machines has too many for the stack. */
    if (!(r.call.rows = r.rows = PyMem_Calloc(r.call.segment_count, sizeof *r.rows))) return PyErr_NoMemory();
    const Refusal refusal = check_inputs(&r);
    result = refusal ? raise_refusal(&r, refusal) : finish(&r, counts_or_rows);
    PyMem_Free(r.rows);
    return result;
}

PyObject *parse_inputs(PyObject *self, PyObject *arguments) { return parse(self, arguments, rows_and_shape); }
PyObject *parse_outputs(PyObject *self, PyObject *arguments) { return parse(self, arguments, uses_and_size); }

PyObject *refusal_of_memory(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t shape[MOST_AXES];
    ParsedArray array = {.shape = shape};
    int device, is_output;
    if (!PyArg_ParseTuple(arguments, "O&ip", read_converted, &array, &device, &is_output)) return NULL;
    return Py_BuildValue("z", check_memory(&array, device, is_output, array.alignment));
}
