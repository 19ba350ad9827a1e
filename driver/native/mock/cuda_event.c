/* Events. A record is an entry of a lane, so its timestamp is the GPU's, and includes other contexts' turns. */
#include "driver.h"

enum { NO_TIMING = 2, EXTERNAL = 1 };

static uint64_t timestamp(const struct event *event) {
    struct point point = event->point;
    return event->ended ?: point.device->gpu->rings[point.queue][point.lane][(point.count - 1) % RING].ended;
}

void event_keep_timestamp(struct event *event, struct point overwritten) {
    struct point point = event->point;
    if (point.device == overwritten.device && point.queue == overwritten.queue && point.lane == overwritten.lane &&
        point.count == overwritten.count)
        event->ended = timestamp(event);
}

/* After a copy, a host function or a wait, an event completes when that does, and needs no turn on the GPU. */
static void mark(struct event *event, struct stream *stream) {
    uint64_t cost = stream->context->device->gpu->facts.costs.event_on_gpu;
    queue_add(stream, stream->off_gpu ? (struct op){.kind = OP_PASS} : (struct op){cost, .kind = OP_EVENT}, event);
    event->point = stream->tail;
    event->ended = event->capture_id = 0;
}

CUresult event_record(struct event *event, struct stream *stream) {
    TRY(queue_open(stream));
    REQUIRE(object_is(event, EVENT), INVALID_HANDLE);
    mark(event, stream);
    return SUCCESS;
}

API(cuEventCreate, , 2000, struct event **event, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(event && flags < 8, INVALID_VALUE);
    *event = object_new(EVENT, sizeof **event);
    (*event)->context = context;
    (*event)->flags = flags;
    return SUCCESS;
}

API(cuEventDestroy, _v2, 4000, struct event *event) {
    ENTER;
    REQUIRE(object_is(event, EVENT), INVALID_HANDLE);
    object_destroy(event);
    return SUCCESS;
}

API(cuEventDestroy, , 2000, struct event *event) { return cuEventDestroy_v2(event); }

TWINS(cuEventRecordWithFlags, , _ptsz, 11010, (struct event *event, struct stream *handle, unsigned flags),
      (event, handle, flags)) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, event_record);
    REQUIRE(object_is(event, EVENT) && event->context == stream->context, INVALID_HANDLE);
    if (!stream->capture || flags & EXTERNAL) return stream_submit(stream, (struct command){RECORD, .event = event});
    TRY(capture_check_stream(stream));
    event->capture_id = stream->capture->id;
    event->captured_in = stream;
    event->captured = stream->captured;
    return SUCCESS;
}

TWINS(cuEventRecord, , _ptsz, 2000, (struct event *event, struct stream *handle), (event, handle)) {
    return cuEventRecordWithFlags_body(per_thread, event, handle, 0);
}

/* It follows all of the context's work, and holds up none. The mock makes the legacy lane do the waiting. */
API(cuCtxRecordEvent, , 12050, struct context *context, struct event *event) {
    ENTER;
    TRY(context_resolve(context, &context));
    if (lock_wait(context)) TRY(context_resolve(context, &context));
    SPEND(context, event_record);
    REQUIRE(object_is(event, EVENT) && event->context == context, INVALID_HANDLE);
    TRY(capture_check_context(context));
    TRY(queue_open(context->legacy));
    struct stream aside = {.context = context, .tail = context->legacy->tail};
    for (int lane = 1; lane < LANES; lane++) queue_follow(&aside, lane_tail(context, lane));
    mark(event, &aside);
    return SUCCESS;
}

TWINS(cuStreamWaitEvent, , _ptsz, 3020, (struct stream *handle, struct event *event, unsigned flags),
      (handle, event, flags)) {
    LOCK_STREAM(stream, handle);
    REQUIRE(object_is(event, EVENT), INVALID_HANDLE);
    if (flags & EXTERNAL || (!stream->capture && !event->capture_id))
        return stream_submit(stream, (struct command){AWAIT, .event = event});
    return capture_join(stream, event);
}

API(cuEventQuery, , 2000, struct event *event) {
    ENTER;
    if (object_is(event, EVENT)) lock_wait(event->context);
    TRY(capture_check_event(event));
    SPEND(event->context, query);
    TRY(capture_check_unsafe_call());
    return point_reached(event->point) ? SUCCESS : NOT_READY;
}

API(cuEventSynchronize, , 2000, struct event *event) {
    ENTER;
    TRY(capture_check_event(event));
    TRY(capture_check_unsafe_call());
    point_await(event->point);
    pools_trim(false);
    return SUCCESS;
}

API(cuEventElapsedTime, _v2, 12080, float *milliseconds, struct event *start, struct event *end) {
    ENTER;
    REQUIRE(milliseconds, INVALID_VALUE);
    if (object_is(start, EVENT)) lock_wait(start->context);
    TRY(capture_check_event(start));
    SPEND(start->context, query);
    TRY(capture_check_event(end));
    REQUIRE(start->context == end->context && !((start->flags | end->flags) & NO_TIMING), INVALID_HANDLE);
    REQUIRE(start->point.count && end->point.count, INVALID_HANDLE);
    REQUIRE(point_reached(start->point) && point_reached(end->point), NOT_READY);
    *milliseconds = (int64_t)(timestamp(end) - timestamp(start)) / (double)MS;
    return SUCCESS;
}

API(cuEventElapsedTime, , 2000, float *milliseconds, struct event *start, struct event *end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}
