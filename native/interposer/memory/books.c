#include "books.h"
#include "monitor.h"
#include <string.h>

#define RACES_TO_TRY 50

pthread_mutex_t books_lock = PTHREAD_MUTEX_INITIALIZER;

static struct books {
    int64_t settled, pending, managed;
    int64_t hidden; /* NVML's figure less our records; below 0 where we overestimate */
    /* A guess at what a call took waits in `guessed` until a measurement begins. Then it joins
     * `hidden`, and is `unproven` until NVML's figure arrives. */
    int64_t guessed, unproven;
    /* Since the measurement began, our records of what NVML counts stayed within these. */
    int64_t lowest, highest;
    uint64_t sequence;
    bool changed;
} books[VCUDA_MAX_CARDS];

static int64_t held(const struct books *own) {
    return most(own->settled + own->hidden, 0) + own->guessed + own->pending;
}

static void publish(int card) {
    uint64_t *slot = &tenant.cards[card].held[tenant.slot];
    uint64_t before = PEEK(*slot), now = held(&books[card]);
    /* Only a claim must be seen before we look at the others'. */
    if (now > before)
        __atomic_store_n(slot, now, __ATOMIC_SEQ_CST);
    else if (now < before)
        __atomic_store_n(slot, now, __ATOMIC_RELEASE);
}

static void widen_range(struct books *own) {
    own->lowest = least(own->lowest, own->settled - own->managed);
    own->highest = most(own->highest, own->settled + own->guessed + own->pending);
}

static void record_change(int card) {
    widen_range(&books[card]);
    books[card].changed = true;
    publish(card);
    monitor_notice();
}

/* Publish, then look: of two racing processes at least one sees the other. There is no shared lock
 * for a killed or stopped process to keep. */
bool books_reserve(int card, int64_t bytes) {
    for (int race = 0; race < RACES_TO_TRY; race++) {
        /* A request that cannot fit is never published, where it would spoil others' sums. */
        if (bytes && bytes > card_cap(card) - tenant_used(card))
            return false;
        books[card].pending += bytes;
        record_change(card);
        if (!bytes || tenant_used(card) <= card_cap(card))
            return true;
        books_settle(card, bytes, 0);
        sleep_for(clock_now() % (100 * MICROSECOND));
    }
    return false;
}

void books_settle(int card, int64_t pending, int64_t kept) {
    books[card].pending -= pending;
    books[card].settled += kept;
    books_doubt(card, most(-kept, 0));
}

void books_doubt(int card, int64_t bytes) {
    if (books[card].hidden < 0)
        books[card].hidden = least(books[card].hidden + bytes, 0);
    record_change(card);
}

void books_begin_free(int card, int64_t bytes) {
    books_settle(card, -bytes, -bytes);
}

void books_count_managed(int card, int64_t change) {
    books[card].managed += change;
}

void books_forget_hidden(int card) {
    books[card].hidden = books[card].guessed = books[card].unproven = 0;
    books[card].sequence++;
    record_change(card);
}

int64_t books_held(int card) {
    HOLD(&books_lock);
    return held(&books[card]);
}

int64_t books_hidden(int card) {
    return books[card].hidden;
}

void books_guess(int card, int64_t bytes, int64_t refund) {
    HOLD(&books_lock);
    struct books *own = &books[card];
    own->guessed = clamp(own->guessed + bytes, 0, card_cap(card));
    if (refund)
        books_settle(card, 0, -refund);
    widen_range(own);
    publish(card);
}

void books_explain(int card, int64_t bytes) {
    books[card].hidden -= bytes;
    books[card].settled += bytes;
    record_change(card);
}

void books_drop_guesses(int card) {
    HOLD(&books_lock);
    struct books *own = &books[card];
    own->hidden -= own->unproven;
    own->guessed = own->unproven = 0;
    publish(card);
}

bool books_changed(int card) {
    HOLD(&books_lock);
    return books[card].changed;
}

uint64_t books_begin_measurement(int card) {
    HOLD(&books_lock);
    struct books *own = &books[card];
    own->hidden += own->guessed;
    own->unproven += own->guessed;
    own->guessed = 0;
    own->lowest = own->settled - own->managed;
    own->highest = own->settled + own->pending;
    own->changed = false;
    return ++own->sequence;
}

/* The figure was read at some unknown moment since the measurement began, so it proves only a
 * range. Moving no further than into that range is never wrong, and exact in a quiet moment. */
void books_correct(int card, uint64_t sequence, int64_t figure) {
    HOLD(&books_lock);
    struct books *own = &books[card];
    if (sequence != own->sequence)
        return;
    int64_t low = figure - own->highest, high = figure - own->lowest;
    int64_t proven = clamp(own->hidden - own->unproven, low, high);
    /* Managed memory leaves a range even in a quiet moment, and a wrong guess could stay in it for
     * ever. So guesses are kept only while allocations blur the figure. */
    own->hidden = own->changed ? clamp(own->hidden, low, high) : proven;
    own->unproven = own->hidden - proven;
    publish(card);
}

void books_after_fork(void) {
    pthread_mutex_init(&books_lock, NULL);
    memset(books, 0, sizeof books);
}
