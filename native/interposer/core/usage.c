#include "usage.h"
#include "activity.h"
#include "process.h"
#include <string.h>

#define RACES_TO_TRY 50

pthread_mutex_t usage_lock = PTHREAD_MUTEX_INITIALIZER;

static struct usage {
    int64_t committed, pending, managed;
    int64_t hidden; /* NVML's reading less our records; below 0 where we overestimate */
    /* A guess at what a call took waits in `guessed` until a measurement begins. Then it joins
     * `hidden`, and is `unproven` until NVML's reading arrives. */
    int64_t guessed, unproven;
    /* The least and the most that our records have held, of what NVML counts, since the current
     * measurement began. */
    int64_t lowest, highest;
    uint64_t sequence;
    bool changed;
} usage[VCUDA_MAX_CARDS];

static int64_t held(const struct usage *own) {
    return most(own->committed + own->hidden, 0) + own->guessed + own->pending;
}

static void publish(int card) {
    uint64_t *slot = &tenant.cards[card].held[tenant.slot];
    uint64_t before = PEEK(*slot), now = held(&usage[card]);
    /* The tenant's other processes must see an increase before we add up their slots. A decrease
     * may arrive late. */
    if (now > before)
        __atomic_store_n(slot, now, __ATOMIC_SEQ_CST);
    else if (now < before)
        __atomic_store_n(slot, now, __ATOMIC_RELEASE);
}

static void widen_range(struct usage *own) {
    own->lowest = least(own->lowest, own->committed - own->managed);
    own->highest = most(own->highest, own->committed + own->guessed + own->pending);
}

static void record_change(int card) {
    widen_range(&usage[card]);
    usage[card].changed = true;
    publish(card);
    activity_note();
}

/* Publish, then look: of two racing processes at least one sees the other. There is no shared lock
 * for a killed or stopped process to keep. */
bool usage_reserve(int card, int64_t bytes) {
    for (int race = 0; race < RACES_TO_TRY; race++) {
        /* A request that cannot fit is never published, where it would spoil others' sums. */
        if (bytes && bytes > card_cap(card) - tenant_used(card))
            return false;
        usage[card].pending += bytes;
        record_change(card);
        if (!bytes || tenant_used(card) <= card_cap(card))
            return true;
        usage_commit(card, bytes, 0);
        sleep_for(clock_now() % (100 * MICROSECOND));
    }
    return false;
}

void usage_commit(int card, int64_t pending, int64_t kept) {
    usage[card].pending -= pending;
    usage[card].committed += kept;
    usage_doubt(card, most(-kept, 0));
}

void usage_doubt(int card, int64_t bytes) {
    if (usage[card].hidden < 0)
        usage[card].hidden = least(usage[card].hidden + bytes, 0);
    record_change(card);
}

void usage_begin_free(int card, int64_t bytes) {
    usage_commit(card, -bytes, -bytes);
}

void usage_count_uncertain(int card, int64_t change) {
    usage[card].managed += change;
}

void usage_forget_hidden(int card) {
    usage[card].hidden = usage[card].guessed = usage[card].unproven = 0;
    usage[card].sequence++;
    record_change(card);
}

int64_t usage_held(int card) {
    HOLD(&usage_lock);
    return held(&usage[card]);
}

int64_t usage_hidden(int card) {
    return usage[card].hidden;
}

void usage_guess(int card, int64_t bytes, int64_t refund) {
    HOLD(&usage_lock);
    struct usage *own = &usage[card];
    own->guessed = clamp(own->guessed + bytes, 0, card_cap(card));
    if (refund)
        usage_commit(card, 0, -refund);
    widen_range(own);
    publish(card);
}

void usage_explain(int card, int64_t bytes) {
    usage[card].hidden -= bytes;
    usage[card].committed += bytes;
    record_change(card);
}

void usage_drop_guesses(int card) {
    HOLD(&usage_lock);
    struct usage *own = &usage[card];
    own->hidden -= own->unproven;
    own->guessed = own->unproven = 0;
    publish(card);
}

bool usage_changed(int card) {
    HOLD(&usage_lock);
    return usage[card].changed;
}

uint64_t usage_begin_measurement(int card) {
    HOLD(&usage_lock);
    struct usage *own = &usage[card];
    own->hidden += own->guessed;
    own->unproven += own->guessed;
    own->guessed = 0;
    own->lowest = own->committed - own->managed;
    own->highest = own->committed + own->pending;
    own->changed = false;
    return ++own->sequence;
}

/* NVML was read at some unknown moment since the measurement began, so `hidden` must lie between
 * the reading less `highest` and the reading less `lowest`. It is moved just into that range. If
 * the program allocated nothing meanwhile, the range is one value. */
void usage_correct(int card, uint64_t sequence, int64_t reading) {
    HOLD(&usage_lock);
    struct usage *own = &usage[card];
    if (sequence != own->sequence)
        return;
    int64_t low = reading - own->highest, high = reading - own->lowest;
    int64_t proven = clamp(own->hidden - own->unproven, low, high);
    /* Managed memory leaves a range even in a quiet moment, and a wrong guess could stay in it for
     * ever. So guesses are kept only if the program has allocated meanwhile. */
    own->hidden = own->changed ? clamp(own->hidden, low, high) : proven;
    own->unproven = own->hidden - proven;
    publish(card);
}

static void after_fork(void) {
    pthread_mutex_init(&usage_lock, NULL);
    memset(usage, 0, sizeof usage);
}

LISTENER(.after_fork = after_fork);
