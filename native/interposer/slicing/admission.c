/* Holding a launch back until there is room on the card, credit, and the turn. Every wait here is
 * ended by the clock, because work in flight may itself be waiting for this launch. */
#include "lane.h"

#define MOST_IN_FLIGHT (MAX_BRACKETS / 2)
/* Beyond this a launch waits for credit, whatever is waiting for it. */
#define DEEPEST_FORCED_DEBT (500 * MILLISECOND)
#define COLLECT_PERIOD (100 * MICROSECOND)
/* A sleep overshoots by about this much, so the last of a wait that idles the card is spun. */
#define OVERSHOOT (80 * MICROSECOND)

/* Threads go in order. The first looks after the lane while the others sleep. */
struct waiter {
    pthread_cond_t bell;
    struct waiter *next;
};

static bool window_has_room(const struct lane *lane, const struct launch *launch, int64_t now) {
    const struct flight *flight = &lane->flight;
    if (!launch->known)
        for (const struct bracket *bracket = lane->in_flight; bracket; bracket = bracket->next)
            if (bracket->first.key == launch->key && !bracket->stale)
                return false;
    if (flight->count == 1)
        return flight->last_end - now < WINDOW;
    return flight->weight < WINDOW && flight->count < MOST_IN_FLIGHT;
}

/* Whether overdue work, on this card or another, could be waiting for this launch. */
static bool may_be_awaited(const struct lane *lane, const struct launch *launch, int64_t now) {
    if (!lanes_overdue() || share_paid_at(lane->card) - now > DEEPEST_FORCED_DEBT)
        return false;
    for (const struct bracket *bracket = lane->in_flight; bracket; bracket = bracket->next)
        if (bracket->first.queue == launch->queue)
            return false;
    return true;
}

static void wait_for_card(struct lane *lane, int64_t now) {
    int64_t nap = lane_nap(lane, now);
    if (lane->flight.count == 1 && turn_is_held(lane) && lane->turn.state == HOLDING)
        nap = least(nap, most(lane->flight.last_end - WINDOW - now, OVERSHOOT + 1));
    if (lane->flight.last_end - now < nap + IDLE)
        nap -= OVERSHOOT;
    pthread_mutex_unlock(&lane->lock);
    if (nap > 0)
        sleep_for(nap);
    pthread_mutex_lock(&lane->lock);
}

static void wait_for_bell(struct lane *lane, int64_t duration) {
    uint32_t bell = turn_page_bell(&lane->turn.page);
    pthread_mutex_unlock(&lane->lock);
    turn_page_sleep(&lane->turn.page, bell, duration);
    pthread_mutex_lock(&lane->lock);
}

/* Says whether the launch may go now. If not, `bell_wait` is how long to wait for a neighbour, or 0
 * to wait for our own work. */
static bool may_go(struct lane *lane, const struct launch *launch, struct permit *permit,
                   int64_t now, int64_t *bell_wait) {
    *bell_wait = 0;
    if (turn_is_held(lane) && window_has_room(lane, launch, now) && !turn_continues(lane, now))
        lane_update(lane, now);
    if (!turn_is_held(lane)) {
        if (brief_permits(lane, launch, permit, now)) {
            turn_leave(lane, now);
            return true;
        }
        *bell_wait = turn_contend(lane, now);
    }
    *permit = (struct permit){.burst = lane->turn.claim.state & VCUDA_TURN_BURST};
    return lane->turn.state == HOLDING && window_has_room(lane, launch, now);
}

static void ring_all(const struct lane *lane) {
    for (struct waiter *waiter = lane->waiters->next; waiter; waiter = waiter->next)
        pthread_cond_signal(&waiter->bell);
}

static struct permit wait_in_line(struct lane *lane, const struct launch *launch,
                                  struct waiter *self) {
    struct permit permit = {0};
    for (int64_t bell_wait; is_sliced(lane->card); monitor_notice()) {
        int64_t now = clock_now();
        bool first = lane->waiters == self;
        if (first) {
            lane_update(lane, now);
            if (may_go(lane, launch, &permit, now, &bell_wait))
                return permit;
        }
        if (may_be_awaited(lane, launch, now)) {
            lane->forced_at = now;
            return (struct permit){.forced = true};
        }
        if (first && lanes_overdue())
            ring_all(lane);
        if (!first)
            condition_wait_until(&self->bell, &lane->lock, NEVER);
        else if (bell_wait)
            wait_for_bell(lane, lanes_in_use > 1 ? least(bell_wait, LONGEST_NAP) : bell_wait);
        else
            wait_for_card(lane, now);
    }
    return permit;
}

struct permit admission_wait(struct lane *lane, const struct launch *launch) {
    int64_t now = clock_now(), bell_wait;
    struct permit permit;
    /* With many streams in flight, asking after each at every launch would cost too much. */
    if (lane->flight.count <= 2 || now - lane->collected_at >= COLLECT_PERIOD)
        brackets_collect(lane, now);
    brackets_survey(lane, now);
    if (!lane->waiters && !lane->flight.count && now - lane->idle_since >= IDLE)
        balance_trim(lane->card, now, true);
    turn_review(lane, now);
    if (!lane->waiters && may_go(lane, launch, &permit, now, &bell_wait))
        return permit;

    struct waiter self = {0}, **link = &lane->waiters;
    monotonic_condition_init(&self.bell);
    while (*link)
        link = &(*link)->next;
    *link = &self;
    permit = wait_in_line(lane, launch, &self);
    for (link = &lane->waiters; *link != &self;)
        link = &(*link)->next;
    *link = self.next;
    pthread_cond_destroy(&self.bell);
    int64_t end = clock_now();
    if (lane->waiters)
        pthread_cond_signal(&lane->waiters->bell);
    else if (!turn_is_held(lane))
        turn_leave(lane, end);
    /* Threads wait side by side, and that time counts once. */
    __atomic_add_fetch(&tenant.cards[lane->card].throttled_ns,
                       end - most(now, lane->throttled_until), __ATOMIC_RELAXED);
    lane->throttled_until = end;
    return permit;
}
