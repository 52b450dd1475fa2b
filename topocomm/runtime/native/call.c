#include "call.h"

int read_loop(PyObject *capsule, Loop *loop) {
    const NamedLoop *entry = PyCapsule_GetPointer(capsule, "topocomm.loop");
    if (entry) *loop = entry->loop;
    return entry != NULL;
}

int read_tiles(PyObject *tables, Tiles *tiles) {
    Py_ssize_t chunk_bytes, unused;
    if (tables == Py_None) return 1;
    if (!PyArg_ParseTuple(tables, "y#y#y#y#y#O&L", &tiles->chunks, &chunk_bytes, &tiles->operands, &unused,
                          &tiles->steps, &unused, &tiles->numbers, &unused, &tiles->weights, &unused, read_loop,
                          &tiles->loop, &tiles->itemsize))
        return 0;
    tiles->chunk_count = chunk_bytes / sizeof(TileChunk);
    return 1;
}

/* From (address, (extent, stride, extent, stride, ...)). */
int read_array(PyObject *region, Array *array) {
    PyObject *address, *axes;
    if (!PyArg_ParseTuple(region, "OO!", &address, &PyTuple_Type, &axes)) return 0;
    if (PyTuple_GET_SIZE(axes) > 2 * MAX_AXES) {
        PyErr_SetString(PyExc_ValueError, "too many axes");
        return 0;
    }
    array->address = PyLong_AsVoidPtr(address);
    array->axes = PyTuple_GET_SIZE(axes) / 2;
    for (int axis = 0; axis < array->axes; axis++) {
        array->axis[axis].extent = PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * axis));
        array->axis[axis].stride = PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * axis + 1));
    }
    return !PyErr_Occurred();
}

static PyObject *call_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Call *call = (Call *)type->tp_alloc(type, 0);
    Py_ssize_t unused;
    int starts_early = 0, is_long = 0;
    if (!call) return NULL;
    call->arguments = Py_NewRef(arguments);
    if (!PyArg_ParseTuple(arguments, "Ky#|(y#O&L)ppiO&", &call->signature, &call->description, &call->description_bytes,
                          &call->lane.table, &unused, read_loop, &call->lane.loop, &call->lane.itemsize, &starts_early,
                          &is_long, &call->size_class, read_tiles, &call->tiles)) {
        Py_DECREF(call);
        return NULL;
    }
    call->starts_early = starts_early;
    call->is_long = is_long;
    call->size_class = (unsigned)call->size_class % SIZE_CLASSES;
    return (PyObject *)call;
}

static void call_free(PyObject *call) {
    Py_XDECREF(((Call *)call)->arguments);
    Py_TYPE(call)->tp_free(call);
}

PyTypeObject CallType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "topocomm.runtime._native.Call",
    .tp_basicsize = sizeof(Call),
    .tp_new = call_new,
    .tp_dealloc = call_free,
};
