#include "contexts.h"
#include "cards.h"
#include "process.h"
#include "usage.h"
#include <stdlib.h>
#include <string.h>

/* Contexts are reported to cost from 100 MiB on a small card to 620 MiB on a large one. Most of it
 * is local memory for every thread that the card can hold. */
#define ESTIMATE_BASE (32 * MIB)
#define ESTIMATE_PER_THREAD 2048

struct context *contexts;
struct context_changes context_changes[VCUDA_MAX_CARDS];

static void after_fork(void) {
    contexts = NULL;
    memset(context_changes, 0, sizeof context_changes);
}

LISTENER(.after_fork = after_fork);

int64_t context_estimate(CUdevice device, int card) {
    int64_t measured = as_bytes(PEEK(tenant.cards[card].context_bytes));
    if (measured)
        return measured;
    int units = 0, threads = 0;
    DRIVER(cuDeviceGetAttribute, &units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    DRIVER(cuDeviceGetAttribute, &threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
           device);
    if (units <= 0 || threads <= 0)
        return ESTIMATE_UNKNOWN_CARD;
    return round_up(ESTIMATE_BASE + (int64_t)units * threads * ESTIMATE_PER_THREAD, PAGE);
}

struct context *context_with_handle(CUcontext handle) {
    return handle ? FIND_CONTEXT(each->handle == handle && !each->retired) : NULL;
}

struct context *primary_context_on(int card) {
    return FIND_CONTEXT(each->handle && each->card == card && each->primary);
}

struct context *context_add(struct context contents) {
    struct context *context = FIND_CONTEXT(!each->handle);
    contents.next = context ? context->next : contexts;
    if (!context && (context = malloc(sizeof *context)))
        contexts = context;
    if (context) {
        *context = contents;
        usage_commit(contents.card, 0, contents.cost);
    }
    return context;
}

/* A context that we have not seen made: a green one, which is a view of the primary; the primary
 * itself, made through the runtime's private tables; or one whose creation has not yet returned. */
static CUresult adopt(CUcontext handle, struct context **context) {
    CUdevice device;
    IN_CONTEXT(handle);
    TRY(DRIVER(cuCtxGetDevice, &device));
    int card;
    TRY(card_to_charge(device, &card));
    if (card == NO_CARD)
        return CUDA_ERROR_INVALID_DEVICE;
    unsigned flags;
    int active = 0;
    DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    int64_t estimated = context_estimate(device, card);
    HOLD(&usage_lock);
    if ((*context = context_with_handle(handle)))
        return CUDA_SUCCESS;
    bool early = context_changes[card].creations,
         reserved = context_changes[card].primary_creations;
    bool primary = (active || reserved) && !primary_context_on(card);
    if (!primary && !early && (*context = FIND_CONTEXT(each->retired && each->card == card))) {
        (*context)->handle = handle;
        (*context)->retired = false;
        return CUDA_SUCCESS;
    }
    *context = context_add((struct context){.handle = handle,
                                            .device = device,
                                            .card = card,
                                            .cost = primary && !reserved ? estimated : 0,
                                            .primary = primary,
                                            .adopted = true,
                                            .early = early});
    return *context ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult context_find_or_adopt(CUcontext handle, struct context **context) {
    pthread_mutex_lock(&usage_lock);
    *context = context_with_handle(handle);
    pthread_mutex_unlock(&usage_lock);
    if (*context)
        return CUDA_SUCCESS;
    return handle ? adopt(handle, context) : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult handle_of_stream(CUstream stream, CUcontext *handle) {
    if (!stream || stream == CU_STREAM_PER_THREAD || !HAS(CUDA, cuStreamGetCtx))
        return DRIVER(cuCtxGetCurrent, handle);
    CUresult result = DRIVER(cuStreamGetCtx, stream, handle);
    if (result != CUDA_ERROR_NOT_SUPPORTED) /* which CUDA 12 says of a green context's stream */
        return result;
    CUgreenCtx green;
    TRY(DRIVER(cuStreamGetGreenCtx, stream, &green));
    return DRIVER(cuCtxFromGreenCtx, handle, green);
}

CUresult context_to_charge(CUstream stream, struct context **context) {
    CUcontext handle = NULL;
    TRY(handle_of_stream(stream, &handle));
    return context_find_or_adopt(handle, context);
}

CUresult context_of_stream(CUstream stream, struct context **context) {
    TRY(context_to_charge(stream, context));
    HOLD(&usage_lock);
    const struct context *found = *context;
    bool changing = found->early || found->ending ||
                    (goes_with_primary(found) && context_changes[found->card].primary_endings);
    return changing ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}
