/* A tenant's account on a card, as the ledger keeps it. Each balance is one word, moved by
 * compare-and-swap, so that no process can be left holding a lock. */
#pragma once
#include "core/tenant.h"
#include "policy/policy.h"

bool is_sliced(int card);
struct account balance_read(int card);
/* Drops credit that was saved up for longer than `keeps`. */
void balance_trim(int card, int64_t now, int64_t keeps);
/* A negative time is a refund. Work beyond the share draws on the limit alone. */
void balance_charge(int card, int64_t time, bool burst, int64_t now);
