#include "basics.h"
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void monotonic_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
}

void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline) {
    int cancellable;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellable);
    struct timespec until = as_timespec(deadline);
    if (deadline == NEVER)
        pthread_cond_wait(condition, mutex);
    else
        pthread_cond_timedwait(condition, mutex, &until);
    pthread_setcancelstate(cancellable, NULL);
}

bool lock_within(pthread_mutex_t *mutex, int64_t duration) {
    if (!pthread_mutex_trylock(mutex))
        return true;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct timespec until = as_timespec(now.tv_sec * SECOND + now.tv_nsec + duration);
    return pthread_mutex_timedlock(mutex, &until) == 0;
}

void sleep_for(int64_t duration) {
    struct timespec length = as_timespec(most(duration, 0));
    syscall(SYS_nanosleep, &length, NULL);
}

void complain(const char *format, ...) {
    char line[768] = "vcuda: ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + strlen(line), sizeof line - strlen(line) - 1, format, arguments);
    va_end(arguments);
    size_t length = strlen(line);
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)line[i] < ' ' || line[i] == '\x7f')
            line[i] = '?';
    line[length] = '\n';
    syscall(SYS_write, STDERR_FILENO, line, length + 1);
}

bool start_thread(void *(*body)(void *), void *argument, const char *name) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return started;
}

/* What pthread_atfork calls in glibc. Weak, because musl lacks it and must still load us. */
extern int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void),
                             void *library) __attribute__((weak, visibility("default")));

void at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    if (__register_atfork)
        __register_atfork(before, in_parent, in_child, NULL);
}
