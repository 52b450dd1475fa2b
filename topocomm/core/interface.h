/* The core's C interface for one rank on the host, which the PyTorch back end is written against.
 *
 * `_native.INTERFACE` is the address of its table. Python makes the dispatchers, and prepares each kind of call once. */
#pragma once

#include <stdbool.h>

#include "dispatch.h"

typedef struct {
    const Prepared *prepared;
    char *arrays[2]; /* The input and the output. One that the rank does not need is null. */
    long long counts[2];
    /* For an array whose parts lie apart, as those of a list do: where each rank's starts, in elements. Otherwise null. */
    const long long *starts[2];
    const long long *rows; /* The elements of each segment. */
    int segment_count, has_counts;
    unsigned long long tag; /* The ranks compare it too. */
    double timeout;
    /* Runs once if a wait is long. It is null in a thread that the application does not wait in. */
    void (*warn)(void *listener, const char *call, unsigned long long awaited, double seconds);
    void *listener;
} HostCall;

/* One rank's view of the memory through which the ranks send to each other. See src/mailbox.h. */
typedef struct {
    char *memory;
    int rank, size;
} Mailboxes;

/* A send or a receive. The rest of it starts as zeros. */
typedef struct {
    int peer;
    char *data;
    long long bytes;
    long long length, done; /* Of the message, which may be shorter than the receiver's buffer. */
    unsigned long long end; /* Of a send that is to be pulled: the ring's position after its envelope. */
    int stage;
} Transfer;

typedef enum { STUCK, MOVED, FINISHED, TOO_LONG, BROKEN } Advance;

typedef struct {
    long long (*size_class)(const HostCall *call, int collective, int itemsize, int ranks);
    /* Both give 0, or the ticket by which Python knows the error. An exchange moves at most PAYLOAD_BYTES on one machine. */
    unsigned long long (*call)(void *dispatcher, const HostCall *call);
    unsigned long long (*exchange)(void *dispatcher, const HostCall *call, const void *own, long long bytes, void *every);
    /* Counts and traces a call that the dispatcher has not made. Any thread may call it. */
    void (*note)(void *dispatcher, const Prepared *prepared, long long bytes, long long started_nanoseconds);
    /* Around a wait of the application for another thread's call, which then need not spare the core. */
    void (*add_waiters)(void *dispatcher, int count);
    bool (*is_present)(void *dispatcher, int rank);

    Advance (*advance_send)(const Mailboxes *, Transfer *);
    Advance (*advance_receive)(const Mailboxes *, Transfer *);
    void (*post_receive)(const Mailboxes *, int sender);
    unsigned long long (*posted_receives)(const Mailboxes *, int receiver);
    bool (*has_message)(const Mailboxes *, int sender);
    void (*break_off)(const Mailboxes *, int sender, int receiver);
    bool (*is_broken)(const Mailboxes *, int sender, int receiver);
    unsigned (*listen)(const Mailboxes *);
    void (*sleep)(const Mailboxes *, unsigned heard, long long nanoseconds);
    void (*ring)(const Mailboxes *, int rank);
} CoreInterface;
