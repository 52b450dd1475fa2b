/* Finds where any Python array keeps its elements, by the buffer protocol or by DLPack. */
#include "binding.h"

#include "dlpack.h"

enum { READ_ONLY = 1, COPIED = 2 };

PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer view;
    /* Not asking for the format lets NumPy export bfloat16, which has none. */
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) < 0) return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (value)
            PyTuple_SET_ITEM(tuple, i, value);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* Reads the capsule without consuming it, so the tensor lives exactly as long as the capsule does. */
PyObject *read_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const Tensor *tensor;
    PyObject *is_writable = Py_None;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        const VersionedTensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (versioned->major != 1) return PyErr_Format(PyExc_BufferError, "it uses DLPack %u", versioned->major);
        tensor = &versioned->tensor;
        is_writable = versioned->flags & (READ_ONLY | COPIED) ? Py_False : Py_True;
    } else if (!(tensor = PyCapsule_GetPointer(capsule, "dltensor"))) {
        return NULL;
    }
    return Py_BuildValue("K(iii)NNO", (unsigned long long)(uintptr_t)tensor->data + tensor->byte_offset, tensor->code, tensor->bits,
                         tensor->lanes, tuple_of(tensor->shape, tensor->ndim),
                         tensor->strides ? tuple_of(tensor->strides, tensor->ndim) : Py_NewRef(Py_None), is_writable);
}
