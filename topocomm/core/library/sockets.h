/* Whole messages, and descriptors, over Unix sockets. Each function gives false once the other end has gone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool send_all(int socket, const void *data, size_t bytes);
bool send_two_files(int socket, const int files[2]);
/* Also false after so many seconds of silence, unless those are negative. A descriptor that comes along goes to `file`. */
bool receive_all(int socket, void *data, size_t bytes, int seconds, int *file);
