/* A program that is linked to NCCL: one thread adds on two GPUs. It prints whether a sum was wrong. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

enum { GPUS = 2, LENGTH = 4096, STEPS = 20 };

static void check(int status, int line) {
    if (status) fprintf(stderr, "line %d: error %d\n", line, status), exit(1);
}
#define CHECK(call) check(call, __LINE__)

int main(void) {
    static float values[LENGTH];
    /* Through a pointer, which the loader fills in otherwise than a call. */
    __typeof__(ncclAllReduce) *volatile all_reduce = ncclAllReduce;
    ncclComm_t comms[GPUS];
    void *arrays[GPUS];
    int wrong = 0;
    /* What comes after this program includes the preloaded library. What comes after that library does not. */
    CHECK(getenv("TOPOCOMM_PYTHON") && !dlsym(RTLD_NEXT, "topocomm_enable"));
    CHECK(ncclCommInitAll(comms, GPUS, NULL));
    /* The helper is no child of the program's. */
    CHECK(wait(NULL) != -1);
    for (int gpu = 0; gpu < GPUS; gpu++) CHECK(cudaSetDevice(gpu) || cudaMalloc(&arrays[gpu], sizeof values));
    for (int step = 0; step < STEPS; step++) {
        CHECK(ncclGroupStart());
        for (int gpu = 0; gpu < GPUS; gpu++) {
            for (int i = 0; i < LENGTH; i++) values[i] = gpu ? i : step;
            CHECK(cudaSetDevice(gpu) || cudaMemcpy(arrays[gpu], values, sizeof values, cudaMemcpyHostToDevice));
            CHECK((step % 2 ? all_reduce : ncclAllReduce)(arrays[gpu], arrays[gpu], LENGTH, ncclFloat, ncclSum, comms[gpu], NULL));
        }
        CHECK(ncclGroupEnd());
        for (int gpu = 0; gpu < GPUS; gpu++) {
            CHECK(cudaSetDevice(gpu) || cudaMemcpy(values, arrays[gpu], sizeof values, cudaMemcpyDeviceToHost));
            for (int i = 0; i < LENGTH; i++) wrong += values[i] != i + step;
        }
    }
    for (int gpu = 0; gpu < GPUS; gpu++) CHECK(ncclCommDestroy(comms[gpu]));
    puts(wrong ? "wrong" : "right");
}
