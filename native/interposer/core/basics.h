/* Time, locks and threads. */
#pragma once
#include "arithmetic.h"
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))
/* The library is preloaded, so its thread-local data needs no call to the loader. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

#define PEEK(variable) __atomic_load_n(&(variable), __ATOMIC_RELAXED)
#define POKE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELAXED)

static inline int64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec as_timespec(int64_t time) {
    return (struct timespec){time / SECOND, time % SECOND};
}

static inline void unlock_at_end(pthread_mutex_t *const *mutex) {
    pthread_mutex_unlock(*mutex);
}
/* Holds the mutex to the end of the block. */
#define HOLD(mutex)                                                                                \
    __attribute__((cleanup(unlock_at_end))) pthread_mutex_t *const held_to_end = (mutex);          \
    pthread_mutex_lock(held_to_end)

void monotonic_condition_init(pthread_cond_t *condition);
/* For exit handlers, which may have interrupted the holder. */
bool lock_within(pthread_mutex_t *mutex, int64_t duration);
/* None of these three is a cancellation point: the program's thread must leave our locks free. */
void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline);
void sleep_for(int64_t duration);
/* Writes one line to stderr. Only for failures that the program cannot explain by itself. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Starts a detached thread that receives none of the program's signals. */
bool start_thread(void *(*body)(void *), void *argument, const char *name);
void at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));
