/* Sends between the processes of a machine. No function waits, so one thread can move any number of transfers along.
 *
 * Each direction has a ring in shared memory. A message is an envelope and then its bytes. For a long one the envelope
 * has only their address, and the receiver pulls them. If it cannot, it says so, and the sender writes them after all.
 * One thread at a time may use a rank's mailboxes, and must finish each direction's transfers in order. */
#pragma once

#include <stddef.h>

#include "../interface.h"

size_t mailbox_bytes(int ranks);

/* A send is FINISHED once its buffer is free. One that is TOO_LONG or BROKEN ends its direction. */
Advance advance_send(const Mailboxes *boxes, Transfer *transfer);
Advance advance_receive(const Mailboxes *boxes, Transfer *transfer);
/* The count of a direction's receives, for a sender that waits until its own has been asked for. */
void post_receive(const Mailboxes *boxes, int sender);
unsigned long long posted_receives(const Mailboxes *boxes, int receiver);
bool has_message(const Mailboxes *boxes, int sender);
/* For a rank that gives up on a transfer. It may then free its buffer. */
void break_off(const Mailboxes *boxes, int sender, int receiver);
bool is_broken(const Mailboxes *boxes, int sender, int receiver);

/* To sleep until something happens: listen, try every transfer once more, and then sleep, if only for no time. */
unsigned listen_to_bell(const Mailboxes *boxes);
void sleep_until_bell(const Mailboxes *boxes, unsigned heard, long long nanoseconds);
void ring_bell(const Mailboxes *boxes, int rank);
