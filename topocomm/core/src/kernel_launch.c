#include "kernel_launch.h"

#include <string.h>

#include "libraries.h"
#include "peers.h"

enum { MOVE_THREADS = 256, ITEMS_PER_MOVE_BLOCK = 4096, SEGMENT_WORDS = sizeof(Segment) / 8 };

int launch_kernel(void *kernel, int blocks, int threads, void *stream, void *arguments) {
    return driver.launch(&(LaunchConfig){{blocks, 1, 1}, {threads, 1, 1}, 0, stream}, kernel, &arguments, NULL);
}

/* In the remote domain, the fences of the job's own kernels do not wait for this one's stores to peers. With dependent
 * launch, it is ready to start when the kernel before it ends. */
int launch_collective(const Gpu *gpu, void *kernel, int blocks, int shared_bytes, void *stream, void *arguments) {
    static const LaunchAttribute attributes[] = {{CU_MEM_SYNC_DOMAIN, {CU_REMOTE_DOMAIN}}, {CU_DEPENDENT_LAUNCH, {1}}};
    const LaunchConfig config = {{gpu->rank_count, blocks, 1}, {KERNEL_THREADS, 1, 1}, shared_bytes, stream, attributes,
                                 gpu->launch_attributes};
    return driver.launch(&config, kernel, &arguments, NULL);
}

/* Puts whole words into device memory, in stream order. It may be captured. */
static int write_words(const Launch *launch, void *stream, void *target, const void *data, size_t bytes) {
    WriteArguments arguments;
    for (size_t done = 0; done < bytes; done += sizeof arguments.words) {
        arguments.target = (unsigned long long *)((char *)target + done);
        arguments.count = (bytes - done < sizeof arguments.words ? bytes - done : sizeof arguments.words) / 8;
        memcpy(arguments.words, (const char *)data + done, 8 * arguments.count);
        TRY(launch_kernel(launch->write, 1, 64, stream, &arguments));
    }
    return 0;
}

int make_handle(const Launch *launch, void *stream, const Array *array, Array *place, unsigned long long *handle) {
    *handle = array->axes ? STRIDED | (uintptr_t)place : (uintptr_t)array->address;
    return array->axes ? write_words(launch, stream, place, array, offsetof(Array, axis) + array->axes * sizeof(Axis)) : 0;
}

int upload_tables(const Gpu *gpu, Launch *launch, void *stream) {
    if (launch->is_uploaded) return 0;
    launch->is_uploaded = true;
    return write_words(launch, stream, launch->device_tables, launch->tables, (size_t)gpu->rank_count * launch->table_bytes);
}

/* The number of the call tells two captures apart that are otherwise alike. */
Control control_of(const Dispatcher *dispatcher, const Call *call, int g) {
    const GroupConfig *config = dispatcher->config;
    return (Control){config->gpus[g].states, config->state->abort_on_gpus, kernel_timeout(call), hash_of(call) + dispatcher->calls,
                     call->replays};
}

int fill_arguments(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, const Pipeline *pipeline, int g, void *stream,
                   RunArguments *arguments) {
    const GroupConfig *config = dispatcher->config;
    const Gpu *gpu = &config->gpus[g];
    Launch *launch = &prepared->launches[g];
    TRY(upload_tables(gpu, launch, stream));
    const int word_count = launch->array_count + gpu->rank_count + launch->segment_count * SEGMENT_WORDS;
    const bool fits_in_shared = 8 * word_count + launch->table_bytes <= MOST_SHARED_BYTES;
    const bool is_inline = fits_in_shared && word_count <= INLINE_WORDS;
    arguments->control = control_of(dispatcher, call, g);
    arguments->tables = launch->device_tables, arguments->spilled_words = is_inline ? NULL : gpu->spilled_words;
    arguments->table_bytes = launch->table_bytes, arguments->word_count = word_count, arguments->fits_in_shared = fits_in_shared;
    arguments->pieces = pipeline->pieces, arguments->array_count = launch->array_count;
    arguments->channels = prepared->channels, arguments->ranks = gpu->rank_count;
    unsigned long long spilled[is_inline ? 1 : word_count], *word = is_inline ? arguments->words : spilled;

    Array *description = gpu->strided;
    for (int i = 0; i < launch->array_count; i++, word++) {
        const int buffer = launch->arrays[i] >= config->size, rank = launch->arrays[i] - buffer * config->size;
        const unsigned local = rank - config->first_local;
        if (local < (unsigned)config->local_count) {
            const Array *array = &call->arrays[buffer * config->local_count + local];
            TRY(make_handle(launch, stream, array, description, word));
            description += array->axes > 0;
        } else if (!find_peer_array(dispatcher, rank, buffer, (char **)word)) {
            return GAVE_UP;
        }
    }
    for (int local = 0; local < config->local_count; local++)
        if (config->gpu_of[local] == g) *word++ = call->arrays[config->local_count + local].count;
    for (int i = 0; i < launch->segment_count; i++, word += SEGMENT_WORDS)
        memcpy(word, &pipeline->segments[launch->segments[i]], sizeof(Segment));
    return is_inline ? 0 : write_words(launch, stream, gpu->spilled_words, spilled, sizeof spilled);
}

int launch_run(const Gpu *gpu, const Launch *launch, int blocks, void *stream, RunArguments *arguments) {
    const int shared_bytes = arguments->fits_in_shared ? 8 * arguments->word_count + arguments->table_bytes : 0;
    return launch_collective(gpu, launch->run, blocks, shared_bytes, stream, arguments);
}

int launch_move(const Launch *launch, void *stream, MoveArguments *arguments, int most_blocks) {
    return launch_kernel(launch->move, lesser(1 + arguments->count / ITEMS_PER_MOVE_BLOCK, most_blocks), MOVE_THREADS, stream, arguments);
}
