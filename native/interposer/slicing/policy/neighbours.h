/* What the other processes on a card say of themselves, summed up from the turn page. */
#pragma once
#include "core/arithmetic.h"
#include "formats.h"

/* How long a process that is killed, stopped or frozen keeps its status. */
#define LEASE (50 * MILLISECOND)

struct neighbours {
    /* Who has the turn, and who is first in line for it. A state of 0 means nobody. */
    struct vcuda_turn_slot holder, rival;
    int rival_slot;
    int running;         /* how many have work on the card without the turn */
    bool entitled_wants; /* some tenant within its share wants the card, so bursters must stop */
    int64_t burst_rank;  /* the lowest of any burster, or NEVER */
    uint64_t used;       /* the sum of their running totals of time without the turn */
};

struct neighbours neighbours_in(const struct vcuda_turn_slot *slots, int count, int own,
                                int64_t now);

static inline bool status_is_burst(const struct vcuda_turn_slot *status) {
    return status->state & VCUDA_TURN_BURST;
}

/* A process within its share goes before one that bursts beyond it. Then the lowest rank goes
 * first, and then the longest wait. */
static inline bool status_precedes(const struct vcuda_turn_slot *a,
                                   const struct vcuda_turn_slot *b) {
    if (status_is_burst(a) != status_is_burst(b))
        return status_is_burst(b);
    return a->rank != b->rank ? a->rank < b->rank : a->since < b->since;
}

/* How many others the driver is dividing the card among. */
static inline int neighbours_on_card(const struct neighbours *neighbours) {
    return neighbours->running + (neighbours->holder.state != 0);
}
