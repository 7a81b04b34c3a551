/* Granting and refusing memory, and the sizes that the program is told. */
#include "memory.h"
#include "report/monitor.h"

struct amount {
    int card;
    int64_t bytes;
};

static bool try_reserve(void *request) {
    const struct amount *amount = request;
    HOLD(&usage_lock);
    return usage_reserve(amount->card, amount->bytes);
}

bool cap_reserve(int card, int64_t bytes) {
    struct amount amount = {card, bytes};
    return try_reserve(&amount) || cap_make_room(card, bytes, try_reserve, &amount);
}

bool cap_make_room(int card, int64_t bytes, bool (*attempt)(void *request), void *request) {
    if (bytes > card_cap(card))
        return false;
    tenant_reap();
    vmm_sweep_exports();
    if (attempt(request))
        return true;
    pools_trim(card);
    graphs_trim(card);
    return attempt(request) || hidden_make_room(card, attempt, request);
}

static bool is_within_cap(void *card) {
    return tenant_used(*(int *)card) <= card_cap(*(int *)card);
}

bool cap_holds(int card) {
    return is_within_cap(&card) || cap_make_room(card, 0, is_within_cap, &card);
}

CUresult cap_refuse(int card, int64_t asked) {
    monitor_refusal(card, asked, tenant_used(card));
    return CUDA_ERROR_OUT_OF_MEMORY;
}

void cap_commit(int card, int64_t pending, int64_t kept) {
    HOLD(&usage_lock);
    usage_commit(card, pending, kept);
}

static int64_t room_left(int card) {
    tenant_reap_for_display();
    vmm_sweep_exports();
    pools_refresh(card);
    hidden_catch_up(card);
    return most(card_cap(card) - tenant_used(card), 0);
}

#define SIZE_REPORTS(suffix, type)                                                                 \
    CUresult cuMemGetInfo##suffix(type *free_bytes, type *total) {                                 \
        TRY(DRIVER(cuMemGetInfo##suffix, free_bytes, total));                                      \
        struct context *context;                                                                   \
        TRY(context_to_charge(NULL, &context));                                                    \
        if (total)                                                                                 \
            *total = least((int64_t)*total, card_cap(context->card));                              \
        if (free_bytes)                                                                            \
            *free_bytes = least((int64_t)*free_bytes, room_left(context->card));                   \
        return CUDA_SUCCESS;                                                                       \
    }                                                                                              \
    CUresult cuDeviceTotalMem##suffix(type *total, CUdevice device) {                              \
        TRY(DRIVER(cuDeviceTotalMem##suffix, total, device));                                      \
        int card;                                                                                  \
        TRY(card_to_charge(device, &card));                                                        \
        if (card >= 0)                                                                             \
            *total = least((int64_t)*total, card_cap(card));                                       \
        return CUDA_SUCCESS;                                                                       \
    }

SIZE_REPORTS(, unsigned)
SIZE_REPORTS(_v2, size_t)
