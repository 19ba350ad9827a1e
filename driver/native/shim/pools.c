/* Stream-ordered memory. A pool keeps what is freed into it, so the slice pays for what the pool has reserved,
 * and an allocation that the pool can serve from that costs no word with the agent. */
#include <stdlib.h>

#include "shim.h"

#define POOL_STEP (32 * MIB) /* What the driver grows a pool by. */

struct pool {
    struct pool *next;
    CUmemoryPool handle;
    CUdevice device;
    struct gpu *gpu;
    uint64_t charge;
    bool overdrawn; /* It holds memory that the slice refused, and is trimmed until that is gone. */
};

pthread_mutex_t pools_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct pool *pools;
static _Atomic bool pools_in_use;

void pools_after_fork(void) {
    pools_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pools = NULL;
}

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && pool->handle != handle) pool = pool->next;
    return pool;
}

static struct pool *find_or_add(CUmemoryPool handle, CUdevice device, struct gpu *gpu) {
    LOCKED(&pools_lock);
    struct pool *pool = find(handle);
    if (!pool && (pool = malloc(sizeof *pool))) {
        *pool = (struct pool){.next = pools, .handle = handle, .device = device, .gpu = gpu};
        pools = pool;
    }
    return pool;
}

static uint64_t attribute(struct pool *pool, CUmemPool_attribute which, uint64_t otherwise) {
    cuuint64_t value;
    return DRIVER(cuMemPoolGetAttribute, pool->handle, which, &value) == CUDA_SUCCESS ? value : otherwise;
}

static uint64_t reserved(struct pool *pool) { return attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->charge); }

static void recount(struct pool *pool, bool trim) {
    if (!pool->charge) return;
    if (trim || pool->overdrawn) DRIVER(cuMemPoolTrimTo, pool->handle, 0);
    uint64_t released = less(pool->charge, reserved(pool));
    if (released) pool->overdrawn = false;
    pool->charge -= released;
    refund(pool->gpu, released);
}

/* Pools shrink without a call of their own, whenever the program synchronises. */
void recount_pools(void) {
    if (!pools_in_use) return;
    LOCKED(&pools_lock);
    RELAXED;
    for (struct pool *pool = pools; pool; pool = pool->next) recount(pool, false);
}

void trim_pools(struct gpu *gpu) {
    LOCKED(&pools_lock);
    for (struct pool *pool = pools; pool; pool = pool->next)
        if (pool->gpu == gpu) recount(pool, true);
}

/* As `charge`; but, like a full GPU, a full slice first takes back what pools and graphs keep unused. */
CUresult reserve(struct gpu *gpu, uint64_t bytes) {
    if (!gpu || !bytes || charge(gpu, bytes)) return CUDA_SUCCESS;
    LOCKED(&pools_lock);
    RELAXED;
    uint64_t before = gpu->used;
    trim_pools(gpu);
    trim_graph_memory(gpu);
    return gpu->used < before && charge(gpu, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static uint64_t growth_for(struct pool *pool, uint64_t size) {
    uint64_t unused = less(pool->charge, attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->charge));
    return round_up(less(size, unused), POOL_STEP);
}

static CUresult before_allocating(struct pool *pool, uint64_t size) {
    uint64_t growth = growth_for(pool, size);
    if (growth && !charge(pool->gpu, growth)) {
        recount(pool, true); /* As `reserve` is about to; but it changes how much we need. */
        TRY(reserve(pool->gpu, growth = growth_for(pool, size)));
    }
    pool->charge += growth;
    pools_in_use = true;
    return CUDA_SUCCESS;
}

/* The pool may have grown by more than we booked, if its unused memory was in pieces or still busy. */
static CUresult after_allocating(struct pool *pool, CUresult result, CUdeviceptr *made, uint64_t size, CUstream stream) {
    uint64_t more = less(reserved(pool), pool->charge);
    if (more && !charge(pool->gpu, more)) {
        if (result == CUDA_SUCCESS) DRIVER(cuMemFreeAsync, *made, stream);
        overcharge(pool->gpu, more);
        pool->overdrawn = true;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    pool->charge += more;
    recount(pool, false);
    if (result == CUDA_SUCCESS && size)
        remember((struct block){.space = POINTER, .key = *made, .gpu = pool->gpu, .owner = pool, .size = size});
    return result;
}

/* The pool named, or else the current one of the stream's device. One we have not met is on that device. */
static CUresult pool_for(CUmemoryPool handle, CUstream stream, struct pool **pool) {
    struct context *context;
    TRY(context_of(stream, &context));
    *pool = NULL;
    if (!handle && (!context->gpu || DRIVER(cuDeviceGetMemPool, &handle, context->device) != CUDA_SUCCESS))
        return CUDA_SUCCESS;
    return (*pool = find_or_add(handle, context->device, context->gpu)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Under capture the call only adds a node, and the memory is the graph's. */
#define ALLOCATE(handle, stream, allocate)                                                                    \
    struct pool *pool;                                                                                        \
    TRY(pool_for(handle, stream, &pool));                                                                     \
    if (!pool || !pool->gpu) return allocate;                                                                 \
    if (is_capturing(stream)) {                                                                               \
        TRY(admit_graph_allocation(pool->gpu, pool->device, size));                                           \
        return allocate;                                                                                      \
    }                                                                                                         \
    LOCKED(&pools_lock);                                                                                      \
    TRY(before_allocating(pool, size));                                                                       \
    return after_allocating(pool, allocate, made, size, stream)

CUresult cuMemAllocAsync(CUdeviceptr *made, size_t size, CUstream stream) {
    ALLOCATE(NULL, legacy(stream), DRIVER(cuMemAllocAsync, made, size, stream));
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *made, size_t size, CUstream stream) {
    ALLOCATE(NULL, per_thread(stream), DRIVER(cuMemAllocAsync_ptsz, made, size, stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *made, size_t size, CUmemoryPool from, CUstream stream) {
    ALLOCATE(from, legacy(stream), DRIVER(cuMemAllocFromPoolAsync, made, size, from, stream));
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *made, size_t size, CUmemoryPool from, CUstream stream) {
    ALLOCATE(from, per_thread(stream), DRIVER(cuMemAllocFromPoolAsync_ptsz, made, size, from, stream));
}

/* A managed pool that names no device is left to be charged where it is first used. */
static CUresult note(CUmemoryPool handle, CUmemLocation location, CUmemAllocationType type) {
    CUdevice device;
    struct gpu *gpu;
    TRY(gpu_at(location, &device, &gpu));
    if (gpu || type != CU_MEM_ALLOCATION_TYPE_MANAGED) find_or_add(handle, device, gpu);
    return CUDA_SUCCESS;
}

static CUresult note_on_device(CUmemoryPool handle, CUdevice device) {
    return note(handle, (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, 0);
}

CUresult cuMemPoolCreate(CUmemoryPool *made, const CUmemPoolProps *properties) {
    TRY(DRIVER(cuMemPoolCreate, made, properties));
    return note(*made, properties->location, properties->allocType);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *found, CUdevice device) {
    TRY(DRIVER(cuDeviceGetMemPool, found, device));
    return note_on_device(*found, device);
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *found, CUdevice device) {
    TRY(DRIVER(cuDeviceGetDefaultMemPool, found, device));
    return note_on_device(*found, device);
}

CUresult cuMemGetMemPool(CUmemoryPool *found, CUmemLocation *location, CUmemAllocationType type) {
    TRY(DRIVER(cuMemGetMemPool, found, location, type));
    return note(*found, *location, type);
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *found, CUmemLocation *location, CUmemAllocationType type) {
    TRY(DRIVER(cuMemGetDefaultMemPool, found, location, type));
    return note(*found, *location, type);
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
    TRY(DRIVER(cuMemPoolTrimTo, handle, keep));
    recount_pools();
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    LOCKED(&pools_lock);
    TRY(DRIVER(cuMemPoolDestroy, handle));
    for (struct pool **place = &pools, *pool; (pool = *place); place = &pool->next) {
        if (pool->handle != handle) continue;
        refund(pool->gpu, less(pool->charge, orphan_blocks_of(pool)));
        *place = pool->next;
        free(pool);
        break;
    }
    return CUDA_SUCCESS;
}
