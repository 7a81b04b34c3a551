#include "activity.h"
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

struct activity activity = {.eventfd = -1};

void activity_wake(void) {
    POKE(activity.seen, true);
    if (activity.eventfd >= 0) /* eventfd_write is a cancellation point, and callers hold locks */
        syscall(SYS_write, activity.eventfd, &(eventfd_t){1}, sizeof(eventfd_t));
}
