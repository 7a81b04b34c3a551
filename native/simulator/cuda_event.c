/* Events. The time between two includes any that the context spent switched out. */
#include "cuda_driver.h"

static CUevent *mark_of(struct device *device, uint32_t queue, uint64_t index) {
    if (!device->marks)
        device->marks = zeroed(SIM_MAX_STREAMS * sizeof *device->marks);
    return &device->marks[queue][index % SIM_QUEUE_DEPTH];
}

static int64_t time_of(CUevent event) {
    struct position at = event->position;
    if (event->time || !at.count)
        return event->time;
    return client_op(at.device->card, at.device->client, at.queue, at.count - 1)->finished_at;
}

/* The queue is about to reuse this place, so the event there keeps its time itself. */
void release_mark(struct device *device, uint32_t queue, uint64_t index) {
    CUevent *mark = mark_of(device, queue, index);
    if (*mark)
        (*mark)->time = time_of(*mark);
    *mark = NULL;
}

static void forget_mark(CUevent event) {
    struct position at = event->position;
    if (at.count && *mark_of(at.device, at.queue, at.count - 1) == event)
        *mark_of(at.device, at.queue, at.count - 1) = NULL;
}

static CUresult check_event(CUevent event) {
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!event->context->alive || event->generation != event->context->generation)
        abort(); /* it died with its context: a real driver would read freed memory */
    return CUDA_SUCCESS;
}

static CUresult check_may_query(CUevent event) {
    TRY(check_event(event));
    if (event->capture)
        return capture_spoil(event->capture, CUDA_ERROR_CAPTURED_EVENT);
    return unsafe_during_capture();
}

API(cuEventCreate, CUevent *event, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(event);
    *event = zeroed(sizeof **event);
    **event = (struct CUevent_st){.context = context,
                                  .generation = context->generation,
                                  .timing = !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

API(cuEventDestroy_v2, CUevent event) {
    ENTER();
    TRY(check_event(event));
    forget_mark(event);
    free(event);
    return CUDA_SUCCESS;
}

API(cuEventDestroy, CUevent event) {
    return cuEventDestroy_v2(event);
}

STREAM_API(cuEventRecord, (CUevent event, CUstream stream), (event, stream)) {
    ENTER_STREAM(stream);
    TRY(check_event(event));
    if (event->context != stream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    event->capture = stream->capture;
    if (stream->capture)
        return CUDA_SUCCESS;
    int64_t card_time = event->timing ? node->model.event_card_ns : 0;
    TRY(enqueue(stream, (struct sim_op){.kind = SIM_OP_MARK, .value = card_time}));
    forget_mark(event);
    event->position = stream->last;
    event->time = 0;
    if (!node->model.zero_cost) {
        *mark_of(stream->last.device, stream->last.queue, stream->last.count - 1) = event;
        host_work(event->timing ? node->model.event_ns : node->model.event_ns / 2);
    }
    return CUDA_SUCCESS;
}

API(cuEventQuery, CUevent event) {
    ENTER();
    TRY(check_may_query(event));
    host_work(extension->query_ns);
    return reached(event->position) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API(cuEventSynchronize, CUevent event) {
    ENTER();
    TRY(check_may_query(event));
    await(event->position);
    pools_release_excess();
    return CUDA_SUCCESS;
}

API(cuEventElapsedTime_v2, float *milliseconds, CUevent start, CUevent end) {
    ENTER();
    REQUIRE(milliseconds);
    TRY(check_may_query(start));
    TRY(check_may_query(end));
    if (!start->timing || !end->timing || !start->position.device || !end->position.device ||
        start->context != end->context)
        return CUDA_ERROR_INVALID_HANDLE;
    host_work(extension->query_ns);
    if (!reached(start->position) || !reached(end->position))
        return CUDA_ERROR_NOT_READY;
    const int64_t resolution = 500;
    int64_t ticks = time_of(end) / resolution - time_of(start) / resolution;
    *milliseconds = (float)((double)(ticks * resolution) / MILLISECOND);
    return CUDA_SUCCESS;
}

API(cuEventElapsedTime, float *milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

STREAM_API(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags),
           (stream, event, flags)) {
    (void)flags;
    ENTER_STREAM(stream);
    TRY(check_event(event));
    if (event->capture)
        return capture_join(stream, event->capture);
    if (stream->capture)
        return capture_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    host_work(node->model.zero_cost ? 0 : node->model.event_ns / 2);
    return event->position.count ? wait_in_stream(stream, event->position) : CUDA_SUCCESS;
}
