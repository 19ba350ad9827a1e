/* Streams. The legacy stream has lane 0; the others share the remaining lanes, as on hardware. */
#include "driver.h"

#include <stdlib.h>

enum { LEGACY_HANDLE = 1, PER_THREAD_HANDLE = 2, NON_BLOCKING = 1 };
enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

struct stream *stream_new(struct context *context, bool blocking) {
    int users[LANES] = {0}, lane = 0;
    EACH(struct stream, other, STREAM) if (other->context == context) users[other->tail.lane]++;
    if (users[0]) lane = 1;
    for (int other = 2; lane && other < LANES; other++)
        if (users[other] < users[lane]) lane = other;

    struct stream *stream = object_new(STREAM, sizeof *stream);
    stream->context = context;
    stream->tail = (struct point){context->device, context->queue, lane, 0};
    stream->id = new_id();
    stream->blocking = blocking;
    return stream;
}

static struct stream *per_thread_stream(struct context *context) {
    EACH(struct stream, stream, STREAM) if (stream->context == context && stream->thread == thread_id()) return stream;
    struct stream *stream = stream_new(context, true);
    stream->thread = thread_id();
    return stream;
}

CUresult stream_resolve(struct stream *handle, bool per_thread, struct stream **stream) {
    uintptr_t number = (uintptr_t)handle ?: per_thread ? PER_THREAD_HANDLE : LEGACY_HANDLE;
    if (number > PER_THREAD_HANDLE) {
        *stream = handle;
        return object_is(handle, STREAM) ? SUCCESS : INVALID_HANDLE;
    }
    struct context *context;
    TRY(context_current(&context));
    *stream = number == LEGACY_HANDLE ? context->legacy : per_thread_stream(context);
    return SUCCESS;
}

CUresult stream_submit(struct stream *stream, struct command command) {
    TRY(capture_check_stream(stream));
    if (!stream->capture) return queue_run(stream, &command);
    graph_add(stream->capture->graph, command);
    stream->captured++;
    stream->unjoined = true;
    return SUCCESS;
}

void stream_end_launch(struct stream *stream) {
    if (launches_block && !stream->capture) locked_await(stream->context, stream->tail);
}

CUresult stream_check_wait(struct stream *stream) {
    TRY(capture_check_stream(stream));
    REQUIRE(!stream->capture, capture_invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED));
    return capture_check_unsafe_call();
}

/* The places that must be reached for the stream to count as done: for the legacy stream, every blocking one's. */
static CUresult ends_of(struct stream *stream, struct point ends[LANES]) {
    TRY(stream_check_wait(stream));
    struct context *context = stream->context;
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t count = stream == context->legacy ? context->blocking_tail[lane] : 0;
        ends[lane] = (struct point){context->device, context->queue, lane, count};
    }
    ends[stream->tail.lane] = stream->tail;
    return SUCCESS;
}

TWINS(cuStreamSynchronize, , _ptsz, 2000, (struct stream *handle), (handle)) {
    ENTER_STREAM(stream, handle);
    struct point ends[LANES];
    TRY(ends_of(stream, ends));
    for (int lane = 0; lane < LANES; lane++) point_await(ends[lane]);
    pools_trim(false);
    return SUCCESS;
}

TWINS(cuStreamQuery, , _ptsz, 2000, (struct stream *handle), (handle)) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, query);
    struct point ends[LANES];
    TRY(ends_of(stream, ends));
    for (int lane = 0; lane < LANES; lane++) REQUIRE(point_reached(ends[lane]), NOT_READY);
    return SUCCESS;
}

/* Priorities order one context's kernels where they compete. The mock's do not compete, so it only keeps the number. */
API(cuStreamCreateWithPriority, , 5050, struct stream **stream, unsigned flags, int priority) {
    ENTER_CONTEXT(context);
    REQUIRE(stream && flags <= NON_BLOCKING, INVALID_VALUE);
    *stream = stream_new(context, !flags);
    (*stream)->priority = MAX(GREATEST_PRIORITY, MIN(priority, LEAST_PRIORITY));
    return SUCCESS;
}

API(cuStreamCreate, , 2000, struct stream **stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, LEAST_PRIORITY);
}

API(cuCtxGetStreamPriorityRange, , 5050, int *least, int *greatest) {
    ENTER_CONTEXT(context);
    if (least) *least = LEAST_PRIORITY;
    if (greatest) *greatest = GREATEST_PRIORITY;
    return SUCCESS;
}

TWINS(cuStreamGetPriority, , _ptsz, 5050, (struct stream *handle, int *priority), (handle, priority)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(priority, INVALID_VALUE);
    *priority = stream->priority;
    return SUCCESS;
}

/* Its queued work goes on. */
API(cuStreamDestroy, _v2, 4000, struct stream *stream) {
    ENTER;
    REQUIRE(object_is(stream, STREAM), INVALID_HANDLE);
    capture_abandon(stream);
    object_destroy(stream);
    return SUCCESS;
}

API(cuStreamDestroy, , 2000, struct stream *stream) { return cuStreamDestroy_v2(stream); }

TWINS(cuStreamGetCtx, , _ptsz, 9020, (struct stream *handle, struct context **context), (handle, context)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(context, INVALID_VALUE);
    *context = stream->context;
    return SUCCESS;
}

TWINS(cuStreamGetCtx, _v2, _ptsz, 12050, (struct stream *handle, struct context **context, void **green),
      (handle, context, green)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(context, INVALID_VALUE);
    *context = stream->context->owner;
    if (green) *green = stream->context->green;
    return SUCCESS;
}

TWINS(cuStreamGetDevice, , _ptsz, 12080, (struct stream *handle, int *ordinal), (handle, ordinal)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(ordinal, INVALID_VALUE);
    *ordinal = stream->context->ordinal;
    return SUCCESS;
}

TWINS(cuStreamGetFlags, , _ptsz, 5050, (struct stream *handle, unsigned *flags), (handle, flags)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(flags, INVALID_VALUE);
    *flags = stream->blocking ? 0 : NON_BLOCKING;
    return SUCCESS;
}

TWINS(cuStreamGetId, , _ptsz, 12000, (struct stream *handle, uint64_t *id), (handle, id)) {
    ENTER_STREAM(stream, handle);
    REQUIRE(id, INVALID_VALUE);
    *id = stream->id;
    return SUCCESS;
}

TWINS(cuLaunchHostFunc, , _ptsz, 10000, (struct stream *handle, void (*function)(void *), void *argument),
      (handle, function, argument)) {
    LOCK_STREAM(stream, handle);
    REQUIRE(function, INVALID_VALUE);
    return stream_submit(stream, (struct command){CALL, .call = {function, argument}});
}

TWINS(cuLaunchHostFunc, _v2, _ptsz, 13010,
      (struct stream *handle, void (*function)(void *), void *argument, unsigned mode),
      (handle, function, argument, mode)) {
    return cuLaunchHostFunc_body(per_thread, handle, function, argument);
}

typedef void stream_callback(struct stream *handle, CUresult status, void *argument);

struct bound_callback {
    stream_callback *function;
    struct stream *handle;
    void *argument;
};

static void call_back(void *argument) {
    struct bound_callback *bound = argument;
    bound->function(bound->handle, SUCCESS, bound->argument);
    free(bound);
}

/* Unlike a host function, a callback cannot be captured. */
TWINS(cuStreamAddCallback, , _ptsz, 5000,
      (struct stream *handle, stream_callback *function, void *argument, unsigned flags),
      (handle, function, argument, flags)) {
    LOCK_STREAM(stream, handle);
    REQUIRE(function && !flags, INVALID_VALUE);
    REQUIRE(!stream->capture, capture_invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED));
    struct bound_callback *bound = malloc(sizeof *bound);
    *bound = (struct bound_callback){function, handle, argument};
    CUresult result = stream_submit(stream, (struct command){CALL, .call = {call_back, bound}});
    if (result) free(bound);
    return result;
}
