/* Stream-ordered memory. A pool takes more from the GPU than is asked for, and keeps it after a free until a
 * synchronisation finds it over its release threshold.
 */
#include "driver.h"

#include <stdlib.h>
#include <unistd.h>

enum { ALIGNMENT = 512 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_MOST, USED_NOW, USED_MOST, LOCATION_ID = 11, LOCATION_TYPE };

struct pool {
    struct object object;
    struct reserve reserve;
    struct block *blocks;
    int ordinal;
    uint64_t threshold, most;
    bool destroyed; /* it lingers while allocations do */
};

static struct pool *default_pools[MOST_DEVICES], *current_pools[MOST_DEVICES];

void reserve_set(struct reserve *reserve, uint64_t reserved) {
    reserve->reserved = reserved;
    reserve->most_reserved = MAX(reserve->most_reserved, reserved);
}

void reserve_use(struct reserve *reserve, int64_t change) {
    reserve->used += change;
    reserve->most_used = MAX(reserve->most_used, reserve->used);
}

void reserve_trim(struct reserve *reserve, uint64_t keep) {
    uint64_t kept = MIN(reserve->reserved, round_up(keep, CHUNK));
    if (reserve->device) device_give(reserve->device, reserve->reserved - kept);
    reserve->reserved = kept;
}

static void trim(struct pool *pool, uint64_t keep) {
    uint64_t needed = blocks_needed(pool->blocks);
    reserve_trim(&pool->reserve, MAX(keep, needed));
}

static void collect(struct pool *pool) {
    if (!pool->destroyed) return;
    blocks_observe(&pool->blocks);
    trim(pool, 0);
    if (!pool->blocks) object_destroy(pool);
}

void pools_trim(bool all) {
    EACH(struct pool, pool, POOL) {
        blocks_observe(&pool->blocks);
        trim(pool, all ? 0 : pool->threshold);
        collect(pool);
    }
}

/* A block that was freed in a stream stays until that is observed. */
void pool_release(struct allocation *allocation) {
    struct pool *pool = allocation->pool;
    reserve_use(&pool->reserve, -allocation->block->size);
    if (!allocation->block->freed_in) blocks_remove(&pool->blocks, allocation->block);
    collect(pool);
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
    TRY(capture_check_unsafe_call());
    trim(pool, keep);
    return SUCCESS;
}

API(cuMemPoolSetAttribute, , 11020, struct pool *pool, int attribute, void *value) {
    LOCK_POOL(pool);
    REQUIRE(value, INVALID_VALUE);
    TRY(capture_check_unsafe_call());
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
    TRY(capture_check_unsafe_call());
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

/* Every GPU can reach all of the mock's memory, so there is nothing to change. */
API(cuMemPoolSetAccess, , 11020, struct pool *pool, const void *access, size_t count) {
    LOCK_POOL(pool);
    return access && count ? SUCCESS : INVALID_VALUE;
}

static bool grow(struct reserve *reserve, uint64_t needed) {
    if (needed <= reserve->reserved) return true;
    if (reserve->device && !device_take(reserve->device, needed - reserve->reserved)) return false;
    reserve_set(reserve, needed);
    return true;
}

/* Makes the stream wait for every free that is still pending, so that it may reuse their blocks. */
static CUresult follow_frees(struct pool *pool, struct stream *stream, struct placement placement,
                             struct block **added) {
    struct block *pending = NULL;
    for (struct block **link = &pool->blocks, *block; (block = *link);) {
        if (!block->freed_in) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        block->next = pending;
        pending = block;
    }
    *added = blocks_add(&pool->blocks, placement); /* first, since waiting for room in the stream lets others in */
    CUresult result = SUCCESS;
    for (struct block *block; (block = pending); free(block)) {
        if (!result && !(result = queue_open(stream))) queue_follow(stream, block->freed_at);
        pending = block->next;
    }
    if (result) blocks_remove(&pool->blocks, *added);
    return result;
}

/* A pool grows while the GPU has room. Only on a full one does it take a block whose free is pending elsewhere. */
static CUresult take_block(struct pool *pool, uint64_t bytes, struct stream *stream, struct block **block) {
    for (int attempt = 0; attempt < 2; attempt++) {
        struct placement placement = blocks_place(pool->blocks, bytes, stream->id);
        if (grow(&pool->reserve, placement.needed)) {
            *block = blocks_add(&pool->blocks, placement);
            return SUCCESS;
        }
        pools_trim(true);
    }
    struct placement placement = blocks_place(pool->blocks, bytes, 0);
    return grow(&pool->reserve, placement.needed) ? follow_frees(pool, stream, placement, block) : OUT_OF_MEMORY;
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
        TRY(capture_check_unsafe_call());
        REQUIRE(!pool->most || bytes <= pool->most - pool->reserve.used, OUT_OF_MEMORY);
        REQUIRE(allocation = allocation_new(POOLED, size, 0), OUT_OF_MEMORY);
        CUresult result = take_block(pool, bytes, stream, &allocation->block);
        if (result) {
            allocation_destroy(allocation);
            return result;
        }
        allocation->pool = pool;
        allocation->ordinal = pool->ordinal;
        reserve_use(&pool->reserve, bytes);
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
    if (source == POOLED) {
        allocation->block->freed_in = stream->id;
        allocation->block->freed_at = stream->tail;
    }
    return allocation_free(allocation);
}

/* An imported pool cannot be allocated from on hardware; here it only names where imported pointers come from. */

API(cuMemPoolExportToShareableHandle, , 11020, int *descriptor, struct pool *pool, int type, uint64_t flags) {
    ENTER;
    int file = -1;
    REQUIRE(is_pool(pool), INVALID_VALUE);
    CUresult result = share_export(&file, NULL, 0, descriptor);
    if (file >= 0) close(file);
    return result;
}

API(cuMemPoolImportFromShareableHandle, , 11020, struct pool **pool, void *descriptor, int type, uint64_t flags) {
    ENTER;
    uint64_t size;
    REQUIRE(pool, INVALID_VALUE);
    int ordinal, hold;
    TRY(share_import(descriptor, &size, &ordinal, &hold));
    close(hold);
    *pool = pool_new(-1);
    return SUCCESS;
}
