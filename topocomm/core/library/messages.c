#include "messages.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "nccl.h"

static char error_text[ANSWER_BYTES];
static atomic_bool is_ours;

bool is_switched_on(const char *variable) {
    static const char *const off[] = {"0", "false", "no", "off"};
    char word[8];
    if (sscanf(getenv(variable) ?: "", "%7s", word) != 1) return false;
    for (size_t i = 0; i < sizeof off / sizeof *off; i++)
        if (strcasecmp(word, off[i]) == 0) return false;
    return true;
}

void warn(const char *format, ...) {
    char text[ANSWER_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    /* A path may hold what a terminal would obey. */
    for (char *each = text; *each; each++)
        if ((unsigned char)*each < ' ') *each = '?';
    fprintf(stderr, "topocomm: warning: %s\n", text);
}

int remember_error(int code, const char *text) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    snprintf(error_text, sizeof error_text, "topocomm: %.2000s", text);
    is_ours = true;
    pthread_mutex_unlock(&lock);
    return code;
}

int from_nccl(int code) {
    if (code && code != NCCL_IN_PROGRESS) is_ours = false;
    return code;
}

const char *last_error(void) { return is_ours ? error_text : NULL; }
