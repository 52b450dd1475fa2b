#include "repeat.h"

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
enum { COLLECTIVE, OP, ROOT, INPUT, OUTPUT, KEY_ARGUMENTS, CALL = KEY_ARGUMENTS };
enum { ENTRIES = 1024, PROBES = 4, KEY_OBJECTS = 7, KEY_WORDS = 24 };

/* The collective, op, root, and each array's type and dtype, all by identity; then the shapes. */
typedef struct {
    int length;
    uintptr_t words[KEY_WORDS];
} Key;

struct Remembered {
    Key key;
    Call *call;
    Py_ssize_t bytes[2];
    bool reads, writes, may_be_one;
};

static PyTypeObject *numpy_array; /* Learned from the first call that Python asks to be remembered. */

static bool make_key(PyObject *const *arguments, Key *key) {
    key->length = KEY_OBJECTS;
    for (int i = COLLECTIVE; i <= ROOT; i++) key->words[i] = (uintptr_t)arguments[i];
    for (int i = 0; i < 2; i++) {
        const NumpyArray *array = (NumpyArray *)arguments[INPUT + i];
        key->words[ROOT + 1 + 2 * i] = key->words[ROOT + 2 + 2 * i] = (uintptr_t)Py_TYPE(array);
        if (arguments[INPUT + i] == Py_None) continue;
        if (Py_TYPE(array) != numpy_array || !(array->flags & C_CONTIGUOUS) || key->length + array->axes >= KEY_WORDS)
            return false;
        key->words[ROOT + 2 + 2 * i] = (uintptr_t)array->dtype;
        key->words[key->length++] = array->axes;
        for (int axis = 0; axis < array->axes; axis++) key->words[key->length++] = array->shape[axis];
    }
    return true;
}

/* The entry with this key, or else the one to replace. */
static Remembered *find(Team *team, const Key *key, bool *found) {
    uint64_t hash = 0;
    for (int i = 0; i < key->length; i++) hash = (hash ^ key->words[i]) * 0x9e3779b97f4a7c15;
    Remembered *first = &team->remembered[(hash >> 40) % (ENTRIES - PROBES)];
    for (Remembered *entry = first; entry < first + PROBES; entry++) {
        *found = entry->key.length == key->length && !memcmp(entry->key.words, key->words, key->length * sizeof(void *));
        if (*found || !entry->call) return entry;
    }
    return first + team->calls % PROBES;
}

static void forget(Remembered *entry) {
    for (int i = 0; entry->call && i < KEY_OBJECTS; i++) Py_DECREF((PyObject *)entry->key.words[i]);
    Py_CLEAR(entry->call);
}

void forget_calls(Team *team) {
    for (int i = 0; team->remembered && i < ENTRIES; i++) forget(&team->remembered[i]);
    PyMem_Free(team->remembered);
    team->remembered = NULL;
}

/* Takes the key, the call, (reads, writes, may be one array, input's bytes, output's bytes) and NumPy's array type. */
PyObject *remember_call(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    Team *team = (Team *)self;
    int reads, writes, may_be_one;
    Py_ssize_t bytes[2];
    if (count != KEY_ARGUMENTS + 3 || !Py_IS_TYPE(arguments[CALL], &CallType) || !PyType_Check(arguments[count - 1]))
        return PyErr_Format(PyExc_TypeError, "bad arguments");
    if (!PyArg_ParseTuple(arguments[CALL + 1], "pppnn", &reads, &writes, &may_be_one, &bytes[0], &bytes[1])) return NULL;
    if (!numpy_array) numpy_array = (PyTypeObject *)Py_NewRef(arguments[count - 1]);
    if (!team->remembered && !(team->remembered = PyMem_Calloc(ENTRIES, sizeof(Remembered)))) return PyErr_NoMemory();
    Key key;
    bool found;
    if (make_key(arguments, &key)) {
        Remembered *entry = find(team, &key, &found);
        /* The key holds on to its objects, or others could take their addresses. */
        for (int i = 0; i < KEY_OBJECTS; i++) Py_INCREF((PyObject *)key.words[i]);
        forget(entry);
        *entry = (Remembered){key, (Call *)Py_NewRef(arguments[CALL]), {bytes[0], bytes[1]}, reads, writes, may_be_one};
    }
    Py_RETURN_NONE;
}

/* True if the call was made. False leaves it to Python, which also explains anything that is wrong with it. */
PyObject *repeat_call(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    Team *team = (Team *)self;
    Key key;
    bool found;
    if (count != KEY_ARGUMENTS || !team->remembered || team->queued || !is_ready(team) || !make_key(arguments, &key))
        Py_RETURN_FALSE;
    const Remembered *entry = find(team, &key, &found);
    if (!found) Py_RETURN_FALSE;

    const NumpyArray *input = (NumpyArray *)arguments[INPUT];
    const NumpyArray *output = (NumpyArray *)arguments[arguments[OUTPUT] == Py_None ? INPUT : OUTPUT];
    Array arrays[2];
    arrays[0].address = entry->reads ? input->data : NULL;
    arrays[1].address = entry->writes ? output->data : NULL;
    arrays[0].axes = arrays[1].axes = 0;
    if (entry->writes && !(output->flags & WRITEABLE)) Py_RETURN_FALSE;
    if (entry->reads && entry->writes && !(entry->may_be_one && input->data == output->data) &&
        input->data < output->data + entry->bytes[1] && output->data < input->data + entry->bytes[0])
        Py_RETURN_FALSE;

    Call *call = entry->call;
    int64_t places[2] = {-1, -1};
    if (team->heap && call->is_long && find_in_heap(team, arrays, places) && !call->tiles.loop) Py_RETURN_FALSE;
    Py_INCREF(call);
    const int outcome = take_part(team, call, arrays, places);
    Py_DECREF(call);
    return outcome < 0 ? NULL : Py_NewRef(Py_True);
}
