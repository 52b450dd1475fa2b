/* The functions of NVIDIA's driver and of NCCL that the core calls. They are looked up by name, so it builds without either. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* From cuda.h. */
enum { CU_OUT_OF_MEMORY = 2, CU_NOT_READY = 600, CU_EVENT_DISABLE_TIMING = 2, CU_CAPTURE_RELAXED = 2, CU_STREAM_NON_BLOCKING = 1 };
enum {
    CU_INVALID_VALUE = 1,
    CU_NOT_INITIALIZED = 3,
    CU_DEINITIALIZED = 4,
    CU_INVALID_DEVICE = 101,
    CU_PORTABLE_AND_MAPPED = 3,
    CU_LAZY_PEER_ACCESS = 1
};
enum { CU_DEPENDENT_LAUNCH = 6, CU_MEM_SYNC_DOMAIN = 10, CU_REMOTE_DOMAIN = 1 };
enum { CU_ADD_DEPENDENCIES = 0, CU_NO_DESTRUCTOR_SYNC = 1, CU_USER_OBJECT_MOVE = 1 };
#define CU_STREAM_LEGACY ((void *)1)

typedef struct {
    int id;
    _Alignas(8) int value[16];
} LaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

typedef struct {
    char bytes[64];
} IpcHandle;

#define TRY(call)                  \
    do {                           \
        const int error_ = (call); \
        if (error_) return error_; \
    } while (0)

extern struct Driver {
    int (*get_context)(void **context);
    int (*set_context)(void *context);
    int (*launch)(const LaunchConfig *config, void *kernel, void **parameters, void **extra);
    int (*create_event)(void **event, unsigned flags);
    int (*destroy_event)(void *event);
    int (*record)(void *event, void *stream, unsigned flags);
    int (*query)(void *event);
    int (*wait)(void *stream, void *event, unsigned flags);
    int (*capture_info)(void *stream, int *status, unsigned long long *id, void **graph, void *const **nodes, size_t *count);
    int (*exchange_capture_mode)(int *mode);
    int (*error_name)(int error, const char **name);
    int (*create_stream)(void **stream, unsigned flags);
    int (*destroy_stream)(void *stream);
    int (*copy)(const void *target, const void *source, size_t bytes, void *stream);
    int (*stream_id)(void *stream, unsigned long long *id);
    int (*synchronize)(void *stream);
    int (*add_wait_node)(void **node, void *graph, void *const *dependencies, size_t count, void *event);
    int (*add_record_node)(void **node, void *graph, void *const *dependencies, size_t count, void *event);
    int (*add_edges)(void *graph, void *const *from, void *const *to, size_t count);
    int (*update_dependencies)(void *stream, void **nodes, size_t count, unsigned flags);
    int (*create_user_object)(void **object, void *data, void (*destroy)(void *), unsigned references, unsigned flags);
    int (*retain_user_object)(void *graph, void *object, unsigned references, unsigned flags);
    int (*init)(unsigned flags);
    int (*retain_context)(void **context, int device);
    int (*get_device)(int *device);
    int (*bus_id)(char *text, int length, int device);
    int (*allocate)(void **address, size_t bytes);
    int (*free)(void *address);
    int (*fill)(void *address, unsigned char byte, size_t bytes, void *stream);
    int (*pin)(void *address, size_t bytes, unsigned flags);
    int (*pinned_address)(void **on_gpus, void *address, unsigned flags);
    int (*unpin)(void *address);
    int (*export_memory)(IpcHandle *handle, void *address);
    int (*import_memory)(void **address, IpcHandle handle, unsigned flags);
    int (*end_import)(void *address);
    int (*enable_peer)(void *context, unsigned flags);
    int (*load_module)(void **module, const void *code);
    int (*get_function)(void **function, void *module, const char *name);
} driver;

extern struct Nccl {
    int (*group_start)(void);
    int (*group_end)(void);
    int (*all_reduce)(const void *from, void *to, size_t count, int type, int op, void *comm, void *stream);
    int (*reduce_scatter)(const void *from, void *to, size_t count, int type, int op, void *comm, void *stream);
    int (*all_gather)(const void *from, void *to, size_t count, int type, void *comm, void *stream);
    int (*reduce)(const void *from, void *to, size_t count, int type, int op, int root, void *comm, void *stream);
    int (*broadcast)(const void *from, void *to, size_t count, int type, int root, void *comm, void *stream);
    int (*send)(const void *from, size_t count, int type, int peer, void *comm, void *stream);
    int (*recv)(void *to, size_t count, int type, int peer, void *comm, void *stream);
    int (*async_error)(void *comm, int *error);
    int (*abort)(void *comm);
    const char *(*error_text)(int error);
} nccl;

/* The program has loaded both already, so these find the very libraries that it uses. */
bool load_driver(void);
bool load_nccl(void);
