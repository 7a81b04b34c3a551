/* Stream-ordered pools. A pool is charged what the driver says it has reserved, used or not. */
#include "memory.h"
#include <stdlib.h>

/* Under usage_lock. A pool's record is kept for ever and reused, so a pointer to one never dangles,
 * and a card's list can be walked without the lock. */
struct pool {
    struct pool *next;
    int card;
    struct reserve reserve;
    CUmemoryPool handle; /* NULL while the record is spare */
    int64_t allocations; /* those under way too */
    unsigned visitors;   /* threads that are passing its handle to the driver for us */
    unsigned queriers;   /* those of them that are passing `queried` */
    CUstream queried;
    int64_t freeing; /* since the last synchronize */
    uint64_t frees;
    int freers; /* streams that have freed since it was empty: 0, 1, or 2 for more */
    CUstream freeing_in;
    bool unobserved; /* that stream is on this card, still exists, and was not seen to finish */
    bool closed;     /* to visitors, since it is being destroyed or has been */
    bool destroyed;  /* its memory goes with its last allocation */
};

/* Both change under usage_lock. A pool of host memory has an entry with no owner. */
static struct table by_handle;
static struct pool *_Atomic pools[VCUDA_MAX_CARDS];

#define FOR_EACH_POOL(pool, card) for (struct pool *pool = pools[card]; pool; (pool) = (pool)->next)

static void after_fork(void) {
    by_handle = (struct table){0};
    for (int card = 0; card < VCUDA_MAX_CARDS; card++)
        pools[card] = NULL;
}

LISTENER(.after_fork = after_fork);

static struct pool *find(CUmemoryPool handle) {
    HOLD(&usage_lock);
    const struct entry *known = table_find(&by_handle, (uintptr_t)handle);
    return known ? known->owner : NULL;
}

static struct pool *spare_record(int card) {
    FOR_EACH_POOL (pool, card)
        if (!pool->handle)
            return pool;
    struct pool *pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct pool){.next = pools[card], .card = card, .reserve.card = card};
        pools[card] = pool;
    }
    return pool;
}

/* A pool that we have not seen before is taken to be on `card`. */
static CUresult learn(CUmemoryPool handle, int card) {
    HOLD(&usage_lock);
    if (!handle || table_find(&by_handle, (uintptr_t)handle))
        return CUDA_SUCCESS;
    struct pool *pool = card >= 0 ? spare_record(card) : NULL;
    if ((card >= 0 && !pool) ||
        !table_put(&by_handle, (struct entry){.key = (uintptr_t)handle, .owner = pool}))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (pool) {
        pool->handle = handle;
        pool->freeing = pool->freers = 0;
        pool->unobserved = pool->closed = pool->destroyed = false;
    }
    return CUDA_SUCCESS;
}

/* The caller holds usage_lock. */
static void drop_if_gone(struct pool *pool) {
    if (!pool->destroyed || pool->allocations || pool->visitors)
        return;
    reserve_end_query(&pool->reserve, reserve_begin_query(&pool->reserve), 0, (struct draw){0});
    pool->handle = NULL;
}

/* If this succeeds, the pool is not destroyed until end_visit_to. */
static bool begin_visit_to(struct pool *pool, bool only_if_charged) {
    HOLD(&usage_lock);
    bool open = pool->handle && !pool->closed && (pool->reserve.size || !only_if_charged);
    pool->visitors += open;
    return open;
}

static void end_visit_to(struct pool *pool) {
    HOLD(&usage_lock);
    pool->visitors--;
    drop_if_gone(pool);
}

/* Waits until no thread is passing the pool's handle or stream to the driver for us. It gives up
 * after a second, since we may be in a profiler's callback from inside that very call. */
static void wait_until_none(const unsigned *threads) {
    for (int nap = 0; *threads && nap < RESERVE_PATIENCE; nap++) {
        pthread_mutex_unlock(&usage_lock);
        sleep_for(MILLISECOND);
        pthread_mutex_lock(&usage_lock);
    }
}

/* Below 0 if the driver cannot say. */
static int64_t attribute(const struct pool *pool, CUmemPool_attribute which) {
    cuuint64_t value;
    RELAXED();
    return DRIVER(cuMemPoolGetAttribute, pool->handle, which, &value) ? -1 : as_bytes(value);
}

/* Charges the pool's size and ends the draw. Says whether it grew by more than was reserved. */
static bool refresh(struct pool *pool, struct draw draw) {
    pthread_mutex_lock(&usage_lock);
    uint64_t query = reserve_begin_query(&pool->reserve);
    pthread_mutex_unlock(&usage_lock);
    int64_t size = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    HOLD(&usage_lock);
    bool overgrown = reserve_end_query(&pool->reserve, query,
                                       size < 0 ? pool->reserve.size + draw.reserved : size, draw);
    if (!pool->reserve.size)
        pool->freers = 0;
    return overgrown;
}

void pools_refresh(int card) {
    FOR_EACH_POOL (pool, card) {
        if (!begin_visit_to(pool, true))
            continue;
        refresh(pool, (struct draw){0});
        end_visit_to(pool);
    }
}

void pools_synchronized(void) {
    for (int card = 0; card < (int)tenant.quota.card_count; card++) {
        if (!pools[card])
            continue;
        pools_refresh(card);
        HOLD(&usage_lock);
        FOR_EACH_POOL (pool, card)
            pool->freeing = 0;
    }
}

/* A trim may keep what was freed until the host has seen its stream get that far. */
static void observe_frees(struct pool *pool) {
    HOLD(&usage_lock);
    if (!pool->unobserved || (pool->queriers && pool->queried != pool->freeing_in))
        return;
    CUstream stream = pool->queried = pool->freeing_in;
    uint64_t frees = pool->frees;
    pool->queriers++;
    pthread_mutex_unlock(&usage_lock);
    bool finished = !stream_is_capturing(stream) && DRIVER(cuStreamQuery, stream) == CUDA_SUCCESS;
    pthread_mutex_lock(&usage_lock);
    pool->queriers--;
    pool->unobserved &= !finished || pool->frees != frees;
}

void pools_trim(int card) {
    RELAXED();
    FOR_EACH_POOL (pool, card) {
        if (!begin_visit_to(pool, false))
            continue;
        observe_frees(pool);
        DRIVER(cuMemPoolTrimTo, pool->handle, 0);
        refresh(pool, (struct draw){0});
        end_visit_to(pool);
    }
}

void pools_leave_streams(int card) {
    HOLD(&usage_lock);
    FOR_EACH_POOL (pool, card) {
        pool->unobserved = false;
        wait_until_none(&pool->queriers);
    }
}

/* NO_CARD too for a stream whose context is being destroyed, which must not be followed. */
static int card_of_stream(CUstream stream) {
    struct context *context;
    return context_of_stream(stream, &context) ? NO_CARD : context->card;
}

void pools_leave_stream(CUstream stream) {
    struct context *context;
    if (context_to_charge(stream, &context) || !pools[context->card])
        return;
    int card = context->card;
    HOLD(&usage_lock);
    FOR_EACH_POOL (pool, card) {
        pool->unobserved &= pool->freeing_in != stream;
        if (pool->queried == stream)
            wait_until_none(&pool->queriers);
    }
}

/* Only the stream that freed memory is sure to reuse it. For another, the pool may grow. */
static bool freed_elsewhere(const struct pool_request *request) {
    const struct pool *pool = request->pool;
    return pool->freers > 1 || (pool->freers && pool->freeing_in != request->stream);
}

/* Idle bytes may be in pieces, or freed on another stream, so count on none if there is room. */
static bool draw_growth(struct pool_request *request) {
    HOLD(&usage_lock);
    request->pool->allocations++;
    return reserve_draw(&request->pool->reserve, request->size, 0, &request->draw);
}

static bool draw_idle_bytes(void *argument) {
    struct pool_request *request = argument;
    struct pool *pool = request->pool;
    struct reserve *reserve = &pool->reserve;
    refresh(pool, (struct draw){0});
    pthread_mutex_lock(&usage_lock);
    uint64_t ended_draws = reserve->ever_drawn - reserve->drawn;
    pthread_mutex_unlock(&usage_lock);
    int64_t used = attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    HOLD(&usage_lock);
    /* `used` may miss any allocation that had not ended before it was read. */
    int64_t others = as_bytes(reserve->ever_drawn - ended_draws);
    int64_t idle = used < 0 ? 0 : reserve->size + reserve->ahead - used;
    bool elsewhere = freed_elsewhere(request);
    if (reserve_draw(reserve, request->size, elsewhere ? 0 : idle - others, &request->draw))
        return true;
    /* A driver that is out of memory would make this stream wait for the other's free. So do we. */
    int64_t room = card_cap(pool->card) - tenant_used(pool->card);
    request->may_fit_soon =
        (others || (elsewhere && pool->freeing)) && room + idle >= request->size;
    return false;
}

static bool draw_at_the_cap(struct pool_request *request) {
    int64_t deadline = clock_now() + RESERVE_PATIENCE * MILLISECOND;
    while (!draw_idle_bytes(request) &&
           !cap_make_room(request->pool->card, request->size, draw_idle_bytes, request)) {
        if (!request->may_fit_soon || clock_now() > deadline)
            return false;
        sleep_for(MILLISECOND);
    }
    return true;
}

CUresult pools_begin_allocation(struct pool_request *request, CUmemoryPool handle, size_t size,
                                CUstream stream) {
    *request = (struct pool_request){.size = as_bytes(size), .stream = stream};
    if (!size || stream_is_capturing(stream))
        return CUDA_SUCCESS; /* a captured allocation is the graph's */
    struct context *context;
    TRY(context_to_charge(stream, &context));
    RELAXED();
    if (!handle && DRIVER(cuDeviceGetMemPool, &handle, context->device))
        TRY(DRIVER(cuDeviceGetDefaultMemPool, &handle, context->device));
    TRY(learn(handle, context->card));
    request->pool = find(handle);
    if (!request->pool || draw_growth(request) || draw_at_the_cap(request))
        return CUDA_SUCCESS;
    pools_freed(request->pool);
    return cap_refuse(request->pool->card, request->size);
}

CUresult pools_end_allocation(const struct pool_request *request, CUresult result,
                              const CUdeviceptr *address) {
    struct pool *pool = request->pool;
    if (!pool)
        return result;
    /* If the pool shrank unseen, NVML's reading gave us a discount. This call may have regrown
     * it to the size in our records, so withdraw the discount, or the growth would go uncharged. */
    pthread_mutex_lock(&usage_lock);
    usage_doubt(pool->card, request->draw.bytes);
    int64_t before = pool->reserve.size;
    pthread_mutex_unlock(&usage_lock);
    struct draw draw = {request->draw.bytes, result ? 0 : request->draw.reserved};
    bool unreserved = refresh(pool, draw) || !draw.reserved;
    if (!result && unreserved && !cap_holds(pool->card)) {
        /* The driver releases the growth once the stream gets here. Until then it stays charged. */
        DRIVER(cuMemFreeAsync, *address, request->stream);
        pools_trim(pool->card);
        result = cap_refuse(pool->card, request->size);
    }
    if (result) {
        pools_freed(pool);
        return result;
    }
    HOLD(&usage_lock);
    if (pool->reserve.size == before)
        pool->freeing = most(pool->freeing - request->size, 0);
    linear_track_pooled(*address, request->size, pool);
    return CUDA_SUCCESS;
}

void pools_freeing(struct pool *pool, int64_t size, CUstream stream) {
    int card = card_of_stream(stream);
    HOLD(&usage_lock);
    pool->freers = pool->freers > 1 || (pool->freers && pool->freeing_in != stream) ? 2 : 1;
    pool->freeing = least(pool->freeing + size, pool->reserve.size);
    pool->freeing_in = stream;
    pool->frees++;
    /* observe_frees may query only a stream on the pool's card. pools_leave_stream checks just
     * the stream's own card, so we would not hear that another card's stream had been destroyed. */
    pool->unobserved = card == pool->card;
}

void pools_freed(struct pool *pool) {
    HOLD(&usage_lock);
    pool->allocations--;
    drop_if_gone(pool);
}

/* Notes where a pool's memory lies, since allocating from it does not say. */
static CUresult locate(const CUmemoryPool *handle, const CUmemLocation *location,
                       CUmemAllocationType type) {
    int card;
    TRY(card_to_charge(device_at(location), &card));
    if (card == NO_CARD && type == CU_MEM_ALLOCATION_TYPE_MANAGED)
        return CUDA_SUCCESS; /* it can migrate: the card of the first stream to use it pays */
    return learn(*handle, card);
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    TRY(DRIVER(cuMemPoolCreate, pool, properties));
    return locate(pool, &properties->location, properties->allocType);
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location,
                                CUmemAllocationType type) {
    TRY(DRIVER(cuMemGetDefaultMemPool, pool, location, type));
    return locate(pool, location, type);
}

CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    TRY(DRIVER(cuMemGetMemPool, pool, location, type));
    return locate(pool, location, type);
}

#define DEVICE_POOL(name)                                                                          \
    CUresult name(CUmemoryPool *pool, CUdevice device) {                                           \
        TRY(DRIVER(name, pool, device));                                                           \
        CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};              \
        return locate(pool, &location, CU_MEM_ALLOCATION_TYPE_PINNED);                             \
    }

DEVICE_POOL(cuDeviceGetDefaultMemPool)
DEVICE_POOL(cuDeviceGetMemPool)

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
    TRY(DRIVER(cuMemPoolTrimTo, handle, keep));
    const struct pool *pool = find(handle);
    if (pool)
        pools_refresh(pool->card);
    return CUDA_SUCCESS;
}

/* The entry goes first: once the driver has freed the handle, another thread may get it. */
CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    HOLD(&usage_lock);
    struct entry known = table_take(&by_handle, (uintptr_t)handle);
    struct pool *pool = known.owner;
    if (pool) {
        pool->closed = true;
        wait_until_none(&pool->visitors);
    }
    pthread_mutex_unlock(&usage_lock);
    CUresult result = DRIVER(cuMemPoolDestroy, handle);
    pthread_mutex_lock(&usage_lock);
    if (result)
        table_put(&by_handle, known);
    if (pool) {
        pool->closed = pool->destroyed = !result;
        drop_if_gone(pool);
    }
    return result;
}
