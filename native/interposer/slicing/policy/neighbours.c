#include "neighbours.h"

/* A lease that reaches too far is garbage. The margin is for a `now` that is a little stale. */
static bool is_live(const struct vcuda_turn_slot *status, int64_t now) {
    return status->expires_at > now && status->expires_at <= now + 4 * LEASE;
}

struct neighbours neighbours_in(const struct vcuda_turn_slot *slots, int count, int own,
                                int64_t now) {
    struct neighbours found = {.burst_rank = NEVER};
    for (int slot = 0; slot < count; slot++) {
        const struct vcuda_turn_slot *status = &slots[slot];
        found.used += slot == own ? 0 : status->brief_ns;
        if (slot == own || !is_live(status, now))
            continue;
        bool holds = status->state & VCUDA_TURN_HOLDING, burst = status_is_burst(status);
        bool waits = !holds && status->state & VCUDA_TURN_WAITING && (burst || status->rank <= now);
        found.running += !holds && status->state & VCUDA_TURN_RUNNING;
        found.entitled_wants |= ((holds || waits) && !burst) || status->state & VCUDA_TURN_STARVED;
        if (burst)
            found.burst_rank = least(found.burst_rank, clamp(status->rank, 0, NEVER / 2));
        if (holds && (!found.holder.state || status->since > found.holder.since))
            found.holder = *status;
        if (waits && (!found.rival.state || status_precedes(status, &found.rival))) {
            found.rival = *status;
            found.rival_slot = slot;
        }
    }
    return found;
}
