#define _GNU_SOURCE
#include "rank.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../src/libraries.h"
#include "../src/orders.h"
#include "helper_process.h"
#include "messages.h"
#include "sockets.h"

/* Each of the helper's own waits has a shorter deadline. */
enum { ANSWER_SECONDS = 3600, TABLE_BUCKETS = 256 };

static pthread_rwlock_t table_lock = PTHREAD_RWLOCK_INITIALIZER;
static Rank *table[TABLE_BUCKETS];

/* setenv would free the old list under any thread that is reading it. Only the first few orders of a program come here. */
static void add_variable(const char *assignment) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const size_t name_bytes = strcspn(assignment, "=") + 1;
    size_t count = 0, kept = 0;
    pthread_mutex_lock(&lock);
    char **old = environ;
    while (old && old[count]) count++;
    char **list = calloc(count + 2, sizeof *list), *copy = strdup(assignment);
    for (size_t i = 0; list && i < count && old[i]; i++)
        if (strncmp(old[i], assignment, name_bytes)) list[kept++] = old[i];
    if (list && copy) list[kept] = copy, __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
}

static void carry_out_own(Rank *rank, Order *order, const char *data, int file) {
    if (order->action == SHARE_FILE) {
        void *address = mmap(NULL, order->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (address != MAP_FAILED) rank->mapping = address, rank->mapped_bytes = order->bytes, order->result = (uintptr_t)address;
        close(file);
    } else if (order->action == KEEP_FILE) {
        if (file >= 0 && rank->file_count < KEPT_FILES) order->result = 1 + (rank->files[rank->file_count++] = file);
    } else if (order->action == SET_VARIABLE) {
        add_variable(data);
    } else if (order->action == ALLOW_UNMAP) {
        rank->may_unmap = true;
    } else {
        carry_out(order, data);
    }
}

/* In a thread of its own, so that a peer's first call never waits for this rank's program. */
static void *serve_orders(void *argument) {
    Rank *rank = argument;
    SentOrder sent;
    for (int file = -1; receive_all(rank->orders, &sent, sizeof sent, -1, &file); file = -1) {
        char *data = calloc(sent.data_bytes + 1, 1);
        const bool is_whole = data && receive_all(rank->orders, data, sent.data_bytes, ANSWER_SECONDS, NULL);
        if (is_whole) carry_out_own(rank, &sent.order, data, file);
        free(data);
        if (!is_whole || !send_all(rank->orders, &sent, sizeof sent)) break;
    }
    shutdown(rank->orders, SHUT_RDWR);
    release_rank(rank);
    return NULL;
}

Rank *new_rank(void) {
    Rank *rank = calloc(1, sizeof(Rank));
    pthread_t thread;
    if (!rank || !connect_to_helper(&rank->questions, &rank->orders)) return free(rank), NULL;
    pthread_mutex_init(&rank->asking, NULL);
    pthread_mutex_init(&rank->lock, NULL);
    rank->references = 2;
    if (start_thread(&thread, serve_orders, rank)) return pthread_detach(thread), rank;
    rank->references = 1;
    release_rank(rank);
    return NULL;
}

void hold_rank(Rank *rank) { rank->references++; }

void release_rank(Rank *rank) {
    if (--rank->references) return;
    for (int i = 0; i < KIND_BUCKETS; i++)
        for (KnownKind *each; (each = rank->kinds[i]); free(each)) rank->kinds[i] = each->next;
    if (rank->may_unmap && rank->mapping) munmap(rank->mapping, rank->mapped_bytes);
    while (rank->file_count) close(rank->files[--rank->file_count]);
    close(rank->questions), close(rank->orders);
    free(rank);
}

static Rank **link_to(void *comm) {
    Rank **link = &table[mix(0, (uintptr_t)comm) % TABLE_BUCKETS];
    while (*link && (*link)->comm != comm) link = &(*link)->next_in_table;
    return link;
}

void enter_rank(Rank *rank) {
    hold_rank(rank);
    pthread_rwlock_wrlock(&table_lock);
    Rank **link = link_to(rank->comm);
    /* One that is there has been destroyed without our knowledge. */
    rank->next_in_table = *link ? (*link)->next_in_table : NULL, *link = rank;
    pthread_rwlock_unlock(&table_lock);
}

Rank *find_rank(void *comm) {
    pthread_rwlock_rdlock(&table_lock);
    Rank *rank = *link_to(comm);
    if (rank) hold_rank(rank);
    pthread_rwlock_unlock(&table_lock);
    return rank;
}

Rank *take_rank(void *comm) {
    pthread_rwlock_wrlock(&table_lock);
    Rank **link = link_to(comm), *rank = *link;
    if (rank) *link = rank->next_in_table;
    pthread_rwlock_unlock(&table_lock);
    return rank;
}

int order_streams_of(Rank *rank, int (*step)(Rank *)) {
    pthread_mutex_lock(&rank->lock);
    const int error = rank->is_leaving ? 0 : step(rank);
    pthread_mutex_unlock(&rank->lock);
    return error;
}

int end_late_launch(Rank *rank) { return atomic_exchange(&rank->is_launching, false) ? end_launch(rank) : 0; }

int after_launch(Rank *rank, int result) {
    rank->is_launching = result == NCCL_IN_PROGRESS;
    const int error = result == NCCL_IN_PROGRESS ? 0 : order_streams_of(rank, end_launch);
    return result ?: error;
}

bool await_answer(Rank *rank, Answer *answer) {
    if (receive_all(rank->questions, answer, sizeof *answer, ANSWER_SECONDS, NULL)) return true;
    /* A late answer must not pass for that of the next question. */
    shutdown(rank->questions, SHUT_RDWR);
    return false;
}

bool ask(Rank *rank, const Question *question, const void *data, size_t bytes, Answer *answer) {
    pthread_mutex_lock(&rank->asking);
    const bool is_answered =
        send_all(rank->questions, question, sizeof *question) && send_all(rank->questions, data, bytes) && await_answer(rank, answer);
    pthread_mutex_unlock(&rank->asking);
    return is_answered;
}

int explain_failure(Rank *rank, const Mismatch *mismatch) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const GroupConfig *config = rank->dispatcher.config;
    if (!rank->error) {
        Question question = {EXPLAIN};
        Answer answer;
        if (mismatch) memcpy(question.call, mismatch->call, NAME_BYTES);
        if (!ask(rank, &question, mismatch ? mismatch->descriptions : NULL, mismatch ? config->size * sizeof(Description) : 0, &answer)) {
            fail(config->state, LOST_HELPER, 1ULL << config->state->process, "", "");
            answer.error = NCCL_SYSTEM_ERROR;
            snprintf(answer.text, ANSWER_BYTES, "The helper of rank %d has ended, so the communicator has failed.", config->first_local);
            warn("%s", answer.text);
        }
        pthread_mutex_lock(&lock);
        if (!rank->error) memcpy(rank->error_text, answer.text, ANSWER_BYTES), rank->error = answer.error;
        pthread_mutex_unlock(&lock);
    }
    return remember_error(rank->error, rank->error_text);
}
