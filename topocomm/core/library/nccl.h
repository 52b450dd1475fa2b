/* The functions of NCCL that this library stands in for. All others go straight to NCCL, whose handles it never wraps. */
#pragma once

#include <stddef.h>

#include "../helper.h"

enum { NCCL_IN_PROGRESS = 7, NCCL_NO_COLOR = -1, NCCL_TYPES = 12 };

typedef struct {
    unsigned char bytes[ID_BYTES];
} UniqueId;

/* The start of ncclConfig_t, which is alike in every version. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} NcclConfig;

int ncclCommInitRank(void **comm, int size, UniqueId id, int rank);
int ncclCommInitRankConfig(void **comm, int size, UniqueId id, int rank, NcclConfig *config);
int ncclCommInitRankScalable(void **comm, int size, int rank, int id_count, UniqueId *ids, NcclConfig *config);
int ncclCommInitAll(void **comms, int size, const int *devices);
int ncclCommSplit(void *comm, int color, int key, void **child, NcclConfig *config);
int ncclCommShrink(void *comm, int *excluded, int excluded_count, void **child, NcclConfig *config, int flags);
int ncclCommRevoke(void *comm, int flags);
int ncclCommFinalize(void *comm);
int ncclCommDestroy(void *comm);
int ncclCommAbort(void *comm);
int ncclCommGetAsyncError(void *comm, int *error);
const char *ncclGetLastError(void *comm);
int ncclCommWindowRegister(void *comm, void *buffer, size_t bytes, void **window, int flags);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclGroupSimulateEnd(void *estimate);
int ncclAllReduce(const void *input, void *output, size_t count, int type, int op, void *comm, void *stream);
int ncclReduce(const void *input, void *output, size_t count, int type, int op, int root, void *comm, void *stream);
int ncclReduceScatter(const void *input, void *output, size_t count, int type, int op, void *comm, void *stream);
int ncclBroadcast(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream);
int ncclBcast(void *buffer, size_t count, int type, int root, void *comm, void *stream);
int ncclAllGather(const void *input, void *output, size_t count, int type, void *comm, void *stream);
int ncclAlltoAll(const void *input, void *output, size_t count, int type, void *comm, void *stream);
int ncclGather(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream);
int ncclScatter(const void *input, void *output, size_t count, int type, int root, void *comm, void *stream);
int ncclSend(const void *input, size_t count, int type, int peer, void *comm, void *stream);
int ncclRecv(void *output, size_t count, int type, int peer, void *comm, void *stream);

// clang-format off
#define FOR_EACH_FUNCTION(X) \
    X(ncclCommInitRank) X(ncclCommInitRankConfig) X(ncclCommInitRankScalable) X(ncclCommInitAll) X(ncclCommSplit) X(ncclCommShrink) \
    X(ncclCommRevoke) X(ncclCommDestroy) X(ncclCommAbort) X(ncclCommGetAsyncError) X(ncclGetLastError) X(ncclCommWindowRegister) \
    X(ncclGroupStart) X(ncclGroupEnd) X(ncclGroupSimulateEnd) X(ncclAllReduce) X(ncclReduce) X(ncclReduceScatter) X(ncclBroadcast) \
    X(ncclBcast) X(ncclAllGather) X(ncclAlltoAll) X(ncclGather) X(ncclScatter) X(ncclSend) X(ncclRecv) X(ncclCommFinalize)
// clang-format on

#define POINTER_TO(name) __typeof__(name) *name;

/* The NCCL that the program has loaded. A function that its version lacks is null, and is never stood in for. */
extern struct RealNccl {
    FOR_EACH_FUNCTION(POINTER_TO)
    int (*ncclCommCount)(void *comm, int *size);
    int (*ncclCommUserRank)(void *comm, int *rank);
    int (*ncclCommCuDevice)(void *comm, int *device);
    const char *path;
} real;
