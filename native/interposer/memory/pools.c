/* Stream-ordered pools. A pool is charged what the driver says it has reserved, used or not. */
#include "memory.h"
#include <stdlib.h>

/* How much a pool grows by is not documented. Assume this, until one grows by less. */
#define LARGEST_STEP (32 * MIB)
#define LONGEST_WAIT_FOR_FREE SECOND

struct pool {
    CUmemoryPool handle;
    int card; /* NO_CARD for host memory */
    int64_t charged, allocations;
    int64_t freeing; /* since the last synchronize */
    int freers;      /* streams that have freed since it was empty: 0, 1, or 2 for more */
    CUstream freeing_in;
    bool destroyed; /* its memory goes with its last allocation */
    struct pool *next;
};

pthread_mutex_t reserves_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct pool *pools;
static int64_t step = LARGEST_STEP;

void pools_after_fork(void) {
    reserves_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pools = NULL;
}

int64_t reserve_growth(int64_t bytes) {
    return round_up(most(bytes, 0), step);
}

void reserve_grew(int64_t growth) {
    if (growth > 0)
        step = least(step, growth & -growth);
}

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && (pool->handle != handle || pool->destroyed))
        pool = pool->next;
    return pool;
}

static struct pool *find_or_add(CUmemoryPool handle, int card) {
    struct pool *pool = find(handle);
    if (!pool && (pool = malloc(sizeof *pool))) {
        *pool = (struct pool){.handle = handle, .card = card, .next = pools};
        POKE(pools, pool);
    }
    return pool;
}

static int64_t attribute(const struct pool *pool, CUmemPool_attribute which, int64_t otherwise) {
    cuuint64_t value;
    RELAXED();
    return DRIVER(cuMemPoolGetAttribute, pool->handle, which, &value) ? otherwise : as_bytes(value);
}

static void book(struct pool *pool, int64_t reserved, int64_t charge) {
    if (reserved || charge != pool->charged)
        cap_settle(pool->card, reserved, charge - pool->charged);
    pool->charged = charge;
    if (!charge)
        pool->freers = 0;
}

static void refresh(struct pool *pool) {
    if (pool->card >= 0 && pool->charged && !pool->destroyed)
        book(pool, 0, attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->charged));
}

void pools_refresh(bool synchronized) {
    if (!PEEK(pools))
        return;
    HOLD(&reserves_lock);
    for (struct pool *pool = pools; pool; pool = pool->next) {
        refresh(pool);
        pool->freeing = synchronized ? 0 : pool->freeing;
    }
}

void pools_trim(int card) {
    HOLD(&reserves_lock);
    RELAXED();
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (pool->card == card && !pool->destroyed) {
            DRIVER(cuMemPoolTrimTo, pool->handle, 0);
            refresh(pool);
        }
    }
}

/* Only the stream that freed memory is sure to be able to reuse it. For another, the pool may grow.
 */
static bool freed_elsewhere(const struct pool_request *request) {
    const struct pool *pool = request->pool;
    return pool->freers > 1 || (pool->freers && pool->freeing_in != request->stream);
}

static int64_t shortfall(const struct pool_request *request) {
    const struct pool *pool = request->pool;
    int64_t idle = pool->charged - attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->charged);
    if (freed_elsewhere(request))
        idle = 0;
    return reserve_growth(request->size - most(idle, 0));
}

static bool reserve(struct pool_request *request) {
    struct pool *pool = request->pool;
    /* Idle bytes may be in pieces, or freed on another stream, so allow for all of it if we can. */
    pthread_mutex_lock(&books_lock);
    request->reserved = reserve_growth(request->size);
    bool roomy = books_reserve(pool->card, request->reserved);
    pthread_mutex_unlock(&books_lock);
    if (roomy)
        return true;
    refresh(pool);
    request->reserved = shortfall(request);
    if (!cap_reserve(pool->card, request->reserved))
        return false;
    /* Making room may have trimmed this very pool. */
    int64_t more = most(shortfall(request) - request->reserved, 0);
    if (!cap_reserve(pool->card, more)) {
        cap_settle(pool->card, request->reserved, 0);
        return false;
    }
    request->reserved += more;
    return true;
}

/* A driver that is out of memory would make this stream wait for the other's free. So do we. */
static bool reserve_patiently(struct pool_request *request) {
    const struct pool *pool = request->pool;
    int64_t deadline = clock_now() + LONGEST_WAIT_FOR_FREE;
    while (!reserve(request)) {
        int64_t used = attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->charged);
        int64_t room = card_cap(pool->card) - tenant_used(pool->card) + pool->charged - used;
        if (!freed_elsewhere(request) || !pool->freeing || room < request->size ||
            clock_now() > deadline)
            return false;
        sleep_for(MILLISECOND);
    }
    return true;
}

/* If the request then names a pool, reserves_lock is held until pools_end_allocation. */
CUresult pools_begin_allocation(struct pool_request *request, CUmemoryPool handle, size_t size,
                                CUstream stream) {
    *request = (struct pool_request){.size = as_bytes(size), .stream = stream};
    if (!size || stream_is_capturing(stream))
        return CUDA_SUCCESS; /* a captured allocation is the graph's */
    struct context *context;
    TRY(context_of_stream(stream, &context));
    RELAXED();
    if (!handle && DRIVER(cuDeviceGetMemPool, &handle, context->device))
        TRY(DRIVER(cuDeviceGetDefaultMemPool, &handle, context->device));
    pthread_mutex_lock(&reserves_lock);
    struct pool *pool = request->pool = find_or_add(handle, context->card);
    if (pool && (pool->card < 0 || reserve_patiently(request)))
        return CUDA_SUCCESS;
    int card = pool ? pool->card : context->card;
    pthread_mutex_unlock(&reserves_lock);
    return cap_refuse(card, request->size);
}

static CUresult book_allocation(const struct pool_request *request, CUresult result,
                                const CUdeviceptr *address) {
    struct pool *pool = request->pool;
    if (pool->card < 0)
        return result;
    /* The pool may have shrunk unseen, been measured so, and now have grown back. */
    pthread_mutex_lock(&books_lock);
    books_doubt(pool->card, reserve_growth(request->size));
    pthread_mutex_unlock(&books_lock);
    int64_t before = pool->charged, guess = before + (result ? 0 : request->reserved);
    book(pool, request->reserved, attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, guess));
    if (result)
        return result;
    reserve_grew(pool->charged - before);
    bool unreserved = !request->reserved || pool->charged - before > request->reserved;
    if (unreserved && tenant_used(pool->card) > card_cap(pool->card)) {
        /* The driver releases the growth once the stream gets here. Until then it stays charged. */
        DRIVER(cuMemFreeAsync, *address, request->stream);
        pools_trim(pool->card);
        return cap_refuse(pool->card, request->size);
    }
    pool->allocations++;
    if (pool->charged == before)
        pool->freeing = most(pool->freeing - request->size, 0);
    HOLD(&books_lock);
    linear_track_pooled(*address, request->size, pool);
    return CUDA_SUCCESS;
}

CUresult pools_end_allocation(const struct pool_request *request, CUresult result,
                              const CUdeviceptr *address) {
    if (!request->pool)
        return result;
    result = book_allocation(request, result, address);
    pthread_mutex_unlock(&reserves_lock);
    return result;
}

static void drop_if_gone(struct pool *pool) {
    if (!pool->destroyed || pool->allocations)
        return;
    if (pool->card >= 0)
        book(pool, 0, 0);
    struct pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    POKE(*link, pool->next);
    free(pool);
}

void pools_freeing(struct pool *pool, int64_t size, CUstream stream) {
    HOLD(&reserves_lock);
    pool->freers = pool->freers > 1 || (pool->freers && pool->freeing_in != stream) ? 2 : 1;
    pool->freeing = least(pool->freeing + size, pool->charged);
    pool->freeing_in = stream;
}

void pools_freed(struct pool *pool) {
    HOLD(&reserves_lock);
    pool->allocations--;
    drop_if_gone(pool);
}

/* Notes where a pool's memory lies, since allocating from it does not say. */
static CUresult locate(const CUmemoryPool *handle, const CUmemLocation *location,
                       CUmemAllocationType type) {
    int card = NO_CARD;
    if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
        TRY(card_to_charge(location->id, &card));
    else if (type == CU_MEM_ALLOCATION_TYPE_MANAGED)
        return CUDA_SUCCESS; /* it can migrate: the card of the first stream to use it pays */
    HOLD(&reserves_lock);
    return find_or_add(*handle, card) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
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
    pools_refresh(false);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    HOLD(&reserves_lock);
    TRY(DRIVER(cuMemPoolDestroy, handle));
    struct pool *pool = find(handle);
    if (pool) {
        pool->destroyed = true;
        drop_if_gone(pool);
    }
    return CUDA_SUCCESS;
}
