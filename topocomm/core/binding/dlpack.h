/* The layouts of the DLPack specification, version 1. */
#pragma once

#include <stdint.h>

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    Tensor tensor;
} VersionedTensor;

/* A library's `__dlpack_c_exchange_api__`. `view` gives 0 if it has filled in the tensor, which owns nothing. */
typedef struct {
    uint32_t major, minor;
    void *earlier_version, *allocate, *export_tensor, *import_tensor;
    int (*view)(void *object, Tensor *tensor);
} ExchangeApi;

enum { ON_CPU = 1, ON_CUDA = 2, COMPLEX = 5 };
