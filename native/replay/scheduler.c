/* The threads of virtual time, as coroutines in the order in which they are due. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "virtual.h"
#include "virtual_time.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define STACK_SIZE (256 << 10)
#define MOST_THREADS 8192
/* Linux's default: a timer may fire this late unless its thread asks for less. */
#define DEFAULT_TIMER_SLACK (50 * MICROSECOND)

int64_t virtual_now = 1000 * SECOND;
struct thread *running, *threads;

static struct thread *queue[MOST_THREADS + 1]; /* a binary heap, from index 1 */
static size_t queued;
static uint64_t orders, chance;
static int64_t run_ends;
static jmp_buf after_run;

void seed_delays(uint64_t seed) {
    chance = seed;
}

static int64_t draw(int64_t below) {
    chance = chance * 6364136223846793005 + 1442695040888963407;
    return (int64_t)(chance >> 33) % below;
}

/* Exact wake-ups would flatter us. Most take tens of microseconds, and a few take milliseconds. */
static int64_t wake_up_delay(void) {
    int64_t luck = draw(1000);
    int64_t longest = luck < 2 ? 2 * MILLISECOND : luck < 50 ? 200 * MICROSECOND : 40 * MICROSECOND;
    return 5 * MICROSECOND + draw(longest);
}

static bool earlier(const struct thread *a, const struct thread *b) {
    return a->due != b->due ? a->due < b->due : a->order < b->order;
}

static void put(struct thread *thread, size_t place) {
    queue[thread->place = place] = thread;
}

static void sift(struct thread *thread, size_t place) {
    for (; place > 1 && earlier(thread, queue[place / 2]); place /= 2)
        put(queue[place / 2], place);
    for (size_t child; (child = 2 * place) <= queued; place = child) {
        child += child < queued && earlier(queue[child + 1], queue[child]);
        if (!earlier(queue[child], thread))
            break;
        put(queue[child], place);
    }
    put(thread, place);
}

static void schedule(struct thread *thread, int64_t due) {
    thread->due = due;
    thread->order = orders++;
    if (due != NEVER)
        sift(thread, thread->place ?: ++queued);
}

static struct thread *take_next(void) {
    while (queued && queue[1]->due <= run_ends) {
        struct thread *next = queue[1], *last = queue[queued--];
        if (queued)
            sift(last, 1);
        next->place = 0;
        if (!next->process->frozen)
            return next;
    }
    return NULL;
}

/* All threads share the one real thread's storage, so each takes its own data there to run. */
static void bring_locals(struct thread *thread) {
    struct process *process = thread->process;
    if (process->locals_of == thread)
        return;
    for (int index = 0; index < LIBRARIES; index++) {
        const struct library *library = &process->libraries[index];
        if (!library->locals_size)
            continue;
        if (process->locals_of)
            memcpy(process->locals_of->locals[index], library->locals, library->locals_size);
        memcpy(library->locals, thread->locals[index], library->locals_size);
    }
    process->locals_of = thread;
}

static _Noreturn void run_next(void) {
    running = take_next();
    if (!running)
        _longjmp(after_run, 1);
    virtual_now = running->due > virtual_now ? running->due : virtual_now;
    bring_locals(running);
    if (running->begun)
        _longjmp(running->resumption, 1);
    running->begun = true;
    setcontext(&running->beginning);
    abort();
}

static void pause_until(int64_t due) {
    int error = errno;
    schedule(running, due);
    if (!_setjmp(running->resumption))
        run_next();
    errno = error;
}

static void begin(void) {
    running->body(running->argument);
    running->due = NEVER;
    running->process->locals_of = NULL;
    run_next();
}

struct thread *thread_start(struct process *process, void *(*body)(void *), void *argument) {
    struct thread *thread = NULL;
    for (struct thread *each = threads; each && !thread; each = each->next)
        if (each->process == process && each->due == NEVER && !each->awaited)
            thread = each; /* it has ended */
    if (!thread) {
        static int made;
        if (++made > MOST_THREADS || !(thread = calloc(1, sizeof *thread)))
            abort();
        getcontext(&thread->beginning);
        thread->beginning.uc_stack = (stack_t){.ss_sp = malloc(STACK_SIZE), .ss_size = STACK_SIZE};
        for (int index = 0; index < LIBRARIES; index++)
            thread->locals[index] = malloc(process->libraries[index].locals_size + 1);
        thread->next = threads;
        threads = thread;
    }
    for (int index = 0; index < LIBRARIES; index++)
        if (process->libraries[index].locals_size)
            memcpy(thread->locals[index], process->libraries[index].fresh_locals,
                   process->libraries[index].locals_size);
    thread->process = process;
    thread->body = body;
    thread->argument = argument;
    thread->begun = false;
    thread->timer_slack = DEFAULT_TIMER_SLACK;
    makecontext(&thread->beginning, begin, 0);
    schedule(thread, virtual_now + wake_up_delay());
    return thread;
}

void spend(int64_t duration) {
    if (!running || running->shared_locks)
        return;
    int64_t due = virtual_now + duration;
    if (due <= run_ends && (!queued || due < queue[1]->due))
        virtual_now = due;
    else
        pause_until(due);
}

void vcudaVirtualWork(int64_t nanoseconds) {
    spend(nanoseconds);
}

bool sleep_on(const void *awaited, int64_t deadline) {
    running->awaited = awaited;
    running->woken = false;
    if (deadline != NEVER)
        deadline = (deadline > virtual_now ? deadline : virtual_now) + running->timer_slack +
                   wake_up_delay();
    pause_until(deadline);
    running->awaited = NULL;
    return running->woken;
}

void wake(struct thread *thread) {
    int64_t due = virtual_now + wake_up_delay();
    thread->awaited = NULL;
    thread->woken = true;
    if (due < thread->due)
        schedule(thread, due);
}

void wake_sleepers(const void *awaited, bool all) {
    struct thread *first = NULL;
    for (struct thread *each = threads; each; each = each->next) {
        if (each->awaited == awaited && all)
            wake(each);
        else if (each->awaited == awaited && (!first || each->order < first->order))
            first = each;
    }
    if (first)
        wake(first);
}

void thaw(struct process *process) {
    process->frozen = false;
    for (struct thread *each = threads; each; each = each->next)
        if (each->process == process && !each->place)
            schedule(each, each->due);
}

void run_until(int64_t end) {
    run_ends = end;
    if (!_setjmp(after_run))
        run_next();
    virtual_now = end;
}
