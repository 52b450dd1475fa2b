/* A work queue: a thread that runs tasks in order. It starts with the first, and never needs Python. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* The start of a larger structure, which `run` may free. */
typedef struct QueuedTask {
    struct QueuedTask *next;
    void (*run)(struct QueuedTask *);
} QueuedTask;

/* All zeros is an empty one. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    QueuedTask *first, *last;
    atomic_ullong pushed, finished;
    int generation; /* Of the process in which the thread runs, or 0 if it does not. */
    atomic_bool is_stopping;
} Queue;

/* It starts at 1, and is greater in a forked child. */
extern int process_generation;

/* The thread takes no signals, so that those keep going to the application's threads. */
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* False if the thread cannot be started. */
bool queue_push(Queue *queue, QueuedTask *task);
static inline bool queue_is_idle(const Queue *queue) { return queue->finished == queue->pushed || queue->generation != process_generation; }
/* Waits until more than `finished` tasks have finished, or for so long. */
void queue_wait(Queue *queue, uint64_t finished, int64_t nanoseconds);
/* For a task that runs until the queue `is_stopping`: sleeps until then, or for so long. */
void queue_sleep(Queue *queue, int64_t nanoseconds);
/* False if tasks are still running after so long. The queue and all that they use must then never be freed. */
bool queue_stop(Queue *queue, int64_t nanoseconds);
