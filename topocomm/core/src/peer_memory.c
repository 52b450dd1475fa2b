#define _GNU_SOURCE
#include "peer_memory.h"

#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include "call.h"
#include "timing.h"

/* The kernel moves less than 2 GiB in one call. */
enum { LONGEST_READ_BYTES = 1 << 30 };

static int64_t pid;
static uint64_t word;

static void choose_word(void) { pid = getpid(), word = mix(nanoseconds(), pid); }
__attribute__((constructor)) static void choose_for_each_process(void) { choose_word(), pthread_atfork(NULL, NULL, choose_word); }

ProcessKey own_process_key(void) { return (ProcessKey){pid, &word, word}; }

bool read_peer_memory(const ProcessKey *peer, char *target, const char *source, int64_t bytes) {
    for (int64_t done = 0, part; done < bytes; done += part) {
        uint64_t found = ~peer->word;
        part = lesser(bytes - done, LONGEST_READ_BYTES);
        const struct iovec here[] = {{&found, sizeof found}, {target + done, part}};
        const struct iovec there[] = {{(void *)peer->word_address, sizeof found}, {(char *)source + done, part}};
        if (process_vm_readv(peer->pid, here, 2, there, 2, 0) != part + (int64_t)sizeof found || found != peer->word) return false;
    }
    return true;
}
