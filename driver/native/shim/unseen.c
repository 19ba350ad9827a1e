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

struct context *sliced_context(void) {
    struct context *context;
    return gpus && context_of(NULL, &context) == CUDA_SUCCESS && context->gpu ? context : NULL;
}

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
    if (card != gpu->card_then && measure(gpu, false)) gpu->card_then = card;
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

/* False if the slice cannot hold what this load, or an earlier one, has taken. */
bool after_load(struct load load) {
    if (!load.context) return true;
    struct gpu *gpu = load.context->gpu;
    if (card_free(load.context) != load.card_free) measure(gpu, true);
    if (pay_overdraft(gpu)) return true;
    trim_pools(gpu);
    trim_graph_memory(gpu);
    return pay_overdraft(gpu);
}

void finish_load(struct load load, bool undone) {
    if (!load.context) return;
    if (undone) measure(load.context->gpu, false);
    show_loading(load.context->gpu, -1);
}

void after_unload(struct load load) {
    if (load.context && card_free(load.context) != load.card_free) measure(load.context->gpu, false);
}

/* Whether to repeat a call that the driver has refused for want of memory. It is always repeated once, since a
 * neighbour may have given back what it took before we looked. */
bool may_have_room_soon(struct gpu *gpu, uint64_t *refused_at, uint64_t *blamed_at) {
    if (!gpu) return false;
    uint64_t now = clock_now();
    bool first = !*refused_at;
    if (first) *refused_at = now;
    if (count_lights(gpu, MAY_EXCEED)) row(gpu->slices)->refused_at = *blamed_at = now;
    if (!*blamed_at) return first;
    if (now > *blamed_at + FREED_WITHIN || now > *refused_at + NEIGHBOUR_PATIENCE) return false;
    usleep(RETRY_EVERY_US);
    return true;
}

/* Called now and then, whatever the program does, and calls nothing of the driver's. */
void tend_unseen(struct gpu *gpu) {
    struct slice *slice = gpu->slices;
    uint64_t measured = slice->page->measured;
    if (gpu->unseen && measured && measured != gpu->tended && measured + gpu->managed < gpu->used) measure(gpu, false);
    gpu->tended = measured;

    bool paid = pay_overdraft(gpu);
    show_loading(gpu, 0);
    uint64_t now = clock_now();
    if (paid || gpu->loads || now < gpu->overdrawn_at + GRACE || row(slice)->refused_at + FREED_WITHIN < now) return;
    if (!measure(gpu, false) || pay_overdraft(gpu)) return;
    dprintf(STDERR_FILENO, "gpuslice: this process is ended: CUDA loaded %llu MiB for it that its slice of %llu MiB "
                           "has no room for, and another slice needs that memory; claim more memory\n",
            gpu->overdraft / MIB, slice_total(gpu) / MIB);
    _exit(KILLED);
}
