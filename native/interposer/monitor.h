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

/* A call has changed the card's memory by an amount that only NVML can tell, so a measurement is
 * owed. This does not wait for it. The other arguments are those of books_guess. */
void monitor_owe(int card, int64_t guess, int64_t refund);
/* Corrects the books by a new figure from NVML, and says whether there was one. It waits at most a
 * second, and after that not at all until the manager is heard from again. */
bool monitor_measure(int card);
/* The same, only if a measurement is owed. Says whether one was. */
bool monitor_measure_if_owed(int card);
/* Whether the books have changed since NVML's last figure was asked for, or it is yet to come. */
bool monitor_is_behind(int card);
