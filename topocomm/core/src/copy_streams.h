/* The copy engine's streams, which are made at their first use. */
#pragma once

#include "../dispatch.h"
#include "libraries.h"

/* Each has an event after its copies of each of the rounds that may be in flight. */
typedef struct {
    void *streams[COPY_STREAMS], *ends[COPY_STREAMS][COPY_LAG];
} CopyStreams;

static inline int open_copy_stream(CopyStreams *copies, int index) {
    if (copies->streams[index]) return 0;
    for (int i = 0; i < COPY_LAG; i++) TRY(driver.create_event(&copies->ends[index][i], CU_EVENT_DISABLE_TIMING));
    return driver.create_stream(&copies->streams[index], CU_STREAM_NON_BLOCKING);
}

static inline void close_copy_streams(const CopyStreams *copies) {
    for (int index = 0; index < COPY_STREAMS; index++) {
        for (int i = 0; i < COPY_LAG; i++)
            if (copies->ends[index][i]) driver.destroy_event(copies->ends[index][i]);
        if (copies->streams[index]) driver.destroy_stream(copies->streams[index]);
    }
}
