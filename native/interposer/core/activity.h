/* Whether the program is using a card. The monitor's thread sleeps while it is not. */
#pragma once
#include "basics.h"

extern struct activity {
    bool seen;   /* since the monitor last cleared it */
    int eventfd; /* which the monitor opens and polls; -1 before that */
} activity;

void activity_wake(void);

/* Cheap enough for every launch and allocation: only the first after a pause makes a system call.
 */
static inline void activity_note(void) {
    if (!PEEK(activity.seen))
        activity_wake();
}
