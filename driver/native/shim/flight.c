/* What surrounds each launch: its kernel is loaded, it is admitted, and it is then followed until it ends. */
#include <stdlib.h>

#include "flight.h"

/* An event goes before the next launch once so much GPU time has none; among short kernels, also after so much of the
 * program's time, or so many launches. None ends a burst, where it would delay the program's own wait. */
#define MARK_AFTER_WORK (2 * MS)
#define MARK_AFTER_TIME (500 * US)
#define MARK_AFTER_COUNT 32
#define TIMED_ALONE 4 /* A kernel has an event on either side until it has been timed this often. */
#define SLOW_CALL (30 * US) /* The driver may have waited for the kernel. */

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
    if (collective) UNLOCKED(context, (note_collectives(context, true), 0));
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
    if (stands_alone(next) || lane->unmarked_cost >= MARK_AFTER_WORK || lane->unmarked >= MARK_AFTER_COUNT) return true;
    /* Peers tell a kernel that waits for them by its lack of progress, so they must see each one end. */
    if (!lane->last->is_short && lane->context->gpu->charged->page->rescue_rows) return true;
    if (lane->last->is_short && now >= lane->marked_at + (is_short(next) ? MARK_AFTER_TIME : SHORT)) return true;
    return is_half_unmarked(lane, now);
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
