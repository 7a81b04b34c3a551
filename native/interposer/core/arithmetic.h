/* Units, bounds and assertions: all that pure code may use. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define MIB ((int64_t)1 << 20)
#define MICROSECOND ((int64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
#define NEVER INT64_MAX

static inline int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t most(int64_t a, int64_t b) {
    return a > b ? a : b;
}
static inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return least(most(value, low), high);
}
static inline int64_t round_up(int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
}

/* Only test builds check. The library that we ship never ends its host program. */
#if VCUDA_CHECKED
#include <assert.h>
#define INVARIANT(condition) assert(condition)
#else
#define INVARIANT(condition) ((void)sizeof(condition))
#endif
