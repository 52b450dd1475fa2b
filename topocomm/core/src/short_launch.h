/* Writes the parameters of the short kernel, which are all that it would otherwise work out from a table. */
#pragma once

#include "dispatcher.h"

/* For a low-latency call of one piece. False if an array is strided, or is not whole aligned packets. The kernel that
 * reads the table then serves on this GPU, which its peers cannot tell. */
bool fill_short_arguments(const Dispatcher *dispatcher, const Call *call, const Pipeline *pipeline, int g, ShortArguments *arguments);
