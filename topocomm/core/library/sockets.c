#define _GNU_SOURCE
#include "sockets.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "../src/timing.h"

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(2 * sizeof(int))];
} Files;

bool send_all(int socket, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t sent = send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return false;
        done += sent > 0 ? sent : 0;
    }
    return true;
}

bool send_two_files(int socket, const int files[2]) {
    Files control = {{.cmsg_len = CMSG_LEN(2 * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    const struct msghdr message = {NULL, 0, &(struct iovec){"", 1}, 1, &control, sizeof control};
    memcpy(CMSG_DATA(&control.header), files, 2 * sizeof(int));
    ssize_t sent;
    while ((sent = sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 && errno == EINTR) continue;
    return sent == 1;
}

static bool await_data(int socket, int seconds) {
    for (const int64_t end = nanoseconds() + seconds * 1000000000LL; seconds < 0 || nanoseconds() < end;)
        if (poll(&(struct pollfd){socket, POLLIN}, 1, seconds < 0 ? -1 : 1000) > 0) return true;
    return false;
}

bool receive_all(int socket, void *data, size_t bytes, int seconds, int *file) {
    for (size_t done = 0; done < bytes;) {
        Files control;
        struct msghdr message = {NULL, 0, &(struct iovec){(char *)data + done, bytes - done}, 1, &control, file ? sizeof control : 0};
        if (socket < 0 || !await_data(socket, seconds)) return false;
        const ssize_t received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
        if (received < 0 && errno == EINTR) continue;
        if (received <= 0) return false;
        if (CMSG_FIRSTHDR(&message)) memcpy(file, CMSG_DATA(&control.header), sizeof(int));
        done += received;
    }
    return true;
}
