#include "gpu.h"

#include <stdlib.h>

#include "copy_engine.h"
#include "gpu_queue.h"
#include "kernel_launch.h"
#include "nccl_calls.h"
#include "proxy.h"
#include "short_launch.h"

/* The thread's context as it was found, and as it is now. */
typedef struct {
    void *before, *now;
} Context;

static Context save_context(void) {
    void *current = NULL;
    driver.get_context(&current);
    return (Context){current, current};
}

static int switch_to(Context *context, void *wanted) { return context->now == wanted ? 0 : driver.set_context(context->now = wanted); }

static bool restore_context(const Dispatcher *dispatcher, Context *context, int error) {
    const char *name = NULL;
    switch_to(context, context->before);
    /* The driver closes down while a process exits, which harms no other rank. */
    if (error > 0 && error != CU_DEINITIALIZED) {
        driver.error_name(error, &name);
        fail(dispatcher->config->state, CUDA_FAILED, 1ULL << dispatcher->config->state->process, "", name ? name : "unknown");
    }
    return !error;
}

/* Runs the statement for GPU `g`, with its context current, until `error` is set. */
#define FOR_EACH_GPU(dispatcher, saved, error)                          \
    for (int g = 0; !error && g < (dispatcher)->config->gpu_count; g++) \
        if (!(error = switch_to(saved, (dispatcher)->config->gpus[g].context)))

/* NCCL takes no strides, so such an array is copied to its staging memory, or back. Each GPU then has one rank. */
static int stage(const Dispatcher *dispatcher, const Call *call, int g, int buffer, void *stream) {
    const Array *array = &call->arrays[buffer * dispatcher->config->local_count + g];
    const Launch *launch = &call->prepared->launches[g];
    if (!array->axes) return 0;
    MoveArguments arguments = {(uintptr_t)array->staging, (uintptr_t)array->staging, array->count};
    TRY(make_handle(launch, stream, array, dispatcher->config->gpus[g].strided, buffer == INPUT ? &arguments.source : &arguments.target));
    return launch_move(launch, stream, &arguments, MOST_MOVE_BLOCKS);
}

/* Python's executor takes memory from CuPy's pool, which knows it by its stream, so it always gets the same. */
static bool uses_side_stream(const Call *call) { return (call->is_async || call->prepared->kind == CALLBACK) && !call->is_captured; }

bool order_side_streams(Dispatcher *dispatcher, const Call *call) {
    const GroupConfig *config = dispatcher->config;
    if (!uses_side_stream(call)) return true;
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error)
        for (int local = 0; !error && local < config->local_count; local++)
            if (config->gpu_of[local] == g)
                error = call->ready ? driver.wait(config->gpus[g].side_stream, call->ready[g], 0)
                                    : order_streams(&dispatcher->gpus[g], call->streams[local], config->gpus[g].side_stream);
    return restore_context(dispatcher, &context, error);
}

/* The stream that one GPU's part of a call runs on. */
typedef struct {
    void *stream;
    Capture *capture;
    CopyStreams *copies;
} CallStream;

/* Outside the graph, once and for all. Where no event orders the replays, the host waits for it. */
static int upload_for_graph(const Gpu *gpu, GpuQueue *queue, Launch *launch, uint64_t ticket) {
    if (launch->is_uploaded) return 0;
    if (queue->serial) TRY(begin_eager(queue, gpu->side_stream));
    TRY(upload_tables(gpu, launch, gpu->side_stream));
    if (queue->serial) return end_eager(queue, gpu->side_stream, ticket);
    int mode = CU_CAPTURE_RELAXED;
    driver.exchange_capture_mode(&mode);
    const int error = driver.synchronize(gpu->side_stream);
    driver.exchange_capture_mode(&mode);
    return error;
}

/* Makes the call's stream wait for its arrays, and for the call before. */
static int begin_on_stream(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, int g, CallStream *use) {
    const GroupConfig *config = dispatcher->config;
    const Gpu *gpu = &config->gpus[g];
    GpuQueue *queue = &dispatcher->gpus[g];
    bool has_stream = false;
    use->stream = gpu->side_stream, use->copies = &queue->copies;
    for (int local = 0; !uses_side_stream(call) && local < config->local_count; local++) {
        if (config->gpu_of[local] != g) continue;
        if (!has_stream) has_stream = true, use->stream = call->streams[local];
        TRY(order_streams(queue, call->streams[local], use->stream));
    }
    if (!call->is_captured) return begin_eager(queue, use->stream);

    if (config->orders_replays && !queue->serial) TRY(start_ordering_replays(queue, gpu->side_stream));
    if (prepared->kind != NCCL && prepared->launches) TRY(upload_for_graph(gpu, queue, &prepared->launches[g], call->ticket));
    TRY(begin_captured(&queue->captures, use->stream, queue->serial, config->state, &use->capture));
    use->copies = &use->capture->copies;
    return 0;
}

static int end_on_stream(Dispatcher *dispatcher, const Call *call, int g, const CallStream *use) {
    const GroupConfig *config = dispatcher->config;
    GpuQueue *queue = &dispatcher->gpus[g];
    TRY(call->is_captured ? end_captured(use->capture, use->stream, queue->serial) : end_eager(queue, use->stream, call->ticket));
    for (int local = 0; (!call->is_async || call->is_captured) && local < config->local_count; local++)
        if (config->gpu_of[local] == g) TRY(order_streams(queue, use->stream, call->streams[local]));
    return 0;
}

static int launch_kernels(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, Context *context) {
    Segment segments[call->segment_count];
    const Pipeline pipeline = cut_message(call, prepared, dispatcher->config->size, segments);
    const int gpu_count = dispatcher->config->gpu_count;
    unsigned job = 0;
    int error = start_proxies(dispatcher, call, prepared, &pipeline, &job) ? 0 : GAVE_UP;
    CallStream uses[gpu_count];
    RunArguments arguments[gpu_count];
    CopyCall copies[gpu_count];
    /* Part by part: a launch blocks when its GPU's queue is full, and that queue waits for the other GPUs. */
    const int parts = prepared->kind == COPIES       ? count_copy_rounds(dispatcher->config, prepared, &pipeline)
                      : prepared->low_latency_blocks ? pipeline.pieces
                                                     : 1;
    for (int part = 0; part < parts; part++)
        FOR_EACH_GPU (dispatcher, context, error) {
            ShortArguments short_arguments;
            const Gpu *gpu = &dispatcher->config->gpus[g];
            const Launch *launch = &prepared->launches[g];
            const bool is_short = parts == 1 && launch->run_short && fill_short_arguments(dispatcher, call, &pipeline, g, &short_arguments);
            if (part == 0) TRY(begin_on_stream(dispatcher, call, prepared, g, &uses[g]));
            if (part == 0 && !is_short) TRY(fill_arguments(dispatcher, call, prepared, &pipeline, g, uses[g].stream, &arguments[g]));
            arguments[g].job = job, arguments[g].part = part;
            if (part && prepared->low_latency_blocks) arguments[g].control.replays = NULL;
            const int blocks = prepared->low_latency_blocks ? prepared->low_latency_blocks : prepared->channels;
            if (prepared->kind == COPIES) {
                if (part == 0)
                    copies[g] = (CopyCall){dispatcher->config,         call,          prepared, &pipeline, g, uses[g].stream,
                                           dispatcher->gpus[g].marker, uses[g].copies};
                TRY(issue_copy_round(&copies[g], &arguments[g], part, parts));
            } else if (is_short) {
                TRY(launch_collective(gpu, launch->run_short, blocks, 0, uses[g].stream, &short_arguments));
            } else {
                TRY(launch_run(gpu, launch, blocks, uses[g].stream, &arguments[g]));
            }
            if (part == parts - 1) TRY(end_on_stream(dispatcher, call, g, &uses[g]));
        }
    return error;
}

/* For NCCL and for Python's executors, which enqueue on all the GPUs at once. */
static int launch_together(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, Context *context) {
    const bool is_nccl = prepared->kind == NCCL;
    CallStream uses[MAX_RANKS];
    void *streams[MAX_RANKS];
    int error = 0;
    FOR_EACH_GPU (dispatcher, context, error) {
        TRY(begin_on_stream(dispatcher, call, prepared, g, &uses[g]));
        streams[g] = uses[g].stream;
        if (is_nccl) TRY(stage(dispatcher, call, g, INPUT, streams[g]));
    }
    if (!error && !(is_nccl ? enqueue_nccl(dispatcher, call, streams) : dispatcher->hooks->enqueue(dispatcher, call, streams)))
        error = GAVE_UP;
    driver.get_context(&context->now);
    FOR_EACH_GPU (dispatcher, context, error) {
        if (is_nccl) TRY(stage(dispatcher, call, g, OUTPUT, streams[g]));
        TRY(end_on_stream(dispatcher, call, g, &uses[g]));
    }
    return error;
}

bool launch_on_gpus(Dispatcher *dispatcher, const Call *call, const Prepared *prepared) {
    Context context = save_context();
    const int error =
        (prepared->kind == KERNEL || prepared->kind == COPIES ? launch_kernels : launch_together)(dispatcher, call, prepared, &context);
    return restore_context(dispatcher, &context, error);
}

/* Only a process with one rank queues its calls on GPUs. */
bool record_ready_events(Dispatcher *dispatcher, const Call *call) {
    if (!dispatcher->gpus) return true;
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error)
        if (!(error = driver.create_event(&call->ready[g], CU_EVENT_DISABLE_TIMING)))
            error = driver.record(call->ready[g], call->streams[g], 0);
    return restore_context(dispatcher, &context, error);
}

void drop_ready_events(Dispatcher *dispatcher, const Call *call) {
    for (int g = 0; g < dispatcher->config->gpu_count; g++)
        if (call->ready[g]) driver.destroy_event(call->ready[g]);
}

int are_captured(const Dispatcher *dispatcher, void *const *streams) {
    const GroupConfig *config = dispatcher->config;
    int captured = 0, error = 0;
    for (int local = 0; local < config->local_count && !error; local++) {
        if (streams[local] <= CU_STREAM_LEGACY) continue;
        Context context = save_context();
        int status = 0;
        error = switch_to(&context, config->gpus[config->gpu_of[local]].context);
        if (!error) error = driver.capture_info(streams[local], &status, NULL, NULL, NULL, NULL);
        switch_to(&context, context.before);
        captured += status != 0;
    }
    return error || (captured && captured < config->local_count) ? -1 : captured > 0;
}

bool order_after_call(Dispatcher *dispatcher, uint64_t ticket, void *const *streams) {
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error)
        for (int local = 0; !error && local < dispatcher->config->local_count; local++)
            if (dispatcher->config->gpu_of[local] == g) error = order_after_ticket(&dispatcher->gpus[g], ticket, streams[local]);
    return restore_context(dispatcher, &context, error);
}

bool order_callers_streams(Dispatcher *dispatcher, int local, void *earlier, void *later) {
    const int g = dispatcher->config->gpu_of[local];
    if (earlier == later) return true;
    Context context = save_context();
    const int error = switch_to(&context, dispatcher->config->gpus[g].context);
    return restore_context(dispatcher, &context, error ? error : order_streams(&dispatcher->gpus[g], earlier, later));
}

uint64_t first_running_ticket(Dispatcher *dispatcher) {
    uint64_t first = UINT64_MAX, own;
    if (!dispatcher->gpus) return first;
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error)
        if (!(error = first_running(&dispatcher->gpus[g], &own)) && own < first) first = own;
    /* A context that CUDA has lost runs nothing any more. */
    restore_context(dispatcher, &context, error);
    return first;
}

bool are_graphs_running(Dispatcher *dispatcher) {
    if (!dispatcher->gpus) return false;
    Context context = save_context();
    bool is_running = false;
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error)
        if (!is_running) error = is_replaying(&dispatcher->gpus[g], &is_running);
    return restore_context(dispatcher, &context, error) && is_running;
}

bool open_gpus(Dispatcher *dispatcher) {
    /* The NCCL library may have opened its one queue already, for a graph of NCCL's calls. */
    if (!dispatcher->config->gpu_count || dispatcher->gpus) return true;
    if (!load_driver() || !(dispatcher->gpus = calloc(dispatcher->config->gpu_count, sizeof(GpuQueue)))) return false;
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error) error = open_gpu_queue(&dispatcher->gpus[g]);
    return restore_context(dispatcher, &context, error);
}

void close_gpus(Dispatcher *dispatcher) {
    if (!dispatcher->gpus) return;
    Context context = save_context();
    int error = 0;
    FOR_EACH_GPU (dispatcher, &context, error) close_gpu_queue(&dispatcher->gpus[g]);
    switch_to(&context, context.before);
    free(dispatcher->gpus);
    dispatcher->gpus = NULL;
}
