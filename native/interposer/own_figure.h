/* NVML's figure for this process, read without a manager. NVML speaks in host PIDs, which a
 * container cannot learn. Ours counts as proven only if NVML did not list it just before our first
 * context, and does afterwards. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

void own_figure_before_context(int card);
bool own_figure_is_possible(void);
/* Bytes, or 0 if there is no proven figure. It takes milliseconds, so hold no lock. */
uint64_t own_figure(int card);
void own_figure_after_fork(void);
