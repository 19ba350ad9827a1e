/* Stream capture, with the rules that make a careless interposer break it. */
#include "driver.h"

enum status { NONE, ACTIVE, INVALIDATED };

static __thread enum capture_mode thread_mode;

CUresult capture_invalidate(struct capture *capture, CUresult reason) {
    capture->invalidated = true;
    return reason;
}

static bool blocks_legacy(const struct stream *stream, const struct stream *legacy) {
    return legacy == legacy->context->legacy && stream->context == legacy->context && stream->capture &&
           stream->blocking;
}

CUresult capture_check_stream(struct stream *stream) {
    if (!newest[CAPTURE]) return SUCCESS;
    CUresult result = stream->capture && stream->capture->invalidated ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
    EACH(struct stream, other, STREAM)
        if (blocks_legacy(other, stream)) result = capture_invalidate(other->capture, STREAM_CAPTURE_IMPLICIT);
    return result;
}

/* Allocating, freeing, waiting and querying: a thread's own capture forbids them, and so does any global one. */
CUresult capture_check_unsafe_call(void) {
    CUresult result = SUCCESS;
    EACH(struct capture, capture, CAPTURE) {
        bool own = capture->thread == thread_id();
        if (own ? capture->mode != RELAXED && thread_mode != RELAXED : capture->mode == GLOBAL && thread_mode == GLOBAL)
            result = capture_invalidate(capture, STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

CUresult capture_check_context(struct context *context) {
    CUresult result = SUCCESS;
    EACH(struct capture, capture, CAPTURE)
        if (capture->origin->context == context) result = capture_invalidate(capture, STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

static struct capture *capture_of(const struct event *event) {
    EACH(struct capture, capture, CAPTURE) if (capture->id == event->capture_id) return capture;
    return NULL;
}

CUresult capture_check_event(struct event *event) {
    REQUIRE(object_is(event, EVENT), INVALID_HANDLE);
    if (!event->capture_id) return SUCCESS;
    struct capture *capture = capture_of(event);
    return capture ? capture_invalidate(capture, CAPTURED_EVENT) : INVALID_VALUE;
}

/* Waiting on a captured event draws a stream into the capture, or brings a branch back. */
CUresult capture_join(struct stream *stream, struct event *event) {
    TRY(capture_check_stream(stream));
    if (!event->capture_id)
        return event->point.count ? capture_invalidate(stream->capture, STREAM_CAPTURE_ISOLATION) : SUCCESS;
    struct capture *capture = capture_of(event);
    REQUIRE(capture, INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy, capture_invalidate(capture, STREAM_CAPTURE_IMPLICIT));
    REQUIRE(!stream->capture || stream->capture == capture, capture_invalidate(capture, STREAM_CAPTURE_MERGE));
    stream->capture = capture;
    struct stream *branch = event->captured_in;
    if (branch != stream && branch != capture->origin && branch->unjoined && branch->captured == event->captured) {
        branch->unjoined = false;
        stream->unjoined = true;
    }
    return SUCCESS;
}

static CUresult finish(struct capture *capture) {
    CUresult result = capture->invalidated ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
    EACH(struct stream, stream, STREAM) {
        if (stream->capture != capture) continue;
        if (stream->unjoined && stream != capture->origin) result = result ?: STREAM_CAPTURE_UNJOINED;
        stream->capture = NULL;
        stream->unjoined = false;
    }
    if (result && capture->owns_graph) graph_destroy(capture->graph);
    object_destroy(capture);
    return result;
}

void capture_abandon(struct stream *stream) {
    if (!stream->capture || stream->capture->origin != stream) return;
    stream->capture->invalidated = true;
    finish(stream->capture);
}

static CUresult begin(bool per_thread, struct stream *handle, struct graph *graph, enum capture_mode mode) {
    ENTER_STREAM(stream, handle);
    REQUIRE(mode <= RELAXED && (!graph || object_is(graph, GRAPH)), INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    struct capture *capture = stream->capture = object_new(CAPTURE, sizeof *capture);
    *capture = (struct capture){capture->object, new_id(), thread_id(), mode, false, !graph, stream, graph};
    if (!graph) capture->graph = graph_new();
    return SUCCESS;
}

TWINS(cuStreamBeginCapture, , _ptsz, 10000, (struct stream *handle), (handle)) {
    return begin(per_thread, handle, NULL, GLOBAL);
}

TWINS(cuStreamBeginCapture, _v2, _ptsz, 10010, (struct stream *handle, enum capture_mode mode), (handle, mode)) {
    return begin(per_thread, handle, NULL, mode);
}

TWINS(cuStreamBeginCaptureToGraph, , _ptsz, 12030,
      (struct stream *handle, struct graph *graph, void *after, void *edges, size_t count, enum capture_mode mode),
      (handle, graph, after, edges, count, mode)) {
    return graph ? begin(per_thread, handle, graph, mode) : INVALID_VALUE;
}

TWINS(cuStreamEndCapture, , _ptsz, 10000, (struct stream *handle, struct graph **graph), (handle, graph)) {
    ENTER_STREAM(stream, handle);
    struct capture *capture = stream->capture;
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(capture->origin == stream, capture_invalidate(capture, STREAM_CAPTURE_UNMATCHED));
    REQUIRE(capture->mode == RELAXED || capture->thread == thread_id(), STREAM_CAPTURE_WRONG_THREAD);
    struct graph *captured = capture->graph;
    CUresult result = finish(capture);
    if (graph) *graph = result ? NULL : captured;
    return result;
}

/* Asking about the legacy stream fails while a blocking stream captures, but does no harm. */
TWINS(cuStreamGetCaptureInfo, _v3, _ptsz, 12030,
      (struct stream *handle, enum status *status, uint64_t *id, struct graph **graph, void **after, void **edges,
       size_t *count),
      (handle, status, id, graph, after, edges, count)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(status, INVALID_VALUE);
    if (newest[CAPTURE])
        EACH(struct stream, other, STREAM) REQUIRE(!blocks_legacy(other, stream), STREAM_CAPTURE_IMPLICIT);
    struct capture *capture = stream->capture;
    *status = !capture ? NONE : capture->invalidated ? INVALIDATED : ACTIVE;
    if (*status != ACTIVE) return SUCCESS;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
    if (after) *after = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return SUCCESS;
}

TWINS(cuStreamGetCaptureInfo, _v2, _ptsz, 11030,
      (struct stream *handle, enum status *status, uint64_t *id, struct graph **graph, void **after, size_t *count),
      (handle, status, id, graph, after, count)) {
    return cuStreamGetCaptureInfo_v3_body(per_thread, handle, status, id, graph, after, NULL, count);
}

TWINS(cuStreamGetCaptureInfo, , _ptsz, 10010, (struct stream *handle, enum status *status, uint64_t *id),
      (handle, status, id)) {
    return cuStreamGetCaptureInfo_v3_body(per_thread, handle, status, id, NULL, NULL, NULL, NULL);
}

TWINS(cuStreamIsCapturing, , _ptsz, 10000, (struct stream *handle, enum status *status), (handle, status)) {
    return cuStreamGetCaptureInfo_body(per_thread, handle, status, NULL);
}

API(cuThreadExchangeStreamCaptureMode, , 10010, enum capture_mode *mode) {
    REQUIRE(mode && *mode <= RELAXED, INVALID_VALUE);
    enum capture_mode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return SUCCESS;
}
