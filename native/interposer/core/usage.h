/* What this process holds on each card, mirrored into its slot of the tenant's ledger.
 *
 * Memory is reserved before the driver is asked for it and refunded after the driver has freed it,
 * so the count is never below the truth. In between it is `pending`.
 *
 * "Our records" are the bytes that our hooks have counted. "Hidden" bytes are NVML's reading less
 * our records: what the driver took by itself or, below 0, what we have overcounted. */
#pragma once
#include "tenant.h"

/* The driver takes the card in pages of this size. */
#define PAGE (2 * MIB)

/* Far above any card and safe to add and round. */
static inline int64_t as_bytes(uint64_t size) {
    return size < (uint64_t)UNCAPPED / 16 ? (int64_t)size : UNCAPPED / 16;
}

/* Guards the counts, and the tables of what was allocated. Never held across a driver call. */
extern pthread_mutex_t usage_lock;

/* The caller holds usage_lock for these. */
bool usage_reserve(int card, int64_t bytes);
/* Records a driver call's outcome: takes `pending` off the pending bytes, and adds `kept` to the
 * committed ones. A negative `kept` is a refund. */
void usage_commit(int card, int64_t pending, int64_t kept);
/* A reading below our records earns a discount: `hidden` goes below 0. When `bytes` are freed or
 * a pool regrows, that discount may be stale, so up to `bytes` of it are withdrawn. */
void usage_doubt(int card, int64_t bytes);
void usage_begin_free(int card, int64_t bytes);
/* Memory that is held, but that NVML may or may not count, as managed memory is. */
void usage_count_uncertain(int card, int64_t change);
/* We have learnt what these hidden bytes are. Moves them, above or below 0, into our records. */
void usage_explain(int card, int64_t bytes);
int64_t usage_hidden(int card);
void usage_forget_hidden(int card);

/* These take the lock themselves. */
int64_t usage_held(int card);
/* Charges `bytes` until NVML's reading replaces them, and takes `refund` off our records. Negative
 * bytes only cancel earlier guesses, since nothing else may be refunded without proof. */
void usage_guess(int card, int64_t bytes, int64_t refund);
/* NVML has no reading to replace them with. */
void usage_drop_guesses(int card);
/* Whether our records have changed since the last measurement began. */
bool usage_changed(int card);
uint64_t usage_begin_measurement(int card);
/* Charges, or refunds, what NVML's reading shows that the driver holds beyond our records. */
void usage_correct(int card, uint64_t sequence, int64_t reading);
