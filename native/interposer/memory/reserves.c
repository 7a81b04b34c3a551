#include "reserves.h"

/* How much a reserve grows by is not documented. Assume this, until one grows by less. */
#define LARGEST_STEP (32 * MIB)

static int64_t step = LARGEST_STEP;

int64_t reserve_growth(int64_t bytes) {
    return round_up(most(bytes, 0), step);
}

bool reserve_draw(struct reserve *reserve, int64_t bytes, int64_t idle, struct draw *draw) {
    int64_t reserved = reserve_growth(bytes - most(idle, 0));
    if (reserved && !usage_reserve(reserve->card, reserved))
        return false;
    *draw = (struct draw){reserve_growth(bytes), reserved};
    reserve->drawn += draw->bytes;
    reserve->ever_drawn += draw->bytes;
    reserve->ahead += reserved;
    return true;
}

uint64_t reserve_begin_query(struct reserve *reserve) {
    return ++reserve->queries_begun;
}

bool reserve_end_query(struct reserve *reserve, uint64_t query, int64_t size, struct draw draw) {
    /* A query that began later has seen all that this one had to. */
    if (query < reserve->query_applied)
        size = reserve->size;
    else
        reserve->query_applied = query;
    reserve->drawn -= draw.bytes;
    /* What a trim has released stays charged while a call under way may be counting on it. */
    int64_t growth = size - reserve->size;
    int64_t ahead = clamp(reserve->ahead - growth, 0, reserve->drawn);
    bool overgrown = growth > reserve->ahead;
    if (growth || ahead != reserve->ahead)
        usage_commit(reserve->card, reserve->ahead - ahead, growth);
    reserve->size = size;
    reserve->ahead = ahead;
    if (growth > 0)
        step = least(step, growth & -growth);
    return overgrown;
}
