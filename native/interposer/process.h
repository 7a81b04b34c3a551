/* The library's life in a process: start, fork and exit. */
#pragma once
#include <stdbool.h>

/* Makes this process a member of its tenant. Every hook that charges anything calls it first, since
 * a forked child, or a program that went round our cuInit, has not been through that. */
bool process_ready(void);
