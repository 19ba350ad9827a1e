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

/* Of the list alone. A pool's figures are under its GPU's pools_lock, as is its removal. */
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools;

void pools_after_fork(void) {
    list_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pools = NULL;
}

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && pool->handle != handle) pool = pool->next;
    return pool;
}

static struct pool *known_pool(CUmemoryPool handle) {
    LOCKED(&list_lock);
    return find(handle);
}

static struct pool *find_or_add(CUmemoryPool handle, CUdevice device, struct gpu *gpu) {
    LOCKED(&list_lock);
    struct pool *pool = find(handle);
    if (!pool && (pool = malloc(sizeof *pool))) {
        *pool = (struct pool){.next = pools, .handle = handle, .device = device, .gpu = gpu};
        pools = pool;
    }
    return pool;
}

static void set_listed(struct pool *pool, bool listed) {
    LOCKED(&list_lock);
    struct pool **place = &pools;
    while (!listed && *place != pool) place = &(*place)->next;
    if (listed) pool->next = pools;
    *place = listed ? pool : pool->next;
}

static struct pool *next_on(struct gpu *gpu, struct pool *after) {
    LOCKED(&list_lock);
    struct pool *pool = after ? after->next : pools;
    while (pool && pool->gpu != gpu) pool = pool->next;
    return pool;
}

static uint64_t attribute(struct pool *pool, CUmemPool_attribute which, uint64_t otherwise) {
    cuuint64_t value;
    RELAXED;
    return DRIVER(cuMemPoolGetAttribute, pool->handle, which, &value) == CUDA_SUCCESS ? value : otherwise;
}

static uint64_t reserved(struct pool *pool) { return attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->charge); }

static void recount(struct pool *pool, bool trim) {
    if (!pool->charge) return;
    RELAXED;
    if (trim || pool->overdrawn) DRIVER(cuMemPoolTrimTo, pool->handle, 0);
    uint64_t released = less(pool->charge, reserved(pool));
    if (released) pool->overdrawn = false;
    pool->charge -= released;
    refund(pool->gpu, released);
}

/* Pools shrink without a call of their own, whenever the program synchronises. If another thread has the lock, it may
 * be waiting for work that this one has yet to launch. The next count makes up for this one. */
void recount_pools(struct gpu *gpu) {
    if (!gpu || !gpu->has_pools || pthread_mutex_trylock(&gpu->pools_lock)) return;
    for (struct pool *pool = NULL; (pool = next_on(gpu, pool));) recount(pool, false);
    pthread_mutex_unlock(&gpu->pools_lock);
}

void trim_pools(struct gpu *gpu) {
    LOCKED(&gpu->pools_lock);
    for (struct pool *pool = NULL; (pool = next_on(gpu, pool));) recount(pool, true);
}

/* As `charge`; but, like a full GPU, a full slice first takes back what pools and graphs keep unused. */
CUresult reserve(struct gpu *gpu, uint64_t bytes) {
    if (!gpu || !bytes || charge(gpu, bytes)) return CUDA_SUCCESS;
    uint64_t before = gpu->used;
    trim_pools(gpu);
    trim_graph_memory(gpu);
    if (gpu->unseen) measure(gpu);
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
    pool->gpu->has_pools = true;
    return CUDA_SUCCESS;
}

/* The pool may have grown by more than we booked, if its unused memory was in pieces or still busy. */
static CUresult after_allocating(struct pool *pool, CUresult result, CUdeviceptr *made, uint64_t size, CUstream stream) {
    uint64_t more = less(reserved(pool), pool->charge);
    if (more && !charge(pool->gpu, more)) {
        RELAXED;
        if (result == CUDA_SUCCESS) DRIVER(cuMemFreeAsync, *made, stream);
        overcharge(pool->gpu, more);
        pool->overdrawn = true;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    pool->charge += more;
    recount(pool, false);
    if (result == CUDA_SUCCESS && size)
        remember((struct block){.space = POINTER, .key = *made, .gpu = pool->gpu, .owner = pool, .size = size,
                                .obstacles = obstacles_of((uint64_t)pool->handle)});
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

/* A full card would make the driver reuse blocks whose free is still queued, where a full slice lets the pool grow.
 * So we wait for those frees, unless that would break a capture. True if there were any. */
static bool await_frees(struct pool *pool) {
    if (captures || reserved(pool) <= attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, NEVER)) return false;
    if (cuCtxSynchronize() != CUDA_SUCCESS) return false;
    trim_pools(pool->gpu);
    return true;
}

#define TRY_ALLOCATING(stream, allocate)                                                                      \
    ({                                                                                                        \
        LOCKED(&pool->gpu->pools_lock);                                                                       \
        before_allocating(pool, size) ?: after_allocating(pool, PATIENTLY(pool->gpu, size, allocate), made, size, stream); \
    })

/* Under capture the call only adds a node, and the memory is the graph's. */
#define ALLOCATE(handle, stream, allocate)                                                                    \
    struct pool *pool;                                                                                        \
    TRY(pool_for(handle, stream, &pool));                                                                     \
    if (!pool || !pool->gpu) return allocate;                                                                 \
    if (is_capturing(stream)) {                                                                               \
        TRY(admit_graph_allocation(pool->gpu, pool->device, size));                                           \
        return allocate;                                                                                      \
    }                                                                                                         \
    CUresult result = TRY_ALLOCATING(stream, allocate);                                                       \
    return result == CUDA_ERROR_OUT_OF_MEMORY && await_frees(pool) ? TRY_ALLOCATING(stream, allocate) : result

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
    if (type == CU_MEM_ALLOCATION_TYPE_MANAGED) add_to_process((uint64_t)handle, HAS_MANAGED_MEMORY);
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
    struct pool *pool = known_pool(handle);
    if (pool) recount_pools(pool->gpu);
    return CUDA_SUCCESS;
}

/* It leaves the list first, since the driver may at once give its handle to another thread's new pool. */
static CUresult destroy(struct pool *pool) {
    set_listed(pool, false);
    CUresult result = DRIVER(cuMemPoolDestroy, pool->handle);
    if (result != CUDA_SUCCESS) {
        set_listed(pool, true);
        return result;
    }
    refund(pool->gpu, less(pool->charge, orphan_blocks_of(pool)));
    free(pool);
    return CUDA_SUCCESS;
}

static CUresult destroy_any(CUmemoryPool handle) {
    struct pool *pool = known_pool(handle);
    if (!pool) return DRIVER(cuMemPoolDestroy, handle);
    if (!pool->gpu) return destroy(pool);
    LOCKED(&pool->gpu->pools_lock);
    return destroy(pool);
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) { return RELEASE(handle, destroy_any(handle)); }
