/* The memory cap: what its files, one for each way of asking for memory, share. */
#pragma once
#include "core/cards.h"
#include "core/contexts.h"
#include "core/process.h"
#include "core/table.h"
#include "core/usage.h"
#include "reserves.h"

static inline int64_t product(int64_t a, uint64_t b) {
    uint64_t result;
    return as_bytes(__builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result);
}

/* cap.c */
/* Reserves, making room first if it has to. False if the bytes do not fit. */
bool cap_reserve(int card, int64_t bytes);
/* After `attempt` has failed to reserve about that many bytes: tries each way of making room, from
 * the cheapest, until it succeeds. The caller holds no lock, since this may wait for NVML. */
bool cap_make_room(int card, int64_t bytes, bool (*attempt)(void *request), void *request);
/* Whether the tenant is within its cap, making room first if it has to. */
bool cap_holds(int card);
/* Reports a refusal, and returns its error. */
CUresult cap_refuse(int card, int64_t asked);
void cap_commit(int card, int64_t pending, int64_t kept);

/* hidden.c */
/* A call in which the driver may take or return memory without saying how much. */
struct load {
    int card;     /* NO_CARD if there is nothing to charge */
    int64_t free; /* on the whole card, before the call; below 0 if unknown */
};
struct load hidden_begin_load(void);
void hidden_end_load(struct load load, CUresult result);
void hidden_end_unload(struct load load, CUresult result);
/* We hold this memory no longer, but an importer or a sparse array may. */
void hidden_release_lent(int card, int64_t bytes);
/* The last step of cap_make_room: waits for NVML's readings, where they could change the outcome.
 */
bool hidden_make_room(int card, bool (*attempt)(void *request), void *request);
/* Before the program is told how much is free: waits for the measurements that are owed. */
void hidden_catch_up(int card);

/* linear.c */
struct entry linear_begin_free(CUdeviceptr address);
struct entry linear_begin_free_in(CUstream stream, CUdeviceptr address);
CUresult linear_end_free(struct entry allocation, CUresult result);
void linear_track_pooled(CUdeviceptr address, int64_t size, void *pool); /* under usage_lock */
void linear_forget(struct context *context);                             /* under usage_lock */

/* arrays.c */
void arrays_forget(struct context *context); /* under usage_lock */

/* pools.c */
struct pool_request {
    struct pool *pool;
    int64_t size;
    struct draw draw;
    CUstream stream;
    bool may_fit_soon; /* once another thread's call has ended, or another stream's free */
};
CUresult pools_begin_allocation(struct pool_request *request, CUmemoryPool pool, size_t size,
                                CUstream stream);
CUresult pools_end_allocation(const struct pool_request *request, CUresult result,
                              const CUdeviceptr *address);
void pools_freeing(struct pool *pool, int64_t size, CUstream stream);
void pools_freed(struct pool *pool);
void pools_refresh(int card);
void pools_synchronized(void);
void pools_trim(int card);
/* These streams are about to be destroyed. */
void pools_leave_stream(CUstream stream);
void pools_leave_streams(int card);

/* graphs.c */
struct graph_request {
    struct graph *graph;
    bool launches; /* set by the caller, once the request has begun */
    struct draw draws[VCUDA_MAX_CARDS];
};
CUresult graphs_begin_backing(struct graph_request *request, CUgraphExec graph, CUstream stream);
CUresult graphs_end_backing(const struct graph_request *request, CUresult result, CUstream stream);
void graphs_trim(int card);

/* vmm.c */
/* Refunds memory that only exported descriptors kept, if they have been closed. */
void vmm_sweep_exports(void);
/* Something out of our sight may now keep this memory alive. */
void vmm_lend(CUmemGenericAllocationHandle handle);
