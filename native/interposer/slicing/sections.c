/* Timed sections: the launches between two of the program's own timing events.
 *
 * Autotuners choose kernels by such timings. So a section is admitted as a whole before its first
 * event, and neither a wait nor an event of ours falls inside it. */
#include "lane.h"
#include "memory/table.h"

/* Some programs time whole steps, or record events that they never read. So a section admits only
 * this much work, and each launch that would have been looked at counts for a part of it. */
#define SECTION_WEIGHT (50 * MILLISECOND)
#define SECTION_LAUNCHES 32

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table timing_events;

void sections_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    timing_events = (struct table){0};
}

void slicer_event_made(CUevent event, unsigned flags) {
    HOLD(&lock);
    if (flags & CU_EVENT_DISABLE_TIMING)
        table_take(&timing_events, (uintptr_t)event);
    else
        table_put(&timing_events, (struct entry){.key = (uintptr_t)event});
}

static bool is_timing(CUevent event) {
    HOLD(&lock);
    return event && table_find(&timing_events, (uintptr_t)event);
}

bool slicer_event_comes(CUevent event, CUstream stream) {
    if (PEEK(slicer_off) || !launcher.lane || launcher.in_lane || !is_timing(event))
        return false;
    if (launcher.section) {
        launcher.section = 0;
        launcher.section_launched_at = launcher.section_ends_batch ? clock_now() : 0;
        return launcher.section_ends_batch;
    }
    launcher.section_ends_batch = false;
    const struct queue *queue = queue_find(launcher.lane, queue_id(stream));
    if (!queue || launcher.has_waited || !tally_has_room(&queue->tally, 0))
        slicer_enter((struct launch){.stream = stream,
                                     .names.shape_before = launcher.shape,
                                     .known = TIMED,
                                     .may_batch = true});
    launcher.section = SECTION_WEIGHT;
    return false;
}

void slicer_section_ended(void) {
    struct queue *queue = (struct queue *)launcher.tally;
    if (!queue)
        return;
    struct lane *lane = launcher.lane;
    ENTER_LANE(lane);
    int64_t now = clock_now();
    struct bracket *batch = open_batch_of(queue);
    if (!batch)
        return;
    batch_close(lane, queue, launcher.section_launched_at);
    batch->is_sample = batch->launches == 1 && batch->first.names.in_sequence == 0;
    sampling_taken(lane, &batch->first, now);
    lane_watch(lane, now);
}

bool section_admits(const struct launch *launch) {
    /* XLA's timer first launches a kernel of one thread, which spins until the host has queued the
     * candidate behind it. Holding that back would stall both, until the kernel's timeout. */
    const uint64_t one_thread = shape_of(1, 1, 1, 1);
    if (launch->names.shape_before == one_thread && launch->names.shape != one_thread)
        return true;
    if (!launcher.section)
        return false;
    launcher.section_ends_batch |= launch->weight >= BATCH_WEIGHT;
    launcher.section =
        most(launcher.section - most(launch->weight, SECTION_WEIGHT / SECTION_LAUNCHES), 0);
    return true;
}
