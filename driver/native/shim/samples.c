/* Times a few launches with timing events, since polling cannot see how short a short kernel is.
 *
 * Two events go before the kernel and one after. The time between the first two is what an event costs, and is
 * taken off the time between the last two. An idle GPU waits instead for the launch to be made, and then the time of
 * that call is taken off, if it is more. */
#include <stdlib.h>

#include "flight.h"

#define MOST_SAMPLES 16 /* Of a context, at one time. */
#define FIRST_ATTEMPTS 8
#define ONE_IN 64
#define ONE_LONG_IN 1024
/* If the thread or the first two events took longer than this, something else came between. */
#define UNDISTURBED (50 * US)
#define USUAL_LAUNCH (5 * US) /* One that takes longer may have waited for its kernel. */

struct sample {
    struct sample *next;
    struct context *context;
    struct kernel *kernel;
    const void *handle; /* The kernel's, whose entry may be given to another meanwhile. */
    CUevent events[3];
    uint64_t began, launch_began, launch_took;
    bool beside_others, idle;
    _Atomic enum { FREE, TAKING, TAKEN, SPOILED } state;
};

static bool is_wanted(struct gpu *gpu, struct kernel *kernel) {
    if (may_wait_for_peers(kernel) || kernel->least > 10 * TURN) return false;
    if ((kernel->samples < 2 || kernel->doubted) && kernel->attempts < FIRST_ATTEMPTS) return true;
    /* At random, or a loop's kernels would be sampled unevenly. */
    gpu->chance = gpu->chance * 6364136223846793005ull + 1442695040888963407ull;
    return (gpu->chance >> 40) % (kernel->least < 2 * SHORT ? ONE_IN : ONE_LONG_IN) == 0;
}

static struct sample *free_sample(struct context *context) {
    struct gpu *gpu = context->gpu;
    unsigned count = 0;
    struct sample *unowned = NULL;
    for (struct sample *sample = gpu->samples; sample; sample = sample->next) {
        if (sample->context == context && sample->state == FREE) return sample;
        if (!sample->context) unowned = sample;
        count += sample->context == context;
    }
    if (count >= MOST_SAMPLES) return NULL;
    if (!unowned && (unowned = calloc(1, sizeof *unowned))) {
        unowned->next = gpu->samples;
        gpu->samples = unowned;
    }
    if (unowned) *unowned = (struct sample){.next = unowned->next, .context = context};
    return unowned;
}

static bool record_first_two(struct sample *sample, CUstream stream) {
    for (int i = 0; i < 3; i++)
        if (!sample->events[i] && !(sample->events[i] = new_event(sample->context, 0))) return false;
    sample->began = clock_now();
    bool recorded = DRIVER(cuEventRecord, sample->events[0], stream) == CUDA_SUCCESS &&
                    DRIVER(cuEventRecord, sample->events[1], stream) == CUDA_SUCCESS;
    sample->launch_began = clock_now();
    return recorded;
}

/* NULL if this launch is not to be timed. */
struct sample *begin_sample(struct lane *lane, struct kernel *kernel) {
    struct context *context = lane->context;
    struct sample *sample = is_wanted(context->gpu, kernel) ? free_sample(context) : NULL;
    if (!sample) return NULL;
    kernel->attempts = kernel->samples >= 2 && !kernel->doubted ? 0 : kernel->attempts + 1;
    sample->state = TAKING;
    sample->kernel = kernel;
    sample->handle = kernel->handle;
    sample->beside_others = busy_neighbours(context->gpu);
    sample->idle = !sample->beside_others && (!lane->first || (!lane->long_count && lane->due < clock_now()));
    if (UNLOCKED(context, record_first_two(sample, lane->stream))) return sample;
    sample->state = FREE;
    return NULL;
}

void end_sample(struct sample *sample, struct lane *lane, bool launched) {
    sample->launch_took = clock_now() - sample->launch_began;
    bool taken = launched && DRIVER(cuEventRecord, sample->events[2], lane->stream) == CUDA_SUCCESS;
    sample->state = taken && clock_now() < sample->began + UNDISTURBED ? TAKEN : SPOILED;
}

/* The kernel's time in `took`, or 0 if the sample is of no use. False if it has not finished. */
static bool read_sample(struct sample *sample, uint64_t *took) {
    CUevent *events = sample->events;
    float event = 0, both = 0; /* Milliseconds. */
    CUresult result = DRIVER(cuEventElapsedTime, &both, events[1], events[2]);
    if (result == CUDA_ERROR_NOT_READY) return false;
    if (result == CUDA_SUCCESS && DRIVER(cuEventElapsedTime, &event, events[0], events[1]) == CUDA_SUCCESS &&
        event * MS < UNDISTURBED)
        *took = less(both * MS, max(event * MS, sample->idle ? min(sample->launch_took, USUAL_LAUNCH) : 0)) + 1;
    return true;
}

void collect_samples(struct gpu *gpu) {
    for (struct sample *sample = gpu->samples; sample; sample = sample->next) {
        struct context *context = sample->context;
        uint64_t took = 0;
        if (sample->state == SPOILED) sample->state = FREE;
        if (sample->state != TAKEN || context->closing || !UNLOCKED(context, read_sample(sample, &took))) continue;
        if (took && sample->kernel->handle == sample->handle)
            learn_own_time(sample->kernel, took, sample->beside_others || busy_neighbours(gpu));
        sample->state = FREE;
    }
}

/* The driver does not promise that an event's time outlasts a checkpoint. */
void spoil_samples(struct gpu *gpu) {
    for (struct sample *sample = gpu->samples; sample; sample = sample->next)
        if (sample->state == TAKEN) sample->state = FREE;
}

/* The context is gone, and its events with it. */
void drop_samples(struct context *context) {
    for (struct sample *sample = context->gpu->samples; sample; sample = sample->next)
        if (sample->context == context) *sample = (struct sample){.next = sample->next};
}
