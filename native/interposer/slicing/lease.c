#include "lease.h"
#include <string.h>

#define RENEWAL (15 * MILLISECOND)
/* Waking the keeper costs the program a system call, so it stays up between requests. */
#define KEEPER_LINGERS (200 * MILLISECOND)

void lease_init(struct lease *lease, int card) {
    pthread_mutex_init(&lease->lock, NULL);
    monotonic_condition_init(&lease->needed);
    turn_page_open(&lease->page, card);
}

/* The keeper renews any status but a waiter's. The waiting thread renews that each time it wakes.
 */
static bool is_leased(const struct vcuda_turn_slot *status) {
    return status->state && !(status->state & VCUDA_TURN_WAITING);
}

static void write_status(struct lease *lease, struct vcuda_turn_slot status, int64_t now) {
    if (is_leased(&status)) {
        status.expires_at = least(now, lease->work_ends) + LEASE;
        if (status.state == lease->status.state &&
            status.expires_at < lease->status.expires_at + RENEWAL)
            status.expires_at = lease->status.expires_at;
    }
    if (memcmp(&status, &lease->status, sizeof status) != 0)
        turn_page_write(&lease->page, lease->status = status);
}

static bool open_gate(struct gate *gate) {
    if (!gate->word)
        return false;
    __atomic_store_n(gate->word, gate->opens_at, __ATOMIC_RELEASE);
    gate->word = NULL;
    return true;
}

static void *keep(void *argument) {
    struct lease *lease = argument;
    HOLD(&lease->lock);
    for (;;) {
        int64_t now = clock_now();
        if (now - lease->gate.closed_at >= RENEWAL)
            open_gate(&lease->gate);
        write_status(lease, lease->status, now);
        bool needed = now - most(lease->work_ends, lease->gate.closed_at) < KEEPER_LINGERS;
        lease->keeper = needed || lease->gate.word ? KEEPER_AWAKE : KEEPER_ASLEEP;
        condition_wait_until(&lease->needed, &lease->lock,
                             lease->keeper == KEEPER_AWAKE ? now + RENEWAL : NEVER);
    }
    return NULL;
}

static bool wake_keeper(struct lease *lease) {
    if (lease->keeper == NO_KEEPER && !start_thread(keep, lease, "vcuda-lease"))
        return false;
    if (lease->keeper == KEEPER_ASLEEP)
        pthread_cond_signal(&lease->needed);
    lease->keeper = KEEPER_AWAKE;
    return true;
}

void lease_publish(struct lease *lease, struct vcuda_turn_slot status, int64_t work_ends,
                   int64_t now) {
    HOLD(&lease->lock);
    if (is_leased(&status)) {
        lease->work_ends = work_ends;
        wake_keeper(lease);
    }
    write_status(lease, status, now);
}

bool lease_guard_gate(struct lease *lease, struct gate gate) {
    HOLD(&lease->lock);
    if (lease->gate.word || !wake_keeper(lease))
        return false;
    lease->gate = gate;
    return true;
}

bool lease_open_gate(struct lease *lease) {
    HOLD(&lease->lock);
    return open_gate(&lease->gate);
}
