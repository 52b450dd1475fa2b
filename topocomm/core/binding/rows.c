/* The functions of src/rows.h, without the GIL. Arrays are given by their addresses. */
#include "binding.h"

#include "../src/rows.h"

#define WITHOUT_GIL(statement) \
    Py_BEGIN_ALLOW_THREADS     \
    statement;                 \
    Py_END_ALLOW_THREADS

static PyObject *find(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *slots, *ids, *wanted, *rows;
    long long slot_count, row_count, count, missing;
    int threads;
    if (!PyArg_ParseTuple(arguments, "KLKLKLKi", &slots, &slot_count, &ids, &row_count, &wanted, &count, &rows, &threads)) return NULL;
    WITHOUT_GIL(missing = find_rows(slots, slot_count, ids, row_count, wanted, count, rows, threads))
    return PyLong_FromLongLong(missing);
}

static PyObject *enter(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *slots, *ids, *indexed;
    long long slot_count, end;
    if (!PyArg_ParseTuple(arguments, "KLKKL", &slots, &slot_count, &ids, &indexed, &end)) return NULL;
    WITHOUT_GIL(index_rows(slots, slot_count, ids, indexed, end))
    Py_RETURN_NONE;
}

static PyObject *unindex(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *slots, *ids, *rows;
    long long slot_count, row_count, count;
    if (!PyArg_ParseTuple(arguments, "KLKLKL", &slots, &slot_count, &ids, &row_count, &rows, &count)) return NULL;
    WITHOUT_GIL(unindex_rows(slots, slot_count, ids, row_count, rows, count))
    Py_RETURN_NONE;
}

static PyObject *renumber(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *slots, *ids, *from, *to;
    long long slot_count, count;
    if (!PyArg_ParseTuple(arguments, "KLKKKL", &slots, &slot_count, &ids, &from, &to, &count)) return NULL;
    WITHOUT_GIL(renumber_rows(slots, slot_count, ids, from, to, count))
    Py_RETURN_NONE;
}

static PyObject *move(PyObject *arguments, __typeof__(take_rows) function) {
    void *values, *rows, *target;
    long long row_bytes, count;
    int threads;
    if (!PyArg_ParseTuple(arguments, "KLKLKi", &values, &row_bytes, &rows, &count, &target, &threads)) return NULL;
    WITHOUT_GIL(function(values, row_bytes, rows, count, target, threads))
    Py_RETURN_NONE;
}

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *arguments) { return move(arguments, take_rows); }

static PyObject *put(PyObject *Py_UNUSED(module), PyObject *arguments) { return move(arguments, put_rows); }

static PyObject *draw(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *ids, *target;
    unsigned long long seed;
    long long count, width;
    int is_normal;
    double scale;
    if (!PyArg_ParseTuple(arguments, "KLLKpdK", &ids, &count, &width, &seed, &is_normal, &scale, &target)) return NULL;
    WITHOUT_GIL(draw_rows(ids, count, width, seed, is_normal, scale, target))
    Py_RETURN_NONE;
}

PyMethodDef row_functions[] = {
    {"find_rows", find, METH_VARARGS, NULL},       {"index_rows", enter, METH_VARARGS, NULL},
    {"unindex_rows", unindex, METH_VARARGS, NULL}, {"renumber_rows", renumber, METH_VARARGS, NULL},
    {"take_rows", take, METH_VARARGS, NULL},       {"put_rows", put, METH_VARARGS, NULL},
    {"draw_rows", draw, METH_VARARGS, NULL},       {NULL, NULL, 0, NULL},
};
