/* How long each kernel has taken so far.
 *
 * A function's length depends on its arguments, which we cannot read. Its grid and the launch
 * before it tell most of its uses apart, so a launch is known by a hash of the three. */
#pragma once
#include "core/basics.h"
#include <stddef.h>

#define COST_SET_BITS 12
#define COSTS_IN_SET 4

/* Threads read and write the fields without a lock: a mixed-up entry is only a poor guess. */
struct cost {
    uint32_t tag;
    uint32_t typical;
    uint32_t weight;  /* what it counts for in the window: more, if it has lately run much longer */
    uint16_t peak_at; /* the second at which that was */
    /* How many exact samples `typical` is the mean of. At 0 it comes from samples that may have
     * been stretched. At -n it also needs n more of those before its launches are batched. */
    int16_t samples;
};

extern struct cost costs[1 << COST_SET_BITS][COSTS_IN_SET];

static inline uint64_t cost_key(uint64_t first, uint64_t second) {
    uint64_t key = (first + 1) * 0x9e3779b97f4a7c15 + second;
    return (key ^ key >> 32) * 0xd6e8feb86659fd93;
}

static inline uint32_t cost_tag(uint64_t key) {
    return (uint32_t)(key >> 16) | 1;
}

/* NULL if the kernel has not been timed. */
static inline struct cost *cost_find(uint64_t key) {
    struct cost *set = costs[key >> (64 - COST_SET_BITS)];
    for (struct cost *cost = set; cost < set + COSTS_IN_SET; cost++)
        if (PEEK(cost->tag) == cost_tag(key))
            return cost;
    return NULL;
}

static inline bool cost_is_stable(const struct cost *cost) {
    return cost && PEEK(cost->samples) >= 0;
}

/* A sample that neighbours may have stretched is not exact. */
void cost_learn(uint64_t key, int64_t duration, bool exact, int64_t now);
/* Forgets the past, too. */
void cost_set(uint64_t key, int64_t duration);
