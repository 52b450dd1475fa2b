/* Orders for memory, streams and kernels. Python gives them, and the process that makes the calls carries them out.
 *
 * That is Python's own process, or a program behind the NCCL library. Python takes the layout from this file. */
#pragma once

/* What each takes besides the device, and what it gives. */
enum {
    GET_CONTEXT = 0,    /* Gives the primary context. */
    ALLOCATE = 1,       /* bytes. Gives an address. */
    FREE = 2,           /* address */
    FILL = 3,           /* address, bytes, and the byte as the number. It is done at once, whatever else the GPU runs. */
    PIN = 4,            /* address, bytes. Gives the address by which GPUs know this host memory. */
    UNPIN = 5,          /* address */
    CREATE_STREAM = 6,  /* Gives a stream that does not wait for the default one. */
    DESTROY_STREAM = 7, /* address */
    EXPORT = 8,         /* address. Gives a handle as the text. */
    IMPORT = 9,         /* A handle as the data. Gives an address. */
    END_IMPORT = 10,    /* address */
    ENABLE_PEER = 11,   /* The peer's ordinal as the number. */
    LOAD_MODULE = 12,   /* Machine code as the data. Gives a module. */
    GET_FUNCTION = 13,  /* A module as the address, and a name as the data. Gives a kernel. */
    /* These need no GPU. */
    PREFER_NODE = 14, /* address, bytes, and a NUMA node as the number. It may have no effect. */
    FIND_LOOP = 15    /* A name as the data. Gives the fastest such loop of src/loops.h. */
};

enum { HANDLE_BYTES = 64 };

typedef struct {
    int action, device, number;
    int status; /* CUDA's. If it is not 0, the text has its name. */
    unsigned long long address, bytes, result;
    unsigned char text[HANDLE_BYTES];
} Order;
