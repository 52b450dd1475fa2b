/* Keeps the calls of one GPU in order, whatever their streams, and knows which of them have finished.
 *
 * Calls share their scratch, so no two may overlap. Each waits for an event of the one before. Replays take their turn
 * as they are launched: see captures.h. Every function needs the GPU's context to be current, and returns a CUDA error or 0. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "captures.h"

/* When the host is further ahead than this, the newest calls share an event, so a call never has to create one. */
enum { EVENTS = 16 };

typedef struct GpuQueue {
    pthread_mutex_t lock; /* For `running`, which any thread may ask about. */
    struct {
        void *event;
        uint64_t first_ticket;
    } running[EVENTS];
    unsigned oldest, count;
    unsigned long long last_stream; /* Its id, as a destroyed stream's handle is given out again while its work still runs. */
    void *marker;
    void *serial; /* The end of the latest call or replay, once graphs take part in the order. Until then it is null. */
    Captures captures;
    CopyStreams copies;
} GpuQueue;

int open_gpu_queue(GpuQueue *queue);
void close_gpu_queue(GpuQueue *queue);

/* Makes one stream wait for all that is on another. */
int order_streams(GpuQueue *queue, void *earlier, void *later);
/* Around the work of a call that is not being captured. */
int begin_eager(GpuQueue *queue, void *stream);
int end_eager(GpuQueue *queue, void *stream, uint64_t ticket);
/* Lets graphs take part in the order, behind the calls so far. */
int start_ordering_replays(GpuQueue *queue, void *stream);

/* The first ticket that has not finished, or UINT64_MAX. It never waits, and never ends a capture in any thread. */
int first_running(GpuQueue *queue, uint64_t *ticket);
int is_replaying(GpuQueue *queue, bool *answer);
int order_after_ticket(GpuQueue *queue, uint64_t ticket, void *stream);
