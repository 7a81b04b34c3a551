/* This process's status on the turn page, and a thread that keeps it alive.
 *
 * The thread never calls the driver and never takes the lane's lock, either of which a slow call
 * elsewhere in the program can hold up for long. For the same reason it guards the gate. */
#pragma once
#include "policy/neighbours.h"
#include "turn_page.h"

struct lease {
    pthread_mutex_t lock;
    pthread_cond_t needed;
    enum { NO_KEEPER, KEEPER_ASLEEP, KEEPER_AWAKE } keeper;
    struct vcuda_turn_slot status; /* as last written */
    int64_t work_ends;             /* the status lapses a lease after this, whatever else happens */
    struct gate {
        uint32_t *word; /* NULL while no stream is held */
        uint32_t opens_at;
        int64_t closed_at;
    } gate;
    struct turn_page page;
};

void lease_init(struct lease *lease, int card);
/* Writes the status if it has changed or is due for renewal. */
void lease_publish(struct lease *lease, struct vcuda_turn_slot status, int64_t work_ends,
                   int64_t now);
/* A stream is about to wait for the gate's word. If the launch behind it blocks, which would be a
 * deadlock, the keeper opens the gate. False if it cannot guard this one. */
bool lease_guard_gate(struct lease *lease, struct gate gate);
/* False if the keeper had to do it. */
bool lease_open_gate(struct lease *lease);
