/* The memory cap: what its files, one for each way of asking for memory, share. */
#pragma once
#include "books.h"
#include "table.h"

/* The driver takes the card in pages of this size. */
#define PAGE (2 * MIB)
#define SIZE_CLASSES 22

/* Far above any card and safe to add and round. */
static inline int64_t as_bytes(uint64_t size) {
    return size < (uint64_t)UNCAPPED / 16 ? (int64_t)size : UNCAPPED / 16;
}

static inline int64_t product(int64_t a, uint64_t b) {
    uint64_t result;
    return as_bytes(__builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result);
}

/* A context's record is kept for ever and reused, so a pointer to one never dangles. */
struct context {
    CUcontext handle; /* NULL once it is destroyed */
    CUdevice device;
    int card;
    int64_t cost;
    bool primary, adopted;
    unsigned users;                   /* of a primary or an attached context */
    int64_t small_room[SIZE_CLASSES]; /* free places in pages shared by small allocations */
    struct timer *timer;              /* the slicer's */
    struct context *next;
};

/* cap.c */
/* Reserves, making room first if it has to. False if the bytes do not fit. */
bool cap_reserve(int card, int64_t bytes);
/* Reports a refusal, and returns its error. */
CUresult cap_refuse(int card, int64_t asked);
void cap_settle(int card, int64_t pending, int64_t kept);
void memory_after_fork(void);

/* contexts.c */
CUresult context_find(CUcontext handle, struct context **context);
CUresult context_of_stream(CUstream stream, struct context **context);
/* The card of a device that a call names; NO_CARD leaves the error to the driver. */
CUresult card_to_charge(CUdevice device, int *card);
void contexts_after_fork(void);

/* linear.c */
struct entry linear_begin_free(CUdeviceptr address);
struct entry linear_begin_free_in(CUstream stream, CUdeviceptr address);
CUresult linear_end_free(struct entry allocation, CUresult result);
void linear_track_pooled(CUdeviceptr address, int64_t size, void *pool); /* under books_lock */
void linear_forget(struct context *context);                             /* under books_lock */
void linear_after_fork(void);

/* arrays.c */
void arrays_forget(struct context *context); /* under books_lock */
void arrays_after_fork(void);

/* pools.c */
/* Pools and graphs: held from a reservation until the driver's new figure is booked. */
extern pthread_mutex_t reserves_lock;
struct pool_request {
    struct pool *pool;
    int64_t size, reserved;
    CUstream stream;
};
CUresult pools_begin_allocation(struct pool_request *request, CUmemoryPool pool, size_t size,
                                CUstream stream);
CUresult pools_end_allocation(const struct pool_request *request, CUresult result,
                              const CUdeviceptr *address);
void pools_freeing(struct pool *pool, int64_t size, CUstream stream);
void pools_freed(struct pool *pool);
void pools_refresh(bool synchronized);
void pools_trim(int card);
int64_t reserve_growth(int64_t bytes);
void reserve_grew(int64_t growth);
void pools_after_fork(void);

/* graphs.c */
struct graph_request {
    struct graph *graph;
    bool launches; /* set by the caller, once the request has begun */
    int64_t reserved[VCUDA_MAX_CARDS];
};
CUresult graphs_begin_backing(struct graph_request *request, CUgraphExec graph, CUstream stream);
CUresult graphs_end_backing(const struct graph_request *request, CUresult result, CUstream stream);
void graphs_trim(int card);
void graphs_after_fork(void);

/* vmm.c */
void vmm_sweep_exports(void);
/* Something out of our sight may now keep this memory alive. */
void vmm_lend(CUmemGenericAllocationHandle handle);
void vmm_after_fork(void);
