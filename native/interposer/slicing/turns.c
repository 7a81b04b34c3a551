/* Who goes next. One process at a time has work on the card, so that the time between its events is
 * its own. Each writes only its own slot of the page; a rare overlap costs only fairness. */
#include "lane.h"

#define TURN (20 * MILLISECOND)
#define RENEWAL (15 * MILLISECOND)
#define LOOK_PERIOD MILLISECOND
#define WAITER_NAP (10 * MILLISECOND)
/* A waiter that has not come back this long after it was due loses its place. */
#define WAITER_GRACE (20 * MILLISECOND)
/* After waiting this long with credit, a process goes by its own balance for as long again. */
#define LONGEST_WAIT (3 * SECOND)
/* Events and handing over leave even a flood's turn a little idle. That part is not charged. */
#define FREE_IDLE_PERCENT 5
#define MOST_TO_DEDUCT (10 * MILLISECOND)
#define BURST_LEAD (250 * MILLISECOND)

static bool is_burst(const struct vcuda_turn_slot *claim) {
    return claim->state & VCUDA_TURN_BURST;
}

static bool is_eligible(const struct vcuda_turn_slot *claim, int64_t now) {
    return is_burst(claim) || claim->rank <= now;
}

static bool precedes(const struct vcuda_turn_slot *a, const struct vcuda_turn_slot *b) {
    if (is_burst(a) != is_burst(b))
        return is_burst(b);
    return a->rank != b->rank ? a->rank < b->rank : a->since < b->since;
}

static bool takes_turns(const struct turn *turn, int64_t now) {
    return PEEK(tenant.quota.policy) == VCUDA_POLICY_TURNS && now >= turn->distrust_until;
}

static void publish(struct lane *lane, int64_t now) {
    struct vcuda_turn_slot claim = lane->turn.claim;
    lane->turn.claim.brief_ns = claim.brief_ns = lane->brief.total;
    if (!takes_turns(&lane->turn, now))
        claim.state = VCUDA_TURN_IDLE;
    turn_page_write(&lane->turn.page, claim);
}

void turn_init(struct lane *lane) {
    struct turn_page *page = &lane->turn.page;
    turn_page_open(page, lane->card);
    turn_page_read(page);
    /* Neighbours watch the sum of these, so the count goes on from the slot's last owner. */
    if (page->slot >= 0 && page->slot < page->count)
        lane->brief.total = page->slots[page->slot].brief_ns;
    lane->turn.holder = lane->turn.rival = -1;
}

void turn_look(struct lane *lane, int64_t now, bool afresh) {
    struct turn *turn = &lane->turn;
    struct turn_page *page = &turn->page;
    int64_t interval = now - turn->looked_at;
    if (!afresh && interval < LOOK_PERIOD)
        return;
    if (turn_is_held(lane) && turn->rival >= 0)
        turn->contended += least(interval, LEASE);
    turn_page_read(page);
    turn->looked_at = now;
    turn->holder = turn->rival = -1;
    turn->owner_present = false;
    uint64_t briefs = 0;
    for (int slot = 0; slot < page->count && takes_turns(turn, now); slot++) {
        const struct vcuda_turn_slot *claim = &page->slots[slot];
        briefs += slot == page->slot ? 0 : claim->brief_ns;
        bool holds = claim->state & VCUDA_TURN_HOLDING;
        if (!turn_page_is_live(page, slot, now) || !(holds || is_eligible(claim, now)))
            continue;
        turn->owner_present |= !is_burst(claim);
        if (holds && turn->holder < 0)
            turn->holder = slot;
        else if (!holds && (turn->rival < 0 || precedes(claim, &page->slots[turn->rival])))
            turn->rival = slot;
    }
    if (turn_is_held(lane)) {
        int64_t more = clamp((int64_t)(briefs - turn->briefs_seen), 0, MOST_TO_DEDUCT);
        turn->briefs_to_deduct = least(turn->briefs_to_deduct + more, MOST_TO_DEDUCT);
    }
    turn->briefs_seen = briefs;
}

int64_t turn_own_time(struct lane *lane, int64_t time) {
    int64_t theirs = least(lane->turn.briefs_to_deduct, time / 2);
    lane->turn.briefs_to_deduct -= theirs;
    return time - theirs;
}

/* Bursters divide the spare time evenly. A newcomer starts near the others, wherever they are. */
static int64_t burst_rank(const struct lane *lane, int64_t now) {
    const struct turn_page *page = &lane->turn.page;
    int64_t *own = &tenant.cards[lane->card].burst_rank, lowest = NEVER;
    for (int slot = 0; slot < page->count; slot++)
        if (turn_page_is_live(page, slot, now) && is_burst(&page->slots[slot]))
            lowest = least(lowest, clamp(page->slots[slot].rank, 0, NEVER / 2));
    if (lowest != NEVER &&
        PEEK(*own) != clamp(PEEK(*own), lowest - BURST_LEAD, lowest + BURST_LEAD))
        POKE(*own, lowest);
    return PEEK(*own);
}

/* What the balances entitle us to at `when`. */
static struct vcuda_turn_slot entitlement(const struct lane *lane, int64_t now, int64_t when) {
    struct vcuda_turn_slot claim = lane->turn.claim;
    claim.state = VCUDA_TURN_WAITING;
    claim.rank = share_paid_at(lane->card);
    if (claim.rank > when && may_burst(lane->card) && limit_paid_at(lane->card) <= when) {
        claim.state |= VCUDA_TURN_BURST;
        claim.rank = burst_rank(lane, now);
    }
    return claim;
}

static bool beats_rival(const struct turn *turn, const struct vcuda_turn_slot *claim) {
    return turn->rival < 0 || !precedes(&turn->page.slots[turn->rival], claim);
}

static void begin_turn(struct lane *lane, struct vcuda_turn_slot claim, int64_t now, int64_t from) {
    struct turn *turn = &lane->turn;
    turn->claim = claim;
    turn->claim.state = VCUDA_TURN_HOLDING | (claim.state & VCUDA_TURN_BURST);
    turn->claim.expires_at = now + LEASE;
    publish(lane, now);
    turn->state = HOLDING;
    turn->began_at = now;
    turn->ends_at = from + TURN;
    turn->work = turn->contended = 0;
}

/* Otherwise a trickle of tiny kernels would keep the card from everyone at no cost. */
static void charge_idle_time(struct lane *lane, int64_t now) {
    struct turn *turn = &lane->turn;
    int64_t length = least(now, turn->claim.expires_at) - turn->began_at;
    int64_t running =
        lane->flight.count ? most(now - (lane->flight.last_end - lane->flight.weight), 0) : 0;
    int64_t idle = length - length * FREE_IDLE_PERCENT / 100 - turn->work - running;
    if (idle > 0 && turn->contended > 0) {
        double part = (double)least(turn->contended, length) / (double)length;
        balance_charge(lane->card, (int64_t)((double)idle * part), is_burst(&turn->claim), now);
    }
}

void turn_leave(struct lane *lane, int64_t now) {
    struct turn *turn = &lane->turn;
    if (turn->state == WITHOUT_TURN)
        return;
    turn->claim.state = VCUDA_TURN_IDLE;
    publish(lane, now);
    turn_look(lane, now, true);
    if (turn->holder < 0 && turn->rival >= 0)
        turn_page_ring(&turn->page, turn->rival);
    turn->state = WITHOUT_TURN;
}

static void end_turn(struct lane *lane, int64_t now, bool idle) {
    charge_idle_time(lane, now);
    brief_judge_turn(lane, now - lane->turn.began_at, lane->turn.work, idle);
    turn_leave(lane, now);
}

void turn_review(struct lane *lane, int64_t now) {
    struct turn *turn = &lane->turn;
    if (!turn_is_held(lane)) {
        if (turn->claim.brief_ns != lane->brief.total)
            publish(lane, now);
        return;
    }
    turn_look(lane, now, false);
    bool over = turn->state == DRAINING || (now >= turn->ends_at && turn->rival >= 0);
    bool idle = !lane->waiters && now - lane->idle_since >= IDLE;
    bool lost = now >= turn->claim.expires_at && turn->holder >= 0;
    if (lost || (!lane->flight.count && (over || idle))) {
        end_turn(lane, now, !lost && !over);
        return;
    }
    if (is_burst(&turn->claim) && turn->owner_present)
        turn->ends_at = least(turn->ends_at, now);
    if (turn->claim.expires_at - now <= LEASE - RENEWAL) {
        turn->claim.expires_at = now + LEASE;
        publish(lane, now);
    }
}

bool turn_continues(struct lane *lane, int64_t now) {
    struct turn *turn = &lane->turn;
    int64_t when = most(now, lane->flight.last_end); /* this launch would start */
    if (turn->state == DRAINING || when < turn->ends_at)
        return turn->state == HOLDING;
    turn_look(lane, now, true);
    balance_trim(lane->card, now, false);
    charge_idle_time(lane, now);
    turn->contended = 0;
    turn->claim.since = now;
    struct vcuda_turn_slot claim = entitlement(lane, now, when);
    /* A sparse load is better served without the turn. */
    brief_judge_turn(lane, now - turn->began_at, turn->work + lane->flight.weight, false);
    bool crowded = turn->holder >= 0 || (turn->rival >= 0 && lane->brief.was_sparse);
    if (is_eligible(&claim, when) && beats_rival(turn, &claim) && !crowded) {
        begin_turn(lane, claim, now, when);
        return true;
    }
    turn->state = DRAINING;
    brackets_close_batches(lane, now);
    return false;
}

static int64_t wait_for_turn(struct lane *lane, struct vcuda_turn_slot claim, int64_t now) {
    struct turn *turn = &lane->turn;
    int64_t wake_at = now + WAITER_NAP, limit_at = limit_paid_at(lane->card);
    if (share_paid_at(lane->card) > now)
        wake_at = least(wake_at, share_paid_at(lane->card));
    if (may_burst(lane->card) && limit_at > now)
        wake_at = least(wake_at, limit_at);
    turn->claim = claim;
    turn->claim.expires_at = wake_at + WAITER_GRACE;
    turn->state = WAITING;
    publish(lane, now);
    /* The holder may have left between our look and our claim, and so not have rung. */
    int holder = turn->holder, rival = turn->rival;
    turn_look(lane, now, true);
    if (turn->holder != holder || (holder < 0 && turn->rival != rival))
        return 1;
    if (holder < 0 && rival >= 0)
        turn_page_ring(&turn->page, rival);
    if (holder >= 0 || rival >= 0)
        wake_at = least(wake_at, turn->page.slots[holder >= 0 ? holder : rival].expires_at);
    return most(wake_at - now, 1);
}

int64_t turn_contend(struct lane *lane, int64_t now) {
    struct turn *turn = &lane->turn;
    if (turn->state == WITHOUT_TURN)
        turn->claim.since = turn->eligible_at = now;
    balance_trim(lane->card, now, false);
    if (now - turn->eligible_at >= LONGEST_WAIT)
        turn->distrust_until = now + LONGEST_WAIT;
    turn_look(lane, now, true);
    struct vcuda_turn_slot claim = entitlement(lane, now, now);
    /* A burster may rightly wait for ever, but its share comes round. */
    if (!is_eligible(&claim, now) || is_burst(&claim))
        turn->eligible_at = now;
    if (!is_eligible(&claim, now) || turn->holder >= 0 || !beats_rival(turn, &claim))
        return wait_for_turn(lane, claim, now);
    begin_turn(lane, claim, now, now);
    turn_look(lane, now, true);
    if (turn->holder >= 0 && turn->holder < turn->page.slot) /* it began at the same moment */
        return wait_for_turn(lane, claim, now);
    lane->idle_since = now;
    return 0;
}
