/* What this process holds on each card, mirrored into its slot of the tenant's ledger.
 *
 * Memory is reserved before the driver is asked for it and refunded after the driver has freed it,
 * so the books are never below the truth. In between it is `pending`. */
#pragma once
#include "tenant.h"

/* Guards the books, and the tables of what was allocated. Never held across a driver call. */
extern pthread_mutex_t books_lock;

/* The caller holds books_lock for these. */
bool books_reserve(int card, int64_t bytes);
/* Ends a reservation or a free: `pending` bytes stop being so, and `kept` bytes are held. */
void books_settle(int card, int64_t pending, int64_t kept);
/* An overestimate that NVML showed may have been of these bytes. The next measurement tells. */
void books_doubt(int card, int64_t bytes);
void books_begin_free(int card, int64_t bytes);
/* Memory that is held, but that NVML may or may not count, as managed memory is. */
void books_count_managed(int card, int64_t change);
/* Moves bytes, or an overestimate, from what NVML showed to our records. */
void books_explain(int card, int64_t bytes);
int64_t books_hidden(int card);
void books_forget_hidden(int card);

/* These take the lock themselves. */
int64_t books_held(int card);
/* Charges `bytes` until NVML's figure replaces them, and takes `refund` off our records. Negative
 * bytes only cancel earlier guesses, since nothing else may be refunded without proof. */
void books_guess(int card, int64_t bytes, int64_t refund);
/* NVML has no figure to replace them with. */
void books_drop_guesses(int card);
/* Whether our records have changed since the last measurement began. */
bool books_changed(int card);
uint64_t books_begin_measurement(int card);
/* Charges, or refunds, what NVML's figure shows that the driver holds beyond our records. */
void books_correct(int card, uint64_t sequence, int64_t figure);
void books_after_fork(void);
