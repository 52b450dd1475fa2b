#include "trace.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "state.h"
#include "timing.h"

#define END "\n]}\n"

/* The class of error that Python makes of the communicator's failure. */
static const char *error_name(const SharedHeader *shared) {
    const int cause = shared->failure ? shared->reports[shared->failure - 1].cause : STALLED;
    if (cause == ABSENT || cause == STALLED || cause == NCCL_STALLED) return "CollectiveTimeoutError";
    if (cause == CUDA_FAILED || cause == NCCL_FAILED) return "DeviceError";
    return cause == FROM_PYTHON ? shared->reports[shared->failure - 1].call : "PeerLostError";
}

void trace_call(const GroupConfig *config, const Call *call, uint64_t number, int64_t started, bool has_disagreed, bool is_failure) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const Prepared *prepared = call->prepared;
    /* The clock is the same in every process of a machine, so the ranks' files line up. */
    const long long start = started, duration = nanoseconds() - started;
    Trace *trace = config->trace;
    char line[1024], error[2 * NAME_BYTES] = "", numbered[24] = "null";
    if (number) snprintf(numbered, sizeof numbered, "%llu", (unsigned long long)number);
    if (has_disagreed || is_failure)
        snprintf(error, sizeof error, ", \"error\": \"%s\"",
                 has_disagreed               ? "MismatchError"
                 : has_failed(config->state) ? error_name(config->state->shared)
                                             : "KeyboardInterrupt");
    const int length =
        snprintf(line, sizeof line,
                 ",\n{\"name\": \"%s\", \"ph\": \"X\", \"pid\": %d, \"tid\": %ld, \"ts\": %lld.%03lld, \"dur\": %lld.%03lld, "
                 "\"args\": {\"bytes\": %lld, \"number\": %s, %s%s}}" END,
                 config->name ? config->name : prepared->name, trace->rank, syscall(SYS_gettid), start / 1000, start % 1000,
                 duration / 1000, duration % 1000, (long long)message_bytes(call, prepared->collective, prepared->itemsize, config->size),
                 numbered, prepared->trace_fields, error);
    pthread_mutex_lock(&lock);
    errno = ENOSPC;
    if (!trace->error && pwrite(trace->file, line, length, trace->length) == length)
        trace->length += length - (sizeof END - 1);
    else if (!trace->error)
        trace->error = errno;
    pthread_mutex_unlock(&lock);
}
