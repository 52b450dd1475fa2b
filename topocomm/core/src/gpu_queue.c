#include "gpu_queue.h"

int open_gpu_queue(GpuQueue *queue) {
    pthread_mutex_init(&queue->lock, NULL);
    for (int i = 0; i < EVENTS; i++) TRY(driver.create_event(&queue->running[i].event, CU_EVENT_DISABLE_TIMING));
    return driver.create_event(&queue->marker, CU_EVENT_DISABLE_TIMING);
}

static void destroy(void *event) {
    if (event) driver.destroy_event(event);
}

/* `serial` stays, as the user's graphs refer to it. */
void close_gpu_queue(GpuQueue *queue) {
    close_copy_streams(&queue->copies);
    close_captures(&queue->captures);
    for (int i = 0; i < EVENTS; i++) destroy(queue->running[i].event);
    destroy(queue->marker);
}

int order_streams(GpuQueue *queue, void *earlier, void *later) {
    if (earlier == later) return 0;
    TRY(driver.record(queue->marker, earlier, 0));
    return driver.wait(later, queue->marker, 0);
}

int begin_eager(GpuQueue *queue, void *stream) {
    if (queue->serial) return driver.wait(stream, queue->serial, 0);
    const unsigned long long before = queue->last_stream;
    TRY(driver.stream_id(stream, &queue->last_stream));
    return queue->last_stream == before ? 0 : order_after_ticket(queue, UINT64_MAX, stream);
}

int end_eager(GpuQueue *queue, void *stream, uint64_t ticket) {
    pthread_mutex_lock(&queue->lock);
    if (queue->count < EVENTS) queue->running[(queue->oldest + queue->count++) % EVENTS].first_ticket = ticket;
    const unsigned newest = (queue->oldest + queue->count - 1) % EVENTS;
    const int error = driver.record(queue->running[newest].event, stream, 0);
    pthread_mutex_unlock(&queue->lock);
    return error || !queue->serial ? error : driver.record(queue->serial, stream, 0);
}

int start_ordering_replays(GpuQueue *queue, void *stream) {
    void *serial;
    TRY(begin_eager(queue, stream));
    TRY(driver.create_event(&serial, CU_EVENT_DISABLE_TIMING));
    queue->serial = serial;
    return driver.record(serial, stream, 0);
}

/* A query ends any capture in global mode, even another thread's, unless this thread is in relaxed mode. */
static int query(void *event) {
    int mode = CU_CAPTURE_RELAXED;
    driver.exchange_capture_mode(&mode);
    const int status = driver.query(event);
    driver.exchange_capture_mode(&mode);
    return status;
}

int first_running(GpuQueue *queue, uint64_t *ticket) {
    int status = 0;
    pthread_mutex_lock(&queue->lock);
    /* They finish in order, and mostly all have. */
    if (queue->count > 1 && !query(queue->running[(queue->oldest + queue->count - 1) % EVENTS].event)) queue->count = 0;
    while (queue->count && !(status = query(queue->running[queue->oldest].event)))
        queue->oldest = (queue->oldest + 1) % EVENTS, queue->count--;
    *ticket = queue->count ? queue->running[queue->oldest].first_ticket : UINT64_MAX;
    pthread_mutex_unlock(&queue->lock);
    return status == CU_NOT_READY ? 0 : status;
}

int is_replaying(GpuQueue *queue, bool *answer) {
    const int status = queue->serial ? query(queue->serial) : 0;
    return (*answer = status == CU_NOT_READY) ? 0 : status;
}

int order_after_ticket(GpuQueue *queue, uint64_t ticket, void *stream) {
    void *event = NULL;
    pthread_mutex_lock(&queue->lock);
    for (unsigned i = 0; i < queue->count && queue->running[(queue->oldest + i) % EVENTS].first_ticket <= ticket; i++)
        event = queue->running[(queue->oldest + i) % EVENTS].event;
    const int error = event ? driver.wait(stream, event, 0) : 0;
    pthread_mutex_unlock(&queue->lock);
    return error;
}
