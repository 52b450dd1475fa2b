/* The helper: a Python process beside the program, which tests, measures, plans and compiles for all its ranks.
 *
 * It starts with the first communicator, and ends with the program, when it prints the summary. */
#pragma once

#include <stdbool.h>

/* Gives a new rank its sockets for questions and for orders. False, after one warning, if there is no helper. */
bool connect_to_helper(int *questions, int *orders);
/* Warns once. */
void report_lost_helper(void);
