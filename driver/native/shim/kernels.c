/* What is known of each kernel: how long it takes, and whether it waits for peers. */
#include <stdlib.h>
#include <string.h>

#include "flight.h"

#define SET_BITS 12
#define WAYS 4
#define IRREGULAR_FOR (60 * SECOND)

/* One kernel may run a thousand times longer on a larger grid, so each order of size is learned apart. The table
 * has a fixed size, and forgets the kernel that has gone longest without a launch. NULL without memory. */
struct kernel *kernel_of(struct context *context, struct job job) {
    struct gpu *gpu = context->gpu;
    if (!gpu->kernels && !(gpu->kernels = calloc(WAYS << SET_BITS, sizeof *gpu->kernels))) return NULL;
    unsigned size = 64 - __builtin_clzll(job.size | 1);
    uint64_t hash = ((uintptr_t)job.handle + (uintptr_t)context * 31 + size) * 0x9e3779b97f4a7c15ull;
    struct kernel *set = &gpu->kernels[(hash >> (64 - SET_BITS)) * WAYS], *found = NULL, *oldest = set;
    for (struct kernel *kernel = set; kernel < set + WAYS && !found; kernel++) {
        if (kernel->handle == job.handle && kernel->context == context && kernel->size == size) found = kernel;
        if (kernel->used_at < oldest->used_at) oldest = kernel;
    }
    if (!found) *(found = oldest) = (struct kernel){.handle = job.handle, .context = context, .size = size};
    found->used_at = gpu->launches + 1;
    return found;
}

/* NCCL's kernels spin until their peers arrive. Only the name gives one away, and drivers before CUDA 12.3 do not
 * say it. A launch takes either kind of handle. */
bool is_collective(CUfunction kernel) {
    const char *name = NULL;
    if (DRIVER(cuFuncGetName, &name, kernel) != CUDA_SUCCESS &&
        DRIVER(cuKernelGetName, &name, (CUkernel)kernel) != CUDA_SUCCESS)
        return false;
    return name && strstr(name, "nccl");
}

/* Quick to rise and slow to fall, since a queue that is too long hurts others and a short one only us. One late
 * peer says little of the next collective. */
void learn_cost(struct kernel *kernel, uint64_t took, uint64_t now) {
    uint64_t before = kernel->cost;
    if (now > kernel->irregular + IRREGULAR_FOR) kernel->irregular = 0;
    kernel->least = kernel->least ? min(kernel->least, max(took, US)) : max(took, US);
    if (kernel->collective) took = min(took, 2 * min(before ?: NEVER, kernel->least) + MS);
    kernel->count++;
    kernel->cost = max(!before ? took : took > before ? (before + took) / 2 : before - (before - took) / 8, US);
}

/* A sample as long as a neighbour's turn may hold one, and is left out. Two in a row mean that the kernel is long. */
void learn_own_time(struct kernel *kernel, uint64_t took, bool beside_others) {
    bool doubted = beside_others && took >= MS;
    if (doubted && kernel->doubted) kernel->samples = 0;
    kernel->doubted = doubted;
    if (doubted) return;
    uint64_t memory = min(kernel->samples++, 7);
    kernel->own = max((kernel->own * memory + took) / (memory + 1), US);
    if (!kernel->least || kernel->own < kernel->least) kernel->least = kernel->own;
}

/* It has overrun, or one beside it has. It is followed launch by launch, and timed again. */
void doubt_cost(struct kernel *kernel) {
    if (kernel->collective) return;
    if (is_short(kernel)) kernel->samples = kernel->attempts = 0;
    kernel->count = 0;
}
