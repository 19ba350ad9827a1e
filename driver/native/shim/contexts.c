/* Contexts: which GPU each is on, what it costs by merely existing, and what goes when it goes. */
#include <stdlib.h>

#include "shim.h"

/* Charged when NVML cannot say what a context cost, and the agent has never seen one in this slice. */
#define USUAL_COST (512 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct context *contexts;
static struct context no_context;

/* Each thread remembers its last answer until any context goes. */
static _Atomic unsigned epoch = 1;
static __thread struct {
    unsigned epoch;
    struct context *context;
} last;

void contexts_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    contexts = NULL;
    epoch++;
}

static struct context *find(CUcontext handle) {
    struct context *context = contexts;
    while (context && context->handle != handle) context = context->next;
    return context;
}

static struct context *find_or_add(CUcontext handle, CUdevice device, struct gpu *gpu) {
    LOCKED(&lock);
    struct context *context = find(handle);
    if (!context && (context = malloc(sizeof *context))) {
        *context = (struct context){.next = contexts, .handle = handle, .device = device, .gpu = gpu};
        contexts = context;
    }
    return context;
}

struct context *known_context(CUcontext handle) {
    LOCKED(&lock);
    return find(handle);
}

static struct context *primary_of(CUdevice device) {
    LOCKED(&lock);
    struct context *context = contexts;
    while (context && !(context->primary && context->device == device)) context = context->next;
    return context;
}

/* One that we did not see made, as when the driver revives a primary context. The agent's audit bills it. */
static CUresult adopt(CUcontext handle, struct context **context) {
    CUdevice device;
    struct gpu *gpu;
    TRY(DRIVER(cuCtxPushCurrent_v2, handle));
    CUresult result = DRIVER(cuCtxGetDevice, &device);
    DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL});
    TRY(result);
    TRY(gpu_of_device(device, &gpu));
    return (*context = find_or_add(handle, device, gpu)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult context_of(CUstream stream, struct context **context) {
    CUcontext handle = NULL;
    if (stream <= CU_STREAM_PER_THREAD || DRIVER(cuStreamGetCtx, stream, &handle) != CUDA_SUCCESS)
        DRIVER(cuCtxGetCurrent, &handle);
    *context = &no_context;
    if (!handle) return CUDA_SUCCESS;
    unsigned now = epoch;
    if (last.epoch != now || last.context->handle != handle) {
        struct context *found = known_context(handle);
        if (!found) TRY(adopt(handle, &found));
        last.context = found;
        last.epoch = now;
    }
    *context = last.context;
    return CUDA_SUCCESS;
}

/* The stream's context, or for NULL the current one. NULL unless we have a slice of its GPU. */
struct context *sliced_context(CUstream stream) {
    struct context *context;
    return gpus && context_of(stream, &context) == CUDA_SUCCESS && context->gpu ? context : NULL;
}

/* The record itself is kept: another thread may still be on its way out of a call that used it. */
static void forget(struct context *context) {
    {
        LOCKED(&lock);
        struct context **place = &contexts;
        while (*place && *place != context) place = &(*place)->next;
        if (!*place) return;
        *place = context->next;
        epoch++;
    }
    if (context->gpu) abandon_work(context);
    forget_owned_by(context);
    if (!context->gpu) return;
    note_collectives(context, false);
    refund(context->gpu, context->cost);
    recount_pools(context->gpu);
    /* Its modules and stack went with it. With nothing left, NVML would not name this process at all. */
    if (context->gpu->unseen && !measure(context->gpu)) drop_unseen(context->gpu, NEVER);
}

/* A context's cost is known only once it exists. So we book what the last one cost, make it, and ask. */
struct birth {
    CUdevice device;
    struct gpu *gpu;
    uint64_t booked;
};

static CUresult before_birth(struct birth *birth, CUdevice device) {
    *birth = (struct birth){.device = device};
    TRY(gpu_of_device(device, &birth->gpu));
    if (!birth->gpu) return may_use_whole(device);
    birth->booked = birth->gpu->slices->page->context_cost;
    return reserve(birth->gpu, birth->booked);
}

/* False if the slice cannot afford the new context, which the caller must then destroy. */
static bool after_birth(struct birth *birth, CUcontext handle, bool primary) {
    struct context *context = find_or_add(handle, birth->device, birth->gpu);
    if (!context) return false;
    context->primary = primary;
    context->cost += birth->booked;
    uint64_t cost = birth->gpu ? context_cost(birth->gpu, birth->booked, birth->booked ?: USUAL_COST) : 0;
    if (reserve(birth->gpu, less(cost, birth->booked)) != CUDA_SUCCESS) {
        forget(context);
        return false;
    }
    refund(birth->gpu, less(birth->booked, cost));
    context->cost += cost - birth->booked;
    return true;
}

#define CREATE(device, create, handle, primary, destroy)                                                      \
    struct birth birth;                                                                                       \
    TRY(before_birth(&birth, device));                                                                        \
    CUresult result = PATIENTLY(birth.gpu, birth.booked, create);                                             \
    if (result != CUDA_SUCCESS) {                                                                             \
        refund(birth.gpu, birth.booked);                                                                      \
        return result;                                                                                        \
    }                                                                                                         \
    if (after_birth(&birth, handle, primary)) return CUDA_SUCCESS;                                            \
    destroy;                                                                                                  \
    return CUDA_ERROR_OUT_OF_MEMORY

CUresult cuCtxCreate(CUcontext *made, unsigned flags, CUdevice device) {
    CREATE(device, DRIVER(cuCtxCreate, made, flags, device), *made, false, DRIVER(cuCtxDestroy_v2, *made));
}

CUresult cuCtxCreate_v2(CUcontext *made, unsigned flags, CUdevice device) {
    CREATE(device, DRIVER(cuCtxCreate_v2, made, flags, device), *made, false, DRIVER(cuCtxDestroy_v2, *made));
}

CUresult cuCtxCreate_v3(CUcontext *made, CUexecAffinityParam *affinity, int count, unsigned flags, CUdevice device) {
    CREATE(device, DRIVER(cuCtxCreate_v3, made, affinity, count, flags, device), *made, false,
           DRIVER(cuCtxDestroy_v2, *made));
}

CUresult cuCtxCreate_v4(CUcontext *made, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    CREATE(device, DRIVER(cuCtxCreate_v4, made, parameters, flags, device), *made, false,
           DRIVER(cuCtxDestroy_v2, *made));
}

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active = 0;
    DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    return active;
}

static CUresult retain_first(CUcontext *made, CUdevice device) {
    CREATE(device, DRIVER(cuDevicePrimaryCtxRetain, made, device), *made, true,
           DRIVER(cuDevicePrimaryCtxRelease, device));
}

static CUresult retain(CUcontext *made, CUdevice device, struct gpu *gpu) {
    if (!primary_is_active(device)) return retain_first(made, device);
    TRY(DRIVER(cuDevicePrimaryCtxRetain, made, device));
    struct context *context = find_or_add(*made, device, gpu);
    if (context) context->primary = true;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice device) {
    struct gpu *gpu;
    TRY(gpu_of_device(device, &gpu));
    if (!gpu) return retain(made, device, NULL);
    /* One at a time, or threads that start together would each pay for the same context. */
    LOCKED(&gpu->primary_lock);
    return retain(made, device, gpu);
}

static CUcontext as_context(CUgreenCtx green) {
    CUcontext handle = NULL;
    DRIVER(cuCtxFromGreenCtx, &handle, green);
    return handle;
}

/* A green context lives in its device's primary one, and holds it open. That is the one that costs. */
CUresult cuGreenCtxCreate(CUgreenCtx *made, CUdevResourceDesc resources, CUdevice device, unsigned flags) {
    TRY(cuDevicePrimaryCtxRetain(&(CUcontext){NULL}, device));
    CUresult result = DRIVER(cuGreenCtxCreate, made, resources, device, flags);
    struct context *parent = result == CUDA_SUCCESS ? primary_of(device) : NULL;
    struct context *green = parent ? find_or_add(as_context(*made), device, parent->gpu) : NULL;
    if (green && green != parent) green->parent = parent;
    cuDevicePrimaryCtxRelease(device);
    return result;
}

/* While the driver may be tearing a context down, the watcher must not ask about its events. */
#define DESTROY(found, destroy, gone)                                                                         \
    ({                                                                                                        \
        struct context *context = found;                                                                      \
        set_closing(context, true);                                                                           \
        CUresult result = destroy;                                                                            \
        if (context && result == CUDA_SUCCESS && (gone))                                                      \
            forget(context);                                                                                  \
        else                                                                                                  \
            set_closing(context, false);                                                                      \
        result;                                                                                               \
    })

CUresult cuCtxDestroy(CUcontext handle) { return DESTROY(known_context(handle), DRIVER(cuCtxDestroy, handle), true); }

CUresult cuCtxDestroy_v2(CUcontext handle) { return DESTROY(known_context(handle), DRIVER(cuCtxDestroy_v2, handle), true); }

static bool is_current(CUcontext handle) {
    CUcontext current = NULL;
    return DRIVER(cuCtxGetCurrent, &current) == CUDA_SUCCESS && current == handle;
}

CUresult cuCtxDetach(CUcontext handle) {
    return DESTROY(known_context(handle), DRIVER(cuCtxDetach, handle), !is_current(handle));
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    struct context *own = known_context(as_context(green));
    if (!own) return DRIVER(cuGreenCtxDestroy, green);
    CUdevice device = own->device;
    return DESTROY(primary_of(device), DESTROY(own->primary ? NULL : own, DRIVER(cuGreenCtxDestroy, green), true),
                   !primary_is_active(device));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return DESTROY(primary_of(device), DRIVER(cuDevicePrimaryCtxRelease, device), !primary_is_active(device));
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return DESTROY(primary_of(device), DRIVER(cuDevicePrimaryCtxRelease_v2, device), !primary_is_active(device));
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    return DESTROY(primary_of(device), DRIVER(cuDevicePrimaryCtxReset, device), true);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return DESTROY(primary_of(device), DRIVER(cuDevicePrimaryCtxReset_v2, device), true);
}
