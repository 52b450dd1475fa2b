/* Takes Python's threads into the core and out again: their turns, the GIL, errors, and the lives of their arrays. */
#include "binding.h"

#include <sys/syscall.h>

#include "../src/timing.h"
#include "turns.h"

enum { KEPT_BYTES = 4 << 20, KEPT_CALLS = 16 };

static bool refuse(const char *text) {
    PyObject *errors = PyImport_ImportModule("topocomm.errors");
    PyObject *kind = errors ? PyObject_GetAttrString(errors, "ArgumentError") : NULL;
    if (kind) PyErr_SetString(kind, text);
    Py_XDECREF(errors), Py_XDECREF(kind);
    return false;
}

bool is_usable(const PyDispatcher *self) {
    if (!self->core) return refuse("The communicator is closed. Create a new one.");
    /* On the host, the ranks of one process are all copied with it. */
    if (self->generation != process_generation && (!self->lock || self->core->gpus))
        return refuse("This communicator belongs to the parent process. A forked child must not use it.");
    return true;
}

static bool wait_for_lock(PyThread_type_lock lock) {
    for (PyLockStatus status = PyThread_acquire_lock(lock, NOWAIT_LOCK); status != PY_LOCK_ACQUIRED;) {
        if (PyErr_CheckSignals()) return false;
        Py_BEGIN_ALLOW_THREADS
        status = PyThread_acquire_lock_timed(lock, 50000, 1);
        Py_END_ALLOW_THREADS
    }
    return true;
}

bool take_turn_even_if_failed(PyDispatcher *self) {
    const unsigned long thread = pthread_self();
    if (!is_usable(self)) return false;
    /* A forked child has none of the threads that had the turn or were waiting for it. */
    if (self->generation != process_generation && !(self->depth && self->owner == thread)) {
        PyThread_type_lock lock = PyThread_allocate_lock();
        if (!lock) return PyErr_NoMemory();
        self->lock = lock, self->generation = process_generation, self->depth = self->is_in_core = 0;
    }
    const bool has_turn = self->depth && self->owner == thread;
    /* A thread that has the turn and is in the core is running a signal handler or a finaliser. */
    if (has_turn ? self->is_in_core : self->depth && !self->lock)
        return refuse(
            "Another thread is in a call on this communicator. Ranks match calls by their order, so use it from "
            "one thread at a time, or give each thread its own with split().");
    if (!has_turn && self->lock && !wait_for_lock(self->lock)) return false;
    self->owner = thread, self->depth++;
    if (self->core) return true;
    end_turn(self);
    return is_usable(self);
}

void end_turn(PyDispatcher *self) {
    if (!--self->depth && self->lock) PyThread_release_lock(self->lock);
}

/* Python writes the message. */
static bool raise_error(PyDispatcher *self, uint64_t ticket) {
    if (!PyErr_Occurred()) Py_XDECREF(PyObject_CallMethod(self->group, "raise_error", "K", (unsigned long long)ticket));
    return false;
}

bool take_turn(PyDispatcher *self) {
    if (!take_turn_even_if_failed(self)) return false;
    if (!has_failed(self->core->config->state)) return true;
    raise_error(self, 0);
    end_turn(self);
    return false;
}

static void drop_gil(Caller *caller) {
    PythonThread *thread = (PythonThread *)caller;
    if (!thread->without_gil) thread->without_gil = PyEval_SaveThread();
}

void take_gil(PythonThread *thread) {
    if (thread->without_gil) PyEval_RestoreThread(thread->without_gil);
    thread->without_gil = NULL;
}

/* Only signal handlers and the warning need the GIL. The core has looked at the deadline and the peers already. */
static bool poll_python(Caller *caller, Dispatcher *core) {
    PyDispatcher *self = core->owner;
    const int64_t since = core->waiting_since;
    const double waited = (nanoseconds() - since) * 1e-9;
    const bool warns = since && waited > core->config->state->warning_seconds && self->warned_call != core->calls;
    if (!warns && syscall(SYS_gettid) != getpid()) return true;
    take_gil((PythonThread *)caller);
    if (warns) {
        char name[NAME_BYTES];
        self->warned_call = core->calls;
        Py_XDECREF(
            PyObject_CallMethod(self->group, "warn_of_wait", "sKd", name_call(core, name), (unsigned long long)core->awaited, waited));
    }
    const bool goes_on = !PyErr_Occurred() && !PyErr_CheckSignals();
    drop_gil(caller);
    return goes_on;
}

PythonThread python_thread(void) { return (PythonThread){{drop_gil, poll_python}, NULL}; }

uint64_t release_arrays(PyDispatcher *self, uint64_t finished) {
    while (self->oldest_kept && self->oldest_kept->ticket <= finished) {
        HeldArrays kept = *self->oldest_kept;
        PyMem_Free(self->oldest_kept);
        self->oldest_kept = kept.next;
        Py_DECREF(kept.arrays);
    }
    return finished;
}

bool run_dispatch(PyDispatcher *self, Call *call, PyObject *arrays) {
    /* Asking a GPU what has finished costs as much as a launch, so small arrays are let go in batches. */
    if (self->kept_bytes > KEPT_BYTES) release_arrays(self, finished_ticket(self->core)), self->kept_bytes = 0;
    HeldArrays *kept = arrays ? PyMem_Malloc(sizeof(HeldArrays)) : NULL;
    if (arrays && !kept) return PyErr_NoMemory();
    PythonThread thread = python_thread();
    call->ticket = 0;
    self->is_in_core = true;
    const Outcome outcome = dispatch(self->core, call, &thread.caller);
    take_gil(&thread);
    self->is_in_core = false;
    if (kept) {
        *kept = (HeldArrays){NULL, call->ticket, Py_NewRef(arrays)};
        *(self->oldest_kept ? &self->newest_kept->next : &self->oldest_kept) = kept;
        self->newest_kept = kept;
        for (int i = 0; i < 2 * self->core->config->local_count; i++) self->kept_bytes += call->arrays[i].count * call->prepared->itemsize;
        self->kept_bytes += KEPT_BYTES / KEPT_CALLS;
    }
    return outcome == DONE || raise_error(self, call->ticket ? call->ticket : UINT64_MAX);
}

bool run_exchange(PyDispatcher *self, Call *call, const void *own, int64_t bytes, void *every) {
    PythonThread thread = python_thread();
    call->ticket = UINT64_MAX, call->places[INPUT] = call->places[OUTPUT] = -1;
    self->is_in_core = true;
    const Outcome outcome = exchange(self->core, call, own, bytes, every, &thread.caller);
    take_gil(&thread);
    self->is_in_core = false;
    return outcome == DONE || raise_error(self, call->ticket);
}

/* The hooks run in the caller's thread, where an exception is left for the caller, or in the queue's, where it ends with
 * the thread's state. Either way Python has recorded the failure. */
static bool finish_hook(PyGILState_STATE gil, PyObject *result) {
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return result;
}

static bool gather_in_python(Dispatcher *core, const void *own, int64_t bytes, void *every) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    char name[NAME_BYTES];
    PyObject *group = ((PyDispatcher *)core->owner)->group;
    PyObject *result = PyObject_CallMethod(group, "gather_across_machines", "sy#", name_call(core, name), own, (Py_ssize_t)bytes);
    if (result && PyBytes_Size(result) == bytes * core->config->size) memcpy(every, PyBytes_AS_STRING(result), PyBytes_GET_SIZE(result));
    return finish_hook(gil, result);
}

static PyObject *region_of(const Array *array) {
    PyObject *axes = PyTuple_New(2 * array->axes);
    for (int i = 0; axes && i < 2 * array->axes; i++)
        PyTuple_SET_ITEM(axes, i, PyLong_FromLongLong(i % 2 ? array->axis[i / 2].stride : array->axis[i / 2].extent));
    return Py_BuildValue("KLNi", (unsigned long long)(uintptr_t)array->address, array->count, axes, 0);
}

static bool enqueue_in_python(Dispatcher *core, const Call *call, void *const *streams) {
    const GroupConfig *config = core->config;
    const PyGILState_STATE gil = PyGILState_Ensure();
    char name[NAME_BYTES];
    PyObject *regions = PyTuple_New(2 * config->local_count), *counts = PyTuple_New(call->segment_count);
    PyObject *handles = PyTuple_New(config->gpu_count);
    for (int i = 0; regions && i < 2 * config->local_count; i++) PyTuple_SET_ITEM(regions, i, region_of(&call->arrays[i]));
    for (int i = 0; counts && i < call->segment_count; i++)
        PyTuple_SET_ITEM(counts, i, PyLong_FromLongLong(call->rows[i] * call->row_length));
    for (int i = 0; handles && i < config->gpu_count; i++) PyTuple_SET_ITEM(handles, i, PyLong_FromVoidPtr(streams[i]));
    return finish_hook(gil, PyObject_CallMethod(((PyDispatcher *)core->owner)->group, "run_callback", "sONNN", name_call(core, name),
                                                call->prepared->callback, regions, counts, handles));
}

static bool open_block_in_python(Dispatcher *core, int rank, int block) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *address = PyObject_CallMethod(((PyDispatcher *)core->owner)->group, "open_block", "ii", rank, block);
    if (address) core->peer_blocks[rank][block] = PyLong_AsVoidPtr(address);
    return finish_hook(gil, address);
}

const Hooks python_hooks = {gather_in_python, enqueue_in_python, open_block_in_python};
