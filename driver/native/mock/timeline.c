/* Time-slicing. Contexts with work take turns, in mid-kernel if need be, and one that runs dry gives up its turn.
 * Within a turn the context's lanes run side by side, as small kernels on different streams do. Copy engines
 * work beside all that, each on one copy at a time, in the order in which the copies became ready.
 */
#include "device.h"

#include <string.h>

/* The longest sleep on a forecast, and so how late a waiter may notice that a neighbour has died. */
#define HORIZON (25 * MS)
#define LONGEST_ENTRY (4000 * MS)

#define EACH_LANE(lane, mask) \
    for (unsigned rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

/* Either the GPU's own timeline, or a copy whose future leaves no trace. */
struct play {
    struct gpu *gpu;
    struct timeline *timeline;
};

static bool is_real(struct play play) { return play.timeline == &play.gpu->timeline; }

static struct op *head_of(struct play play, int queue, int lane) {
    return &play.gpu->rings[queue][lane][play.timeline->queues[queue].lanes[lane].head % RING];
}

static void end_head(struct play play, int index, int number) {
    struct queue *queue = &play.timeline->queues[index];
    struct lane *lane = &queue->lanes[number];
    if (is_real(play)) head_of(play, index, number)->ended = play.timeline->clock;
    lane->progress = 0;
    queue->copying &= ~(1u << number);
    __atomic_store_n(&lane->head, lane->head + 1, __ATOMIC_RELEASE);
    if (lane->head >= lane->tail) queue->pending &= ~(1u << number);
}

static void start_copy(struct play play, int index, int number) {
    struct timeline *timeline = play.timeline;
    const struct op *op = head_of(play, index, number);
    uint64_t start = timeline->clock;
    for (uint32_t other = 0; other < timeline->used_queues; other++)
        EACH_LANE(lane, timeline->queues[other].copying)
            if (head_of(play, other, lane)->engine == op->engine)
                start = MAX(start, timeline->queues[other].lanes[lane].progress);
    timeline->queues[index].lanes[number].progress = start + op->value;
    timeline->queues[index].copying |= 1u << number;
}

static bool has_ended(struct play play, const struct queue *queue, int lane, const struct op *op, bool on_gpu) {
    switch (op->kind) {
    case OP_WORK: return queue->lanes[lane].progress >= op->value;
    case OP_EVENT:
    case OP_MARK: return on_gpu && queue->lanes[lane].progress >= op->value;
    case OP_PASS: return true;
    case OP_COPY: return play.timeline->clock >= queue->lanes[lane].progress;
    case OP_WAIT: return queue->lanes[op->lane % LANES].head >= op->value;
    default: return false;
    }
}

/* Ends every entry that needs no more time, and works out which lanes then want the GPU. */
static void settle(struct play play, int index, bool on_gpu) {
    struct queue *queue = &play.timeline->queues[index];
    for (bool moved = true; moved;) {
        moved = false;
        queue->runnable = queue->recording = 0;
        EACH_LANE(lane, queue->pending) {
            const struct op *op = head_of(play, index, lane);
            if (op->kind == OP_COPY && !(queue->copying & 1u << lane)) start_copy(play, index, lane);
            if (has_ended(play, queue, lane, op, on_gpu)) {
                end_head(play, index, lane);
                moved = true;
            } else if (op->kind != OP_WAIT && op->kind != OP_HOST && op->kind != OP_COPY) {
                queue->runnable |= 1u << lane;
                queue->recording |= (op->kind == OP_EVENT) << lane;
            }
        }
    }
}

/* Ends the copies that are due, and returns when the next one is. */
static uint64_t end_copies(struct play play) {
    uint64_t next = UINT64_MAX;
    for (uint32_t index = 0; index < play.timeline->used_queues; index++) {
        struct queue *queue = &play.timeline->queues[index];
        if (queue->copying) settle(play, index, false);
        EACH_LANE(lane, queue->copying) next = MIN(next, queue->lanes[lane].progress);
    }
    return next;
}

/* A turn is stretched by one event, so that a kernel which just fits does not leave its event for the next. */
static uint64_t end_of_turn(struct play play) {
    bool recording = play.timeline->queues[play.timeline->current].recording;
    return play.timeline->turn_end + (recording ? play.gpu->facts.costs.event_on_gpu : 0);
}

static bool start_next_turn(struct play play) {
    struct timeline *timeline = play.timeline;
    for (uint32_t step = 1; step <= timeline->used_queues; step++) {
        uint32_t next = (timeline->current + step) % timeline->used_queues;
        uint32_t client = timeline->queues[next].client;
        if (!timeline->queues[next].runnable) continue;
        bool switches = timeline->loaded && (next != timeline->current || client != timeline->loaded);
        timeline->turn_start = timeline->clock + (switches ? play.gpu->facts.costs.context_switch : 0);
        timeline->turn_end = timeline->turn_start + play.gpu->facts.costs.turn;
        timeline->current = next;
        timeline->loaded = client;
        return true;
    }
    return false;
}

static void record(struct gpu *gpu, uint64_t start, uint64_t length, uint32_t who) {
    struct turn *last = &gpu->turns[(gpu->turn_count - 1) % MOST_TURNS];
    if (gpu->turn_count && last->who == who && last->start + last->length == start && last->length < LONGEST_ENTRY) {
        last->length += length;
    } else {
        gpu->turns[gpu->turn_count % MOST_TURNS] = (struct turn){start, length, who};
        __atomic_store_n(&gpu->turn_count, gpu->turn_count + 1, __ATOMIC_RELEASE);
    }
}

/* Runs the current context until one of its kernels ends, or `until`. */
static void run(struct play play, uint64_t until) {
    struct timeline *timeline = play.timeline;
    struct queue *queue = &timeline->queues[timeline->current];
    uint64_t length = until - timeline->clock;
    bool works = false, spins = false;
    EACH_LANE(lane, queue->runnable) {
        const struct op *op = head_of(play, timeline->current, lane);
        works |= op->kind == OP_WORK;
        spins |= op->kind == OP_HOLD;
        if (op->kind != OP_HOLD) length = MIN(length, op->value - MIN(op->value, queue->lanes[lane].progress));
    }
    if (length && (works || spins) && is_real(play))
        record(play.gpu, timeline->clock, length, queue->client | (works ? 0 : TURN_WAITING));
    timeline->clock += length;
    EACH_LANE(lane, queue->runnable) queue->lanes[lane].progress += length;
    settle(play, timeline->current, true);
}

/* Plays to `until`, or with a `goal`, only until `count` of its entries have ended. */
static void play_to(struct play play, uint64_t until, const struct lane *goal, uint64_t count) {
    struct timeline *timeline = play.timeline;
    for (;;) {
        uint64_t stop = end_copies(play);
        if (goal && goal->head >= count) return;
        if (!timeline->running || !timeline->queues[timeline->current].runnable ||
            timeline->clock >= end_of_turn(play))
            timeline->running = start_next_turn(play);
        if (timeline->clock >= until) return;
        stop = MIN(stop, until);
        if (!timeline->running) timeline->clock = stop;
        else if (timeline->clock < timeline->turn_start) timeline->clock = MIN(timeline->turn_start, stop);
        else run(play, MIN(end_of_turn(play), stop));
    }
}

void timeline_advance(struct gpu *gpu, uint64_t until) { play_to((struct play){gpu, &gpu->timeline}, until, NULL, 0); }

/* New work only delays what is queued, so a forecast needs revising only when work goes away. */
static void revise_forecast(struct gpu *gpu, int queue) {
    if (__atomic_load_n(&gpu->wakeups[queue], __ATOMIC_RELAXED) & 1) { /* odd: someone may be asleep */
        gpu->wakeups[queue]++;
        futex_wake(&gpu->wakeups[queue]);
    }
}

static void revise_forecasts(struct gpu *gpu) {
    for (uint32_t queue = 0; queue < gpu->timeline.used_queues; queue++) revise_forecast(gpu, queue);
}

/* The counts are not reset, so whoever still waits on this queue sees its entries end. */
void timeline_drop(struct gpu *gpu, int index) {
    struct queue *queue = &gpu->timeline.queues[index];
    queue->pending = queue->runnable = queue->copying = queue->recording = 0;
    for (struct lane *lane = queue->lanes; lane < queue->lanes + LANES; lane++)
        *lane = (struct lane){.head = lane->tail, .tail = lane->tail};
    queue->client = 0;
    revise_forecasts(gpu);
}

uint64_t timeline_push(struct gpu *gpu, int index, int number, struct op op) {
    struct queue *queue = &gpu->timeline.queues[index];
    struct lane *lane = &queue->lanes[number];
    struct op *ring = gpu->rings[index][number];
    if (op.kind == OP_WORK && op.overlaps && lane->head < lane->tail && ring[(lane->tail - 1) % RING].kind == OP_WORK)
        op.value -= MIN(gpu->facts.costs.launch_overlap, op.value / 2);
    ring[lane->tail++ % RING] = op;
    queue->pending |= 1u << number;
    settle((struct play){gpu, &gpu->timeline}, index, false);
    return lane->tail;
}

void timeline_release(struct gpu *gpu, int queue, int lane) {
    struct play play = {gpu, &gpu->timeline};
    bool held_gpu = head_of(play, queue, lane)->kind == OP_HOLD;
    end_head(play, queue, lane);
    settle(play, queue, false);
    if (held_gpu) revise_forecasts(gpu);
    else revise_forecast(gpu, queue);
}

bool timeline_await(struct device *device, int queue, int lane, uint64_t count) {
    struct gpu *gpu = device->gpu;
    struct timeline future;
    device_enter(device, false);
    if (gpu->timeline.queues[queue].lanes[lane].head >= count) {
        device_leave(device);
        return true;
    }
    memcpy(&future, &gpu->timeline, offsetof(struct timeline, queues[gpu->timeline.used_queues]));
    uint32_t wakeups = gpu->wakeups[queue] |= 1;
    device_leave(device);

    play_to((struct play){gpu, &future}, future.clock + HORIZON, &future.queues[queue].lanes[lane], count);
    futex_wait(&gpu->wakeups[queue], wakeups, future.clock);
    return false;
}
