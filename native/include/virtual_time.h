/* The one thing that the simulated card and the player know about virtual time. */
#pragma once
#include <stdint.h>

/* Keeps the calling thread busy for so long. It exists only in virtual time, where spinning on the
 * clock would work too, but slowly. */
__attribute__((weak, visibility("default"))) void vcudaVirtualWork(int64_t nanoseconds);
