/* The Python type `Dispatcher`. Its method `call` is in cached_call.c. */
#include "binding.h"

#include "../src/gpu.h"
#include "../src/watchdog.h"
#include "turns.h"

#define SELF ((PyDispatcher *)self)

const Prepared *prepared_of(PyObject *object) {
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) return NULL;
    const Prepared *prepared = view.len == sizeof(Prepared) ? view.buf : (void *)PyErr_Format(PyExc_TypeError, "not a Prepared");
    PyBuffer_Release(&view);
    return prepared;
}

static int read_prepared(PyObject *object, const Prepared **prepared) { return (*prepared = prepared_of(object)) != NULL; }

void set_shape(Call *call, const Py_ssize_t *shape, int axes) {
    call->axes = axes < SHOWN_AXES ? axes : SHOWN_AXES, call->row_length = 1, call->shape_hash = 0;
    for (int axis = 0; axis < call->axes; axis++) call->shape[axis] = shape[axis];
    for (int axis = 1; axis < axes; axis++) call->row_length *= shape[axis], call->shape_hash = mix(call->shape_hash + 1, shape[axis]);
}

static int read_shape(PyObject *tuple, Call *call) {
    const Py_ssize_t axes = PyTuple_Size(tuple);
    Py_ssize_t shape[axes > 0 ? axes : 1];
    for (Py_ssize_t axis = 0; axis < axes; axis++) shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, axis));
    set_shape(call, shape, axes);
    return !PyErr_Occurred();
}

static bool read_regions(PyObject *regions, int count, Array *arrays) {
    if (PyList_Size(regions) != count) return PyErr_Format(PyExc_ValueError, "expected %d regions", count);
    for (Array *array = arrays; array < arrays + count; array++) {
        PyObject *axes;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(regions, array - arrays), "KLO!K", &array->address, &array->count, &PyTuple_Type, &axes,
                              &array->staging))
            return false;
        if ((array->axes = PyTuple_GET_SIZE(axes) / 2) > MAX_AXES) return PyErr_Format(PyExc_ValueError, "too many axes");
        for (int i = 0; i < array->axes; i++)
            array->axis[i] = (Axis){PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * i)), PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * i + 1))};
    }
    return !PyErr_Occurred();
}

static bool read_handles(PyObject *list, int count, void **streams) {
    if (PyList_Size(list) != count) return PyErr_Format(PyExc_ValueError, "expected %d streams", count);
    for (int i = 0; i < count; i++) streams[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(list, i));
    return !PyErr_Occurred();
}

static PyObject *launch(PyObject *self, PyObject *arguments) {
    Call call = {0};
    PyObject *regions, *handles, *kept, *result = NULL;
    Py_ssize_t row_bytes;
    int has_counts, is_async, is_captured;
    if (!PyArg_ParseTuple(arguments, "O&O&y#OOOppp", read_prepared, &call.prepared, read_shape, &call, &call.rows, &row_bytes, &regions,
                          &handles, &kept, &has_counts, &is_async, &is_captured) ||
        !take_turn(SELF))
        return NULL;
    const int local = SELF->core->config->local_count;
    Array arrays[2 * local];
    void *streams[local];
    call.arrays = arrays, call.streams = streams, call.segment_count = row_bytes / sizeof(int64_t);
    call.has_counts = has_counts, call.is_async = is_async, call.is_captured = is_captured;
    if (read_regions(regions, 2 * local, arrays) && read_handles(handles, local, streams)) {
        find_in_heap(SELF->core, &call);
        if (run_dispatch(SELF, &call, is_async || SELF->core->gpus ? kept : NULL)) result = PyLong_FromUnsignedLongLong(call.ticket);
    }
    end_turn(SELF);
    return result;
}

static PyObject *exchange_bytes(PyObject *self, PyObject *arguments) {
    Call call = {0};
    const char *own;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "O&O&y#", read_prepared, &call.prepared, read_shape, &call, &own, &bytes) || !take_turn(SELF))
        return NULL;
    const GroupConfig *config = SELF->core->config;
    PyObject *every = config->call_headers && bytes > PAYLOAD_BYTES
                          ? PyErr_Format(PyExc_ValueError, "too many bytes")
                          : PyBytes_FromStringAndSize(NULL, bytes * (config->size / config->local_count));
    if (every && !run_exchange(SELF, &call, own, bytes, PyBytes_AS_STRING(every))) Py_CLEAR(every);
    end_turn(SELF);
    return every;
}

static PyObject *remember(PyObject *self, PyObject *arguments) {
    CallKey key;
    const Prepared *prepared;
    if (!PyArg_ParseTuple(arguments, "(iiiiLpp)pO&", &key.collective, &key.op, &key.root, &key.type, &key.size_class, &key.is_in_heap,
                          &key.is_captured, &key.is_async, read_prepared, &prepared))
        return NULL;
    return cache_add(&SELF->cache, &key, prepared) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *forget(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    cache_clear(&SELF->cache);
    Py_RETURN_NONE;
}

static PyObject *add_block(PyObject *self, PyObject *arguments) {
    char *start;
    long long bytes;
    if (!PyArg_ParseTuple(arguments, "KL", &start, &bytes) || !is_usable(SELF)) return NULL;
    Dispatcher *core = SELF->core;
    /* With room for all, as the queue's thread may be reading them. */
    if (!core->blocks) core->blocks = calloc(MAX_RANKS * MAX_HEAP_BLOCKS, sizeof *core->blocks);
    if (!core->peer_blocks) core->peer_blocks = calloc(MAX_RANKS, sizeof *core->peer_blocks);
    if (!core->blocks || !core->peer_blocks || core->block_count == MAX_RANKS * MAX_HEAP_BLOCKS) return PyErr_NoMemory();
    core->blocks[core->block_count].start = start, core->blocks[core->block_count].bytes = bytes;
    core->block_count++;
    /* On the host every process has all the ranks' memory, in one block. */
    for (int rank = 0; !core->gpus && rank < core->config->size; rank++) core->peer_blocks[rank][0] = start;
    Py_RETURN_NONE;
}

static PyObject *are_in_heap(PyObject *self, PyObject *regions) {
    if (!is_usable(SELF)) return NULL;
    const int count = 2 * SELF->core->config->local_count;
    Array arrays[count];
    return read_regions(regions, count, arrays) ? PyBool_FromLong(find_in_heap(SELF->core, &(Call){.arrays = arrays})) : NULL;
}

static PyObject *wait_for_launch(PyObject *self, PyObject *arguments) {
    unsigned long long ticket;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "Kd", &ticket, &seconds) || !is_usable(SELF)) return NULL;
    PythonThread thread = python_thread();
    SELF->waiters++;
    const bool is_launched = await_launch(SELF->core, ticket, seconds, &thread.caller);
    take_gil(&thread);
    SELF->waiters--;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_launched);
}

static PyObject *order_after(PyObject *self, PyObject *arguments) {
    unsigned long long ticket;
    PyObject *handles;
    if (!PyArg_ParseTuple(arguments, "KO", &ticket, &handles) || !is_usable(SELF)) return NULL;
    void *streams[MAX_RANKS];
    if (!read_handles(handles, SELF->core->config->local_count, streams)) return NULL;
    order_after_call(SELF->core, ticket, streams);
    Py_RETURN_NONE;
}

static PyObject *is_done(PyObject *self, PyObject *number) {
    const unsigned long long ticket = PyLong_AsUnsignedLongLong(number);
    if (PyErr_Occurred() || !is_usable(SELF)) return NULL;
    return PyBool_FromLong(release_arrays(SELF, finished_ticket(SELF->core)) >= ticket);
}

static PyObject *is_idle(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    if (!is_usable(SELF)) return NULL;
    const uint64_t issued = SELF->core->issued;
    const bool has_replays = are_graphs_running(SELF->core);
    return PyBool_FromLong(release_arrays(SELF, finished_ticket(SELF->core)) >= issued && !has_replays);
}

static PyObject *take_mismatches(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    PyObject *list = is_usable(SELF) ? PyList_New(0) : NULL;
    for (Mismatch *next, *each = list ? atomic_exchange(&SELF->core->mismatches, NULL) : NULL; each; each = next) {
        PyObject *item = Py_BuildValue("Ksy#", (unsigned long long)each->ticket, each->call, each->descriptions,
                                       (Py_ssize_t)(SELF->core->config->size * sizeof(Description)));
        if (list && (!item || PyList_Append(list, item))) Py_CLEAR(list);
        Py_XDECREF(item);
        next = each->next;
        free(each);
    }
    return list;
}

static PyObject *start_watching_nccl(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return is_usable(SELF) ? PyBool_FromLong(watch_nccl(SELF->core)) : NULL;
}

static PyObject *close_core(PyObject *self, PyObject *number) {
    const double seconds = PyFloat_AsDouble(number);
    if (PyErr_Occurred() || !take_turn_even_if_failed(SELF)) return NULL;
    Dispatcher *core = SELF->core;
    bool has_stopped;
    SELF->core = NULL;
    Py_BEGIN_ALLOW_THREADS
    has_stopped = close_dispatcher(core, seconds * 1e9);
    Py_END_ALLOW_THREADS
    cache_clear(&SELF->cache);
    end_turn(SELF);
    /* Whatever still runs may use the group, its arrays and this object for as long as the process lives. */
    if (!has_stopped || SELF->waiters) return Py_INCREF(self), PyBool_FromLong(has_stopped);
    free(core);
    release_arrays(SELF, UINT64_MAX);
    Py_CLEAR(SELF->progress);
    Py_CLEAR(SELF->group);
    Py_RETURN_TRUE;
}

static PyObject *enter(PyObject *self, PyObject *Py_UNUSED(arguments)) { return take_turn(SELF) ? Py_NewRef(Py_None) : NULL; }

static PyObject *enter_even_if_failed(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return take_turn_even_if_failed(SELF) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *leave(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    end_turn(SELF);
    Py_RETURN_NONE;
}

static PyObject *get_is_open(PyObject *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(SELF->core != NULL); }
static PyObject *get_address(PyObject *self, void *Py_UNUSED(closure)) { return PyLong_FromVoidPtr(SELF->core); }
static PyObject *get_is_in_call(PyObject *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(SELF->depth); }
static PyObject *get_first_failed(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(SELF->core ? SELF->core->first_failed : 0);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    const GroupConfig *config;
    PyObject *group, *work_type, *progress;
    if (!PyArg_ParseTuple(arguments, "KOO!O", &config, &group, &PyType_Type, &work_type, &progress)) return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (!self) return NULL;
    SELF->group = Py_NewRef(group), SELF->work_type = Py_NewRef(work_type), SELF->progress = Py_NewRef(progress);
    SELF->generation = process_generation;
    Dispatcher *core = calloc(1, sizeof(Dispatcher));
    if (core) *core = (Dispatcher){config, &python_hooks, self, .call_name = "call"};
    if (core && (!config->takes_lists || (SELF->lock = PyThread_allocate_lock())) && open_dispatcher(core)) return SELF->core = core, self;
    if (core && close_dispatcher(core, 0)) free(core);
    Py_DECREF(self);
    return PyErr_Format(PyExc_OSError, "there is no memory or no thread left, or CUDA has failed");
}

/* Only a closed one comes here. An open one and its group refer to each other, unseen by the garbage collector, so that
 * nothing which the core's threads use is ever freed under them. */
static void destroy(PyObject *self) {
    if (SELF->lock) PyThread_free_lock(SELF->lock);
    Py_XDECREF(SELF->work_type), Py_XDECREF(SELF->progress);
    Py_XDECREF(SELF->group);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void *)cached_call, METH_FASTCALL, NULL},
    {"parse_inputs", parse_inputs, METH_VARARGS, NULL},
    {"parse_outputs", parse_outputs, METH_VARARGS, NULL},
    {"launch", launch, METH_VARARGS, NULL},
    {"exchange", exchange_bytes, METH_VARARGS, NULL},
    {"remember", remember, METH_VARARGS, NULL},
    {"forget", forget, METH_NOARGS, NULL},
    {"add_block", add_block, METH_VARARGS, NULL},
    {"are_in_heap", are_in_heap, METH_O, NULL},
    {"wait_for_launch", wait_for_launch, METH_VARARGS, NULL},
    {"order_after", order_after, METH_VARARGS, NULL},
    {"is_done", is_done, METH_O, NULL},
    {"is_idle", is_idle, METH_NOARGS, NULL},
    {"take_mismatches", take_mismatches, METH_NOARGS, NULL},
    {"watch_nccl", start_watching_nccl, METH_NOARGS, NULL},
    {"close", close_core, METH_O, NULL},
    {"take_turn", enter_even_if_failed, METH_NOARGS, NULL},
    {"end_turn", leave, METH_NOARGS, NULL},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", leave, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = get_address},
    {.name = "is_open", .get = get_is_open},
    {.name = "is_in_call", .get = get_is_in_call},
    {.name = "first_failed", .get = get_first_failed},
    {.name = NULL},
};

PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "topocomm.core._native.Dispatcher",
    .tp_basicsize = sizeof(PyDispatcher),
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_methods = methods,
    .tp_getset = properties,
};
