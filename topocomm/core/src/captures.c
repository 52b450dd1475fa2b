#include "captures.h"

#include <stdlib.h>
#include <string.h>

static void count_down(void *count) { __atomic_sub_fetch((int *)count, 1, __ATOMIC_SEQ_CST); }

static int count_graph(State *state, void *graph) {
    int *none = NULL, *made = state->live_graphs ? NULL : calloc(1, sizeof(int));
    /* The groups of one communicator may be captured in different threads. */
    if (made && !__atomic_compare_exchange_n(&state->live_graphs, &none, made, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) free(made);
    if (!state->live_graphs) return CU_OUT_OF_MEMORY;
    void *object;
    TRY(driver.create_user_object(&object, state->live_graphs, count_down, 1, CU_NO_DESTRUCTOR_SYNC));
    __atomic_add_fetch(state->live_graphs, 1, __ATOMIC_SEQ_CST);
    return driver.retain_user_object(graph, object, 1, CU_USER_OBJECT_MOVE);
}

int begin_captured(Captures *captures, void *stream, void *serial, State *state, Capture **found) {
    unsigned long long id = 0;
    void *graph, *wait_node;
    int status;
    TRY(driver.capture_info(stream, &status, &id, &graph, NULL, NULL));
    Capture *capture = captures->open;
    while (capture < captures->open + OPEN_CAPTURES && capture->id != id + 1) capture++;
    const bool is_new = capture == captures->open + OPEN_CAPTURES;
    if (is_new) {
        capture = &captures->open[captures->next++ % OPEN_CAPTURES];
        capture->id = id + 1, capture->graph = graph, capture->last_count = 0, capture->is_counted = false;
    }
    *found = capture;
    if (state && !capture->is_counted) TRY(count_graph(state, graph));
    capture->is_counted |= state != NULL;
    /* Even on the same stream. Its handle may be a new stream's, and asking for its id would end the capture. */
    if (!is_new) return driver.wait(stream, capture->end, 0);

    if (!capture->end) TRY(driver.create_event(&capture->end, CU_EVENT_DISABLE_TIMING));
    if (!serial) return 0;
    TRY(driver.add_wait_node(&wait_node, graph, NULL, 0, serial));
    TRY(driver.add_record_node(&capture->record_node, graph, &wait_node, 1, serial));
    return driver.update_dependencies(stream, &wait_node, 1, CU_ADD_DEPENDENCIES);
}

/* Puts the record behind this call too. No edge is ever removed, as CUDA refuses that in a graph that allocates. */
static int delay_record(Capture *capture, void *stream) {
    void *const *nodes;
    size_t count;
    int status;
    TRY(driver.capture_info(stream, &status, NULL, NULL, &nodes, &count));
    /* The array is the driver's, and lasts only until its next call. */
    void **copy = malloc(count * sizeof *nodes), **earlier = capture->last_nodes;
    if (!copy) return CU_OUT_OF_MEMORY;
    memcpy(copy, nodes, count * sizeof *nodes);
    int error = 0;
    for (size_t i = 0; !error && i < count; i++) {
        bool has_edge = false;
        for (size_t j = 0; j < capture->last_count; j++) has_edge |= earlier[j] == copy[i];
        if (!has_edge) error = driver.add_edges(capture->graph, &copy[i], &capture->record_node, 1);
    }
    free(earlier);
    capture->last_nodes = copy, capture->last_count = count;
    return error;
}

int end_captured(Capture *capture, void *stream, void *serial) {
    if (serial) TRY(delay_record(capture, stream));
    return driver.record(capture->end, stream, 0);
}

void close_captures(Captures *captures) {
    for (Capture *capture = captures->open; capture < captures->open + OPEN_CAPTURES; capture++) {
        close_copy_streams(&capture->copies);
        if (capture->end) driver.destroy_event(capture->end);
        free(capture->last_nodes);
    }
}
