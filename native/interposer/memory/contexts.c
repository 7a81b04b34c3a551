/* Making and destroying contexts. One is charged an estimate before it is made, then corrected by
 * NVML's reading.
 *
 * While the driver makes or destroys a context it calls a profiler back, which may call any hook,
 * on this thread or on one that the driver waits for. So no hook waits for such a change without a
 * bound, and the records stay right when changes overlap. */
#include "memory.h"
#include "report/monitor.h"
#include "report/own_reading.h"

static struct table green_devices; /* under usage_lock */

/* A card's contexts are made and destroyed one at a time, so that NVML's reading shows the cost of
 * each alone. This lock guards no data. So a profiler's callback may go past it: at once on the
 * holder's thread, and on any other after a second. */
static pthread_mutex_t queues[VCUDA_MAX_CARDS] = {[0 ... VCUDA_MAX_CARDS - 1] =
                                                      PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

static void leave_queue(pthread_mutex_t *const *queue) {
    if (*queue)
        pthread_mutex_unlock(*queue);
}

#define QUEUE_ON(card)                                                                             \
    __attribute__((cleanup(leave_queue))) pthread_mutex_t *const queue =                           \
        lock_within(&queues[card], SECOND) ? &queues[card] : NULL

static void after_fork(void) {
    green_devices = (struct table){0};
    for (int card = 0; card < VCUDA_MAX_CARDS; card++)
        queues[card] = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

LISTENER(.after_fork = after_fork);

/* The primary context on that card, and its views. */
static struct context *next_of_primary(const struct context *context, int card) {
    HOLD(&usage_lock);
    struct context *each = context ? context->next : contexts;
    while (each && !(each->handle && each->card == card && goes_with_primary(each)))
        each = each->next;
    return each;
}

/* The driver is about to destroy the context, and with it the events and streams that we know. */
static void begin_ending(struct context *context) {
    pthread_mutex_lock(&usage_lock);
    context->ending = true;
    pthread_mutex_unlock(&usage_lock);
    ANNOUNCE(context_ends, context);
    pools_leave_streams(context->card);
}

static void begin_ending_primary(int card) {
    pthread_mutex_lock(&usage_lock);
    context_changes[card].primary_endings++;
    pthread_mutex_unlock(&usage_lock);
    for (struct context *each = NULL; (each = next_of_primary(each, card));)
        ANNOUNCE(context_ends, each);
    pools_leave_streams(card);
}

/* The driver has destroyed the context, and with it its linear memory and arrays. The caller holds
 * usage_lock. */
static void refund(struct context *context) {
    linear_forget(context);
    arrays_forget(context);
    usage_commit(context->card, 0, -context->cost);
    context->handle = NULL;
    context->retired = false;
}

/* A context's modules went with it. Unless it was the last, only NVML can tell how much that was.
 */
static void refund_modules(int card) {
    pthread_mutex_lock(&usage_lock);
    bool last =
        !context_changes[card].creations && !FIND_CONTEXT(each->handle && each->card == card);
    if (last)
        usage_forget_hidden(card);
    pthread_mutex_unlock(&usage_lock);
    if (!last)
        monitor_owe(card, 0, 0);
}

static CUresult destroy(struct context *context, CUcontext handle, CUresult (*call)(CUcontext),
                        bool only_if_last) {
    int card = context->card;
    begin_ending(context);
    CUresult result = call(handle);
    pthread_mutex_lock(&usage_lock);
    bool stays = result || (only_if_last && context->users > 1);
    context->users -= stays && !result;
    context->ending = false;
    if (!stays)
        refund(context);
    pthread_mutex_unlock(&usage_lock);
    if (!stays)
        refund_modules(card);
    return result;
}

static CUresult release_primary(CUdevice device, int card, CUresult (*call)(CUdevice), bool reset) {
    pthread_mutex_lock(&usage_lock);
    struct context *context = primary_context_on(card);
    bool counted = context && context->users && !reset;
    bool last = !counted || !--context->users;
    pthread_mutex_unlock(&usage_lock);
    if (last)
        begin_ending_primary(card);
    CUresult result = call(device);
    /* Others may hold references that we did not count, so the driver says whether it is gone. */
    unsigned flags;
    int active = !last;
    if (!result && !reset)
        DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    pthread_mutex_lock(&usage_lock);
    context_changes[card].primary_endings -= last;
    if (result && counted)
        context->users++;
    bool gone = !result && !active && primary_context_on(card);
    while (gone &&
           (context = FIND_CONTEXT(each->handle && each->card == card && goes_with_primary(each))))
        refund(context);
    pthread_mutex_unlock(&usage_lock);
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

/* The estimate errs high. So until one context has been measured, a tenant with nearly enough
 * room may try: all that room is reserved, and NVML's reading decides. */
static int64_t room_for_trial(int card, int64_t estimated) {
    int64_t room = card_cap(card) - tenant_used(card);
    bool near = room >= least(estimated / 4 * 3, ESTIMATE_UNKNOWN_CARD);
    return near && !PEEK(tenant.cards[card].context_bytes) && cap_reserve(card, room) ? room : 0;
}

static CUresult begin_creation(struct creation *creation) {
    int card = creation->card;
    /* Its cost is told by the change in NVML's reading, so the reading before must be no guess. */
    monitor_measure_if_owed(card);
    int64_t estimated = context_estimate(creation->device, card);
    creation->on_trial = !cap_reserve(card, estimated);
    creation->reserved = creation->on_trial ? room_for_trial(card, estimated) : estimated;
    if (!creation->reserved)
        return cap_refuse(card, estimated);
    HOLD(&usage_lock);
    creation->first =
        !context_changes[card].creations && !FIND_CONTEXT(each->handle && each->card == card);
    creation->hidden_before = usage_hidden(card);
    creation->number = ++context_changes[card].creations_begun;
    context_changes[card].creations++;
    context_changes[card].primary_creations += creation->primary;
    return CUDA_SUCCESS;
}

/* A callback may have used the context already. Then it has a record, which now takes its cost. */
static struct context *record(const struct creation *creation, CUcontext handle) {
    struct context *context = context_with_handle(handle);
    if (context && context->ending) {
        /* The driver has reused the handle of a context that another call is destroying. Give
         * the old record a dummy handle, so that it stays in use until that call refunds it. */
        context->handle = (CUcontext)context;
        context = NULL;
    }
    context = context
                  ?: context_add((struct context){
                         .handle = handle, .device = creation->device, .card = creation->card});
    if (!context)
        return NULL;
    usage_commit(creation->card, 0, -context->cost);
    context->cost = creation->reserved;
    context->primary = creation->primary;
    context->adopted = context->early = false;
    context->users++;
    return context;
}

/* `handle` is NULL if the driver failed. A context that a profiler's callback used during the
 * creation is then gone too, and its record is dropped. */
static struct context *charge_creation(const struct creation *creation, CUcontext handle) {
    int card = creation->card;
    HOLD(&usage_lock);
    struct context *context = handle ? record(creation, handle) : NULL;
    usage_commit(card, creation->reserved, handle ? creation->reserved : 0);
    context_changes[card].primary_creations -= creation->primary;
    if (--context_changes[card].creations)
        return context;
    for (struct context *seen;
         (seen = FIND_CONTEXT(each->handle && each->card == card && each->early));) {
        seen->early = false;
        if (!handle)
            refund(seen);
    }
    return context;
}

/* Moves the difference that NVML has shown into the context's cost, and returns that cost. */
static int64_t learn_cost(const struct creation *creation, struct context *context) {
    int card = creation->card;
    HOLD(&usage_lock);
    int64_t difference = usage_hidden(card) - creation->hidden_before;
    if (context->cost + difference <= 0)
        return context->cost;
    usage_explain(card, difference);
    context->cost += difference;
    if (creation->first && creation->number == context_changes[card].creations_begun)
        POKE(tenant.cards[card].context_bytes, context->cost);
    return context->cost;
}

static CUresult end_creation(const struct creation *creation, CUresult result,
                             const CUcontext *handle) {
    int card = creation->card;
    struct context *context = charge_creation(creation, result ? NULL : *handle);
    if (!context)
        return result;
    bool known = monitor_measure(card);
    int64_t cost = known ? learn_cost(creation, context) : context_estimate(creation->device, card);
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
        own_reading_before_context(card);                                                          \
        QUEUE_ON(card);                                                                            \
        struct creation creation = {.device = device, .card = card};                               \
        TRY(begin_creation(&creation));                                                            \
        ANNOUNCE(context_switches); /* the new one becomes current */                              \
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
    if (context_find_or_adopt(handle, &context))
        return;
    HOLD(&usage_lock);
    context->users++;
}

static bool primary_is_charged(int card) {
    HOLD(&usage_lock);
    return primary_context_on(card) || context_changes[card].primary_creations;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
    ENTER_CARD(device, DRIVER(cuDevicePrimaryCtxRetain, handle, device));
    own_reading_before_context(card);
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
        pthread_mutex_lock(&usage_lock);                                                           \
        struct context *context = context_with_handle(handle);                                     \
        pthread_mutex_unlock(&usage_lock);                                                         \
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
    HOLD(&usage_lock);
    table_put(&green_devices, (struct entry){.key = (uintptr_t)*green, .kind = device});
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    CUcontext handle = NULL;
    DRIVER(cuCtxFromGreenCtx, &handle, green);
    /* Adopted now if it is new to us, since a callback must find it ending. */
    struct context *view = NULL;
    if (!context_find_or_adopt(handle, &view))
        begin_ending(view);
    CUresult result = DRIVER(cuGreenCtxDestroy, green);
    pthread_mutex_lock(&usage_lock);
    if (view) {
        view->ending = false;
        view->retired = !result && !view->primary;
    }
    struct entry made = table_take(&green_devices, result ? 0 : (uintptr_t)green);
    pthread_mutex_unlock(&usage_lock);
    return made.key ? cuDevicePrimaryCtxRelease_v2((CUdevice)made.kind) : result;
}
