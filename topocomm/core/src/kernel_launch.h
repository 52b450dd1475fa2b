/* Launches the kernels of one GPU, whose context is current. Each function returns a CUDA error or 0. */
#pragma once

#include "dispatcher.h"

/* Not an error of CUDA's: whatever returns this has failed the communicator already, or has left that to its caller. */
enum { GAVE_UP = -1 };
enum { MOST_MOVE_BLOCKS = 1024 };

/* Of the `rank`th on the GPU. */
static inline const Table *table_of(const Launch *launch, int rank) { return (const Table *)(launch->tables + rank * launch->table_bytes); }

/* `number` is one of a launch's `arrays`, and of a local rank. */
static inline const Array *local_array(const GroupConfig *config, const Call *call, int number) {
    return &call->arrays[(number >= config->size) * (config->local_count - config->size) + number - config->first_local];
}

/* `place` is device memory for the description of a strided array. */
int make_handle(const Launch *launch, void *stream, const Array *array, Array *place, unsigned long long *handle);
int upload_tables(const Gpu *gpu, Launch *launch, void *stream);
Control control_of(const Dispatcher *dispatcher, const Call *call, int g);
/* Also puts on the stream whatever the arguments refer to. */
int fill_arguments(Dispatcher *dispatcher, const Call *call, const Prepared *prepared, const Pipeline *pipeline, int g, void *stream,
                   RunArguments *arguments);

/* With so many blocks for each rank. The kernel must begin with `follow_previous_kernel`. */
int launch_collective(const Gpu *gpu, void *kernel, int blocks, int shared_bytes, void *stream, void *arguments);
int launch_run(const Gpu *gpu, const Launch *launch, int blocks, void *stream, RunArguments *arguments);
int launch_move(const Launch *launch, void *stream, MoveArguments *arguments, int most_blocks);
int launch_kernel(void *kernel, int blocks, int threads, void *stream, void *arguments);
