/* What pools and graphs have in common: a reserve that the driver grows in steps, and keeps.
 *
 * No lock is held across the driver's calls, which can wait for the card or for a profiler's
 * callback. So several calls can draw on a reserve at once. Each says what it may draw, and has
 * bytes reserved for as much of that as the reserve may lack. A reserve is charged `size + ahead`,
 * and `ahead <= drawn` once it has been read. Everything here is under usage_lock. */
#pragma once
#include "core/usage.h"

/* How often, a millisecond apart, to look whether another thread's call has ended. */
#define RESERVE_PATIENCE 1000

struct reserve {
    int card;
    int64_t size;        /* as the driver last gave it */
    int64_t ahead;       /* charged in advance, for growth that calls under way may cause */
    int64_t drawn;       /* what those calls may draw in all */
    uint64_t ever_drawn; /* a running total, which may wrap */
    uint64_t queries_begun, query_applied;
};

/* One call's use of a reserve, from before the driver is asked until the reserve is read again. */
struct draw {
    int64_t bytes, reserved;
};

/* By how much a reserve grows for that many bytes. */
int64_t reserve_growth(int64_t bytes);
/* Begins a draw of `bytes`, of which the reserve is known to have `idle` to give. False if the
 * growth for the rest does not fit. */
bool reserve_draw(struct reserve *reserve, int64_t bytes, int64_t idle, struct draw *draw);

/* Ask the driver for the reserve's size between these two, without the lock. The second ends the
 * draw, which may be empty, and says whether the reserve grew by more than was reserved. */
uint64_t reserve_begin_query(struct reserve *reserve);
bool reserve_end_query(struct reserve *reserve, uint64_t query, int64_t size, struct draw draw);
