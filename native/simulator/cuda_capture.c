/* Stream capture, and the calls that invalidate one. */
#include "cuda_driver.h"

struct capture {
    CUgraph graph;
    CUstream origin;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool spoiled, ended;
    LIST_ENTRY(capture) in_progress;
};

static LIST_HEAD(, capture) captures;
static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult capture_spoil(struct capture *capture, CUresult result) {
    capture->spoiled = true;
    return result;
}

CUresult unsafe_during_capture(void) {
    CUresult result = CUDA_SUCCESS;
    struct capture *capture;
    LIST_FOREACH (capture, &captures, in_progress) {
        bool forbids = pthread_equal(capture->thread, pthread_self())
                           ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                           : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                 thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
            result = capture_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

CUresult check_not_capturing(CUstream stream) {
    return stream->capture ? capture_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
                           : CUDA_SUCCESS;
}

/* The capture that work in this stream would wait for, if it is the legacy stream. */
static struct capture *capture_in_the_way(CUstream stream) {
    CUstream other;
    if (stream == stream->context->legacy)
        LIST_FOREACH (other, &stream->context->streams, in_context)
            if (other->capture && other->blocking)
                return other->capture;
    return NULL;
}

CUresult check_legacy_use(CUstream stream) {
    struct capture *capture = capture_in_the_way(stream);
    return capture ? capture_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult capture_graph(CUstream stream, CUgraph *graph) {
    *graph = stream->capture->graph;
    return stream->capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult capture_join(CUstream stream, struct capture *capture) {
    REQUIRE(!capture->ended);
    if (stream == stream->context->legacy)
        return capture_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    stream->capture = capture;
    return CUDA_SUCCESS;
}

static CUresult begin(CUstream stream, CUgraph graph, CUstreamCaptureMode mode) {
    ENTER_STREAM(stream);
    if (stream == stream->context->legacy)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = zeroed(sizeof *stream->capture); /* captured events keep pointing at it */
    *stream->capture =
        (struct capture){.graph = graph, .origin = stream, .mode = mode, .thread = pthread_self()};
    LIST_INSERT_HEAD(&captures, stream->capture, in_progress);
    return CUDA_SUCCESS;
}

STREAM_API(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode), (stream, mode)) {
    CUgraph graph;
    TRY(cuGraphCreate(&graph, 0));
    return begin(stream, graph, mode);
}

STREAM_API(cuStreamBeginCapture, (CUstream stream), (stream)) {
    return cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

STREAM_API(cuStreamBeginCaptureToGraph,
           (CUstream stream, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
            size_t count, CUstreamCaptureMode mode),
           (stream, graph, after, edges, count, mode)) {
    (void)edges;
    REQUIRE(graph && (after || !count));
    return begin(stream, graph, mode);
}

STREAM_API(cuStreamEndCapture, (CUstream stream, CUgraph *graph), (stream, graph)) {
    ENTER_STREAM(stream);
    struct capture *capture = stream->capture;
    if (!capture || capture->origin != stream)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    CUstream member;
    LIST_FOREACH (member, &stream->context->streams, in_context)
        if (member->capture == capture)
            member->capture = NULL;
    LIST_REMOVE(capture, in_progress);
    capture->ended = true;
    *graph = capture->spoiled ? NULL : capture->graph;
    return capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

STREAM_API(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status),
           (stream, status)) {
    ENTER_STREAM(stream);
    REQUIRE(status);
    if (capture_in_the_way(stream))
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream->capture)
        *status = stream->capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                           : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

API(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode) {
    ENTER();
    REQUIRE(mode);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
