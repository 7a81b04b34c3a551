/* Linear, pitched and managed memory.
 *
 * The card is taken in pages. A large allocation is charged its own; small ones share a page, which
 * is charged while any of them lives. Their addresses tell which page that is. */
#include "memory.h"

#define LARGEST_SMALL (PAGE / 2)
#define SMALLEST 512
#define PITCH_STEP 512

enum { OWN_PAGES, MANAGED, POOLED, SHARED_PAGE };

/* By address. A shared page's entry has its page number, `count` users, and their size class in
 * `bytes`. Both are under usage_lock. */
static struct table allocations, shared_pages;

static void after_fork(void) {
    allocations = shared_pages = (struct table){0};
}

LISTENER(.after_fork = after_fork);

static int size_class(int64_t size) {
    return 64 - __builtin_clzll(most(size, SMALLEST) - 1);
}

static uint64_t page_key(CUdeviceptr address) {
    return address / PAGE + 1;
}

struct request {
    struct context *context;
    int64_t size, reserved;
    CUdeviceptr address;
    bool managed;
};

/* At the cap, a small allocation can still go into a page that is charged already. */
static bool try_reserve(void *argument) {
    struct request *request = argument;
    HOLD(&usage_lock);
    int64_t size = request->size, pages = round_up(size, PAGE);
    bool fits = usage_reserve(request->context->card, pages);
    request->reserved = fits ? pages : 0;
    return fits || (size <= LARGEST_SMALL && request->context->small_room[size_class(size)] > 0);
}

static CUresult begin_allocation(struct request *request) {
    TRY(context_to_charge(NULL, &request->context));
    int card = request->context->card;
    if (try_reserve(request) || cap_make_room(card, request->size, try_reserve, request))
        return CUDA_SUCCESS;
    return cap_refuse(card, request->size);
}

/* Adds users to a shared page, or takes them away. Returns whether the page is now unused. */
static bool count_users(struct entry *page, int change) {
    struct context *context = page->owner;
    int64_t places = PAGE >> page->bytes, before = page->count ? most(places - page->count, 0) : 0;
    page->count += change;
    context->small_room[page->bytes] += (page->count ? most(places - page->count, 0) : 0) - before;
    return !page->count;
}

/* False if it needs more than was reserved, and that does not fit. */
static bool track(void *argument) {
    struct request *request = argument;
    CUdeviceptr address = request->address;
    int64_t size = request->size;
    HOLD(&usage_lock);
    struct context *context = request->context;
    bool small = size <= LARGEST_SMALL;
    struct entry *page = small ? table_find(&shared_pages, page_key(address)) : NULL;
    int64_t bytes = page ? 0 : round_up(size, PAGE);
    if (bytes > request->reserved) {
        if (!usage_reserve(context->card, bytes - request->reserved))
            return false;
        request->reserved = bytes;
    }
    if (small && !page) {
        if (!table_put(&shared_pages, (struct entry){page_key(address), size_class(size), context,
                                                     0, SHARED_PAGE}))
            return false;
        page = table_find(&shared_pages, page_key(address));
    }
    if (page) {
        count_users(page, 1);
    } else {
        uint32_t kind = request->managed ? MANAGED : OWN_PAGES;
        if (!table_put(&allocations, (struct entry){address, bytes, context, 0, kind}))
            return false;
        usage_count_uncertain(context->card, request->managed ? bytes : 0);
    }
    usage_commit(context->card, request->reserved, bytes);
    return true;
}

static CUresult end_allocation(struct request *request, CUresult result, CUdeviceptr address,
                               int64_t size) {
    int card = request->context->card;
    request->address = address;
    request->size = size;
    if (!result && address && (track(request) || cap_make_room(card, size, track, request)))
        return CUDA_SUCCESS;
    bool too_large = !result && address;
    if (too_large)
        DRIVER(cuMemFree_v2, address);
    cap_commit(card, request->reserved, 0);
    return too_large ? cap_refuse(card, size) : result;
}

#define ALLOCATE(is_managed, expected, call, actual)                                               \
    struct request request = {.size = (expected), .managed = (is_managed)};                        \
    TRY(begin_allocation(&request));                                                               \
    CUresult result = call;                                                                        \
    return end_allocation(&request, result, result ? 0 : *address, result ? 0 : (actual))

#define LINEAR_CALLS(suffix, pointer, size_type)                                                   \
    CUresult cuMemAlloc##suffix(pointer *address, size_type size) {                                \
        ALLOCATE(false, as_bytes(size), DRIVER(cuMemAlloc##suffix, address, size),                 \
                 as_bytes(size));                                                                  \
    }                                                                                              \
    CUresult cuMemAllocPitch##suffix(pointer *address, size_type *pitch, size_type width,          \
                                     size_type height, unsigned element) {                         \
        ALLOCATE(false, product(round_up(as_bytes(width), PITCH_STEP), height),                    \
                 DRIVER(cuMemAllocPitch##suffix, address, pitch, width, height, element),          \
                 product(as_bytes(*pitch), height));                                               \
    }                                                                                              \
    CUresult cuMemFree##suffix(pointer address) {                                                  \
        struct entry allocation = linear_begin_free(address);                                      \
        return linear_end_free(allocation, DRIVER(cuMemFree##suffix, address));                    \
    }

LINEAR_CALLS(, CUdeviceptr_v1, unsigned)
LINEAR_CALLS(_v2, CUdeviceptr, size_t)

/* It can migrate to the card without any call, so all of it is charged. */
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    ALLOCATE(true, as_bytes(size), DRIVER(cuMemAllocManaged, address, size, flags), as_bytes(size));
}

void linear_track_pooled(CUdeviceptr address, int64_t size, void *pool) {
    table_put(&allocations, (struct entry){address, size, pool, 0, POOLED});
}

static int card_of(const struct entry *allocation) {
    return ((struct context *)allocation->owner)->card;
}

static int64_t charge_of(const struct entry *allocation) {
    if (allocation->kind == SHARED_PAGE)
        return allocation->count ? 0 : PAGE;
    return allocation->bytes;
}

/* The record goes first: once the driver has freed the address, another thread may get it. */
struct entry linear_begin_free(CUdeviceptr address) {
    HOLD(&usage_lock);
    struct entry allocation = table_take(&allocations, address);
    struct entry *page =
        allocation.key || !address ? NULL : table_find(&shared_pages, page_key(address));
    if (page) {
        bool unused = count_users(page, -1);
        allocation = *page;
        if (unused)
            table_remove(&shared_pages, page);
    }
    if (allocation.key && allocation.kind != POOLED) {
        usage_count_uncertain(card_of(&allocation),
                              allocation.kind == MANAGED ? -allocation.bytes : 0);
        usage_begin_free(card_of(&allocation), charge_of(&allocation));
    }
    return allocation;
}

struct entry linear_begin_free_in(CUstream stream, CUdeviceptr address) {
    /* A captured free is the graph's. */
    struct entry allocation = linear_begin_free(stream_is_capturing(stream) ? 0 : address);
    if (allocation.key && allocation.kind == POOLED)
        pools_freeing(allocation.owner, allocation.bytes, stream);
    return allocation;
}

/* The driver refused the free. Returns the bytes to hold again. */
static int64_t restore(struct entry allocation) {
    if (allocation.kind != SHARED_PAGE) {
        table_put(&allocations, allocation);
        if (allocation.kind == MANAGED)
            usage_count_uncertain(card_of(&allocation), allocation.bytes);
        return allocation.bytes;
    }
    bool gone = !table_find(&shared_pages, allocation.key);
    allocation.count = 0;
    if (!gone || table_put(&shared_pages, allocation))
        count_users(table_find(&shared_pages, allocation.key), 1);
    return gone ? PAGE : 0;
}

CUresult linear_end_free(struct entry allocation, CUresult result) {
    if (!allocation.key)
        return result;
    if (allocation.kind == POOLED && !result) {
        pools_freed(allocation.owner);
    } else if (result || charge_of(&allocation)) {
        HOLD(&usage_lock);
        int64_t kept = result ? restore(allocation) : 0;
        if (allocation.kind != POOLED)
            usage_commit(card_of(&allocation), charge_of(&allocation), kept);
    }
    return result;
}

static void refund(const struct entry *allocation) {
    usage_count_uncertain(card_of(allocation),
                          allocation->kind == MANAGED ? -allocation->bytes : 0);
    usage_commit(card_of(allocation), 0,
                 allocation->kind == SHARED_PAGE ? -PAGE : -allocation->bytes);
}

void linear_forget(struct context *context) {
    table_remove_owned(&allocations, context, refund);
    table_remove_owned(&shared_pages, context, refund);
}
