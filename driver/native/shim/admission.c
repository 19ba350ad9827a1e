/* Holds a launch until the gate is open and the queue has room, and then begins to follow it.
 *
 * Closing a gate does not stop what is already queued, so queues are kept short. */
#include <sched.h>
#include <stdlib.h>

#include "flight.h"

#define MOST_QUEUED 256 /* With their events, well within the driver's own queue. */
/* A kernel that was quick may be slow on the next input. So a stream that has run dry queues only this many launches,
 * and one more for each that finishes. Beside a busy neighbour they must last through its turns. */
#define FIRST_QUEUED 8
#define FIRST_QUEUED_BESIDE_OTHERS 128
/* So many quick launches may always follow a running kernel, which may be waiting for them to be queued. XLA times
 * its candidates behind such a kernel. */
#define ALWAYS_BEHIND 4
#define QUICK (1 * MS)
#define LONGEST_SPIN (300 * US) /* For room that is about to come. */

/* An event goes before the next launch once so much GPU time has none; among short kernels, also after so much of the
 * program's time, or so many launches. None ends a burst, where it would delay the program's own wait. */
#define MARK_AFTER_WORK (2 * MS)
#define MARK_AFTER_TIME (500 * US)
#define MARK_AFTER_COUNT 32
#define TIMED_ALONE 4 /* A kernel has an event on either side until it has been timed this often. */
#define SLOW_CALL (30 * US) /* The driver may have waited for the kernel. */

/* A queue that does not move may be waiting for something that this thread has yet to launch, on another
 * stream or another GPU. So after a while the launch goes anyway, and queues may be deep for a time. */
#define STALL (500 * MS)
#define DEEP (1 * SECOND)
#define DEEP_AT_FIRST (10 * SECOND)
#define DEEP_AT_MOST (600 * SECOND)

static uint64_t depth(struct gpu *gpu, uint64_t now) {
    return max(gpu->charged->page->depth, now < gpu->deep_until ? DEEP : 0);
}

static uint64_t remaining(struct lane *lane, uint64_t now) {
    return lane->weight - (is_running(lane) ? min(lane->first->cost, less(now, lane->since)) : 0);
}

/* Of the whole GPU. A stream that is held up, or runs a collective, delays only its own launches. */
static uint64_t queued(struct lane *lane, uint64_t now) {
    uint64_t total = remaining(lane, now);
    for (struct lane *other = lane->context->gpu->lanes; other; other = other->next)
        if (other != lane && other->first && is_running(other) && !other->first->kernel->collective)
            total += remaining(other, now);
    return total;
}

static unsigned window(struct lane *lane, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    if (lane->finished >= MOST_QUEUED || now < gpu->deep_until || gpu->charged->page->depth >= NEVER) return MOST_QUEUED;
    return min(lane->finished + (busy_neighbours(gpu) ? FIRST_QUEUED_BESIDE_OTHERS : FIRST_QUEUED), MOST_QUEUED);
}

static bool is_quick(const struct kernel *kernel) { return kernel && (is_short(kernel) || kernel->cost < QUICK); }

static bool may_follow_first(struct lane *lane, const struct kernel *next) {
    if (lane->count > ALWAYS_BEHIND || !is_quick(next) || next == lane->first->kernel) return false;
    for (struct work *work = lane->first->next; work; work = work->next)
        if (!is_quick(work->kernel)) return false;
    return true;
}

bool has_room(struct lane *lane, const struct kernel *next, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    if (!lane->first || (!lane->first->kernel && lane->count == 1) || gpu->charged->page->depth >= NEVER) return true;
    if (lane->count >= FIRST_QUEUED && lane->count >= window(lane, now)) return false;
    return queued(lane, now) < depth(gpu, now) || may_follow_first(lane, next);
}

static bool launches_on_other_gpus(struct gpu *gpu) {
    for (struct gpu *other = gpus; other; other = other->next)
        if (other != gpu && other->watched) return true;
    return false;
}

/* If a process with one GPU is in a collective, its streams wait for other processes, which a deeper queue would not
 * hurry. */
static void deepen(struct lane *lane, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    struct kernel *kernel = lane->first ? lane->first->kernel : NULL;
    /* It may just be long. Then more of the same must not be taken for short. */
    if (kernel && !kernel->collective) kernel->cost = max(kernel->cost, less(now, lane->since));
    for (struct lane *any = gpu->lanes; any && !launches_on_other_gpus(gpu); any = any->next)
        if (any->first && may_wait_for_peers(any->first->kernel)) return;
    bool recurs = now < gpu->deep_until + DEEP_AT_FIRST;
    gpu->deep_for = min(max(recurs ? 2 * gpu->deep_for : 0, DEEP_AT_FIRST), DEEP_AT_MOST);
    gpu->deep_until = now + gpu->deep_for;
}

/* Waits until there may be room. True if the lane has stalled since `began`, and the launch should go. */
static bool wait_for_room(struct lane *lane, uint64_t began, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    uint64_t give_up = max(began, lane->since) + max(STALL, 4 * lane->first->cost);
    if (now >= give_up) {
        deepen(lane, now);
        return true;
    }
    if (lane->finished < MOST_QUEUED && lane->cost < QUICK && now < began + LONGEST_SPIN) {
        /* The queue is too short to last until the watcher next looks. */
        mark(lane);
        poll_lane(lane);
        announce(gpu, clock_now());
        UNLOCKED(lane->context, sched_yield());
        return false;
    }
    lane->crowded = true;
    lane->crowded_at = now;
    if (lane->cost < QUICK) wake_watcher(gpu);
    sleep_unlocked(gpu, &gpu->room, gpu->room, give_up - now);
    return false;
}

/* A rank pays its debt just before a collective, by leaving the GPU alone for as long as it owes. Resting until the
 * debt was gone would take several times that, its peers would spin meanwhile and owe more still, and each
 * collective would be slower than the last. This way all ranks owe the same after one step. False if it need not wait. */
static bool rest(struct lane *lane, struct slice *slice, uint64_t began, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    uint64_t owed = debt(slice, now), give_up = now < gpu->deep_until ? began : began + STALL;
    if (!owed) return false;
    bool draining = gpu->running && now < give_up;
    if (gpu->running && !draining && launches_on_other_gpus(gpu) && now >= gpu->deep_until) deepen(lane, now);
    uint64_t until = draining ? give_up : (gpu->running ? began : gpu->progress_at) + owed;
    if (now >= until) return false;
    gpu->resting++;
    publish(gpu, now);
    heartbeat(gpu, now);
    sleep_unlocked(gpu, &gpu->room, gpu->room, min(until - now, 10 * MS));
    gpu->resting--;
    return true;
}

static void await_admission(struct lane *lane, struct kernel *kernel, uint64_t *now) {
    struct gpu *gpu = lane->context->gpu;
    bool stalled = false, rested = !may_wait_for_peers(kernel);
    for (uint64_t began = *now; !exiting; *now = clock_now()) {
        bool room = stalled || has_room(lane, kernel, *now);
        if (room && !rested && rest(lane, gpu->charged, began, *now)) continue;
        rested |= room;
        if (gpu->resting && !may_wait_for_peers(kernel)) {
            /* Another thread's rest pays nothing unless this one rests too. */
            sleep_unlocked(gpu, &gpu->room, gpu->room, MS);
            continue;
        }
        struct slice *slice = room ? open_slice(gpu, *now) : NULL;
        if (slice) {
            gpu->charged = slice;
            return;
        }
        unsigned *waiters = room ? &gpu->gate_waiters : &gpu->room_waiters;
        ++*waiters;
        if (room)
            wait_for_gate(gpu);
        else
            stalled = wait_for_room(lane, began, *now);
        --*waiters;
    }
}

static bool launches_block(void) {
    const char *value = getenv("CUDA_LAUNCH_BLOCKING");
    return value && atoi(value);
}

static CUresult synchronise(CUstream stream) {
    RELAXED;
    return DRIVER(cuStreamSynchronize, stream);
}

/* What is launched behind a copy or a wait is not running until that has ended, so an event goes between. True if the
 * driver was called. */
static bool step_over_waits(struct lane *lane) {
    struct context *context = lane->context;
    uint64_t waits = lane->stream == CU_STREAM_LEGACY ? context->waits : context->legacy_waits;
    if (!lane->held && lane->waits_seen == waits) return false;
    lane->held = false;
    lane->waits_seen = waits;
    if (!lane->first && is_drained(lane)) return true;
    if (launches_block()) {
        /* The launch would wait anyway, and nobody could poll the event meanwhile. */
        UNLOCKED(context, synchronise(lane->stream));
        return true;
    }
    mark(lane);
    uint64_t now = clock_now();
    if (append(lane, (struct work){.launched_at = now, .accepted_at = now, .is_short = true})) mark(lane);
    announce(context->gpu, clock_now());
    if (context->gpu->parked) wake_watcher(context->gpu);
    return true;
}

/* An error counts too: it means the legacy stream while another captures, and the driver will refuse the call. */
bool is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return DRIVER(cuStreamIsCapturing, stream, &status) != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

/* A kernel's first launch may load its code and grow the stack. */
static CUresult prepare(struct launch *launch, struct context *context, struct job job, bool capturing) {
    unsigned epoch = module_epoch;
    if (!job.is_kernel || launch->kernel->loaded == epoch) return CUDA_SUCCESS;
    CUfunction function = (CUfunction)job.handle;
    CUresult result = UNLOCKED(context, load_kernel(context, function, capturing, &launch->first));
    bool collective = UNLOCKED(context, is_collective(function));
    if (result != CUDA_SUCCESS) return result;
    launch->kernel = kernel_of(context, job);
    launch->kernel->collective = collective;
    if (!capturing) launch->kernel->loaded = epoch;
    launch->loading = context->gpu;
    return CUDA_SUCCESS;
}

static bool stands_alone(const struct kernel *kernel) {
    return may_wait_for_peers(kernel) || (!is_short(kernel) && kernel->count < TIMED_ALONE);
}

static bool needs_event_before(struct lane *lane, const struct kernel *next, uint64_t now) {
    if (!lane->unmarked) return false;
    if (stands_alone(next) || lane->unmarked_cost >= min(depth(lane->context->gpu, now) / 2, MARK_AFTER_WORK)) return true;
    if (lane->last->is_short && now >= lane->marked_at + (is_short(next) ? MARK_AFTER_TIME : SHORT)) return true;
    return lane->unmarked >= MARK_AFTER_COUNT || (lane->unmarked >= FIRST_QUEUED / 2 && 2 * lane->unmarked >= window(lane, now));
}

/* Returns once the launch may go. A launch into a capture runs nothing, and is neither held nor charged. */
CUresult before_launch(struct launch *launch, CUstream stream, struct job job) {
    struct context *context;
    *launch = (struct launch){0};
    TRY(context_of(stream, &context));
    struct gpu *gpu = context->gpu;
    if (!gpu) return CUDA_SUCCESS;
    bool capturing = is_capturing(stream);

    LOCKED(&gpu->flight_lock);
    if (!start_watching(gpu) || !(launch->kernel = kernel_of(context, job))) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (capturing) return prepare(launch, context, job, true);
    struct lane *lane = open_lane(context, stream);
    CUresult prepared = lane ? prepare(launch, context, job, false) : CUDA_ERROR_OUT_OF_MEMORY;
    if (prepared != CUDA_SUCCESS) {
        if (lane) lane->users--;
        return prepared;
    }
    launch->lane = lane;

    uint64_t now = clock_now();
    if (needs_event_before(lane, launch->kernel, now)) {
        mark(lane);
        now = clock_now();
    }
    if (step_over_waits(lane)) now = clock_now();
    await_admission(lane, launch->kernel, &now);

    /* We are busy from here, since a launch may return only when its kernel has ended. */
    lane->calling++;
    launch->at = now;
    if (!gpu->running || gpu->charged->state != BUSY) announce(gpu, now);
    if (may_wait_for_peers(launch->kernel)) gpu->charged->page->collectives++;
    launch->sample = begin_sample(lane, launch->kernel);
    return CUDA_SUCCESS;
}

static struct work work_of(struct gpu *gpu, struct launch *launch, uint64_t now) {
    struct kernel *kernel = launch->kernel;
    struct work work = {.kernel = kernel, .launched_at = launch->at, .accepted_at = now, .is_short = is_short(kernel)};
    /* A kernel that we have never timed fills the queue by itself, and one timed n times takes an n-th of it at
     * least: its first runs may have been a warm-up, with nothing to do. */
    uint64_t whole = max(min(gpu->charged->page->depth, 50 * MS), US);
    work.cost = work.is_short ? kernel->own : kernel->cost ?: whole;
    work.weight = max(work.cost, whole / max(kernel->count, 1));
    return work;
}

static void follow(struct launch *launch, uint64_t now) {
    struct lane *lane = launch->lane;
    if (!append(lane, work_of(lane->context->gpu, launch, now))) return;
    uint64_t serial = lane->last->serial;
    if (now > launch->at + SLOW_CALL && lane->count == 1 && is_drained(lane)) {
        note_blocking(lane, serial, now);
        retire(lane, serial, now);
    } else if (stands_alone(launch->kernel) || lane->stream == CU_STREAM_PER_THREAD) {
        /* No other thread can ask about a per-thread stream. */
        mark(lane);
    }
}

CUresult after_launch(struct launch *launch, CUresult result) {
    struct lane *lane = launch->lane;
    if (!lane) return result;
    struct context *context = lane->context;
    struct gpu *gpu = context->gpu;
    if (launch->sample) end_sample(launch->sample, lane, result == CUDA_SUCCESS);
    {
        LOCKED(&gpu->flight_lock);
        uint64_t now = clock_now();
        if (result == CUDA_SUCCESS) follow(launch, now);
        lane->calling--;
        lane->users--;
        if (!is_running(lane) || launch->kernel->collective) announce(gpu, now);
        if (gpu->parked && (lane->first || launch->sample)) wake_watcher(gpu);
    }
    if (launch->loading) after_first_launch(context, launch->first);
    return result;
}
