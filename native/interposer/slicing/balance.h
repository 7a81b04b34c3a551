/* A tenant's two balances of time on a card: one refills at its share, the other at its limit.
 * Each is one word in the ledger, the moment at which it is zero, so no process can hold a lock. */
#pragma once
#include "tenant.h"

#define CREDIT_AFTER_IDLE (250 * MILLISECOND)

int share_of(int card); /* percent */
bool may_burst(int card);
bool is_sliced(int card);

int64_t share_paid_at(int card);
int64_t limit_paid_at(int card);
/* Drops credit beyond what may be saved. A tenant that was kept waiting may keep more. */
void balance_trim(int card, int64_t now, bool was_idle);
/* A negative time is a refund. Work beyond the share draws on the limit alone. */
void balance_charge(int card, int64_t time, bool burst, int64_t now);
