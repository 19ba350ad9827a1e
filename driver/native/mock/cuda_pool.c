/* Stream-ordered and graph memory. Both take more from the GPU than is asked for, and keep it after a free: a pool
 * until a synchronisation finds it over its release threshold, graphs until they are trimmed.
 */
#include "driver.h"

#define CHUNK (32 * MIB)

enum { ALIGNMENT = 512 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_MOST, USED_NOW, USED_MOST, LOCATION_ID = 11, LOCATION_TYPE };
enum { GRAPH_USED_NOW, GRAPH_USED_MOST, GRAPH_RESERVED_NOW, GRAPH_RESERVED_MOST };

struct reserve {
    struct device *device; /* NULL on the host */
    uint64_t used, reserved, most_used, most_reserved;
};

struct pool {
    struct object object;
    struct reserve reserve;
    int ordinal;
    uint64_t threshold, most;
    bool destroyed; /* it lingers while allocations do */
};

static struct pool *default_pools[MOST_DEVICES], *current_pools[MOST_DEVICES];
static struct reserve graph_reserves[MOST_DEVICES];

static CUresult grow(struct reserve *reserve, uint64_t more) {
    REQUIRE(more < (uint64_t)1 << 60, OUT_OF_MEMORY);
    uint64_t needed = round_up(reserve->used + more, CHUNK);
    if (needed <= reserve->reserved) return SUCCESS;
    if (reserve->device && !device_take(reserve->device, needed - reserve->reserved)) {
        pools_trim(true);
        REQUIRE(device_take(reserve->device, needed - reserve->reserved), OUT_OF_MEMORY);
    }
    reserve->reserved = needed;
    reserve->most_reserved = MAX(reserve->most_reserved, needed);
    return SUCCESS;
}

static void use(struct reserve *reserve, int64_t change) {
    reserve->used += change;
    reserve->most_used = MAX(reserve->most_used, reserve->used);
}

static void trim(struct reserve *reserve, uint64_t keep) {
    uint64_t kept = MIN(reserve->reserved, round_up(MAX(keep, reserve->used), CHUNK));
    if (reserve->device) device_give(reserve->device, reserve->reserved - kept);
    reserve->reserved = kept;
}

void pools_trim(bool all) { EACH(struct pool, pool, POOL) trim(&pool->reserve, all ? 0 : pool->threshold); }

static void collect(struct pool *pool) {
    if (!pool->destroyed) return;
    trim(&pool->reserve, 0);
    if (!pool->reserve.used) object_destroy(pool);
}

void pool_release(struct allocation *allocation) {
    use(&allocation->pool->reserve, -round_up(allocation->size, ALIGNMENT));
    collect(allocation->pool);
}

static struct pool *pool_new(int ordinal) {
    struct pool *pool = object_new(POOL, sizeof *pool);
    pool->ordinal = ordinal;
    if (ordinal >= 0) device_at(ordinal, &pool->reserve.device);
    return pool;
}

static bool is_pool(const struct pool *pool) { return object_is(pool, POOL) && !pool->destroyed; }

/* A call about a pool needs the lock of the caller's context on the pool's GPU. */
#define LOCK_POOL(pool) \
    ENTER; \
    if (is_pool(pool)) lock_wait(context_on(pool->ordinal)); \
    REQUIRE(is_pool(pool), INVALID_VALUE)

static CUresult pool_of(int ordinal, bool current, struct pool **pool) {
    struct device *device;
    TRY(device_at(ordinal, &device));
    REQUIRE(pool, INVALID_VALUE);
    if (!default_pools[ordinal]) default_pools[ordinal] = pool_new(ordinal);
    *pool = (current ? current_pools[ordinal] : NULL) ?: default_pools[ordinal];
    return SUCCESS;
}

API(cuDeviceGetDefaultMemPool, , 11020, struct pool **pool, int ordinal) {
    ENTER;
    return pool_of(ordinal, false, pool);
}

API(cuDeviceGetMemPool, , 11020, struct pool **pool, int ordinal) {
    ENTER;
    return pool_of(ordinal, true, pool);
}

API(cuDeviceSetMemPool, , 11020, int ordinal, struct pool *pool) {
    ENTER;
    REQUIRE(is_pool(pool) && pool->ordinal == ordinal && ordinal >= 0, INVALID_VALUE);
    current_pools[ordinal] = pool;
    return SUCCESS;
}

API(cuMemGetDefaultMemPool, , 13000, struct pool **pool, struct location *location, int type) {
    return location && location->type == ON_DEVICE ? cuDeviceGetDefaultMemPool(pool, location->id) : NOT_SUPPORTED;
}

API(cuMemGetMemPool, , 13000, struct pool **pool, struct location *location, int type) {
    return location && location->type == ON_DEVICE ? cuDeviceGetMemPool(pool, location->id) : NOT_SUPPORTED;
}

API(cuMemSetMemPool, , 13000, struct location *location, int type, struct pool *pool) {
    return location && location->type == ON_DEVICE ? cuDeviceSetMemPool(location->id, pool) : NOT_SUPPORTED;
}

API(cuMemPoolCreate, , 11020, struct pool **pool, const struct pool_properties *properties) {
    ENTER;
    int ordinal;
    REQUIRE(pool && properties, INVALID_VALUE);
    TRY(location_ordinal(properties->location, &ordinal));
    *pool = pool_new(ordinal);
    (*pool)->most = properties->most;
    return SUCCESS;
}

API(cuMemPoolDestroy, , 11020, struct pool *pool) {
    LOCK_POOL(pool);
    REQUIRE(pool->ordinal < 0 || pool != default_pools[pool->ordinal], INVALID_VALUE);
    if (pool->ordinal >= 0 && current_pools[pool->ordinal] == pool) current_pools[pool->ordinal] = NULL;
    pool->destroyed = true;
    collect(pool);
    return SUCCESS;
}

API(cuMemPoolTrimTo, , 11020, struct pool *pool, size_t keep) {
    LOCK_POOL(pool);
    trim(&pool->reserve, keep);
    return SUCCESS;
}

API(cuMemPoolSetAttribute, , 11020, struct pool *pool, int attribute, void *value) {
    LOCK_POOL(pool);
    REQUIRE(value, INVALID_VALUE);
    switch (attribute) {
    case RELEASE_THRESHOLD: pool->threshold = *(uint64_t *)value; return SUCCESS;
    case RESERVED_MOST: pool->reserve.most_reserved = pool->reserve.reserved; return SUCCESS;
    case USED_MOST: pool->reserve.most_used = pool->reserve.used; return SUCCESS;
    default: return attribute > 0 && attribute < RELEASE_THRESHOLD ? SUCCESS : INVALID_VALUE; /* ways of reuse */
    }
}

API(cuMemPoolGetAttribute, , 11020, struct pool *pool, int attribute, void *value) {
    LOCK_POOL(pool);
    REQUIRE(value, INVALID_VALUE);
    switch (attribute) {
    case 1 ... RELEASE_THRESHOLD - 1: *(int *)value = 1; break;
    case RELEASE_THRESHOLD: *(uint64_t *)value = pool->threshold; break;
    case RESERVED_NOW: *(uint64_t *)value = pool->reserve.reserved; break;
    case RESERVED_MOST: *(uint64_t *)value = pool->reserve.most_reserved; break;
    case USED_NOW: *(uint64_t *)value = pool->reserve.used; break;
    case USED_MOST: *(uint64_t *)value = pool->reserve.most_used; break;
    case LOCATION_ID: *(int *)value = MAX(pool->ordinal, 0); break;
    case LOCATION_TYPE: *(int *)value = pool->ordinal < 0 ? ON_HOST : ON_DEVICE; break;
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

/* Under capture it becomes a node, and takes no memory until the graph is uploaded or launched. */
static CUresult allocate(void **address, uint64_t size, struct pool *pool, struct stream *stream) {
    struct allocation *allocation;
    REQUIRE(address && is_pool(pool), INVALID_VALUE);
    TRY(capture_check_stream(stream));
    if (!size) {
        *address = NULL;
        return SUCCESS;
    }
    if (stream->capture) {
        TRY(graph_memory_new(pool->ordinal, size, &allocation));
        TRY(stream_submit(stream, (struct command){ALLOCATE, .allocation = allocation}));
    } else {
        uint64_t bytes = round_up(size, ALIGNMENT);
        REQUIRE(!pool->most || bytes <= pool->most - pool->reserve.used, OUT_OF_MEMORY);
        TRY(grow(&pool->reserve, bytes));
        REQUIRE(allocation = allocation_new(POOLED, size, 0), OUT_OF_MEMORY);
        allocation->pool = pool;
        allocation->ordinal = pool->ordinal;
        use(&pool->reserve, bytes);
    }
    *address = allocation->address;
    return SUCCESS;
}

TWINS(cuMemAllocFromPoolAsync, , _ptsz, 11020, (void **address, size_t size, struct pool *pool, struct stream *handle),
      (address, size, pool, handle)) {
    LOCK_STREAM(stream, handle);
    return allocate(address, size, pool, stream);
}

TWINS(cuMemAllocAsync, , _ptsz, 11020, (void **address, size_t size, struct stream *handle), (address, size, handle)) {
    LOCK_STREAM(stream, handle);
    struct pool *pool;
    TRY(pool_of(stream->context->ordinal, true, &pool));
    return allocate(address, size, pool, stream);
}

TWINS(cuMemFreeAsync, , _ptsz, 11020, (uintptr_t address, struct stream *handle), (address, handle)) {
    LOCK_STREAM(stream, handle);
    TRY(capture_check_stream(stream));
    if (!address) return SUCCESS;
    struct allocation *allocation = allocation_at(address);
    REQUIRE(allocation && (uintptr_t)allocation->address == address, INVALID_VALUE);
    enum source source = allocation->source;
    if (stream->capture) {
        REQUIRE(source == GRAPH_OWNED, INVALID_VALUE);
        return stream_submit(stream, (struct command){RELEASE, .allocation = allocation});
    }
    REQUIRE(source == PLAIN || source == POOLED || source == GRAPH_OWNED || source == IMPORTED, INVALID_VALUE);
    return allocation_free(allocation);
}

CUresult graph_memory_new(int ordinal, uint64_t size, struct allocation **allocation) {
    REQUIRE(ordinal >= 0 && size, INVALID_VALUE);
    TRY(device_at(ordinal, &graph_reserves[ordinal].device));
    REQUIRE(*allocation = allocation_new(GRAPH_OWNED, size, 0), OUT_OF_MEMORY);
    (*allocation)->ordinal = ordinal;
    return SUCCESS;
}

CUresult graph_memory_reserve(int ordinal, uint64_t more) { return grow(&graph_reserves[ordinal], more); }

void graph_memory_set_resident(struct allocation *allocation, bool resident) {
    if (allocation->resident != resident)
        use(&graph_reserves[allocation->ordinal], resident ? allocation->size : -allocation->size);
    allocation->resident = resident;
}

API(cuDeviceGraphMemTrim, , 11040, int ordinal) {
    ENTER;
    struct device *device;
    TRY(device_at(ordinal, &device));
    trim(&graph_reserves[ordinal], 0);
    return SUCCESS;
}

API(cuDeviceGetGraphMemAttribute, , 11040, int ordinal, int attribute, uint64_t *value) {
    ENTER;
    struct device *device;
    TRY(device_at(ordinal, &device));
    REQUIRE(value, INVALID_VALUE);
    switch (attribute) {
    case GRAPH_USED_NOW: *value = graph_reserves[ordinal].used; break;
    case GRAPH_USED_MOST: *value = graph_reserves[ordinal].most_used; break;
    case GRAPH_RESERVED_NOW: *value = graph_reserves[ordinal].reserved; break;
    case GRAPH_RESERVED_MOST: *value = graph_reserves[ordinal].most_reserved; break;
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

/* An imported pool cannot be allocated from on hardware; here it only names where imported pointers come from. */

API(cuMemPoolExportToShareableHandle, , 11020, int *descriptor, struct pool *pool, int type, uint64_t flags) {
    ENTER;
    return is_pool(pool) ? share_size(0, descriptor) : INVALID_VALUE;
}

API(cuMemPoolImportFromShareableHandle, , 11020, struct pool **pool, void *descriptor, int type, uint64_t flags) {
    ENTER;
    uint64_t size;
    REQUIRE(pool, INVALID_VALUE);
    TRY(shared_size(descriptor, &size));
    *pool = pool_new(-1);
    return SUCCESS;
}
