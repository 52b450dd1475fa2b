/* What the library itself reads from the user and says. All other wording is the helper's. */
#pragma once

#include <stdbool.h>

bool is_switched_on(const char *variable);
__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);

/* Keeps the text for ncclGetLastError, and returns the code. */
int remember_error(int code, const char *text);
/* Takes a result of the real NCCL, and returns it. After an error, NCCL's own text is the last. */
int from_nccl(int code);
/* Null if the last error was not ours. */
const char *last_error(void);
