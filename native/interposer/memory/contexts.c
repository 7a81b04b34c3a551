/* Contexts. One is charged an estimate before it is made, then corrected by NVML's figure.
 *
 * While the driver makes or destroys a context it calls a profiler back, which may call any hook,
 * on this thread or on one that the driver waits for. So no hook waits for such a change without a
 * bound, and the records stay right when changes overlap. */
#include "memory.h"
#include "monitor.h"
#include "own_figure.h"
#include "slicing/slicer.h"
#include <stdlib.h>

/* Contexts are reported to cost from 100 MiB on a small card to 620 MiB on a large one. Most of it
 * is local memory for every thread that the card can hold. */
#define ESTIMATE_BASE (32 * MIB)
#define ESTIMATE_PER_THREAD 2048
#define ESTIMATE_UNKNOWN_CARD (320 * MIB)

static struct context *contexts; /* under books_lock */
static struct table green_devices;
/* Under books_lock: the changes that the driver is making to a card's contexts. */
static struct changes {
    unsigned creations, primary_creations, primary_endings;
    uint64_t creations_begun;
} changes[VCUDA_MAX_CARDS];

/* A card's changes queue here, so that each is measured alone and sees the last one's outcome. The
 * lock guards no data. A callback passes it: at once on the holder's thread, else after a second.
 */
static pthread_mutex_t queues[VCUDA_MAX_CARDS] = {[0 ... VCUDA_MAX_CARDS - 1] =
                                                      PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

static void leave_queue(pthread_mutex_t *const *queue) {
    if (*queue)
        pthread_mutex_unlock(*queue);
}

#define QUEUE_ON(card)                                                                             \
    __attribute__((cleanup(leave_queue))) pthread_mutex_t *const queue =                           \
        lock_within(&queues[card], SECOND) ? &queues[card] : NULL

void contexts_after_fork(void) {
    contexts = NULL;
    green_devices = (struct table){0};
    for (int card = 0; card < VCUDA_MAX_CARDS; card++) {
        changes[card] = (struct changes){0};
        queues[card] = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    }
}

static int64_t estimate(CUdevice device, int card) {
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

#define FIND(condition)                                                                            \
    ({                                                                                             \
        struct context *each = contexts;                                                           \
        while (each && !(condition))                                                               \
            each = each->next;                                                                     \
        each;                                                                                      \
    })

/* The caller holds books_lock for these three. */
static struct context *with_handle(CUcontext handle) {
    return handle ? FIND(each->handle == handle && !each->retired) : NULL;
}

static struct context *primary_on(int card) {
    return FIND(each->handle && each->card == card && each->primary);
}

/* Books the context's cost too. */
static struct context *add(struct context contents) {
    struct context *context = FIND(!each->handle);
    contents.next = context ? context->next : contexts;
    if (!context && (context = malloc(sizeof *context)))
        contexts = context;
    if (context) {
        *context = contents;
        books_settle(contents.card, 0, contents.cost);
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
    int64_t estimated = estimate(device, card);
    HOLD(&books_lock);
    if ((*context = with_handle(handle)))
        return CUDA_SUCCESS;
    bool early = changes[card].creations, reserved = changes[card].primary_creations;
    bool primary = (active || reserved) && !primary_on(card);
    if (!primary && !early && (*context = FIND(each->retired && each->card == card))) {
        (*context)->handle = handle;
        (*context)->retired = false;
        return CUDA_SUCCESS;
    }
    *context = add((struct context){.handle = handle,
                                    .device = device,
                                    .card = card,
                                    .cost = primary && !reserved ? estimated : 0,
                                    .primary = primary,
                                    .adopted = true,
                                    .early = early});
    return *context ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult find_or_adopt(CUcontext handle, struct context **context) {
    pthread_mutex_lock(&books_lock);
    *context = with_handle(handle);
    pthread_mutex_unlock(&books_lock);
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
    return find_or_adopt(handle, context);
}

static bool goes_with_primary(const struct context *context) {
    return context->primary || context->adopted;
}

CUresult context_of_stream(CUstream stream, struct context **context) {
    TRY(context_to_charge(stream, context));
    HOLD(&books_lock);
    const struct context *found = *context;
    bool changing = found->early || found->ending ||
                    (goes_with_primary(found) && changes[found->card].primary_endings);
    return changing ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

/* The primary context on that card, and its views. */
static struct context *next_of_primary(const struct context *context, int card) {
    HOLD(&books_lock);
    struct context *each = context ? context->next : contexts;
    while (each && !(each->handle && each->card == card && goes_with_primary(each)))
        each = each->next;
    return each;
}

/* The driver is about to destroy the context, and with it the events and streams that we know. */
static void begin_ending(struct context *context) {
    pthread_mutex_lock(&books_lock);
    context->ending = true;
    pthread_mutex_unlock(&books_lock);
    slicer_leave_context(context);
    pools_leave_streams(context->card);
}

static void begin_ending_primary(int card) {
    pthread_mutex_lock(&books_lock);
    changes[card].primary_endings++;
    pthread_mutex_unlock(&books_lock);
    for (struct context *each = NULL; (each = next_of_primary(each, card));)
        slicer_leave_context(each);
    pools_leave_streams(card);
}

/* The driver has destroyed the context, and with it its linear memory and arrays. The caller holds
 * books_lock. */
static void refund(struct context *context) {
    linear_forget(context);
    arrays_forget(context);
    books_settle(context->card, 0, -context->cost);
    context->handle = NULL;
    context->retired = false;
}

/* A context's modules went with it. Unless it was the last, only NVML can tell how much that was.
 */
static void refund_modules(int card) {
    pthread_mutex_lock(&books_lock);
    bool last = !changes[card].creations && !FIND(each->handle && each->card == card);
    if (last)
        books_forget_hidden(card);
    pthread_mutex_unlock(&books_lock);
    if (!last)
        monitor_owe(card, 0, 0);
}

static CUresult destroy(struct context *context, CUcontext handle, CUresult (*call)(CUcontext),
                        bool only_if_last) {
    int card = context->card;
    begin_ending(context);
    CUresult result = call(handle);
    pthread_mutex_lock(&books_lock);
    bool stays = result || (only_if_last && context->users > 1);
    context->users -= stays && !result;
    context->ending = false;
    if (!stays)
        refund(context);
    pthread_mutex_unlock(&books_lock);
    if (!stays)
        refund_modules(card);
    return result;
}

static CUresult release_primary(CUdevice device, int card, CUresult (*call)(CUdevice), bool reset) {
    pthread_mutex_lock(&books_lock);
    struct context *context = primary_on(card);
    bool counted = context && context->users && !reset;
    bool last = !counted || !--context->users;
    pthread_mutex_unlock(&books_lock);
    if (last)
        begin_ending_primary(card);
    CUresult result = call(device);
    /* Others may hold references that we did not count, so the driver says whether it is gone. */
    unsigned flags;
    int active = !last;
    if (!result && !reset)
        DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    pthread_mutex_lock(&books_lock);
    changes[card].primary_endings -= last;
    if (result && counted)
        context->users++;
    bool gone = !result && !active && primary_on(card);
    while (gone && (context = FIND(each->handle && each->card == card && goes_with_primary(each))))
        refund(context);
    pthread_mutex_unlock(&books_lock);
    if (gone)
        refund_modules(card);
    return result;
}

struct creation {
    CUdevice device;
    int card;
    bool primary;
    bool on_trial; /* the estimate did not fit, so it stays only if NVML shows that it does */
    bool first;    /* the process had no other context on the card, nor one being made */
    int64_t reserved, hidden_before;
    uint64_t number;
};

/* The estimate errs high. Until a context is measured, a near miss gets what room there is. */
static int64_t room_for_trial(int card, int64_t estimated) {
    int64_t room = card_cap(card) - tenant_used(card);
    bool near = room >= least(estimated / 4 * 3, ESTIMATE_UNKNOWN_CARD);
    return near && !PEEK(tenant.cards[card].context_bytes) && cap_reserve(card, room) ? room : 0;
}

static CUresult begin_creation(struct creation *creation) {
    int card = creation->card;
    /* Its cost is told by the change in NVML's figure, so the figure before must be no guess. */
    monitor_measure_if_owed(card);
    int64_t estimated = estimate(creation->device, card);
    creation->on_trial = !cap_reserve(card, estimated);
    creation->reserved = creation->on_trial ? room_for_trial(card, estimated) : estimated;
    if (!creation->reserved)
        return cap_refuse(card, estimated);
    HOLD(&books_lock);
    creation->first = !changes[card].creations && !FIND(each->handle && each->card == card);
    creation->hidden_before = books_hidden(card);
    creation->number = ++changes[card].creations_begun;
    changes[card].creations++;
    changes[card].primary_creations += creation->primary;
    return CUDA_SUCCESS;
}

/* A callback may have used the context already. Then it has a record, which now takes its cost. */
static struct context *record(const struct creation *creation, CUcontext handle) {
    struct context *context = with_handle(handle);
    if (context && context->ending) {
        /* That context is gone, as its handle has come back. Its destroyer has yet to refund it. */
        context->handle = (CUcontext)context;
        context = NULL;
    }
    context = context
                  ?: add((struct context){
                         .handle = handle, .device = creation->device, .card = creation->card});
    if (!context)
        return NULL;
    books_settle(creation->card, 0, -context->cost);
    context->cost = creation->reserved;
    context->primary = creation->primary;
    context->adopted = context->early = false;
    context->users++;
    return context;
}

/* `handle` is NULL if the driver failed. What a callback saw early may then be no context now. */
static struct context *book_creation(const struct creation *creation, CUcontext handle) {
    int card = creation->card;
    HOLD(&books_lock);
    struct context *context = handle ? record(creation, handle) : NULL;
    books_settle(card, creation->reserved, handle ? creation->reserved : 0);
    changes[card].primary_creations -= creation->primary;
    if (--changes[card].creations)
        return context;
    for (struct context *seen; (seen = FIND(each->handle && each->card == card && each->early));) {
        seen->early = false;
        if (!handle)
            refund(seen);
    }
    return context;
}

/* Moves the difference that NVML has shown into the context's cost, and returns that cost. */
static int64_t learn_cost(const struct creation *creation, struct context *context) {
    int card = creation->card;
    HOLD(&books_lock);
    int64_t difference = books_hidden(card) - creation->hidden_before;
    if (context->cost + difference <= 0)
        return context->cost;
    books_explain(card, difference);
    context->cost += difference;
    if (creation->first && creation->number == changes[card].creations_begun)
        POKE(tenant.cards[card].context_bytes, context->cost);
    return context->cost;
}

static CUresult end_creation(const struct creation *creation, CUresult result,
                             const CUcontext *handle) {
    int card = creation->card;
    struct context *context = book_creation(creation, result ? NULL : *handle);
    if (!context)
        return result;
    bool known = monitor_measure(card);
    int64_t cost = known ? learn_cost(creation, context) : estimate(creation->device, card);
    if (known ? cost <= creation->reserved || cap_holds(card) : !creation->on_trial)
        return CUDA_SUCCESS;
    if (creation->primary)
        cuDevicePrimaryCtxRelease_v2(creation->device);
    else
        cuCtxDestroy_v2(*handle);
    return cap_refuse(card, cost);
}

#define ENTER_CARD(device, call)                                                                   \
    int card;                                                                                      \
    TRY(card_to_charge(device, &card));                                                            \
    if (card == NO_CARD)                                                                           \
    return call

#define CREATE(name, parameters, ...)                                                              \
    CUresult name parameters {                                                                     \
        ENTER_CARD(device, DRIVER(name, __VA_ARGS__));                                             \
        own_figure_before_context(card);                                                           \
        QUEUE_ON(card);                                                                            \
        struct creation creation = {.device = device, .card = card};                               \
        TRY(begin_creation(&creation));                                                            \
        slicer_end_batch(); /* the new context becomes current */                                  \
        return end_creation(&creation, DRIVER(name, __VA_ARGS__), handle);                         \
    }

CREATE(cuCtxCreate, (CUcontext * handle, unsigned flags, CUdevice device), handle, flags, device)
CREATE(cuCtxCreate_v2, (CUcontext * handle, unsigned flags, CUdevice device), handle, flags, device)
CREATE(cuCtxCreate_v3,
       (CUcontext * handle, CUexecAffinityParam *affinities, int count, unsigned flags,
        CUdevice device),
       handle, affinities, count, flags, device)
CREATE(cuCtxCreate_v4,
       (CUcontext * handle, CUctxCreateParams *parameters, unsigned flags, CUdevice device), handle,
       parameters, flags, device)

static void count_user(CUcontext handle) {
    struct context *context;
    if (find_or_adopt(handle, &context))
        return;
    HOLD(&books_lock);
    context->users++;
}

static bool primary_is_charged(int card) {
    HOLD(&books_lock);
    return primary_on(card) || changes[card].primary_creations;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
    ENTER_CARD(device, DRIVER(cuDevicePrimaryCtxRetain, handle, device));
    own_figure_before_context(card);
    QUEUE_ON(card);
    if (primary_is_charged(card)) {
        TRY(DRIVER(cuDevicePrimaryCtxRetain, handle, device));
        count_user(*handle);
        return CUDA_SUCCESS;
    }
    struct creation creation = {.device = device, .card = card, .primary = true};
    TRY(begin_creation(&creation));
    return end_creation(&creation, DRIVER(cuDevicePrimaryCtxRetain, handle, device), handle);
}

#define RELEASE(name, reset)                                                                       \
    CUresult name(CUdevice device) {                                                               \
        if (!HAS(CUDA, name))                                                                      \
            return CUDA_ERROR_NOT_SUPPORTED;                                                       \
        ENTER_CARD(device, DRIVER(name, device));                                                  \
        QUEUE_ON(card);                                                                            \
        return release_primary(device, card, PEEK(real.name), reset);                              \
    }

RELEASE(cuDevicePrimaryCtxRelease, false)
RELEASE(cuDevicePrimaryCtxRelease_v2, false)
RELEASE(cuDevicePrimaryCtxReset, true)
RELEASE(cuDevicePrimaryCtxReset_v2, true)

#define DESTROY(name, only_if_last)                                                                \
    CUresult name(CUcontext handle) {                                                              \
        pthread_mutex_lock(&books_lock);                                                           \
        struct context *context = with_handle(handle);                                             \
        pthread_mutex_unlock(&books_lock);                                                         \
        if (!context || !HAS(CUDA, name))                                                          \
            return DRIVER(name, handle);                                                           \
        QUEUE_ON(context->card);                                                                   \
        return destroy(context, handle, PEEK(real.name), only_if_last);                            \
    }

DESTROY(cuCtxDestroy, false)
DESTROY(cuCtxDestroy_v2, false)
DESTROY(cuCtxDetach, true)

CUresult cuCtxAttach(CUcontext *handle, unsigned flags) {
    TRY(DRIVER(cuCtxAttach, handle, flags));
    count_user(*handle);
    return CUDA_SUCCESS;
}

/* A green context retains the primary one out of our sight, so we retain it beside it. */
CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device,
                          unsigned flags) {
    CUcontext primary;
    TRY(cuDevicePrimaryCtxRetain(&primary, device));
    CUresult result = DRIVER(cuGreenCtxCreate, green, resources, device, flags);
    if (result) {
        cuDevicePrimaryCtxRelease_v2(device);
        return result;
    }
    HOLD(&books_lock);
    table_put(&green_devices, (struct entry){.key = (uintptr_t)*green, .kind = device});
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    CUcontext handle = NULL;
    DRIVER(cuCtxFromGreenCtx, &handle, green);
    /* Adopted now if it is new to us, since a callback must find it ending. */
    struct context *view = NULL;
    if (!find_or_adopt(handle, &view))
        begin_ending(view);
    CUresult result = DRIVER(cuGreenCtxDestroy, green);
    pthread_mutex_lock(&books_lock);
    if (view) {
        view->ending = false;
        view->retired = !result && !view->primary;
    }
    struct entry made = table_take(&green_devices, result ? 0 : (uintptr_t)green);
    pthread_mutex_unlock(&books_lock);
    return made.key ? cuDevicePrimaryCtxRelease_v2((CUdevice)made.kind) : result;
}
