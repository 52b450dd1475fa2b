#include "team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <structmember.h>
#include <sys/syscall.h>

#include "patience.h"
#include "repeat.h"
#include "rounding.h"

enum { SPINS = 200, YIELD_NANOSECONDS = 1000000, CROWDED_YIELD_NANOSECONDS = 200000, WATCH_NANOSECONDS = 50000000 };
/* Stands for an array that a call does not have, which keeps nobody from addressing the other. */
static const int64_t NO_ARRAY = INT64_MAX;

static int forks;
static void count_fork(void) { forks++; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

static Notice *notice_of(const Team *team, int member) {
    return (Notice *)(team->members + (2 * member + (team->calls & 1)) * team->half);
}

/* A futex is 32 bits: these are the ones that change with every post. */
static void futex(Notice *notice, int operation, uint32_t value, const struct timespec *timeout) {
    uint32_t *low = (uint32_t *)&notice->progress + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__);
    syscall(SYS_futex, low, operation, value, timeout);
}

static void drop_gil(Team *team) {
    if (!team->without_gil) team->without_gil = PyEval_SaveThread();
}

static void take_gil(Team *team) {
    if (team->without_gil) PyEval_RestoreThread(team->without_gil);
    team->without_gil = NULL;
}

static void post(Team *team, int rounds) {
    Notice *own = notice_of(team, team->member);
    /* Both in one total order with a sleeper's two steps, so that either it sees this or this sees it. */
    atomic_store(&own->progress, PROGRESS(team->calls, rounds));
    if (atomic_load(&own->sleepers)) futex(own, FUTEX_WAKE, INT_MAX, NULL);
}

static bool has_reached(Notice *notice, uint64_t progress) {
    return HAS_REACHED(atomic_load_explicit(&notice->progress, memory_order_acquire), progress);
}

/* Python runs signal handlers, looks for dead ranks and keeps the deadline. It ends the wait by raising. */
static int watch(Team *team, int member, int64_t waited) {
    take_gil(team);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(team->watch, "id", member, waited * 1e-9);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int await_slowly(Team *team, int member, uint64_t progress) {
    Notice *notice = notice_of(team, member);
    drop_gil(team);
    const int64_t started = nanoseconds();
    while (nanoseconds() - started < (team->crowded ? CROWDED_YIELD_NANOSECONDS : YIELD_NANOSECONDS)) {
        sched_yield();
        if (has_reached(notice, progress)) return 0;
    }
    for (int64_t watched = started;;) {
        drop_gil(team);
        atomic_fetch_add(&notice->sleepers, 1);
        const uint64_t seen = atomic_load(&notice->progress);
        if (!HAS_REACHED(seen, progress)) futex(notice, FUTEX_WAIT, seen, &(struct timespec){0, WATCH_NANOSECONDS});
        atomic_fetch_sub(&notice->sleepers, 1);
        if (has_reached(notice, progress)) return 0;
        if (nanoseconds() - watched < WATCH_NANOSECONDS) continue;
        watched = nanoseconds();
        if (watch(team, member, watched - started) < 0) return -1;
    }
}

static int await(Team *team, int member, int rounds) {
    const uint64_t progress = PROGRESS(team->calls, rounds);
    for (int spins = team->crowded ? SPINS : 0; !has_reached(notice_of(team, member), progress); spins++) {
        if (spins == SPINS) return await_slowly(team, member, progress);
        relax();
    }
    return 0;
}

static int await_all(Team *team, int rounds) {
    for (int member = 0; member < team->size; member++)
        if (member != team->member && await(team, member, rounds) < 0) return -1;
    return 0;
}

static void announce(Team *team, const Call *call, const int64_t *places, int rounds) {
    Notice *own = notice_of(team, team->member);
    if (team->described[team->calls & 1] != call->signature) {
        team->described[team->calls & 1] = call->signature;
        snprintf(own->description, DESCRIPTION_BYTES, "%.*s", (int)call->description_bytes, call->description);
    }
    own->signature = call->signature;
    own->places[0] = places[0];
    own->places[1] = places[1];
    post(team, rounds);
}

static int run_rounds(Team *team, const Run *run, int round) {
    const Table *table = run->lane->table;
    for (; round < table->end_round; round++) {
        for (const Wait *wait = WAITS_OF(table); wait < WAITS_OF(table) + table->wait_count; wait++)
            if (round >= wait->first && round < wait->end && await(team, wait->other, round + 1 - wait->lag) < 0)
                return -1;
        run_round(run, round, 0);
        if (round < table->last_post) post(team, round + 1);
    }
    return 0;
}

/* Each member takes a part of every chunk through the whole program, on the arrays of all. */
static int run_in_place(Team *team, const Call *call) {
    Array arrays[2 * MAX_SOURCES];
    for (int i = 0; i < 2 * team->size; i++) {
        const int64_t place = notice_of(team, i % team->size)->places[i / team->size];
        arrays[i].address = place == NO_ARRAY ? NULL : team->heap + place;
        arrays[i].axes = 0;
    }
    run_part_of_tiles(&call->tiles, arrays, team->tile_scratch, team->member, team->size);
    post(team, 1);
    return await_all(team, 1);
}

enum { DONE, RAISED = -1, DISAGREED = -2 };

static int run_call(Team *team, const Call *call, const Array *arrays, const int64_t *places) {
    const Table *table = call->lane.table;
    const bool early = table && places[0] < 0 && (call->starts_early || !arrays[1].address);
    if (call->is_long) drop_gil(team);
    unsigned char *swaps = &team->swaps[team->calls & 1][call->size_class];
    const Run run = {&call->lane, arrays, team->calls, *swaps, team->store_costs};
    if (early) run_round(&run, 0, 0);
    announce(team, call, places, early);
    if (await_all(team, 0) < 0) return RAISED;
    bool in_place = table && places[0] >= 0;
    for (int member = 0; member < team->size; member++) {
        if (member == team->member) continue;
        if (notice_of(team, member)->signature != call->signature) return DISAGREED;
        in_place &= notice_of(team, member)->places[0] >= 0;
    }
    if (!table) return DONE;
    if (in_place) return run_in_place(team, call);
    *swaps += (table->pieces - 1) / table->ring + 1;
    return run_rounds(team, &run, early ? 1 : table->first_round);
}

bool is_ready(const Team *team) {
    return !team->busy && team->forks == forks && !atomic_load_explicit(team->failure, memory_order_relaxed);
}

bool find_in_heap(const Team *team, const Array *arrays, int64_t *places) {
    places[0] = places[1] = -1;
    for (int i = 0; i < 2; i++)
        if (arrays[i].address && (arrays[i].axes || (uint64_t)(arrays[i].address - team->heap) >= (uint64_t)team->heap_bytes))
            return false;
    for (int i = 0; i < 2; i++) places[i] = arrays[i].address ? arrays[i].address - team->heap : NO_ARRAY;
    return true;
}

/* Python raises the error, as it has the words. */
static int explain(Team *team, const char *problem) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallFunction(team->explain, "s", problem));
    if (type) PyErr_Restore(type, value, traceback);
    return -1;
}

int take_part(Team *team, const Call *call, const Array *arrays, const int64_t *places) {
    if (!is_ready(team)) return explain(team, team->forks != forks ? "forked" : team->busy ? "busy" : "failed");
    team->busy = true;
    team->calls++;
    const uint64_t callers = use_default_rounding();
    const int outcome = run_call(team, call, arrays, places);
    restore_rounding(callers);
    if (outcome != RAISED) notice_of(team, team->member)->finished_call = team->calls;
    take_gil(team);
    if (outcome != DONE) explain(team, outcome == RAISED ? "left" : "disagreed");
    team->busy = false;
    return outcome == DONE ? 0 : -1;
}

static PyObject *team_run(PyObject *self, PyObject *arguments) {
    Call *call;
    Array arrays[2];
    int64_t places[2] = {-1, -1};
    if (!PyArg_ParseTuple(arguments, "O!O&O&", &CallType, &call, read_array, &arrays[0], read_array, &arrays[1]))
        return NULL;
    if (call->tiles.loop) find_in_heap((Team *)self, arrays, places);
    return take_part((Team *)self, call, arrays, places) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *team_agree(PyObject *self, PyObject *arguments) {
    Call *call;
    int64_t places[2] = {-1, -1};
    if (!PyArg_ParseTuple(arguments, "O!|LL", &CallType, &call, &places[0], &places[1])) return NULL;
    if (call->lane.table) return PyErr_Format(PyExc_ValueError, "this call moves data");
    return take_part((Team *)self, call, NULL, places) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *team_notice(PyObject *self, PyObject *number) {
    const Team *team = (Team *)self;
    const long member = PyLong_AsLong(number);
    if (member < 0 || member >= team->size) return PyErr_Format(PyExc_IndexError, "no such member");
    Notice *notice = notice_of(team, member);
    return Py_BuildValue("NN(LL)y#", PyBool_FromLong(has_reached(notice, PROGRESS(team->calls, 0))),
                         PyBool_FromLong(notice->finished_call == team->calls), notice->places[0], notice->places[1],
                         notice->description, strnlen(notice->description, DESCRIPTION_BYTES));
}

static PyObject *team_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Team *team = (Team *)type->tp_alloc(type, 0);
    PyObject *watch, *explain;
    int crowded;
    if (!team) return NULL;
    if (!PyArg_ParseTuple(arguments, "KLiiKpOO", &team->members, &team->half, &team->size, &team->member,
                          &team->failure, &crowded, &watch, &explain)) {
        Py_DECREF(team);
        return NULL;
    }
    team->crowded = crowded;
    team->watch = Py_NewRef(watch);
    team->explain = Py_NewRef(explain);
    team->forks = forks;
    return (PyObject *)team;
}

static int team_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Team *)self)->watch);
    Py_VISIT(((Team *)self)->explain);
    return 0;
}

static int team_clear(PyObject *self) {
    Py_CLEAR(((Team *)self)->watch);
    Py_CLEAR(((Team *)self)->explain);
    return 0;
}

static void team_free(PyObject *self) {
    PyObject_GC_UnTrack(self);
    team_clear(self);
    forget_calls((Team *)self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"run", team_run, METH_VARARGS, NULL},
    {"agree", team_agree, METH_VARARGS, NULL},
    {"notice", team_notice, METH_O, NULL},
    {"remember", (PyCFunction)(void *)remember_call, METH_FASTCALL, NULL},
    {"repeat", (PyCFunction)(void *)repeat_call, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"calls", T_ULONGLONG, offsetof(Team, calls), READONLY, NULL},
    {"busy", T_BOOL, offsetof(Team, busy), READONLY, NULL},
    {"queued", T_PYSSIZET, offsetof(Team, queued), 0, NULL},
    {"failure", T_ULONGLONG, offsetof(Team, failure), 0, NULL},
    {"heap", T_ULONGLONG, offsetof(Team, heap), 0, NULL},
    {"heap_bytes", T_LONGLONG, offsetof(Team, heap_bytes), 0, NULL},
    {"tile_scratch", T_ULONGLONG, offsetof(Team, tile_scratch), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject TeamType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "topocomm.runtime._native.Team",
    .tp_basicsize = sizeof(Team),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = team_new,
    .tp_dealloc = team_free,
    .tp_traverse = team_traverse,
    .tp_clear = team_clear,
    .tp_methods = methods,
    .tp_members = members,
};
