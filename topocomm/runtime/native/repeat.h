/* Lets a call on NumPy arrays that is just like an earlier one skip Python's checks. */
#ifndef TOPOCOMM_REPEAT_H
#define TOPOCOMM_REPEAT_H

#include "team.h"

PyObject *remember_call(PyObject *team, PyObject *const *arguments, Py_ssize_t count);
PyObject *repeat_call(PyObject *team, PyObject *const *arguments, Py_ssize_t count);
void forget_calls(Team *team);

#endif
