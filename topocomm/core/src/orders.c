#include "orders.h"

#include <linux/mempolicy.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "libraries.h"
#include "loops.h"

enum { MOST_DEVICES = 256 };

int primary_context(int device, void **context) {
    static void *contexts[MOST_DEVICES];
    if ((unsigned)device >= MOST_DEVICES) return CU_INVALID_DEVICE;
    if ((*context = __atomic_load_n(&contexts[device], __ATOMIC_ACQUIRE))) return 0;
    TRY(driver.retain_context(context, device));
    __atomic_store_n(&contexts[device], *context, __ATOMIC_RELEASE);
    return 0;
}

static int fill(const Order *order) {
    void *stream;
    TRY(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING));
    const int error = driver.fill((void *)order->address, order->number, order->bytes, stream) ?: driver.synchronize(stream);
    driver.destroy_stream(stream);
    return error;
}

/* With the device's context current. */
static int on_gpu(Order *order, const char *data) {
    void *address = (void *)order->address, **result = (void **)&order->result, *peer;
    switch (order->action) {
        case GET_CONTEXT:
            return driver.get_context(result);
        case ALLOCATE:
            return driver.allocate(result, order->bytes);
        case FREE:
            return driver.free(address);
        case FILL:
            return fill(order);
        case PIN:
            return driver.pin(address, order->bytes, CU_PORTABLE_AND_MAPPED) ?: driver.pinned_address(result, address, 0);
        case UNPIN:
            return driver.unpin(address);
        case CREATE_STREAM:
            return driver.create_stream(result, CU_STREAM_NON_BLOCKING);
        case DESTROY_STREAM:
            return driver.destroy_stream(address);
        case EXPORT:
            return driver.export_memory((IpcHandle *)order->text, address);
        case IMPORT:
            return driver.import_memory(result, *(const IpcHandle *)data, CU_LAZY_PEER_ACCESS);
        case END_IMPORT:
            return driver.end_import(address);
        case ENABLE_PEER:
            return primary_context(order->number, &peer) ?: driver.enable_peer(peer, 0);
        case LOAD_MODULE:
            return driver.load_module(result, data);
        case GET_FUNCTION:
            return driver.get_function(result, address, data);
    }
    return CU_INVALID_VALUE;
}

static int in_context(Order *order, const char *data) {
    void *before, *context;
    int mode = CU_CAPTURE_RELAXED;
    TRY(driver.init(0));
    TRY(driver.get_context(&before));
    TRY(primary_context(order->device, &context));
    TRY(driver.set_context(context));
    driver.exchange_capture_mode(&mode);
    const int error = on_gpu(order, data);
    driver.exchange_capture_mode(&mode);
    driver.set_context(before);
    return error;
}

static void prefer_node(const Order *order) {
    unsigned long nodes[16] = {0};
    const unsigned word_bits = 8 * sizeof(long), node = order->number;
    if (node >= 8 * sizeof nodes) return;
    nodes[node / word_bits] = 1UL << node % word_bits;
    syscall(SYS_mbind, order->address, order->bytes, MPOL_PREFERRED, nodes, 8 * sizeof nodes, 0);
}

void carry_out(Order *order, const char *data) {
    const char *name = "the driver is missing, or older than CUDA 12.0";
    if (order->action == PREFER_NODE)
        prefer_node(order);
    else if (order->action == FIND_LOOP)
        order->result = (uintptr_t)(find_loop("avx2", data) ?: find_loop("baseline", data));
    else if (!load_driver())
        order->status = CU_NOT_INITIALIZED;
    else if ((order->status = in_context(order, data)) && driver.error_name(order->status, &name))
        name = "an unknown error";
    if (order->status) snprintf((char *)order->text, HANDLE_BYTES, "%s", name);
}
