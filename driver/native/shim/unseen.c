/* Memory that the driver takes by itself, with no call that names a size: modules, stacks and executable graphs.
 *
 * Only NVML knows how much it was, and asking takes milliseconds. So we ask only when the card's free memory has
 * moved. What the slice cannot hold is given back, and the call fails. For that moment the card may be short, so a
 * light tells the neighbours to try again. What a library loads lazily cannot be given back: if the process then
 * neither ends nor frees anything, it is ended when a neighbour needs the memory. */
#include <stdio.h>

#include "shim.h"

#define RETRY_EVERY_US 10000
#define NEIGHBOUR_PATIENCE (10 * SECOND)
#define FREED_WITHIN (500 * MS) /* Of a process's end. */
#define GRACE (1 * SECOND)      /* In which a program that was refused may free something, or report and exit. */
#define KILLED 137
#define TOLERANCE (128 * MIB) /* With an overdraft below this, code that is loaded already may still be used. */

uint64_t card_free(struct context *context) {
    size_t unused = 0, total;
    if (DRIVER(cuCtxPushCurrent_v2, context->handle) != CUDA_SUCCESS) return 0;
    RELAXED;
    DRIVER(cuMemGetInfo_v2, &unused, &total);
    DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL});
    return unused;
}

/* Measures, unless our own allocations explain all that has happened to the card since the last time. */
void catch_up(struct gpu *gpu, uint64_t unused) {
    uint64_t card = unused + gpu->used - gpu->unseen;
    if (card == gpu->card_then) return;
    measure(gpu);
    gpu->card_then = card;
}

void show_loading(struct gpu *gpu, int change) {
    if (!gpu) return;
    LOCKED(&gpu->memory_lock);
    gpu->loads += change;
    if (gpu->loads || gpu->overdraft)
        *own_light(gpu->slices) |= MAY_EXCEED;
    else
        *own_light(gpu->slices) &= ~MAY_EXCEED;
}

struct load before_load(struct context *context) {
    if (!context) return (struct load){0};
    show_loading(context->gpu, +1);
    return (struct load){context, card_free(context)};
}

/* False if the slice cannot hold what this load has taken, or is far beyond its size from before. The driver also
 * loads in calls that we do not hook, such as those that ask about a kernel, so we look further back than this one. */
bool after_load(struct load load) {
    if (!load.context) return true;
    struct gpu *gpu = load.context->gpu;
    uint64_t unused = card_free(load.context);
    if (unused != load.card_free) gpu->card_then = 0;
    catch_up(gpu, unused);
    if (pay_overdraft(gpu)) return true;
    trim_pools(gpu);
    trim_graph_memory(gpu);
    return pay_overdraft(gpu) || (unused == load.card_free && gpu->overdraft < TOLERANCE);
}

void finish_load(struct load load, bool undone) {
    if (!load.context) return;
    if (undone) measure(load.context->gpu);
    show_loading(load.context->gpu, -1);
}

void after_unload(struct load load) {
    uint64_t unused = load.context ? card_free(load.context) : 0;
    if (!load.context || unused == load.card_free) return;
    note_unloaded(load.context->gpu, less(unused, load.card_free));
    measure(load.context->gpu);
}

/* How much of our slice, `size` included, the card does not have free. With no context to ask, a byte. */
static uint64_t shortfall(struct gpu *gpu, uint64_t size) {
    struct context *context = sliced_context(NULL);
    return context && context->gpu == gpu ? less(slice_free(gpu) + size, card_free(context)) : 1;
}

/* Whether to repeat a call for `size` booked bytes that the driver has refused. It is always repeated once, since a
 * neighbour may have given back what it took before we looked. */
bool may_have_room_soon(struct gpu *gpu, uint64_t size, uint64_t *refused_at, uint64_t *blamed_at) {
    if (!gpu) return false;
    uint64_t now = clock_now();
    bool first = !*refused_at;
    if (first) *refused_at = now;
    if (count_lights(gpu, MAY_EXCEED)) {
        uint64_t lacking = shortfall(gpu, size);
        if (lacking || !*blamed_at) *blamed_at = now;
        row(gpu->slices)->short_by = lacking;
        row(gpu->slices)->refused_at = now;
    }
    if (!*blamed_at) return first;
    if (now > *blamed_at + FREED_WITHIN || now > *refused_at + NEIGHBOUR_PATIENCE) return false;
    usleep(RETRY_EVERY_US);
    return true;
}

/* Whether a neighbour lacks memory now, and no more than overdrafts like ours could explain. */
static bool is_needed(struct gpu *gpu, uint64_t now) {
    struct lights *lights = row(gpu->slices);
    uint64_t lacking = lights->refused_at + FREED_WITHIN < now ? 0 : lights->short_by;
    return lacking && lacking <= 2 * gpu->overdraft * (1 + count_lights(gpu, MAY_EXCEED));
}

/* Called now and then, whatever the program does, and calls nothing of the driver's. */
void tend_unseen(struct gpu *gpu) {
    struct slice *slice = gpu->slices;
    uint64_t measured = slice->page->measured;
    /* The audit's figure may be older than our last change, so it is only a reason to look. */
    uint64_t excess = gpu->unseen && measured ? less(gpu->used, measured + gpu->managed) : 0;
    if (excess && excess != gpu->tended) measure(gpu);
    gpu->tended = excess;

    bool paid = pay_overdraft(gpu);
    show_loading(gpu, 0);
    uint64_t now = clock_now();
    if (paid || gpu->loads || now < gpu->overdrawn_at + GRACE || !is_needed(gpu, now)) return;
    if (!measure(gpu) || pay_overdraft(gpu)) return;
    dprintf(STDERR_FILENO, "gpuslice: this process is ended: the driver took %llu MiB for it that its slice of %llu MiB "
                           "has no room for, and another slice needs that memory; claim more memory\n",
            gpu->overdraft / MIB, slice_total(gpu) / MIB);
    _exit(KILLED);
}
