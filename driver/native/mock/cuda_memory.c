/* Plain, pitched, managed and host memory. Device memory is address space of the process, which costs the host
 * nothing until a copy writes to it.
 */
#include "driver.h"

#include <sys/mman.h>

#ifndef MAP_32BIT
#define MAP_32BIT 0
#endif

enum { ALIGNMENT = 512 };
/* Larger allocations take whole pages; smaller ones share them. */
#define SMALL MIB

CUresult memory_take(struct device *device, uint64_t bytes) {
    if (device_take(device, bytes)) return SUCCESS;
    pools_trim(true);
    return device_take(device, bytes) ? SUCCESS : OUT_OF_MEMORY;
}

struct allocation *allocation_new(enum source source, uint64_t size, int map_flags) {
    char *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | map_flags,
                         -1, 0);
    if (address == MAP_FAILED) return NULL;
    struct allocation *allocation = object_new(ALLOCATION, sizeof *allocation);
    *allocation = (struct allocation){allocation->object, source, address, .size = size};
    return allocation;
}

struct allocation *allocation_at(uintptr_t address) {
    EACH(struct allocation, allocation, ALLOCATION)
        if (address - (uintptr_t)allocation->address < allocation->size) return allocation;
    return NULL;
}

void allocation_destroy(struct allocation *allocation) {
    if (allocation->source != REGISTERED) munmap(allocation->address, allocation->size);
    object_destroy(allocation);
}

static CUresult take(struct context *context, uint64_t size) {
    if (size > SMALL) return memory_take(context->device, round_up(size, PAGE));
    uint64_t after = context->small_bytes + round_up(size, ALIGNMENT);
    TRY(memory_take(context->device, round_up(after, PAGE) - round_up(context->small_bytes, PAGE)));
    context->small_bytes = after;
    return SUCCESS;
}

static void give(struct context *context, uint64_t size) {
    uint64_t before = context->small_bytes;
    if (size <= SMALL) context->small_bytes -= round_up(size, ALIGNMENT);
    device_give(context->device,
                size > SMALL ? round_up(size, PAGE) : round_up(before, PAGE) - round_up(context->small_bytes, PAGE));
}

CUresult allocation_free(struct allocation *allocation) {
    if (allocation->source == GRAPH_OWNED) { /* the address stays its graph's */
        REQUIRE(allocation->resident, INVALID_VALUE);
        graph_memory_set_resident(allocation, false);
        return SUCCESS;
    }
    if (allocation->source == PLAIN) give(allocation->context, allocation->size);
    if (allocation->source == MANAGED)
        device_add_managed(allocation->context->device, -round_up(allocation->size, PAGE));
    if (allocation->source == POOLED) pool_release(allocation);
    allocation_destroy(allocation);
    return SUCCESS;
}

void memory_forget_context(struct context *context) {
    EACH(struct allocation, allocation, ALLOCATION) if (allocation->context == context) allocation_free(allocation);
}

/* Managed memory counts as touched at once, so as much of it as fits is on the GPU. */
static CUresult allocate(void **address, enum source source, uint64_t size, int map_flags) {
    LOCK_CONTEXT(context);
    REQUIRE(address && size, INVALID_VALUE);
    TRY(capture_check_unsafe_call());
    context = context->owner;
    if (source == PLAIN) TRY(take(context, size));
    struct allocation *allocation = allocation_new(source, size, map_flags);
    if (!allocation) {
        if (source == PLAIN) give(context, size);
        return OUT_OF_MEMORY;
    }
    if (source == MANAGED) device_add_managed(context->device, round_up(size, PAGE));
    allocation->context = context;
    allocation->ordinal = context->ordinal;
    *address = allocation->address;
    return SUCCESS;
}

static CUresult allocate_pitched(void **address, size_t *pitch, size_t width, size_t height, unsigned element,
                                 int map_flags) {
    uint64_t size;
    REQUIRE(pitch && (element == 4 || element == 8 || element == 16), INVALID_VALUE);
    REQUIRE(!__builtin_mul_overflow(round_up(width, ALIGNMENT), height, &size), OUT_OF_MEMORY);
    TRY(allocate(address, PLAIN, size, map_flags));
    *pitch = round_up(width, ALIGNMENT);
    return SUCCESS;
}

API(cuMemAlloc, _v2, 3020, void **address, size_t size) { return allocate(address, PLAIN, size, 0); }

API(cuMemAllocManaged, , 6000, void **address, size_t size, unsigned flags) {
    return flags == 1 || flags == 2 ? allocate(address, MANAGED, size, 0) : INVALID_VALUE;
}

API(cuMemAllocPitch, _v2, 3020, void **address, size_t *pitch, size_t width, size_t height, unsigned element) {
    return allocate_pitched(address, pitch, width, height, element, 0);
}

/* Freeing plain memory waits for the context's work first. */
API(cuMemFree, _v2, 3020, uintptr_t address) {
    ENTER;
    if (!address) return SUCCESS;
    TRY(capture_check_unsafe_call());
    struct allocation *allocation = allocation_at(address);
    if (allocation && allocation->context) {
        struct context *context = allocation->context;
        lock_wait(context);
        locked_drain(context);
        allocation = allocation_at(address);
    }
    REQUIRE(allocation && (uintptr_t)allocation->address == address, INVALID_VALUE);
    enum source source = allocation->source;
    REQUIRE(source != HOST && source != REGISTERED && source != RESERVED && source != VARIABLE, INVALID_VALUE);
    return allocation_free(allocation);
}

/* The runtime passes NULL for what it does not want. */
API(cuMemGetInfo, _v2, 3020, size_t *available, size_t *total) {
    ENTER_CONTEXT(context);
    const struct facts *facts = &context->device->gpu->facts;
    if (available) *available = facts->memory - facts->reserved - device_used(context->device);
    if (total) *total = facts->memory - facts->reserved;
    return SUCCESS;
}

API(cuMemGetAddressRange, _v2, 3020, void **base, size_t *size, uintptr_t address) {
    ENTER;
    struct allocation *allocation = allocation_at(address);
    REQUIRE(allocation, NOT_FOUND);
    if (base) *base = allocation->address;
    if (size) *size = allocation->size;
    return SUCCESS;
}

/* The 32-bit ABIs of CUDA 2. They work where the kernel has low addresses to give. */

static CUresult narrow(unsigned *narrowed, void *address) {
    if (narrowed && (uintptr_t)address <= UINT32_MAX) {
        *narrowed = (uintptr_t)address;
        return SUCCESS;
    }
    cuMemFree_v2((uintptr_t)address);
    return narrowed ? OUT_OF_MEMORY : INVALID_VALUE;
}

API(cuMemAlloc, , 2000, unsigned *address, unsigned size) {
    void *wide;
    return allocate(&wide, PLAIN, size, MAP_32BIT) ?: narrow(address, wide);
}

API(cuMemAllocPitch, , 2000, unsigned *address, unsigned *pitch, unsigned width, unsigned height, unsigned element) {
    void *wide;
    size_t wide_pitch;
    REQUIRE(pitch, INVALID_VALUE);
    TRY(allocate_pitched(&wide, &wide_pitch, width, height, element, MAP_32BIT));
    *pitch = wide_pitch;
    return narrow(address, wide);
}

API(cuMemFree, , 2000, unsigned address) { return cuMemFree_v2(address); }

API(cuMemGetInfo, , 2000, unsigned *available, unsigned *total) {
    size_t wide_available, wide_total;
    TRY(cuMemGetInfo_v2(&wide_available, &wide_total));
    if (available) *available = MIN(wide_available, UINT32_MAX);
    if (total) *total = MIN(wide_total, UINT32_MAX);
    return SUCCESS;
}

/* Host memory */

API(cuMemAllocHost, _v2, 3020, void **address, size_t size) { return allocate(address, HOST, size, 0); }
API(cuMemHostAlloc, , 2020, void **address, size_t size, unsigned flags) { return allocate(address, HOST, size, 0); }

static CUresult forget_host(void *address, enum source source, CUresult unknown) {
    ENTER;
    TRY(capture_check_unsafe_call());
    struct allocation *allocation = allocation_at((uintptr_t)address);
    REQUIRE(allocation && allocation->address == address && allocation->source == source, unknown);
    return allocation_free(allocation);
}

API(cuMemFreeHost, , 2000, void *address) { return forget_host(address, HOST, INVALID_VALUE); }
API(cuMemHostUnregister, , 4000, void *address) { return forget_host(address, REGISTERED, HOST_MEMORY_NOT_REGISTERED); }

API(cuMemHostRegister, _v2, 6050, void *address, size_t size, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(address && size, INVALID_VALUE);
    REQUIRE(!allocation_at((uintptr_t)address), HOST_MEMORY_ALREADY_REGISTERED);
    struct allocation *allocation = object_new(ALLOCATION, sizeof *allocation);
    *allocation = (struct allocation){allocation->object, REGISTERED, address, size, .context = context->owner,
                                      .ordinal = context->ordinal};
    return SUCCESS;
}

API(cuMemHostGetDevicePointer, _v2, 3020, void **on_device, void *address, unsigned flags) {
    ENTER;
    struct allocation *allocation = allocation_at((uintptr_t)address);
    REQUIRE(on_device && allocation && (allocation->source == HOST || allocation->source == REGISTERED), INVALID_VALUE);
    *on_device = address;
    return SUCCESS;
}
