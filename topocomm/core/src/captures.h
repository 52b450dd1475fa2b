/* What a captured call adds to its graph, besides its own work.
 *
 * The calls of one graph follow each other by edges. The graph also holds a reference, so that its buffers outlive it.
 *
 * To order replays with all other calls, a graph gets two event nodes, however many calls it has. The first call follows a
 * wait for the queue's event, and a record of that event follows the last call. Neither is on the user's stream, where
 * it would delay the next kernel. Every function needs the GPU's context to be current, and returns a CUDA error or 0. */
#pragma once

#include "copy_streams.h"

enum { OPEN_CAPTURES = 8 };

typedef struct {
    unsigned long long id; /* One more than CUDA's. */
    void *graph;
    void *end; /* An event after the latest call. */
    void *record_node;
    bool is_counted;
    void **last_nodes; /* The ends of the latest call. */
    size_t last_count;
    CopyStreams copies; /* A stream that has joined a capture serves nothing else until that ends. */
} Capture;

typedef struct {
    Capture open[OPEN_CAPTURES];
    unsigned next;
} Captures;

/* Around the work of a call. Without `serial`, the graph gets no event nodes. Without `state`, the call needs no buffers. */
int begin_captured(Captures *captures, void *stream, void *serial, State *state, Capture **capture);
int end_captured(Capture *capture, void *stream, void *serial);
void close_captures(Captures *captures);
