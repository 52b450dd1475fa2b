#define _GNU_SOURCE
#include "helper_process.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "messages.h"
#include "nccl.h"
#include "sockets.h"

enum { SUMMARY_SECONDS = 5 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int control = -1;
static bool has_tried;
static atomic_bool has_warned;

static const char *python(void) { return getenv("TOPOCOMM_PYTHON") ?: "python3"; }

void report_lost_helper(void) {
    if (!atomic_exchange(&has_warned, true)) warn("NCCL makes the calls, as topocomm's helper does not run under %s.", python());
}

/* So that the summary comes before the shell's prompt. */
static void await_summary(void) {
    has_warned = true;
    if (control >= 0 && !shutdown(control, SHUT_WR)) receive_all(control, &(char){0}, 1, SUMMARY_SECONDS, NULL);
}

/* The helper ends when this socket closes, so a child must not hold it open. */
static void forget_in_child(void) {
    if (control >= 0) close(control);
    control = -1, has_tried = false, lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* The helper, and what it starts, call the real NCCL. */
static int spawn(char *const *arguments, int input, pid_t *child) {
    size_t count = 0, kept = 1;
    while (environ[count]) count++;
    char *variables[count + 2];
    variables[0] = "TOPOCOMM=0";
    for (size_t i = 0; i < count; i++)
        if (strncmp(environ[i], "TOPOCOMM=", 9)) variables[kept++] = environ[i];
    variables[kept] = NULL;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    const int error = posix_spawnp(child, arguments[0], &files, NULL, arguments, variables);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

/* For `topocomm run`, which says so if no process of its program has come here. */
static void tell_launcher(void) {
    const int file = open(getenv("TOPOCOMM_REACHED") ?: "", O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK);
    if (file >= 0) (void)!write(file, "+", 1), close(file);
}

static void start_helper(void) {
    static bool has_handlers;
    char script[PATH_MAX];
    Dl_info own;
    int ends[2];
    pid_t child;
    tell_launcher();
    if (!dladdr(&control, &own) || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
    const int folder = (strrchr(own.dli_fname, '/') ?: own.dli_fname) - own.dli_fname;
    snprintf(script, sizeof script, "%.*s/../integrations/nccl/__main__.py", folder, own.dli_fname);
    const int error = spawn((char *const[]){(char *)python(), "-P", script, (char *)real.path, NULL}, ends[1], &child);
    close(ends[1]);
    if (error) return (void)close(ends[0]);
    /* It forks at once, so that a program that waits for all its children, or ends them, does not find it. */
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    control = ends[0];
    if (!has_handlers) has_handlers = true, atexit(await_summary), pthread_atfork(NULL, NULL, forget_in_child);
}

bool connect_to_helper(int *questions, int *orders) {
    int asked[2] = {-1, -1}, ordered[2] = {-1, -1};
    pthread_mutex_lock(&lock);
    if (!has_tried) has_tried = true, start_helper();
    const bool is_connected = control >= 0 && !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, asked) &&
                              !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ordered) &&
                              send_two_files(control, (int[]){asked[1], ordered[1]});
    pthread_mutex_unlock(&lock);
    for (int end = is_connected; end < 2; end++) close(asked[end]), close(ordered[end]);
    if (is_connected)
        *questions = asked[0], *orders = ordered[0];
    else
        report_lost_helper();
    return is_connected;
}
