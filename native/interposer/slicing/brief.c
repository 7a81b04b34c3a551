/* Light work skips the turn, so that a request does not wait for a neighbour's long kernel. The
 * driver preempts the holder for it. It is charged all the time between its events. */
#include "lane.h"

#define BRIEF_WORK (5 * MILLISECOND)
/* A program that waits for each kernel loses one of the driver's slices every time. Once that adds
 * up to this much without a pause, it is better off with turns. */
#define MOST_STALLED (12 * MILLISECOND)

void brief_judge_turn(struct lane *lane, int64_t length, int64_t work, bool ended_idle) {
    lane->brief = (struct brief){
        .was_short = ended_idle && work <= BRIEF_WORK && length <= MOST_STALLED,
        .was_sparse = length > MOST_STALLED && work * 100 < length * share_of(lane->card),
        .total = lane->brief.total};
}

static bool has_credit(struct lane *lane, struct permit *permit, int64_t now) {
    /* Half of what it could have saved by now. A sparse load has proved itself in another way. */
    int64_t needed = least(now - lane->made_at, CREDIT_AFTER_IDLE) / 2 - 2 * BRIEF_WORK;
    if (lane->brief.was_sparse)
        needed = -BRIEF_WORK;
    permit->burst = now - share_paid_at(lane->card) < needed;
    return !permit->burst ||
           (may_burst(lane->card) && !lane->turn.owner_present && limit_paid_at(lane->card) <= now);
}

bool brief_permits(struct lane *lane, const struct launch *launch, struct permit *permit,
                   int64_t now) {
    struct brief *brief = &lane->brief;
    if (!brief->was_short && !brief->was_sparse)
        return false;
    turn_look(lane, now, false);
    *permit = (struct permit){.brief = true};
    if (!has_credit(lane, permit, now))
        return false;
    bool paused = !lane->flight.count && now - lane->idle_since >= IDLE;
    if (paused || !brief->began_at) {
        brief->began_at = now;
        brief->work = brief->stalled = 0;
    } else if (!lane->flight.batch_open && now - lane->launched_at >= SHORTEST_SLICE) {
        brief->stalled += now - lane->launched_at;
    }
    int64_t earned = (now - brief->began_at) * share_of(lane->card) / 100;
    int64_t work = most(brief->work - earned, 0) + lane->flight.weight + launch->weight;
    if (work > BRIEF_WORK || brief->stalled > MOST_STALLED)
        brief->was_short = brief->was_sparse = false;
    return brief->was_short || brief->was_sparse;
}
