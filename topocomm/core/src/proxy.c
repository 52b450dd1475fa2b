#include "proxy.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rounding.h"
#include "rounds.h"
#include "timing.h"

/* A GPU cannot wake a futex, so a long wait becomes a series of naps, each a hundredth of the wait so far. */
enum { YIELD_NANOSECONDS = 2000000, LONGEST_NAP_NANOSECONDS = 5000000 };
/* A GPU asks for work with a word laid out like a flag: the call's number above, and the job's number in the low bits. */
enum { CAPTURED = 1 << (ROUND_BITS - 1), JOB_MASK = 2 * CAPTURED - 1 };

typedef struct Proxy Proxy;

typedef struct Job {
    QueuedTask task;
    Proxy *proxy;
    unsigned number;
    Run run;
    Segment segments[];
} Job;

/* One thread. Without jobs it sleeps. */
struct Proxy {
    Queue queue;
    const ProxyConfig *config;
    const State *state;
    bool is_pinned;
    uint64_t last_request;
    StoreCosts store_costs[2];
    /* The jobs of graphs, by their numbers. Null for those that this thread has no part in. */
    pthread_mutex_t lock;
    Job **captured;
    atomic_uint captured_count;
};

static void pause_after(int64_t started) {
    const int64_t waited = nanoseconds() - started;
    if (waited < YIELD_NANOSECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){0, lesser(waited / 100, LONGEST_NAP_NANOSECONDS)}, NULL);
}

/* It has no deadline of its own: the kernels fail the communicator when theirs passes. */
static bool await(uint64_t address, uint64_t progress, const State *state) {
    const atomic_ullong *flag = (const atomic_ullong *)address;
    for (int64_t started = 0; !HAS_REACHED(atomic_load_explicit(flag, memory_order_acquire), progress); pause_after(started)) {
        if (has_failed(state)) return false;
        if (!started) started = nanoseconds();
    }
    return true;
}

static bool run_channel(const Run *run, int round, int channel, const State *state) {
    const Table *table = run->table;
    const uint64_t offset = channel * sizeof(uint64_t);
    for (const Wait *wait = WAITS_OF(table); wait < WAITS_OF(table) + table->wait_count; wait++)
        if (is_due(wait, round, run->pipeline.pieces) && !await(wait->flag + offset, PROGRESS(run->call, round + 1 - wait->lag), state))
            return false;
    run_round(run, round, channel);
    for (const Post *post = POSTS_OF(table); post < POSTS_OF(table) + table->post_count; post++)
        if (is_wanted(post, round + 1, run->pipeline.pieces))
            atomic_store_explicit((atomic_ullong *)(post->flag + offset), PROGRESS(run->call, round + 1), memory_order_release);
    return true;
}

static void run_job(const Proxy *proxy, Job *job, uint64_t call) {
    Run *run = &job->run;
    run->call = call;
    for (int round = run->table->first_round; round < ROUND(run->table->end_round, run->pipeline.pieces); round++)
        for (int channel = proxy->config->number; channel < run->prepared->channels; channel += proxy->config->threads)
            if (!run_channel(run, round, channel, proxy->state)) return;
}

static Job *find_captured(Proxy *proxy, unsigned index) {
    pthread_mutex_lock(&proxy->lock);
    Job *job = index < proxy->captured_count ? proxy->captured[index] : NULL;
    pthread_mutex_unlock(&proxy->lock);
    return job;
}

static bool has_next_task(const Proxy *proxy) { return proxy->queue.pushed > proxy->queue.finished + 1; }

/* Runs the graphs' jobs as they are asked for, until `awaited` has been run. If that is null, until a task is queued. */
static void serve(Proxy *proxy, Job *awaited) {
    int64_t started = nanoseconds();
    while (!has_failed(proxy->state) && (awaited || !proxy->queue.is_stopping)) {
        const uint64_t request = atomic_load((const atomic_ullong *)proxy->config->request);
        /* After the load, as a job is always queued before it is asked for. */
        if (!awaited && has_next_task(proxy)) return;
        if (request == proxy->last_request) {
            pause_after(started);
            continue;
        }
        proxy->last_request = request;
        const unsigned number = request & JOB_MASK;
        if (awaited && awaited->number == number) return run_job(proxy, awaited, request >> ROUND_BITS);
        if (number & CAPTURED) {
            Job *job = find_captured(proxy, number - CAPTURED);
            if (job) run_job(proxy, job, request >> ROUND_BITS);
        }
        started = nanoseconds();
    }
}

static void run_task(QueuedTask *task) {
    Job *job = (Job *)task;
    Proxy *proxy = job->proxy;
    if (!proxy->is_pinned) {
        /* Failure is harmless. It happens if the set is empty, or the process may no longer use those CPUs. */
        syscall(SYS_sched_setaffinity, 0, sizeof proxy->config->cpus, proxy->config->cpus);
        prctl(PR_SET_NAME, "topocomm-reduce");
        use_default_rounding();
        proxy->is_pinned = true;
    }
    if (!(job->number & CAPTURED)) serve(proxy, job), free(job);
    if (proxy->captured_count) serve(proxy, NULL);
}

bool open_proxies(Dispatcher *dispatcher) {
    const GroupConfig *config = dispatcher->config;
    if (!config->proxy_count) return true;
    if (!(dispatcher->proxies = calloc(config->proxy_count, sizeof(Proxy)))) return false;
    for (int i = 0; i < config->proxy_count; i++)
        dispatcher->proxies[i] = (Proxy){.config = &config->proxies[i], .state = config->state, .lock = PTHREAD_MUTEX_INITIALIZER};
    return true;
}

static bool keep_captured(Proxy *proxy, Job *job) {
    const unsigned index = job->number - CAPTURED;
    pthread_mutex_lock(&proxy->lock);
    Job **grown = realloc(proxy->captured, (index + 1) * sizeof(Job *));
    if (grown) {
        memset(grown + proxy->captured_count, 0, (index - proxy->captured_count) * sizeof(Job *));
        grown[index] = job, proxy->captured = grown, proxy->captured_count = index + 1;
    }
    pthread_mutex_unlock(&proxy->lock);
    return grown;
}

bool start_proxies(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, const Pipeline *pipeline, unsigned *number) {
    if (!prepared->proxy_tables) return true;
    if (call->is_captured && dispatcher->captured_jobs == CAPTURED) return false;
    *number = call->is_captured ? CAPTURED | dispatcher->captured_jobs++ : dispatcher->eager_jobs++ % CAPTURED;
    const size_t bytes = call->segment_count * sizeof(Segment);
    for (Proxy *proxy = dispatcher->proxies; proxy < dispatcher->proxies + dispatcher->config->proxy_count; proxy++) {
        const Table *table = prepared->proxy_tables[proxy->config->node];
        if (!table || proxy->config->number >= prepared->channels) continue;
        Job *job = malloc(sizeof(Job) + bytes);
        if (!job) return false;
        *job = (Job){{.run = run_task}, proxy, *number, {.prepared = prepared, .table = table, .pipeline = *pipeline}};
        job->run.pipeline.segments = memcpy(job->segments, pipeline->segments, bytes);
        job->run.costs = proxy->store_costs;
        const bool is_kept = call->is_captured && keep_captured(proxy, job);
        if (is_kept == call->is_captured && queue_push(&proxy->queue, &job->task)) continue;
        if (!is_kept) free(job);
        return false;
    }
    return true;
}

bool close_proxies(Dispatcher *dispatcher, int64_t nanoseconds) {
    if (!dispatcher->proxies) return true;
    for (Proxy *proxy = dispatcher->proxies; proxy < dispatcher->proxies + dispatcher->config->proxy_count; proxy++) {
        if (!queue_stop(&proxy->queue, nanoseconds)) return false;
        while (proxy->captured_count) free(proxy->captured[--proxy->captured_count]);
        free(proxy->captured);
        proxy->captured = NULL;
    }
    free(dispatcher->proxies);
    dispatcher->proxies = NULL;
    return true;
}
