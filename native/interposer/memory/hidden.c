/* Memory that the driver takes or returns without saying how much: modules, stacks, a graph's own.
 *
 * Only NVML's reading for the process is exact, and it takes milliseconds. So the call does not
 * wait for it. It is charged a guess, the fall in the whole card's free memory, and the monitor's
 * thread replaces the guess with the reading. The program waits only where a wrong guess would
 * show: before a refusal, and when it asks how much is free. */
#include "core/activity.h"
#include "memory.h"
#include "report/monitor.h"
#include <string.h>

#define LONGEST_WAIT SECOND
/* A process that has left a mark for this long is stopped, and is not waited for. */
#define MARK_LIFE (2 * SECOND)
#define LONGEST_NAP (32 * MILLISECOND)
/* A wait for NVML that may free nothing is rationed by a token bucket: each takes WAIT_PRICE times
 * its length from it. So such waits get a tenth of the program's time, and 100 ms at once. */
#define WAIT_PRICE 10
#define WAIT_ALLOWANCE SECOND

static int64_t waits_paid_at;
/* Memory that was lent can go with no call of this process's. */
static bool has_lent[VCUDA_MAX_CARDS];

static void after_fork(void) {
    waits_paid_at = 0;
    memset(has_lent, 0, sizeof has_lent);
}

LISTENER(.after_fork = after_fork);

static int64_t free_on_card(void) {
    size_t free_bytes, total;
    RELAXED();
    return DRIVER(cuMemGetInfo_v2, &free_bytes, &total) ? -1 : as_bytes(free_bytes);
}

struct load hidden_begin_load(void) {
    struct context *context;
    if (context_to_charge(NULL, &context) || card_cap(context->card) == UNCAPPED)
        return (struct load){.card = NO_CARD};
    return (struct load){context->card, free_on_card()};
}

static void end_call(struct load load, CUresult result, bool takes) {
    activity_note();
    if (result || load.card == NO_CARD)
        return;
    int64_t after = free_on_card(), taken = load.free - after;
    if (load.free >= 0 && after >= 0 && (takes ? taken >= 0 : taken <= 0)) {
        if (taken) /* most loads and updates fit in pages that the driver has already */
            monitor_owe(load.card, taken, 0);
        return;
    }
    /* Someone else has moved the card's count the other way, so it tells nothing. A load may have
     * taken all the room, and charging that makes the next allocation wait for the reading. */
    int64_t room = most(card_cap(load.card) - tenant_used(load.card), 0);
    monitor_owe(load.card, takes ? room : 0, 0);
}

void hidden_end_load(struct load load, CUresult result) {
    end_call(load, result, true);
}

void hidden_end_unload(struct load load, CUresult result) {
    end_call(load, result, false);
}

void hidden_release_lent(int card, int64_t bytes) {
    POKE(has_lent[card], true);
    monitor_owe(card, bytes, bytes);
}

static bool can_afford_wait(int64_t now) {
    return PEEK(waits_paid_at) <= now;
}

static void pay_for_wait(int64_t start) {
    int64_t price = (clock_now() - start) * WAIT_PRICE;
    POKE(waits_paid_at, most(PEEK(waits_paid_at), start - WAIT_ALLOWANCE) + price);
}

/* Waits a little, if the tenant's other processes still owe measurements for calls that they made
 * up to `start`. Says whether it did. */
static bool wait_for_siblings(int card, int64_t start) {
    int64_t waited = clock_now() - start;
    if (waited >= LONGEST_WAIT || !tenant_is_marked(card, start - MARK_LIFE, start))
        return false;
    /* The manager hurries only for a program that waits, and then answers all on the card. */
    if (tenant.quota.flags & VCUDA_QUOTA_MANAGED)
        monitor_measure(card);
    sleep_for(clamp(waited, MILLISECOND, LONGEST_NAP));
    return true;
}

bool hidden_make_room(int card, bool (*attempt)(void *request), void *request) {
    int64_t start = clock_now();
    /* Even if no measurement is owed, a new reading may free room: a pool may have shrunk
     * unseen, or an importer let go of lent memory. That wait may be in vain, so it is rationed. */
    bool speculative = !monitor_measure_if_owed(card) && can_afford_wait(start) &&
                       (monitor_is_behind(card) || PEEK(has_lent[card]));
    if (speculative)
        monitor_measure(card);
    if (attempt(request))
        return true;
    if (speculative)
        pay_for_wait(start);
    for (start = clock_now(); wait_for_siblings(card, start);)
        if (attempt(request))
            return true;
    return attempt(request); /* the last mark may have gone since the last attempt */
}

void hidden_catch_up(int card) {
    monitor_measure_if_owed(card);
    /* A sibling that never stops loading must not slow a program that polls. */
    int64_t start = clock_now();
    if (!can_afford_wait(start) || !wait_for_siblings(card, start))
        return;
    while (wait_for_siblings(card, start))
        ;
    pay_for_wait(start);
}
