/* Turns commands into entries of a GPU's lanes, and waits for them. */
#include "driver.h"

/* A launch blocks at this depth. The rest of the ring is for the entries that one command can add. */
enum { DEPTH = RING - 3 * LANES };

static const struct lane *lane_of(struct point point) {
    return &point.device->gpu->timeline.queues[point.queue].lanes[point.lane];
}

/* Without bringing the GPU up to date, so it may say no too often. */
static bool known_reached(struct point point) {
    return !point.count || __atomic_load_n(&lane_of(point)->head, __ATOMIC_ACQUIRE) >= point.count;
}

bool point_reached(struct point point) {
    if (known_reached(point)) return true;
    device_enter(point.device, false);
    device_leave(point.device);
    return known_reached(point);
}

void point_await(struct point point) {
    if (known_reached(point)) return;
    pthread_mutex_unlock(&driver_mutex);
    while (!timeline_await(point.device, point.queue, point.lane, point.count)) continue;
    pthread_mutex_lock(&driver_mutex);
}

struct point lane_tail(struct context *context, int lane) {
    struct point point = {context->device, context->queue, lane, 0};
    point.count = lane_of(point)->tail;
    return point;
}

void queue_add(struct stream *stream, struct op op, struct event *marked) {
    struct context *context = stream->context;
    struct point tail = lane_tail(context, stream->tail.lane);
    struct event **mark = &context->marks[tail.lane][tail.count % RING];
    if (*mark) event_keep_timestamp(*mark, (struct point){tail.device, tail.queue, tail.lane, tail.count + 1 - RING});
    *mark = marked;

    device_enter(context->device, false);
    stream->tail.count = timeline_push(context->device->gpu, context->queue, tail.lane, op);
    device_leave(context->device);
    stream->off_gpu = op.kind == OP_COPY || op.kind == OP_HOST || op.kind == OP_WAIT || op.kind == OP_PASS;
    if (stream->blocking) context->blocking_tail[tail.lane] = stream->tail.count;
}

void queue_follow(struct stream *stream, struct point point) {
    struct context *context = stream->context;
    if (known_reached(point)) return;
    if (point.device != context->device || point.queue != context->queue) {
        queue_add(stream, (struct op){.kind = OP_HOST}, NULL);
        callback_add(stream, &(struct command){.kind = AWAIT}, point);
    } else if (point.lane == stream->tail.lane || context->awaited[stream->tail.lane][point.lane] >= point.count) {
        stream->tail = lane_tail(context, stream->tail.lane);
    } else {
        context->awaited[stream->tail.lane][point.lane] = point.count;
        queue_add(stream, (struct op){.kind = OP_WAIT, .lane = point.lane, .value = point.count}, NULL);
    }
}

CUresult queue_open(struct stream *stream) {
    struct context *context = stream->context;
    for (;;) {
        struct point room = lane_tail(context, stream->tail.lane);
        room.count -= MIN(room.count, (uint64_t)DEPTH - 1);
        if (known_reached(room)) break;
        locked_await(context, room);
        REQUIRE(object_is(stream, STREAM) && stream->context == context, CONTEXT_IS_DESTROYED);
    }
    if (stream == context->legacy) {
        for (int lane = 1; lane < LANES; lane++)
            queue_follow(stream, (struct point){context->device, context->queue, lane, context->blocking_tail[lane]});
    } else if (stream->blocking) {
        queue_follow(stream, context->legacy->tail);
    }
    return SUCCESS;
}

static void add_time(struct stream *stream, const struct command *command) {
    struct op op = {command->nanoseconds, .kind = OP_WORK, .overlaps = command->overlaps};
    if (command->kind == COPY && command->copy.engine)
        op = (struct op){command->nanoseconds, .kind = OP_COPY, .engine = command->copy.engine};
    if (op.value) queue_add(stream, op, NULL);
}

/* Data moves at once, and only the time that it takes is queued: no kernel of the mock's touches memory. */
CUresult queue_run(struct stream *stream, const struct command *command) {
    if (command->kind == RECORD) return event_record(command->event, stream);
    TRY(queue_open(stream));
    switch (command->kind) {
    case KERNEL:
        if (!command->meeting.counter) break;
        queue_add(stream, (struct op){.kind = OP_MARK}, NULL);
        queue_add(stream, (struct op){.kind = OP_HOLD}, NULL);
        callback_add(stream, command, (struct point){0});
        break;
    case CALL:
    case VALUE:
        queue_add(stream, (struct op){.kind = OP_HOST}, NULL);
        callback_add(stream, command, (struct point){0});
        break;
    case AWAIT: queue_follow(stream, command->event->point); break;
    case ALLOCATE:
    case RELEASE: graph_memory_set_resident(command->allocation, command->kind == ALLOCATE); break;
    default: break;
    }
    add_time(stream, command);
    if (command->kind == COPY || command->kind == FILL) move_data(command);
    return SUCCESS;
}
