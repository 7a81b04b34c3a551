/* What the memory cap and the slicer know of each context. */
#pragma once
#include "tenant.h"

#define SIZE_CLASSES 22
#define ESTIMATE_UNKNOWN_CARD (320 * MIB)

/* A context's record is kept for ever and reused, so a pointer to one never dangles. */
struct context {
    CUcontext handle; /* NULL once it is destroyed */
    CUdevice device;
    int card;
    int64_t cost;
    bool primary, adopted;
    bool retired;   /* a destroyed green context, whose memory lasts as long as the primary */
    bool early;     /* seen in use while a creation was under way, which may prove to be its own */
    bool ending;    /* the driver is destroying it */
    unsigned users; /* of a primary or an attached context */
    int64_t small_room[SIZE_CLASSES]; /* free places in pages shared by small allocations */
    struct timer *timer;              /* the slicer's */
    struct context *next;
};

/* The context whose memory a call in this stream takes. */
CUresult context_to_charge(CUstream stream, struct context **context);
/* The same, but it fails while the driver is making or destroying that context. A profiler's
 * callback can use it then, and an event that we made for it could outlive it. */
CUresult context_of_stream(CUstream stream, struct context **context);
/* The record of a handle. One is made, and charged, for a context that we did not see made. */
CUresult context_find_or_adopt(CUcontext handle, struct context **context);
/* What a new context is likely to cost. */
int64_t context_estimate(CUdevice device, int card);

/* The rest is under usage_lock. */

extern struct context *contexts;
/* The changes that the driver is making to a card's contexts. */
extern struct context_changes {
    unsigned creations, primary_creations, primary_endings;
    uint64_t creations_begun;
} context_changes[VCUDA_MAX_CARDS];

/* The first record for which the condition holds of `each`, or NULL. */
#define FIND_CONTEXT(condition)                                                                    \
    ({                                                                                             \
        struct context *each = contexts;                                                           \
        while (each && !(condition))                                                               \
            each = each->next;                                                                     \
        each;                                                                                      \
    })

struct context *context_with_handle(CUcontext handle);
struct context *primary_context_on(int card);
/* Charges the context's cost too. */
struct context *context_add(struct context contents);

static inline bool goes_with_primary(const struct context *context) {
    return context->primary || context->adopted;
}
