/* cuInit, which shows the driver only the tenant's cards. */
#include "core/cards.h"
#include "core/process.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define VISIBLE_DEVICES "CUDA_VISIBLE_DEVICES"

/* Recursive, since cuInit loads an injected profiler, which may call any hook. */
static pthread_mutex_t starting_driver = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void after_fork(void) {
    starting_driver = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

LISTENER(.after_fork = after_fork);

/* The tenant's cards by UUID, narrowed and ordered as the program's own list says. Its numbers are
 * positions among the tenant's cards, and it ends at the first entry that names none. */
static void list_visible(const char *wish, char *list) {
    *list = '\0';
    for (int position = 0; position < (int)tenant.quota.card_count; position++) {
        long card = position;
        if (wish) {
            char item[UUID_TEXT_SIZE], *end;
            size_t length = strcspn(wish, ",");
            snprintf(item, sizeof item, "%.*s", (int)length, wish);
            wish = strchrnul(wish, ',');
            wish += *wish == ',';
            card = strtol(item, &end, 10);
            if (end == item)
                card = length > strlen("GPU-") ? card_with_uuid(item) : NO_CARD;
        }
        if (card < 0 || card >= (long)tenant.quota.card_count)
            return;
        if (position)
            *list++ = ',';
        card_uuid((int)card, list);
        list += UUID_TEXT_SIZE - 1;
    }
}

/* The driver reads the variable once, in the first cuInit that succeeds. */
static CUresult start_driver_on_own_cards(unsigned flags) {
    static bool started;
    HOLD(&starting_driver);
    if (started)
        return DRIVER(cuInit, flags);
    started = true; /* for a cuInit inside this one */
    const char *wish = getenv(VISIBLE_DEVICES);
    char list[VCUDA_MAX_CARDS * UUID_TEXT_SIZE], *saved = wish ? strdup(wish) : NULL;
    list_visible(wish, list);
    setenv(VISIBLE_DEVICES, list, true);
    CUresult result = DRIVER(cuInit, flags);
    if (saved)
        setenv(VISIBLE_DEVICES, saved, true);
    else
        unsetenv(VISIBLE_DEVICES);
    free(saved);
    started = result == CUDA_SUCCESS;
    return result;
}

CUresult cuInit(unsigned flags) {
    if (!tenant_open())
        return CUDA_ERROR_NOT_PERMITTED;
    TRY(start_driver_on_own_cards(flags));
    return process_ready() ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
}
