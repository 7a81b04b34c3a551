/* How long each kernel has taken so far. A kernel is known by a hash of its function and grid. */
#pragma once
#include "basics.h"
#include <stddef.h>

#define COST_PLACE_BITS 14
/* Stands for a function in whatever shape it last ran. */
#define ANY_SHAPE UINT64_MAX

/* Threads read and write the fields without a lock: a mixed-up entry is only a poor guess. */
struct cost {
    uint32_t tag;
    uint32_t typical;
    uint32_t weight;  /* what it counts for in flight: more, if it has lately run much longer */
    uint32_t peak_at; /* the second at which that was */
};

extern struct cost costs[1 << COST_PLACE_BITS];

static inline uint64_t cost_key(const void *what, uint64_t shape) {
    uint64_t key = ((uintptr_t)what + 1) * 0x9e3779b97f4a7c15 + shape;
    return (key ^ key >> 32) * 0xd6e8feb86659fd93;
}

static inline size_t cost_place(uint64_t key) {
    return key >> (64 - COST_PLACE_BITS);
}
static inline uint32_t cost_tag(uint64_t key) {
    return (uint32_t)(key >> 16) | 1;
}

/* NULL if the kernel has not been timed. */
static inline struct cost *cost_find(uint64_t key) {
    struct cost *cost = &costs[cost_place(key)], *other = &costs[cost_place(key) ^ 1];
    if (PEEK(cost->tag) == cost_tag(key))
        return cost;
    return PEEK(other->tag) == cost_tag(key) ? other : NULL;
}

void cost_learn(uint64_t key, int64_t duration, int64_t now);
/* Forgets the past, too. */
void cost_set(uint64_t key, int64_t duration);
