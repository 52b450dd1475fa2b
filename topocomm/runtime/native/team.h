/* `Team`: one process's end of a group of ranks that meet in shared memory. _native.pyi describes it.
 *
 * Each member has two halves, for even and odd calls: a `Notice`, then its scratch. No member finishes a call before all
 * have announced it, so whoever starts call n knows that all are done with call n - 2, and with that half. */
#ifndef TOPOCOMM_TEAM_H
#define TOPOCOMM_TEAM_H

#include <stdatomic.h>

#include "call.h"

enum { TINY_BYTES = 32, DESCRIPTION_BYTES = 832, NOTICE_BYTES = 1024 };

typedef struct {
    /* One cache line carries all that a tiny call needs. */
    atomic_ullong progress;
    uint64_t signature;
    int64_t places[2]; /* Of the input and the output, if peers can address them; otherwise negative. */
    char tiny[TINY_BYTES];
    /* The rest is read by others only when something takes long or goes wrong. */
    _Alignas(128) atomic_uint sleepers;
    uint64_t finished_call;
    _Alignas(64) char description[DESCRIPTION_BYTES];
} Notice;
_Static_assert(sizeof(Notice) == NOTICE_BYTES, "runtime/host/team.py lays the members out by this");

typedef struct Remembered Remembered;

typedef struct {
    PyObject_HEAD
    char *members;
    int64_t half;
    int size, member;
    atomic_uint *failure;
    bool crowded; /* More ranks than cores: spinning would only keep the awaited one from running. */
    PyObject *watch, *explain;
    char *heap;
    int64_t heap_bytes;
    char *tile_scratch;
    uint64_t calls, described[2];
    StoreCosts store_costs[2];
    /* For each half and size, as a short call in between disturbs few of a long one's cache lines. */
    unsigned char swaps[2][SIZE_CLASSES];
    int forks;
    bool busy;
    Py_ssize_t queued;
    PyThreadState *without_gil;
    Remembered *remembered;
} Team;

extern PyTypeObject TeamType;

/* Takes part in one call. Returns 0, or -1 with an exception set. */
int take_part(Team *team, const Call *call, const Array *arrays, const int64_t *places);
bool is_ready(const Team *team);
/* Where peers find these arrays, if they are dense and in the heap. */
bool find_in_heap(const Team *team, const Array *arrays, int64_t *places);

#endif
