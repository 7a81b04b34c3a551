/* What the memory cap and the slicer know of each context. */
#pragma once
#include "driver.h"

#define SIZE_CLASSES 22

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
void contexts_after_fork(void);
