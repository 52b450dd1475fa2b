/* Carries out the orders of ../resources.h, through the driver. */
#pragma once

#include "../resources.h"

/* `data` ends with a zero byte. It leaves the thread's context as it was, and never ends a capture in any thread. */
void carry_out(Order *order, const char *data);
/* It is kept for the life of the process, as the CUDA runtime keeps it. Returns a CUDA error or 0. */
int primary_context(int device, void **context);
