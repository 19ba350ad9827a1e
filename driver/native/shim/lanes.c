/* Follows each stream's work in flight, so that we know when the GPU is busy for us and how much is queued.
 *
 * An event goes between launches every millisecond or two. Those after the last event are followed by asking about
 * the stream itself. Nothing here synchronises, which would break a capture. */
#include <sched.h>
#include <stdlib.h>

#include "flight.h"

#define EVENTS_AT_ONCE 16
#define BLOCKED (5 * MS) /* A lane that has not been polled for this long was kept from us by the driver. */

struct lane *find_lane(struct context *context, CUstream stream) {
    struct lane *lane = context->gpu->lanes;
    while (lane && !(lane->context == context && lane->stream == stream &&
                     (stream != CU_STREAM_PER_THREAD || lane->thread == pthread_self())))
        lane = lane->next;
    return lane;
}

/* Lanes are used again and never freed, so a thread that has unlocked can go on along the list. */
struct lane *open_lane(struct context *context, CUstream stream) {
    struct gpu *gpu = context->gpu;
    struct lane *lane = find_lane(context, stream);
    if (!lane) {
        for (lane = gpu->lanes; lane && (lane->first || lane->users || lane->held);) lane = lane->next;
        if (!lane) {
            if (!(lane = calloc(1, sizeof *lane))) return NULL;
            lane->next = gpu->lanes;
            gpu->lanes = lane;
        }
        *lane = (struct lane){.next = lane->next, .context = context, .stream = stream, .thread = pthread_self()};
    }
    lane->users++;
    return lane;
}

bool any_running(struct gpu *gpu) {
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next)
        if (is_running(lane)) return true;
    return false;
}

bool any_in_flight(struct gpu *gpu) {
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next)
        if (lane->first || lane->calling) return true;
    return false;
}

/* Tells the agent, the neighbours and our own waiting launches of a change that happened at `at`. */
void announce(struct gpu *gpu, uint64_t at) {
    bool running = any_running(gpu), room = gpu->running && !running && gpu->resting;
    if (running != gpu->running) gpu->progress_at = max(gpu->progress_at, at);
    gpu->running = running;
    if (running) start_beating(gpu);
    gpu->held_up = !running && any_in_flight(gpu);
    time_collectives(gpu, at);
    publish(gpu, at);
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next) {
        if (!lane->crowded || !has_room(lane, NULL, at)) continue;
        lane->crowded = false;
        room = true;
    }
    if (room) {
        gpu->room++;
        futex_wake(&gpu->room);
    }
}

bool append(struct lane *lane, struct work wanted) {
    struct gpu *gpu = lane->context->gpu;
    struct work *work = gpu->spare_work ?: calloc(1, sizeof *work);
    if (!work) return false;
    gpu->spare_work = work->next;
    *work = wanted;
    work->serial = ++gpu->launches;
    if (!lane->first) {
        lane->finished = 0;
        lane->since = lane->due = lane->polled_at = max(lane->since, work->launched_at);
    }
    work->gap = less(work->launched_at, lane->due);
    work->due = lane->due = max(lane->due, work->launched_at) + work->cost;
    *(lane->first ? &lane->last->next : &lane->first) = work;
    lane->last = work;
    lane->count++;
    lane->long_count += !work->is_short;
    lane->cost += work->cost;
    lane->weight += work->weight;
    if (!lane->unmarked++) lane->marked_at = work->launched_at;
    /* A cost of less than a turn may be mostly neighbours' turns, spread over the kernels that they came between. */
    lane->unmarked_cost += work->is_short || work->cost >= TURN ? work->cost : max(work->kernel->least, work->cost / 4);
    return true;
}

static void keep_event(struct context *context, CUevent event) {
    if (context->spare_count == context->spare_room) {
        unsigned room = 2 * context->spare_room + 16;
        CUevent *events = realloc(context->spare_events, room * sizeof *events);
        if (!events) return;
        context->spare_events = events;
        context->spare_room = room;
    }
    context->spare_events[context->spare_count++] = event;
}

static void take_first(struct lane *lane) {
    struct gpu *gpu = lane->context->gpu;
    struct work *work = lane->first;
    lane->first = work->next;
    lane->finished++;
    lane->long_count -= !work->is_short;
    lane->cost -= work->cost;
    lane->weight -= work->weight;
    if (lane->unmarked > --lane->count) {
        lane->unmarked = lane->count;
        lane->unmarked_cost = min(lane->unmarked_cost, lane->cost);
    }
    if (work->event) keep_event(lane->context, work->event);
    work->next = gpu->spare_work;
    gpu->spare_work = work;
}

/* The wait that held the lane up ended at some moment that we missed, so what has finished since is taken to have had
 * its usual cost. If we could not look for a long time, all of that time may have been work. It is too late to say
 * that we were busy then, so it is reported by itself. */
static void end_wait(struct lane *lane, struct work *after, uint64_t end) {
    struct gpu *gpu = lane->context->gpu;
    while (lane->first != after && !lane->first->kernel) take_first(lane);
    if (!is_running(lane) || !lane->first) return;
    uint64_t behind = 0;
    for (struct work *work = lane->first; work != after; work = work->next) behind += work->cost;
    lane->since = min(max(less(end, behind), lane->polled_at), end);
    if (end > lane->polled_at + BLOCKED) gpu->charged->page->missed_time += end - lane->polled_at;
    uint64_t delay = less(lane->since + lane->first->cost, lane->first->due);
    for (struct work *work = lane->first; work; work = work->next) {
        work->gap = 0;
        lane->due = work->due += delay;
    }
    announce(gpu, end > lane->polled_at + BLOCKED ? end : lane->since);
}

/* The lane's work up to `serial` had all finished by `end`. The caller announces it. */
void retire(struct lane *lane, uint64_t serial, uint64_t end) {
    struct gpu *gpu = lane->context->gpu;
    struct work *after = lane->first;
    while (after && after->serial <= serial) after = after->next;
    if (after == lane->first) return;
    end = max(end, lane->since);
    if (!is_running(lane)) end_wait(lane, after, end);
    if (lane->first != after) note_finished(lane, after, end);
    while (lane->first != after) take_first(lane);
    lane->since = end;
    gpu->progress_at = max(gpu->progress_at, end);
}

CUevent new_event(struct context *context, unsigned flags) {
    CUevent event = NULL;
    if (DRIVER(cuCtxPushCurrent_v2, context->handle) != CUDA_SUCCESS) return NULL;
    RELAXED;
    CUresult result = DRIVER(cuEventCreate, &event, flags);
    DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL});
    return result == CUDA_SUCCESS ? event : NULL;
}

static bool record(struct context *context, CUevent *event, CUstream stream) {
    if (!*event) *event = new_event(context, CU_EVENT_DISABLE_TIMING);
    return *event && DRIVER(cuEventRecord, *event, stream) == CUDA_SUCCESS;
}

/* Puts an event after the lane's last launch, unless one is there. If it cannot, we stop following that work. */
void mark(struct lane *lane) {
    if (!lane->unmarked) return;
    struct context *context = lane->context;
    uint64_t serial = lane->last->serial;
    CUevent event = context->spare_count ? context->spare_events[--context->spare_count] : NULL;
    bool recorded = UNLOCKED(context, record(context, &event, lane->stream));

    struct work *work = lane->first && lane->last->serial == serial ? lane->last : lane->first;
    while (work && work->serial != serial) work = work->next;
    if (recorded && work && !work->event) {
        work->event = event;
        lane->unmarked = lane->unmarked_cost = 0;
        for (work = work->next; work; work = work->next) lane->unmarked = work->event ? 0 : lane->unmarked + 1;
        return;
    }
    if (event) keep_event(context, event);
    if (recorded) return;
    retire(lane, serial, clock_now());
    announce(context->gpu, clock_now());
}

/* After this nobody asks about the stream itself until its next launch, so it may be captured or destroyed. */
void seal(struct lane *lane) {
    if (lane->unmarked && !UNLOCKED(lane->context, is_capturing(lane->stream))) mark(lane);
    while (lane->queries) UNLOCKED(lane->context, sched_yield());
}

static bool stream_is_busy(struct lane *lane) {
    if (DRIVER(cuCtxPushCurrent_v2, lane->context->handle) != CUDA_SUCCESS) return false;
    RELAXED;
    bool busy = !is_capturing(lane->stream) && DRIVER(cuStreamQuery, lane->stream) == CUDA_ERROR_NOT_READY;
    DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL});
    return busy;
}

/* Whether the stream has finished all that was put in it, by us or not. */
bool is_drained(struct lane *lane) {
    lane->queries++;
    bool busy = UNLOCKED(lane->context, stream_is_busy(lane));
    lane->queries--;
    return !busy;
}

static unsigned count_finished(const CUevent *events, unsigned count) {
    RELAXED;
    unsigned finished = 0;
    while (finished < count && DRIVER(cuEventQuery, events[finished]) != CUDA_ERROR_NOT_READY) finished++;
    return finished;
}

/* Another thread may retire this work and record its events again while we ask. Then our answers retire nothing. */
static bool poll_events(struct lane *lane, uint64_t *finished, uint64_t *unfinished) {
    CUevent events[EVENTS_AT_ONCE];
    uint64_t serials[EVENTS_AT_ONCE];
    unsigned count = 0;
    for (struct work *work = lane->first; work && count < EVENTS_AT_ONCE; work = work->next) {
        if (!work->event || work->serial <= *finished) continue;
        events[count] = work->event;
        serials[count++] = work->serial;
    }
    unsigned done = count ? UNLOCKED(lane->context, count_finished(events, count)) : 0;
    if (done) *finished = serials[done - 1];
    if (done < count) *unfinished = serials[done];
    return done == EVENTS_AT_ONCE;
}

/* Retires what has finished. The caller announces it, at the lane's `since`. */
void poll_lane(struct lane *lane) {
    if (!lane->first || lane->context->closing) return;
    lane->users++;
    uint64_t finished = 0, unfinished = 0, asked_at = clock_now();
    while (poll_events(lane, &finished, &unfinished)) continue;
    /* A program that is still launching will soon add an event. */
    if (!unfinished && lane->unmarked && lane->stream != CU_STREAM_PER_THREAD && !lane->calling &&
        !lane->context->closing && asked_at > lane->last->launched_at + SHORT / 2) {
        uint64_t serial = lane->last->serial;
        *(is_drained(lane) ? &finished : &unfinished) = serial;
    }
    uint64_t now = clock_now();
    if (lane->first && finished >= lane->first->serial) {
        /* It ended at some moment since we last looked. That matters only if the lane stops, or starts, there. */
        bool stops = finished >= lane->last->serial, starts = !is_running(lane);
        uint64_t seen = stops ? max(lane->polled_at, lane->last->launched_at) : lane->polled_at;
        retire(lane, finished, (stops || starts) && now < asked_at + BLOCKED ? (seen + now) / 2 : now);
    }
    if (unfinished) note_unfinished(lane, unfinished, asked_at);
    lane->polled_at = max(lane->polled_at, asked_at);
    lane->users--;
}

/* While the driver may be tearing a context down, nobody must ask about its events. */
void set_closing(struct context *context, bool closing) {
    if (!context || !context->gpu) return;
    LOCKED(&context->gpu->flight_lock);
    context->closing = closing;
    while (closing && context->callers) sleep_unlocked(context->gpu, &context->gpu->room, context->gpu->room, 100 * US);
}

/* The context is gone, and its events with it. */
void abandon_work(struct context *context) {
    struct gpu *gpu = context->gpu;
    LOCKED(&gpu->flight_lock);
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next) {
        if (lane->context != context) continue;
        while (lane->first) take_first(lane);
        lane->held = false;
    }
    free(context->spare_events);
    context->spare_events = NULL;
    context->spare_count = context->spare_room = 0;
    drop_samples(context);
    announce(gpu, clock_now());
}
