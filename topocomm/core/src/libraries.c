#define _GNU_SOURCE
#include "libraries.h"

#include <dlfcn.h>

struct Driver driver;
struct Nccl nccl;

/* `names` are in the order of the structure's fields. */
static bool load(const char *library, const char *const *names, void **functions, size_t count) {
    void *handle = dlopen(library, RTLD_NOW);
    /* Not by this file's own reference to dlsym, which topocomm's NCCL library redirects. */
    void *(*look_up)(void *, const char *) = dlsym(RTLD_DEFAULT, "dlsym");
    bool has_all = handle;
    for (size_t i = 0; handle && i < count; i++) has_all &= (functions[i] = look_up(handle, names[i])) != NULL;
    return has_all;
}

/* Every driver since CUDA 12.0 has these versions. */
bool load_driver(void) {
    static const char *const names[sizeof driver / sizeof(void *)] = {"cuCtxGetCurrent",
                                                                      "cuCtxSetCurrent",
                                                                      "cuLaunchKernelEx",
                                                                      "cuEventCreate",
                                                                      "cuEventDestroy_v2",
                                                                      "cuEventRecordWithFlags",
                                                                      "cuEventQuery",
                                                                      "cuStreamWaitEvent",
                                                                      "cuStreamGetCaptureInfo_v2",
                                                                      "cuThreadExchangeStreamCaptureMode",
                                                                      "cuGetErrorName",
                                                                      "cuStreamCreate",
                                                                      "cuStreamDestroy_v2",
                                                                      "cuMemcpyAsync",
                                                                      "cuStreamGetId",
                                                                      "cuStreamSynchronize",
                                                                      "cuGraphAddEventWaitNode",
                                                                      "cuGraphAddEventRecordNode",
                                                                      "cuGraphAddDependencies",
                                                                      "cuStreamUpdateCaptureDependencies",
                                                                      "cuUserObjectCreate",
                                                                      "cuGraphRetainUserObject",
                                                                      "cuInit",
                                                                      "cuDevicePrimaryCtxRetain",
                                                                      "cuCtxGetDevice",
                                                                      "cuDeviceGetPCIBusId",
                                                                      "cuMemAlloc_v2",
                                                                      "cuMemFree_v2",
                                                                      "cuMemsetD8Async",
                                                                      "cuMemHostRegister_v2",
                                                                      "cuMemHostGetDevicePointer_v2",
                                                                      "cuMemHostUnregister",
                                                                      "cuIpcGetMemHandle",
                                                                      "cuIpcOpenMemHandle_v2",
                                                                      "cuIpcCloseMemHandle",
                                                                      "cuCtxEnablePeerAccess",
                                                                      "cuModuleLoadData",
                                                                      "cuModuleGetFunction"};
    static bool is_loaded;
    return is_loaded || (is_loaded = load("libcuda.so.1", names, (void **)&driver, sizeof names / sizeof *names));
}

bool load_nccl(void) {
    static const char *const names[sizeof nccl / sizeof(void *)] = {
        "ncclGroupStart", "ncclGroupEnd", "ncclAllReduce", "ncclReduceScatter",     "ncclAllGather", "ncclReduce",
        "ncclBroadcast",  "ncclSend",     "ncclRecv",      "ncclCommGetAsyncError", "ncclCommAbort", "ncclGetErrorString"};
    static bool is_loaded;
    return is_loaded || (is_loaded = load("libnccl.so.2", names, (void **)&nccl, sizeof names / sizeof *names));
}
