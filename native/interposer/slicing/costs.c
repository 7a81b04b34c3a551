#include "costs.h"

/* If every kernel in flight runs as long as its peak, the window takes this many times longer. */
#define WORST_SURPRISE 64
#define PEAK_MEMORY_SECONDS 10

struct cost costs[1 << COST_PLACE_BITS];

void cost_set(uint64_t key, int64_t duration) {
    struct cost *cost = cost_find(key);
    size_t place = cost_place(key);
    if (!cost)
        cost = &costs[PEEK(costs[place].tag) ? place ^ 1 : place];
    POKE(cost->typical, clamp(duration, 0, UINT32_MAX));
    POKE(cost->weight, clamp(duration, 0, UINT32_MAX));
    POKE(cost->peak_at, 0);
    POKE(cost->tag, cost_tag(key));
}

void cost_learn(uint64_t key, int64_t duration, int64_t now) {
    struct cost *cost = cost_find(key);
    if (!cost) { /* a first run may include loading the kernel, so it makes no peak */
        cost_set(key, duration);
        return;
    }
    duration = clamp(duration, 0, UINT32_MAX);
    int64_t typical = PEEK(cost->typical), weight = PEEK(cost->weight), second = now / SECOND;
    bool remembered = second - PEEK(cost->peak_at) <= PEAK_MEMORY_SECONDS;
    int64_t risk = 0;
    if (remembered)
        risk = weight > typical ? weight : typical / WORST_SURPRISE;
    if (duration / WORST_SURPRISE >= risk / 2) {
        risk = most(risk, duration / WORST_SURPRISE);
        POKE(cost->peak_at, second);
    }
    typical = duration < typical / 2 ? duration : (typical + duration) / 2;
    POKE(cost->typical, typical);
    POKE(cost->weight, most(typical, risk));
}
