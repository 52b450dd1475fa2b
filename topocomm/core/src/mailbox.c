#include "mailbox.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "call.h"
#include "peer_memory.h"
#include "timing.h"

enum { RING_BYTES = 512 << 10, STEP_BYTES = 32 << 10, ENVELOPE_BYTES = 64 };
/* A message that fits is on its way without its receiver. A pull is cut up, so that other transfers get their turns. */
enum { LEAST_PULLED_BYTES = RING_BYTES - ENVELOPE_BYTES + 1, PULL_STEP_BYTES = 4 << 20 };
/* An output of this size would not stay in the caches anyway. */
enum { UNCACHED_BYTES = 16 << 20, OUTPUT_TRIALS = 4 };
enum { UNSTARTED, PULLING, COPYING };

typedef struct {
    int64_t length;
    const char *source; /* Null if the bytes follow. */
    ProcessKey sender;
} Envelope;

typedef struct {
    _Alignas(128) atomic_ullong written;
    uint64_t known_read; /* Spares the sender a look at the receiver's line. */
    _Alignas(128) atomic_ullong read;
    atomic_bool cannot_pull, prefers_copy[PULL_RANGES];
    /* The receiver's own. It times long messages, to choose the way for the next one. */
    _Alignas(128) StoreCosts pull_costs[PULL_RANGES], output_costs;
    int64_t started;
    bool is_pulled, is_streamed;
    _Alignas(128) atomic_ullong posted;
    _Alignas(128) atomic_bool is_broken;
    _Alignas(4096) char ring[RING_BYTES];
} Mailbox;

typedef struct {
    _Alignas(128) atomic_uint rings;
    atomic_uint sleepers;
} Bell;

size_t mailbox_bytes(int ranks) { return ranks * ranks * sizeof(Mailbox) + ranks * sizeof(Bell); }

static Mailbox *box_of(const Mailboxes *boxes, int sender, int receiver) {
    return (Mailbox *)boxes->memory + sender * boxes->size + receiver;
}
static Bell *bell_of(const Mailboxes *boxes, int rank) { return (Bell *)box_of(boxes, boxes->size, 0) + rank; }
static int64_t padded(int64_t bytes) { return (bytes + ENVELOPE_BYTES - 1) & -ENVELOPE_BYTES; }

/* The bytes of a transfer's next step from this position of the ring. */
static int64_t next_step(const Transfer *transfer, uint64_t position, int64_t most) {
    return lesser(lesser(transfer->length - transfer->done, STEP_BYTES), lesser(most, RING_BYTES - position % RING_BYTES));
}

static Advance publish(const Mailboxes *boxes, const Transfer *transfer, atomic_ullong *counter, uint64_t position) {
    const bool has_moved = position != atomic_load_explicit(counter, memory_order_relaxed);
    if (has_moved) atomic_store(counter, position), ring_bell(boxes, transfer->peer);
    return transfer->stage == COPYING && transfer->done == transfer->length ? FINISHED : has_moved ? MOVED : STUCK;
}

Advance advance_send(const Mailboxes *boxes, Transfer *transfer) {
    Mailbox *box = box_of(boxes, boxes->rank, transfer->peer);
    uint64_t position = box->written;
    if (transfer->stage == PULLING && box->read >= transfer->end) {
        if (!box->cannot_pull) return FINISHED;
        transfer->stage = COPYING;
    }
    if (box->is_broken) return BROKEN;
    if (position - box->known_read > RING_BYTES - 2 * STEP_BYTES) box->known_read = box->read;
    if (transfer->stage == UNSTARTED && position - box->known_read < RING_BYTES) {
        const bool is_pulled =
            transfer->bytes >= LEAST_PULLED_BYTES && !box->cannot_pull && !box->prefers_copy[range_of_pull(transfer->bytes)];
        Envelope *envelope = (Envelope *)(box->ring + position % RING_BYTES);
        *envelope = (Envelope){transfer->length = transfer->bytes};
        if (is_pulled) envelope->source = transfer->data, envelope->sender = own_process_key();
        transfer->stage = is_pulled ? PULLING : COPYING, transfer->end = position += ENVELOPE_BYTES;
    }
    const int64_t bytes = transfer->stage == COPYING ? next_step(transfer, position, RING_BYTES - (position - box->known_read)) : 0;
    if (bytes) memcpy(box->ring + position % RING_BYTES, transfer->data + transfer->done, bytes);
    transfer->done += bytes;
    return publish(boxes, transfer, &box->written, position + padded(bytes));
}

static void begin_long_message(Mailbox *box, const Transfer *transfer) {
    box->is_pulled = transfer->stage == PULLING, box->started = nanoseconds();
    box->is_streamed = !box->is_pulled && transfer->length >= UNCACHED_BYTES && should_stream(&box->output_costs, 1, OUTPUT_TRIALS);
}

static void end_long_message(Mailbox *box, int64_t bytes) {
    const int64_t taken = nanoseconds() - box->started, range = range_of_pull(bytes);
    if (!box->is_pulled && bytes >= UNCACHED_BYTES) record_cost(&box->output_costs, box->is_streamed, taken, bytes);
    record_cost(&box->pull_costs[range], box->is_pulled, taken, bytes);
    box->is_streamed = false;
    box->prefers_copy[range] = !should_stream(&box->pull_costs[range], 1, PULL_TRIALS);
}

/* The envelope stays in the ring until the pull has ended, which is how the sender learns of that. */
static Advance pull(const Mailboxes *boxes, Mailbox *box, Transfer *transfer) {
    const Envelope *envelope = (Envelope *)(box->ring + box->read % RING_BYTES);
    const int64_t bytes = lesser(transfer->length - transfer->done, PULL_STEP_BYTES);
    const bool is_read = read_peer_memory(&envelope->sender, transfer->data + transfer->done, envelope->source + transfer->done, bytes);
    /* Afterwards, as the sender may have freed its buffer at any moment since. */
    if (box->is_broken) return BROKEN;
    transfer->done = is_read ? transfer->done + bytes : 0;
    if (is_read && transfer->done < transfer->length) return MOVED;
    if (is_read) end_long_message(box, transfer->length);
    box->cannot_pull = !is_read;
    transfer->stage = COPYING;
    return publish(boxes, transfer, &box->read, box->read + ENVELOPE_BYTES);
}

Advance advance_receive(const Mailboxes *boxes, Transfer *transfer) {
    Mailbox *box = box_of(boxes, transfer->peer, boxes->rank);
    /* In this order, so that whatever was sent before a break arrives. */
    const bool was_broken = box->is_broken;
    const uint64_t written = box->written;
    uint64_t position = box->read;
    if (position == written) return was_broken ? BROKEN : STUCK;
    if (transfer->stage == UNSTARTED) {
        const Envelope *envelope = (Envelope *)(box->ring + position % RING_BYTES);
        if ((transfer->length = envelope->length) > transfer->bytes) return TOO_LONG;
        transfer->stage = envelope->source ? PULLING : COPYING, position += ENVELOPE_BYTES;
        if (transfer->length >= LEAST_PULLED_BYTES) begin_long_message(box, transfer);
    }
    if (transfer->stage == PULLING) return pull(boxes, box, transfer);
    const int64_t bytes = next_step(transfer, position, written - position);
    char *target = transfer->data + transfer->done, *source = box->ring + position % RING_BYTES;
    if (bytes) box->is_streamed ? stream(target, source, bytes) : (void)memcpy(target, source, bytes);
    /* Another thread may take the next step. */
    if (box->is_streamed) finish_streaming();
    if ((transfer->done += bytes) == transfer->length && transfer->length >= LEAST_PULLED_BYTES) end_long_message(box, transfer->length);
    return publish(boxes, transfer, &box->read, position + padded(bytes));
}

void post_receive(const Mailboxes *boxes, int sender) {
    box_of(boxes, sender, boxes->rank)->posted++;
    ring_bell(boxes, sender);
}
unsigned long long posted_receives(const Mailboxes *boxes, int receiver) { return box_of(boxes, boxes->rank, receiver)->posted; }

bool has_message(const Mailboxes *boxes, int sender) {
    const Mailbox *box = box_of(boxes, sender, boxes->rank);
    return box->written != box->read;
}

void break_off(const Mailboxes *boxes, int sender, int receiver) {
    box_of(boxes, sender, receiver)->is_broken = true;
    ring_bell(boxes, sender), ring_bell(boxes, receiver);
}

bool is_broken(const Mailboxes *boxes, int sender, int receiver) { return box_of(boxes, sender, receiver)->is_broken; }

unsigned listen_to_bell(const Mailboxes *boxes) {
    Bell *bell = bell_of(boxes, boxes->rank);
    bell->sleepers++;
    return bell->rings;
}

void sleep_until_bell(const Mailboxes *boxes, unsigned heard, long long nanoseconds) {
    Bell *bell = bell_of(boxes, boxes->rank);
    if (nanoseconds > 0)
        syscall(SYS_futex, &bell->rings, FUTEX_WAIT, heard, &(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000});
    bell->sleepers--;
}

void ring_bell(const Mailboxes *boxes, int rank) {
    Bell *bell = bell_of(boxes, rank);
    if (bell->sleepers) atomic_fetch_add(&bell->rings, 1), syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL);
}
