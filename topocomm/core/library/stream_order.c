#include "stream_order.h"

#include <stdlib.h>

#include "../src/gpu_queue.h"
#include "../src/orders.h"
#include "messages.h"
#include "rank.h"

static int record(void **event, void *stream) {
    if (!*event) TRY(driver.create_event(event, CU_EVENT_DISABLE_TIMING));
    return driver.record(*event, stream, 0);
}

/* The calling thread may have another GPU's context, or none. */
static int in_context(Rank *rank, int (*step)(Rank *, StreamOrder *)) {
    void *before = NULL, *own = NULL;
    int error = driver.get_context(&before) ?: primary_context(rank->identity.device, &own);
    if (!error && before != own) error = driver.set_context(own);
    if (!error) error = step(rank, &rank->order);
    if (before != own) driver.set_context(before);
    return error ? remember_error(NCCL_CUDA_ERROR, "CUDA does not accept the call's stream.") : 0;
}

static void *serial_of(const Rank *rank) { return rank->dispatcher.gpus ? rank->dispatcher.gpus->serial : NULL; }

static bool is_ready_for_graphs(const Rank *rank) {
    return rank->dispatcher.gpus && (serial_of(rank) || !rank->dispatcher.config->orders_replays);
}

/* The queue has only events, so a communicator whose calls are all NCCL's still takes none of the GPU's memory. */
static int get_ready_for_graphs(Rank *rank, StreamOrder *order) {
    GpuQueue **queue = &rank->dispatcher.gpus;
    void *stream;
    if (!*queue) TRY((*queue = calloc(1, sizeof **queue)) ? open_gpu_queue(*queue) : CU_OUT_OF_MEMORY);
    if (is_ready_for_graphs(rank)) return 0;
    TRY(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING));
    const int error = (order->is_nccl_last ? driver.wait(stream, order->after_nccl, 0) : 0) ?: start_ordering_replays(*queue, stream);
    driver.destroy_stream(stream);
    order->is_nccl_last = false;
    return error;
}

int add_stream(Rank *rank, void *stream, bool is_served, bool is_captured, unsigned long long capture_id) {
    StreamOrder *order = &rank->order;
    if (!order->is_needed) return 0;
    if (order->stream_count && (order->is_captured != is_captured || order->capture_id != capture_id))
        return remember_error(NCCL_INVALID_USAGE, "A group's streams must all be captured in one graph, or none at all.");
    if (is_captured && !is_ready_for_graphs(rank)) TRY(in_context(rank, get_ready_for_graphs));
    order->is_captured = is_captured, order->capture_id = capture_id;
    if (is_served) order->has_own = true;
    if (!is_served) order->has_nccl = true, order->nccl_stream = stream;
    for (int i = 0; i < order->stream_count; i++)
        if (order->streams[i] == stream) return 0;
    if (order->stream_count == order->stream_capacity) {
        void **grown = realloc(order->streams, (2 * order->stream_capacity + 1) * sizeof stream);
        if (!grown) return remember_error(NCCL_SYSTEM_ERROR, "There is no memory for the group.");
        order->streams = grown, order->stream_capacity = 2 * order->stream_capacity + 1;
    }
    order->streams[order->stream_count++] = stream;
    return 0;
}

static int follow_nccl_and_group(Rank *rank, StreamOrder *order) {
    (void)rank;
    for (void **each = order->streams; each < order->streams + order->stream_count; each++)
        if (*each != order->own_stream) TRY(record(&order->marker, *each) ?: driver.wait(order->own_stream, order->marker, 0));
    return order->is_nccl_last && !order->is_captured ? driver.wait(order->own_stream, order->after_nccl, 0) : 0;
}

int before_own_call(Rank *rank, void *stream) {
    StreamOrder *order = &rank->order;
    order->own_stream = stream;
    const int error = order->is_nccl_last || order->stream_count > 1 ? in_context(rank, follow_nccl_and_group) : 0;
    if (!order->is_captured) order->is_nccl_last = false, order->is_ours_last = true;
    return error;
}

static int follow_ours(Rank *rank, StreamOrder *order) {
    GpuQueue *queue = rank->dispatcher.gpus;
    if (order->is_captured) return begin_captured(&queue->captures, order->nccl_stream, queue->serial, NULL, &order->capture);
    order->is_ours_last = false;
    return queue->serial ? driver.wait(order->nccl_stream, queue->serial, 0) : order_after_ticket(queue, UINT64_MAX, order->nccl_stream);
}

/* A group asks for each of its calls. */
int before_nccl_launch(Rank *rank) {
    const StreamOrder *order = &rank->order;
    const bool is_due = order->is_captured ? !order->capture : order->is_ours_last || serial_of(rank);
    return order->has_nccl && is_due ? in_context(rank, follow_ours) : 0;
}

static int hold_streams(Rank *rank, StreamOrder *order) {
    void *serial = serial_of(rank), **event = &order->marker, *last = order->has_nccl ? order->nccl_stream : order->own_stream;
    if (order->capture) TRY(end_captured(order->capture, last, serial));
    if (order->has_nccl && !order->is_captured) event = serial ? &serial : &order->after_nccl, order->is_nccl_last = !serial;
    TRY(record(event, last));
    for (void **each = order->streams; order->has_own && each < order->streams + order->stream_count; each++)
        if (*each != last) TRY(driver.wait(*each, *event, 0));
    return 0;
}

int end_launch(Rank *rank) {
    StreamOrder *order = &rank->order;
    const int error = order->has_nccl || order->stream_count > 1 ? in_context(rank, hold_streams) : 0;
    order->stream_count = 0, order->has_nccl = order->has_own = false, order->capture = NULL;
    return error;
}

void close_stream_order(Rank *rank) {
    StreamOrder *order = &rank->order;
    /* The dispatcher closes only the queues of GPUs that it has used. */
    if (rank->dispatcher.gpus && !rank->dispatcher.config->gpu_count) close_gpu_queue(rank->dispatcher.gpus);
    if (order->after_nccl) driver.destroy_event(order->after_nccl);
    if (order->marker) driver.destroy_event(order->marker);
    free(order->streams);
    *order = (StreamOrder){0};
}
