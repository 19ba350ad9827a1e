/* Remembers each allocation, so that freeing it, or whatever owns it, refunds the right amount. */
#include <search.h>
#include <stdlib.h>

#include "shim.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static struct block *all;

void blocks_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    tree = all = NULL;
}

static int compare(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    if (a->space != b->space) return a->space < b->space ? -1 : 1;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return (a->second_key > b->second_key) - (a->second_key < b->second_key);
}

static struct block *find(const struct block *like) {
    struct block **found = tfind(like, &tree, compare);
    return found ? *found : NULL;
}

static void unlist(struct block *block) {
    if (find(block) == block) tdelete(block, &tree, compare);
    *(block->previous ? &block->previous->next : &all) = block->next;
    if (block->next) block->next->previous = block->previous;
}

/* If the key is taken, the driver has used it again, and from now on it means this block. */
static void list(struct block *block) {
    struct block **place = tsearch(block, &tree, compare);
    if (place) *place = block;
    block->previous = NULL;
    block->next = all;
    if (all) all->previous = block;
    all = block;
}

static void drop_reference(struct block *physical);

static void discard(struct block *block) {
    if (block->backing) drop_reference(block->backing);
    captures -= block->space == CAPTURE;
    if (block->managed) count_managed(block->gpu, -(int64_t)block->charge);
    /* Exported memory lives for as long as another process has it, and only NVML can tell when that ends. */
    if (block->exported && block->gpu && block->gpu->in_nvml)
        leave_to_importers(block->gpu, block->charge);
    else
        refund(block->gpu, block->charge);
    if (!block->exported || (block->gpu && block->gpu->in_nvml)) count_obstacles(block->obstacles, -1);
    free(block);
}

static void drop_reference(struct block *physical) {
    if (--physical->references) return;
    unlist(physical);
    discard(physical);
}

/* With no memory for the note, the charge stays until the process ends: wrong on the safe side. */
static void list_copy(struct block block) {
    count_obstacles(block.obstacles, +1);
    captures += block.space == CAPTURE;
    struct block *copy = malloc(sizeof block);
    if (!copy) return;
    *copy = block;
    list(copy);
}

void remember(struct block block) {
    LOCKED(&lock);
    list_copy(block);
}

/* Call before the driver frees, since it may hand the key to another thread at once; then `settle`. */
struct block *take(enum space space, uint64_t key) {
    LOCKED(&lock);
    struct block *block = find(&(struct block){.space = space, .key = key});
    if (block) unlist(block);
    return block;
}

void settle(struct block *block, CUresult freed) {
    if (!block) return;
    LOCKED(&lock);
    if (freed == CUDA_SUCCESS && (block->space != OBSTACLE || !--block->references))
        discard(block);
    else
        list(block);
}

bool is_remembered(enum space space, uint64_t key) {
    LOCKED(&lock);
    return find(&(struct block){.space = space, .key = key});
}

/* Look it up before the driver releases the handle, which it may at once give to another thread's new memory. */
struct block *physical_memory(CUmemGenericAllocationHandle handle) {
    LOCKED(&lock);
    return find(&(struct block){.space = PHYSICAL, .key = handle});
}

/* Physical memory lives until it is both released and unmapped, in either order. */
void refer(struct block *physical, int change) {
    LOCKED(&lock);
    if (physical && change > 0) physical->references++;
    if (physical && change < 0) drop_reference(physical);
}

/* A mapping of memory that we do not know is noted too, so that unmapping a range can step over it. */
void remember_mapping(struct block mapping, CUmemGenericAllocationHandle handle) {
    LOCKED(&lock);
    if (find(&mapping)) return;
    mapping.backing = find(&(struct block){.space = PHYSICAL, .key = handle});
    if (mapping.backing) mapping.backing->references++;
    list_copy(mapping);
}

static void add_obstacles(struct block *block, unsigned bits) {
    count_obstacles(bits & ~block->obstacles, +1);
    block->obstacles |= bits;
}

void remember_obstacle(struct block obstacle, bool opened) {
    LOCKED(&lock);
    struct block *known = find(&obstacle);
    obstacle.references = 1;
    if (!known) return list_copy(obstacle);
    known->references += opened;
    add_obstacles(known, obstacle.obstacles);
}

unsigned obstacles_of(uint64_t handle) {
    if (!obstacles()) return 0;
    LOCKED(&lock);
    struct block *known = find(&(struct block){.space = OBSTACLE, .key = handle});
    return known ? known->obstacles : 0;
}

/* Of memory that we do not know, we will not see the end. */
void share(struct block *physical) {
    LOCKED(&lock);
    if (!physical) return count_obstacles(HAS_SHARED_HANDLES, +1);
    physical->exported = true;
    add_obstacles(physical, HAS_SHARED_HANDLES);
}

bool share_mapped(CUdeviceptr start, size_t size) {
    LOCKED(&lock);
    bool found = false;
    for (struct block *block = all; block; block = block->next) {
        if (block->space != MAPPING || !block->backing || block->key >= start + size || block->key + block->size <= start)
            continue;
        add_obstacles(block->backing, HAS_SHARED_HANDLES);
        found = true;
    }
    return found;
}

void forget_owned_by(const void *owner) {
    LOCKED(&lock);
    struct block *gone = NULL;
    for (struct block *block = all, *next; block; block = next) {
        next = block->next;
        if (block->owner != owner) continue;
        unlist(block);
        block->next = gone;
        gone = block;
    }
    /* Apart, because discarding a mapping can take its physical memory off the list we were walking. */
    for (struct block *next; gone; gone = next) {
        next = gone->next;
        discard(gone);
    }
}

/* A destroyed pool's live allocations stay, and pay for themselves from now on. Returns their sum. */
uint64_t orphan_blocks_of(const void *pool) {
    LOCKED(&lock);
    uint64_t total = 0;
    for (struct block *block = all; block; block = block->next) {
        if (block->owner != pool) continue;
        block->owner = NULL;
        total += block->charge = block->size;
    }
    return total;
}
