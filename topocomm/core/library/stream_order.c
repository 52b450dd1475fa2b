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
static int in_context(Rank *rank, int (*step)(Rank *, StreamOrder *, Fence *)) {
    StreamOrder *order = &rank->order;
    void *before = NULL, *own = NULL;
    int error = driver.get_context(&before) ?: primary_context(rank->identity.device, &own);
    if (!error && before != own) error = driver.set_context(own);
    if (!error) error = step(rank, order, &order->fences[order->is_captured]);
    if (before != own) driver.set_context(before);
    return error ? remember_error(NCCL_CUDA_ERROR, "CUDA does not accept the call's stream.") : 0;
}

int add_stream(Rank *rank, void *stream, bool is_served, bool is_captured, unsigned long long capture) {
    StreamOrder *order = &rank->order;
    if (!order->is_needed) return 0;
    if (order->stream_count && (order->is_captured != is_captured || order->capture != capture))
        return remember_error(NCCL_INVALID_USAGE, "A group's streams must all be captured in one graph, or none at all.");
    Fence *fence = &order->fences[is_captured];
    if (fence->capture != capture) *fence = (Fence){fence->event, capture};
    order->is_captured = is_captured, order->capture = capture;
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

static int follow_nccl_and_group(Rank *rank, StreamOrder *order, Fence *fence) {
    (void)rank;
    for (void **each = order->streams; each < order->streams + order->stream_count; each++)
        if (*each != order->own_stream) TRY(record(&order->marker, *each) ?: driver.wait(order->own_stream, order->marker, 0));
    return fence->is_nccl_last ? driver.wait(order->own_stream, fence->event, 0) : 0;
}

int before_own_call(Rank *rank, void *stream) {
    StreamOrder *order = &rank->order;
    Fence *fence = &order->fences[order->is_captured];
    order->own_stream = stream;
    const int error = fence->is_nccl_last || order->stream_count > 1 ? in_context(rank, follow_nccl_and_group) : 0;
    fence->is_nccl_last = false, fence->is_ours_last = true;
    return error;
}

static int follow_ours(Rank *rank, StreamOrder *order, Fence *fence) {
    GpuQueue *queue = rank->dispatcher.gpus;
    fence->is_ours_last = false;
    if (order->is_captured) return order_after_captured(&queue->captures, order->capture, order->nccl_stream);
    return queue->serial ? driver.wait(order->nccl_stream, queue->serial, 0) : order_after_ticket(queue, UINT64_MAX, order->nccl_stream);
}

int before_nccl_launch(Rank *rank) {
    const StreamOrder *order = &rank->order;
    return order->has_nccl && order->fences[order->is_captured].is_ours_last ? in_context(rank, follow_ours) : 0;
}

static int hold_streams(Rank *rank, StreamOrder *order, Fence *fence) {
    void **event = order->has_nccl ? &fence->event : &order->marker, *last = order->has_nccl ? order->nccl_stream : order->own_stream;
    (void)rank;
    TRY(record(event, last));
    fence->is_nccl_last = order->has_nccl;
    for (void **each = order->streams; order->has_own && each < order->streams + order->stream_count; each++)
        if (*each != last) TRY(driver.wait(*each, *event, 0));
    return 0;
}

int end_launch(Rank *rank) {
    StreamOrder *order = &rank->order;
    const int error = order->has_nccl || order->stream_count > 1 ? in_context(rank, hold_streams) : 0;
    order->stream_count = 0, order->has_nccl = order->has_own = false;
    return error;
}

void close_stream_order(StreamOrder *order) {
    void *events[] = {order->fences[0].event, order->fences[1].event, order->marker};
    for (int i = 0; i < 3; i++)
        if (events[i]) driver.destroy_event(events[i]);
    free(order->streams);
    *order = (StreamOrder){0};
}
