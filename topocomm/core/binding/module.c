/* The module `_native`, and its small functions. */
#include "binding.h"

#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "../src/libraries.h"
#include "../src/loops.h"
#include "../src/mailbox.h"
#include "../src/orders.h"
#include "../src/rounding.h"
#include "../src/streaming.h"

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return find_loop("avx2", "u8_sum") ? Py_BuildValue("(ss)", "avx2", "baseline") : Py_BuildValue("(s)", "baseline");
}

static PyObject *address_of_loop(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *instruction_set, *name;
    if (!PyArg_ParseTuple(arguments, "ss", &instruction_set, &name)) return NULL;
    const Loop loop = find_loop(instruction_set, name);
    return loop ? PyLong_FromVoidPtr((void *)loop) : PyErr_Format(PyExc_KeyError, "no loop %s for %s", name, instruction_set);
}

static PyObject *combine_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Loop loop;
    char *target, *rows;
    Py_ssize_t bytes, weight_bytes;
    Reduction reduction = {.targets = &target, .target_count = 1};
    int streams = false;
    if (!PyArg_ParseTuple(arguments, "KKKny#i|p", &loop, &target, &rows, &bytes, &reduction.weights, &weight_bytes, &reduction.divisor,
                          &streams))
        return NULL;
    reduction.streams = streams && (uintptr_t)target % LINE_BYTES == 0;
    reduction.source_count = weight_bytes / sizeof(float);
    if (reduction.source_count < 1 || reduction.source_count > 16384) return PyErr_Format(PyExc_ValueError, "bad weights");
    const char *sources[reduction.source_count];
    for (int row = 0; row < reduction.source_count; row++) sources[row] = rows + row * bytes;
    reduction.sources = sources;
    Py_BEGIN_ALLOW_THREADS
    const uint64_t callers = use_default_rounding();
    combine(loop, &reduction, bytes);
    finish_streaming();
    restore_rounding(callers);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *size_class_of(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long bytes, longest;
    return PyArg_ParseTuple(arguments, "LL", &bytes, &longest) ? PyLong_FromLongLong(size_class(bytes, longest)) : NULL;
}

static PyObject *combine_narrow(PyObject *Py_UNUSED(module), PyObject *arguments) {
    NarrowLoop loop;
    const NarrowArguments *given;
    long long row_bytes;
    if (!PyArg_ParseTuple(arguments, "KKL", &loop, &given, &row_bytes)) return NULL;
    if (given->row_count < 1 || given->row_count > 16384) return PyErr_Format(PyExc_ValueError, "bad rows");
    const char *sources[given->row_count];
    char *targets[] = {given->narrow_target, given->target};
    bool is_narrow[given->row_count + 2];
    for (int row = 0; row < given->row_count; row++)
        sources[row] = (is_narrow[row] = row != given->exact_row) ? given->rows + row * row_bytes : given->exact;
    is_narrow[given->row_count] = given->narrow_target, is_narrow[given->row_count + 1] = false;
    const Reduction reduction = {targets + !targets[0],       sources,       given->weights, given->row_count,
                                 !!targets[0] + !!targets[1], given->divisor};
    Py_BEGIN_ALLOW_THREADS
    const uint64_t callers = use_default_rounding();
    loop(&(NarrowReduction){reduction, is_narrow, given->narrow_target}, given->count);
    restore_rounding(callers);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *slice_bytes_of(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int wire, itemsize;
    long long items;
    return PyArg_ParseTuple(arguments, "iLi", &wire, &items, &itemsize) ? PyLong_FromLongLong(slice_bytes(wire, items, itemsize)) : NULL;
}

static PyObject *fail_state(PyObject *Py_UNUSED(module), PyObject *arguments) {
    State *state;
    const char *kind, *text;
    if (!PyArg_ParseTuple(arguments, "Kss", &state, &kind, &text)) return NULL;
    fail(state, FROM_PYTHON, 0, kind, text);
    Py_RETURN_NONE;
}

static PyObject *first_reporter(PyObject *Py_UNUSED(module), PyObject *address) {
    const State *state = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyLong_FromLong((long)__atomic_load_n(&state->shared->failure, __ATOMIC_ACQUIRE) - 1);
}

static PyObject *process_is_alive(PyObject *Py_UNUSED(module), PyObject *arguments) {
    State *state;
    int process;
    return PyArg_ParseTuple(arguments, "Ki", &state, &process) ? PyBool_FromLong(is_alive(state, process)) : NULL;
}

static PyObject *exchange_capture_mode(PyObject *Py_UNUSED(module), PyObject *number) {
    int mode = PyLong_AsLong(number);
    if (PyErr_Occurred()) return NULL;
    if (load_driver()) driver.exchange_capture_mode(&mode);
    return PyLong_FromLong(mode);
}

static PyObject *remap(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct {
        void *address;
        size_t bytes;
    } *mapping;
    unsigned long long bytes, offset;
    int file;
    if (!PyArg_ParseTuple(arguments, "KKiK", &mapping, &bytes, &file, &offset)) return NULL;
    void *address = NULL;
    if (!bytes && mapping->address) munmap(mapping->address, mapping->bytes);
    if (bytes && mapping->address) address = mremap(mapping->address, mapping->bytes, bytes, MREMAP_MAYMOVE);
    if (bytes && !mapping->address)
        address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, offset);
    if (address == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    mapping->address = address;
    mapping->bytes = bytes;
    Py_RETURN_NONE;
}

/* By its number, as an old C library has no function for it, and nor has a Python that was built for one. */
static PyObject *anonymous_file(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const long file = syscall(__NR_memfd_create, "topocomm", MFD_CLOEXEC);
    return file < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(file);
}

static PyObject *carry_out_order(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Order *order;
    PyObject *data;
    if (!PyArg_ParseTuple(arguments, "KS", &order, &data)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    carry_out(order, PyBytes_AS_STRING(data));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *bytes_of_mailboxes(PyObject *Py_UNUSED(module), PyObject *ranks) {
    const long count = PyLong_AsLong(ranks);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(mailbox_bytes(count));
}

static PyMethodDef methods[] = {
    {"mailbox_bytes", bytes_of_mailboxes, METH_O, NULL},
    {"refusal_of_memory", refusal_of_memory, METH_VARARGS, NULL},
    {"address_of", address_of, METH_O, NULL},
    {"read_dlpack", read_dlpack, METH_O, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"find_loop", address_of_loop, METH_VARARGS, NULL},
    {"combine", combine_rows, METH_VARARGS, NULL},
    {"size_class", size_class_of, METH_VARARGS, NULL},
    {"combine_narrow", combine_narrow, METH_VARARGS, NULL},
    {"slice_bytes", slice_bytes_of, METH_VARARGS, NULL},
    {"fail", fail_state, METH_VARARGS, NULL},
    {"first_reporter", first_reporter, METH_O, NULL},
    {"is_alive", process_is_alive, METH_VARARGS, NULL},
    {"exchange_capture_mode", exchange_capture_mode, METH_O, NULL},
    {"remap", remap, METH_VARARGS, NULL},
    {"anonymous_file", anonymous_file, METH_NOARGS, NULL},
    {"carry_out", carry_out_order, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, row_functions) || PyModule_AddType(module, &DispatcherType) ||
                   PyModule_AddIntMacro(module, COUNTS_EXCHANGE) || PyModule_AddIntConstant(module, "INTERFACE", (long)&core_interface) ||
                   !add_array_registry(module)))
        Py_CLEAR(module);
    return module;
}
