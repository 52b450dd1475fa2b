#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "queue.h"

enum { YIELDS_BEFORE_SLEEP = 200 };

static struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t offered, finished;
    bool in_use;
    int helpers;
    int free_slots;
    atomic_int working;
    Task task;
    void *context;
} pool;

static void *help(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (pool.free_slots == 0) pthread_cond_wait(&pool.offered, &pool.lock);
        int thread = pool.free_slots--;
        pool.working++;
        pthread_mutex_unlock(&pool.lock);
        pool.task(pool.context, thread);
        pthread_mutex_lock(&pool.lock);
        if (--pool.working == 0) pthread_cond_signal(&pool.finished);
    }
    return unused;
}

/* Also runs in the child of a fork, which has none of the helpers. */
static void reset(void) {
    pool = (struct Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .offered = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static void start_helpers(int wanted) {
    for (pthread_t thread; pool.helpers < wanted && start_thread(&thread, help, NULL); pool.helpers++) pthread_detach(thread);
}

static bool offer(Task task, void *context, int helpers) {
    pthread_mutex_lock(&pool.lock);
    bool accepted = !pool.in_use;
    if (accepted) {
        if (pool.helpers < helpers) start_helpers(helpers);
        pool.in_use = true;
        pool.task = task;
        pool.context = context;
        pool.free_slots = helpers;
    }
    pthread_mutex_unlock(&pool.lock);
    for (int woken = 0; accepted && woken < helpers; woken++) pthread_cond_signal(&pool.offered);
    return accepted;
}

void run_together(Task task, void *context, int threads) {
    bool helped = threads > 1 && offer(task, context, threads - 1);
    task(context, 0);
    if (!helped) return;
    /* Each helper has at most one block left, which takes less time than sleeping would. */
    for (int yields = 0; pool.working > 0 && yields < YIELDS_BEFORE_SLEEP; yields++) sched_yield();
    pthread_mutex_lock(&pool.lock);
    pool.free_slots = 0;
    while (pool.working > 0) pthread_cond_wait(&pool.finished, &pool.lock);
    pool.in_use = false;
    pthread_mutex_unlock(&pool.lock);
}
