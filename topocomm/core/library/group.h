/* NCCL's groups. Its own calls go into its own group at once. Ours wait for the end, and are launched just before NCCL's. */
#pragma once

#include "request.h"

bool is_in_group(void);
/* Takes over the request's reference to its rank. */
int add_to_group(const Request *request);
/* Makes the end of the group give this error too, as NCCL's does. Returns it. */
int fail_group(int error);
