/* The Python face of the native code. _native.pyi describes each function. */
#include "intake.h"
#include "tiles.h"

static const NamedLoop *loops_for(const char *instruction_set) {
#if defined(__x86_64__)
    /* Every processor with AVX2 also has F16C. */
    if (strcmp(instruction_set, "avx2") == 0 && __builtin_cpu_supports("avx2")) return avx2_loops;
#endif
    return strcmp(instruction_set, "baseline") == 0 ? baseline_loops : NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return loops_for("avx2") ? Py_BuildValue("(ss)", "avx2", "baseline") : Py_BuildValue("(s)", "baseline");
}

static PyObject *find_loop(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *instruction_set, *name;
    if (!PyArg_ParseTuple(arguments, "ss", &instruction_set, &name)) return NULL;
    for (const NamedLoop *entry = loops_for(instruction_set); entry && entry->name; entry++)
        if (strcmp(entry->name, name) == 0) return PyCapsule_New((void *)entry, "topocomm.loop", NULL);
    return PyErr_Format(PyExc_KeyError, "no loop %s for %s", name, instruction_set);
}

/* From (address, (extent, stride, extent, stride, ...)). */
static int read_array(PyObject *region, Array *array) {
    PyObject *address, *axes;
    if (!PyArg_ParseTuple(region, "OO!", &address, &PyTuple_Type, &axes)) return -1;
    if (PyTuple_GET_SIZE(axes) > 2 * MAX_AXES) {
        PyErr_SetString(PyExc_ValueError, "too many axes");
        return -1;
    }
    array->address = PyLong_AsVoidPtr(address);
    array->axes = PyTuple_GET_SIZE(axes) / 2;
    for (int axis = 0; axis < array->axes; axis++) {
        array->axis[axis].extent = PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * axis));
        array->axis[axis].stride = PyLong_AsLongLong(PyTuple_GET_ITEM(axes, 2 * axis + 1));
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Tables tables;
    PyObject *loop, *regions;
    Py_ssize_t chunk_bytes, unused;
    long long itemsize;
    unsigned long long scratch;
    int threads;
    if (!PyArg_ParseTuple(arguments, "(y#y#y#y#y#OL)O!Ki", &tables.chunks, &chunk_bytes, &tables.operands, &unused,
                          &tables.steps, &unused, &tables.sources, &unused, &tables.weights, &unused, &loop, &itemsize,
                          &PyList_Type, &regions, &scratch, &threads))
        return NULL;
    const NamedLoop *entry = PyCapsule_GetPointer(loop, "topocomm.loop");
    if (!entry) return NULL;
    tables.loop = entry->loop;
    tables.itemsize = itemsize;
    tables.chunk_count = chunk_bytes / sizeof(Chunk);

    Array arrays[2 * MAX_SOURCES];
    if (PyList_GET_SIZE(regions) > 2 * MAX_SOURCES) return PyErr_Format(PyExc_ValueError, "too many arrays");
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(regions); i++)
        if (read_array(PyList_GET_ITEM(regions, i), &arrays[i]) < 0) return NULL;

    Py_BEGIN_ALLOW_THREADS
    run_tiles(&tables, arrays, (char *)(uintptr_t)scratch, threads);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"address_of", address_of, METH_O, NULL},
    {"read_dlpack", read_dlpack, METH_O, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"find_loop", find_loop, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, SCRATCH_BYTES_PER_THREAD) < 0) Py_CLEAR(module);
    return module;
}
