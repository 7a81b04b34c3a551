#include "neighbours.h"

/* A lease that reaches too far is garbage. The margin is for a `now` that is a little stale. */
static bool is_live(const struct vcuda_turn_slot *claim, int64_t now) {
    return claim->expires_at > now && claim->expires_at <= now + 4 * LEASE;
}

struct neighbours neighbours_in(const struct vcuda_turn_slot *slots, int count, int own,
                                int64_t now) {
    struct neighbours found = {.burst_rank = NEVER};
    for (int slot = 0; slot < count; slot++) {
        const struct vcuda_turn_slot *claim = &slots[slot];
        found.used += slot == own ? 0 : claim->brief_ns;
        if (slot == own || !is_live(claim, now))
            continue;
        bool holds = claim->state & VCUDA_TURN_HOLDING, burst = claim_is_burst(claim);
        bool waits = !holds && claim->state & VCUDA_TURN_WAITING && (burst || claim->rank <= now);
        found.running += !holds && claim->state & VCUDA_TURN_RUNNING;
        found.owner_wants |= ((holds || waits) && !burst) || claim->state & VCUDA_TURN_STARVED;
        if (burst)
            found.burst_rank = least(found.burst_rank, clamp(claim->rank, 0, NEVER / 2));
        if (holds && (!found.holder.state || claim->since > found.holder.since))
            found.holder = *claim;
        if (waits && (!found.rival.state || claim_precedes(claim, &found.rival))) {
            found.rival = *claim;
            found.rival_slot = slot;
        }
    }
    return found;
}
