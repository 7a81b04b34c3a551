/* The background thread that reports to the manager, learns what the driver has taken by itself,
 * and follows changes to the quota. It sleeps while the program leaves the card alone. */
#pragma once
#include "tenant.h"

void monitor_start(void);
void monitor_stop(void);
void monitor_after_fork(void);

extern bool monitor_awake;
void monitor_wake(void);
/* The program is using the card. Cheap enough for every launch and allocation. */
static inline void monitor_notice(void) {
    if (!PEEK(monitor_awake))
        monitor_wake();
}

void monitor_refusal(int card, int64_t asked, int64_t used);
/* Corrects the books by NVML's figure, waiting at most a second for the manager. */
bool monitor_measure(int card);
/* The same after a call that may be frequent: past a small budget, it does not wait. */
void monitor_measure_soon(int card);
/* The same, only if it can be done without the manager. */
bool monitor_measure_here(int card);
