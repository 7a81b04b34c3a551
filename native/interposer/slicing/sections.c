/* Timed sections: the launches between two of the program's own timing events.
 *
 * Autotuners choose kernels by such timings. So a section is let go as a whole before its first
 * event, and neither a wait nor an event of ours falls inside it. */
#include "core/table.h"
#include "lane.h"

/* Some programs time whole steps, or record events that they never read. So a section ends after
 * this much work, or after so many launches beyond its first full batch: fewer, if their lengths
 * are not yet known. */
#define SECTION_WEIGHT (50 * MILLISECOND)
#define SECTION_LAUNCHES 128
#define SECTION_UNTIMED_LAUNCHES 32
/* A section of one launch also tells us its length, unless the host's part would swamp that. */
#define SHORTEST_SAMPLED (100 * MICROSECOND)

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
    batch->is_sample = batch->launches == 1 && batch->first.names.in_sequence == 0 &&
                       batch->predicted >= SHORTEST_SAMPLED;
    sampling_taken(lane, &batch->first, now);
    lane_watch(lane, now);
}

bool section_covers(const struct launch *launch) {
    /* XLA's timer first launches a kernel of one thread, which spins until the host has queued the
     * candidate behind it. Holding that back would stall both, until the kernel's timeout. */
    bool starts_section = !launch->names.in_sequence;
    if (starts_section && launch->names.shape_before == shape_of(1, 1, 1, 1))
        return true;
    if (!launcher.section)
        return false;
    /* No sample is taken in a section, so the kernel's length elsewhere has to serve. Its next
     * launch then joins the batch without the lane's lock, for which it might have to wait. */
    if (launch->known == NEW_SEQUENCE)
        cost_set(launch->names.in_sequence, launch->typical);
    launcher.section_ends_batch |= launch->weight >= BATCH_WEIGHT;
    int64_t launches = launch->known == TIMED ? SECTION_LAUNCHES : SECTION_UNTIMED_LAUNCHES;
    launcher.section = most(launcher.section - most(launch->weight, SECTION_WEIGHT / launches), 0);
    return true;
}
