#include "reserves.h"

/* How much a reserve grows by is not documented. Assume this, until one grows by less. */
#define LARGEST_STEP (32 * MIB)

static int64_t step = LARGEST_STEP;

int64_t reserve_growth(int64_t bytes) {
    return round_up(most(bytes, 0), step);
}

bool reserve_claim(struct reserve *reserve, int64_t bytes, int64_t idle, struct claim *claim) {
    int64_t reserved = reserve_growth(bytes - most(idle, 0));
    if (reserved && !books_reserve(reserve->card, reserved))
        return false;
    *claim = (struct claim){reserve_growth(bytes), reserved};
    reserve->claimed += claim->bytes;
    reserve->ever_claimed += claim->bytes;
    reserve->ahead += reserved;
    return true;
}

uint64_t reserve_begin_reading(struct reserve *reserve) {
    return ++reserve->readings_begun;
}

bool reserve_end_reading(struct reserve *reserve, uint64_t reading, int64_t size,
                         struct claim claim) {
    /* A reading that began later has seen all that this one had to. */
    if (reading < reserve->reading_booked)
        size = reserve->size;
    else
        reserve->reading_booked = reading;
    reserve->claimed -= claim.bytes;
    /* What a trim has released stays charged while a call under way may be counting on it. */
    int64_t growth = size - reserve->size;
    int64_t ahead = clamp(reserve->ahead - growth, 0, reserve->claimed);
    bool overgrown = growth > reserve->ahead;
    if (growth || ahead != reserve->ahead)
        books_settle(reserve->card, reserve->ahead - ahead, growth);
    reserve->size = size;
    reserve->ahead = ahead;
    if (growth > 0)
        step = least(step, growth & -growth);
    return overgrown;
}
