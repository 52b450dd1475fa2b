/* Reads the arrays and streams of NumPy, CuPy and PyTorch, without importing any of them. Python registers their types. */
#include "binding.h"

#include "dlpack.h"

/* The start of NumPy's array object. It is part of NumPy's binary interface, and the same in versions 1 and 2. */
typedef struct {
    PyObject_HEAD
    char *data;
    int axes;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} NumpyArray;

enum { C_CONTIGUOUS = 0x1, WRITEABLE = 0x400 };

/* CuPy's attributes are getters of its types. Calling one directly skips Python's search for it. */
typedef struct {
    PyObject *name, *type, *getter;
} Attribute;

static Attribute data_of, ptr_of, device_of, shape_of, dtype_of, contiguity_of, tensor_type_of, gradient_of, negation_of, offset_of;
static PyObject *array_types, *stream_types, *element_types, *ops;
static PyObject *numpy_name, *cupy_name;

bool add_array_registry(PyObject *module) {
    PyObject **names[] = {&numpy_name,    &cupy_name,          &data_of.name,        &ptr_of.name,      &device_of.name,   &shape_of.name,
                          &dtype_of.name, &contiguity_of.name, &tensor_type_of.name, &gradient_of.name, &negation_of.name, &offset_of.name};
    const char *texts[] = {"numpy", "cupy",          "data",  "ptr",           "device_id", "shape",
                           "dtype", "_c_contiguous", "dtype", "requires_grad", "is_neg",    "storage_offset"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!(*names[i] = PyUnicode_InternFromString(texts[i]))) return false;
    return !PyModule_AddObjectRef(module, "ARRAY_TYPES", array_types = PyDict_New()) &&
           !PyModule_AddObjectRef(module, "STREAM_TYPES", stream_types = PyDict_New()) &&
           !PyModule_AddObjectRef(module, "ELEMENT_TYPES", element_types = PyDict_New()) &&
           !PyModule_AddObjectRef(module, "OPS", ops = PyDict_New());
}

/* The latest look-up in a registry, which saves hashing in a repeated call. It holds on to its key. */
typedef struct {
    PyObject *key, *value;
    int numbers[2]; /* The value, if it is a number or a pair of them. */
} LastLookup;

static inline PyObject *look_up(PyObject *registry, PyObject *key, LastLookup *latest) {
    if (key == latest->key) return latest->value;
    PyObject *value = PyDict_GetItem(registry, key);
    if (!value) return NULL;
    for (int i = 0; i < 2; i++) {
        PyObject *number = PyTuple_Check(value) ? PyTuple_GET_ITEM(value, i) : value;
        latest->numbers[i] = PyLong_Check(number) ? PyLong_AsLong(number) : 0;
    }
    latest->value = value;
    Py_XSETREF(latest->key, Py_NewRef(key));
    return value;
}

static PyObject *library_of(PyObject *array) {
    static LastLookup latest;
    return look_up(array_types, (PyObject *)Py_TYPE(array), &latest);
}

static bool declines(void) {
    PyErr_Clear();
    return false;
}

static PyObject *get(PyObject *object, Attribute *attribute) {
    if (attribute->type != (PyObject *)Py_TYPE(object)) {
        Py_XSETREF(attribute->type, Py_NewRef(Py_TYPE(object)));
        Py_XSETREF(attribute->getter, PyObject_GetAttr(attribute->type, attribute->name));
        PyErr_Clear();
    }
    if (!attribute->getter || !Py_IS_TYPE(attribute->getter, &PyGetSetDescr_Type)) return PyObject_GetAttr(object, attribute->name);
    const PyGetSetDef *definition = ((PyGetSetDescrObject *)attribute->getter)->d_getset;
    return definition->get(object, definition->closure);
}

static long number_of(PyObject *value) {
    const long number = value ? PyLong_AsLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

static bool read_type(PyObject *dtype, ParsedArray *array) {
    static LastLookup latest;
    if (!dtype || !look_up(element_types, dtype, &latest)) return false;
    array->type = latest.numbers[0], array->itemsize = latest.numbers[1];
    return true;
}

static bool read_shape(PyObject *shape, ParsedArray *array) {
    if (!shape || !PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) > MOST_READ_AXES) return false;
    array->axes = PyTuple_GET_SIZE(shape);
    for (int axis = 0; axis < array->axes; axis++) array->shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
    return true;
}

static bool read_numpy(const NumpyArray *object, ParsedArray *array) {
    if (!(object->flags & C_CONTIGUOUS) || object->axes > MOST_READ_AXES) return false;
    array->address = object->data, array->axes = object->axes, array->device = -1, array->is_writable = object->flags & WRITEABLE;
    for (int axis = 0; axis < array->axes; axis++) array->shape[axis] = object->shape[axis];
    return read_type(object->dtype, array);
}

static bool read_cupy(PyObject *object, ParsedArray *array) {
    PyObject *data = get(object, &data_of), *shape = data ? get(object, &shape_of) : NULL;
    PyObject *dtype = shape ? get(object, &dtype_of) : NULL;
    const bool is_read = read_type(dtype, array) && read_shape(shape, array) && number_of(get(object, &contiguity_of)) == 1;
    if (is_read) array->address = (char *)number_of(get(data, &ptr_of)), array->device = number_of(get(data, &device_of));
    array->is_writable = true;
    Py_XDECREF(data), Py_XDECREF(shape), Py_XDECREF(dtype);
    return is_read && !PyErr_Occurred();
}

/* Takes over the reference to a tuple of address, shape, type and device. */
static bool read_tuple(PyObject *found, ParsedArray *array) {
    const bool is_read =
        found && PyTuple_Check(found) && read_shape(PyTuple_GET_ITEM(found, 1), array) && read_type(PyTuple_GET_ITEM(found, 2), array);
    if (is_read) array->address = PyLong_AsVoidPtr(PyTuple_GET_ITEM(found, 0)), array->device = PyLong_AsLong(PyTuple_GET_ITEM(found, 3));
    array->is_writable = true;
    Py_XDECREF(found);
    return is_read && !PyErr_Occurred();
}

static long result_of(PyObject *object, const Attribute *method) { return number_of(PyObject_CallMethodNoArgs(object, method->name)); }

/* The usual tensor, without Python. DLPack says nothing of lazy signs, or of a freed storage behind an offset. */
static bool read_tensor(PyObject *object, PyObject *capsule, ParsedArray *array) {
    const ExchangeApi *api = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Tensor tensor;
    if (!api || api->major != 1 || !api->view || api->view(object, &tensor) || tensor.ndim > MOST_READ_AXES || tensor.code == COMPLEX ||
        (tensor.device_type != ON_CPU && tensor.device_type != ON_CUDA))
        return declines();
    for (int64_t axis = tensor.ndim - 1, stride = 1; axis >= 0; stride *= array->shape[axis--])
        if ((array->shape[axis] = tensor.shape[axis]) > 1 && tensor.strides && tensor.strides[axis] != stride) return false;
    array->address = (char *)tensor.data + tensor.byte_offset, array->axes = tensor.ndim, array->is_writable = true;
    array->device = tensor.device_type == ON_CPU ? -1 : tensor.device_id;
    PyObject *dtype = get(object, &tensor_type_of);
    const bool is_read = read_type(dtype, array) && !number_of(get(object, &gradient_of)) && !result_of(object, &negation_of) &&
                         !result_of(object, &offset_of);
    Py_XDECREF(dtype);
    return is_read || declines();
}

bool read_dense_array(PyObject *object, ParsedArray *array) {
    PyObject *library = library_of(object);
    if (!library) return false;
    PyObject *reader = PyTuple_GET_ITEM(library, 0);
    array->shape = array->own_shape;
    if (!(reader == numpy_name ? read_numpy((NumpyArray *)object, array)
          : reader == cupy_name
              ? read_cupy(object, array)
              : read_tensor(object, PyTuple_GET_ITEM(library, 2), array) || read_tuple(PyObject_CallOneArg(reader, object), array)))
        return declines();
    array->is_tensor = reader != numpy_name && reader != cupy_name, array->count = 1;
    for (int axis = 0; axis < array->axes; axis++) array->count *= array->shape[axis];
    return array->address || !array->count;
}

bool read_stream(PyObject *chosen, PyObject *array, int device, void **stream) {
    static LastLookup latest;
    if (chosen == Py_None) {
        PyObject *ordinal = PyLong_FromLong(device), *library = library_of(array);
        PyObject *current = ordinal && library ? PyObject_CallOneArg(PyTuple_GET_ITEM(library, 1), ordinal) : NULL;
        const bool is_read = current && current != Py_None && read_stream(current, array, device, stream);
        Py_XDECREF(ordinal), Py_XDECREF(current);
        return is_read || declines();
    }
    if (PyLong_CheckExact(chosen)) {
        *stream = PyLong_AsVoidPtr(chosen);
    } else {
        PyObject *names = look_up(stream_types, (PyObject *)Py_TYPE(chosen), &latest);
        if (!names) return false;
        const long owner = number_of(PyObject_GetAttr(chosen, PyTuple_GET_ITEM(names, 1)));
        if (PyErr_Occurred() || (owner != -1 && owner != device)) return declines();
        *stream = (void *)number_of(PyObject_GetAttr(chosen, PyTuple_GET_ITEM(names, 0)));
    }
    return !PyErr_Occurred() || declines();
}

bool read_op(PyObject *name, int *op) {
    static LastLookup latest;
    if (!PyUnicode_CheckExact(name) || !look_up(ops, name, &latest)) return false;
    *op = latest.numbers[0];
    return true;
}
