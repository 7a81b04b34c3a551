/* A card's turn page, which neighbours can write and shrink. So it is read and written by system
 * calls, and its mapping is only ever handed to the kernel, as the address of a futex. */
#pragma once
#include "core/tenant.h"

struct turn_page {
    int file, slot; /* -1 if the page cannot be used */
    struct vcuda_turn_slot *futexes;
    int count;
    struct vcuda_turn_slot slots[VCUDA_MAX_TURN_SLOTS]; /* as last read; unsound ones are zero */
};

void turn_page_open(struct turn_page *page, int card);
void turn_page_read(struct turn_page *page);
void turn_page_write(const struct turn_page *page, struct vcuda_turn_slot own);
void turn_page_wake(const struct turn_page *page, int slot);
/* Our futex word as last read, and a sleep that ends once it has changed from that. */
uint32_t turn_page_futex(const struct turn_page *page);
void turn_page_sleep(const struct turn_page *page, uint32_t futex, int64_t duration);
