/* The background thread that reports to the manager, learns what the driver has taken by itself,
 * and follows changes to the quota. It sleeps while the program leaves the card alone. */
#pragma once
#include "core/tenant.h"

void monitor_refusal(int card, int64_t asked, int64_t used);

/* A call has changed the card's memory by an amount that only NVML can tell, so a measurement is
 * owed. This does not wait for it. The other arguments are those of usage_guess. */
void monitor_owe(int card, int64_t guess, int64_t refund);
/* Waits for a new NVML reading, which corrects this process's charge. False if none came. After
 * one wait has timed out, at a second, later calls return at once until an answer arrives. */
bool monitor_measure(int card);
/* The same, only if a measurement is owed. Says whether one was. */
bool monitor_measure_if_owed(int card);
/* Whether a new NVML reading could change this process's charge: a request is unanswered, or our
 * records have changed since the last request. */
bool monitor_is_behind(int card);
