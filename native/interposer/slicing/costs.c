#include "costs.h"
#include "policy/estimate.h"

/* If every kernel in flight runs as long as its peak, the window takes this many times longer. */
#define WORST_SURPRISE 64
#define PEAK_MEMORY_SECONDS 10
#define SAMPLES_AVERAGED 8
#define BOUNDS_GATHERED 4

struct cost costs[1 << COST_SET_BITS][COSTS_IN_SET];

void cost_set(uint64_t key, int64_t duration) {
    struct cost *cost = cost_find(key), *set = costs[key >> (64 - COST_SET_BITS)];
    for (int place = 0; !cost && place < COSTS_IN_SET; place++)
        cost = PEEK(set[place].tag) ? NULL : &set[place];
    cost = cost ?: &set[cost_tag(key) / 2 % COSTS_IN_SET];
    POKE(cost->typical, clamp(duration, 0, UINT32_MAX));
    POKE(cost->weight, clamp(duration, 0, UINT32_MAX));
    POKE(cost->samples, 1);
    POKE(cost->tag, cost_tag(key));
}

void cost_learn(uint64_t key, int64_t duration, bool exact, int64_t now) {
    struct cost *cost = cost_find(key);
    if (!cost) {
        cost_set(key, duration);
        if (!exact && (cost = cost_find(key)))
            POKE(cost->samples, 1 - BOUNDS_GATHERED);
        return;
    }
    duration = clamp(duration, 0, UINT32_MAX);
    int64_t typical = PEEK(cost->typical), weight = PEEK(cost->weight), risk = 0;
    uint16_t second = now / SECOND;
    if ((uint16_t)(second - PEEK(cost->peak_at)) <= PEAK_MEMORY_SECONDS)
        risk = weight > typical ? weight : typical / WORST_SURPRISE;
    if (duration / WORST_SURPRISE >= risk / 2) {
        risk = most(risk, duration / WORST_SURPRISE);
        POKE(cost->peak_at, second);
    }
    /* A mean charges a kernel of varying length rightly. But after a change this large, a slow
     * mean would leave the card idle or overfull for many launches. */
    bool changed = most(duration, typical) > 2 * least(duration, typical) + MILLISECOND;
    int64_t samples = PEEK(cost->samples);
    if (exact) {
        samples = changed ? 1 : clamp(samples + 1, 1, SAMPLES_AVERAGED);
        typical += (duration - typical) / samples;
    } else if (changed) {
        samples = 1 - BOUNDS_GATHERED;
        typical = duration;
    } else if (samples <= 0) {
        bool alike = duration > typical - SHORTEST_INTERRUPTION &&
                     duration < typical + SHORTEST_INTERRUPTION;
        typical =
            alike ? typical + (duration - typical) / BOUNDS_GATHERED : least(typical, duration);
        samples += samples < 0;
    }
    POKE(cost->samples, samples);
    POKE(cost->typical, typical);
    POKE(cost->weight, most(typical, risk));
}
