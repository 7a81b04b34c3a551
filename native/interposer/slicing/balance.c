#include "balance.h"

/* Small, so that a lowered limit shows soon. */
#define BURST_CREDIT (100 * MILLISECOND)
/* No launch waits longer for credit, whatever came before it. */
#define LONGEST_DEBT (60 * SECOND)
/* The tenant can scribble on its ledger. Below this, sums with its values cannot overflow. */
#define LATEST (NEVER / 256)

struct account balance_read(int card) {
    const struct vcuda_card_ledger *ledger = &tenant.cards[card];
    int limit = (int)least(PEEK(tenant.quota.cards[card].core_limit), 100);
    return (struct account){.share = (int)least(PEEK(tenant.quota.cards[card].core), limit),
                            .limit = limit,
                            .share_paid_at = clamp(PEEK(ledger->share_paid_at), 0, LATEST),
                            .limit_paid_at =
                                limit == 100 ? 0 : clamp(PEEK(ledger->limit_paid_at), 0, LATEST),
                            .burst_rank = clamp(PEEK(ledger->burst_rank), 0, LATEST)};
}

bool is_sliced(int card) {
    return balance_read(card).share < 100 && PEEK(tenant.quota.policy) != VCUDA_POLICY_OFF;
}

/* A new tenant has no credit. Any other value, even a scribbled one, is brought in range. */
static void move(int64_t *paid_at, int64_t change, int64_t credit, int64_t now) {
    int64_t seen = PEEK(*paid_at), next;
    do {
        next = clamp(seen ?: now, now - credit, now + LONGEST_DEBT) + change;
        next = least(next, now + LONGEST_DEBT);
    } while (next != seen && !__atomic_compare_exchange_n(paid_at, &seen, next, true,
                                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

void balance_trim(int card, int64_t now, int64_t keeps) {
    struct vcuda_card_ledger *ledger = &tenant.cards[card];
    move(&ledger->share_paid_at, 0, keeps, now);
    move(&ledger->limit_paid_at, 0, BURST_CREDIT, now);
}

void balance_charge(int card, int64_t time, bool burst, int64_t now) {
    struct vcuda_card_ledger *ledger = &tenant.cards[card];
    struct account account = balance_read(card);
    if (!time)
        return;
    /* `now` as the bound on credit means no bound: all that was earned while the work ran pays. */
    if (burst)
        __atomic_add_fetch(&ledger->burst_rank, time, __ATOMIC_RELAXED);
    else
        move(&ledger->share_paid_at, time * 100 / account.share, now, now);
    move(&ledger->limit_paid_at, time * 100 / account.limit, now, now);
}
