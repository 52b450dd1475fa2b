/* Finds where a Python array keeps its elements. */
#ifndef TOPOCOMM_INTAKE_H
#define TOPOCOMM_INTAKE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *address_of(PyObject *module, PyObject *array);
PyObject *read_dlpack(PyObject *module, PyObject *capsule);

#endif
