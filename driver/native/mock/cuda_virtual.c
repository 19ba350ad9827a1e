/* Virtual memory management. Physical memory belongs to no context, and lives until it is both released and
 * unmapped, in either order. If it was exported, it also outlasts every descriptor and every import.
 */
#include "driver.h"

#include <sys/mman.h>
#include <unistd.h>

struct properties {
    int type, handle_types;
    struct location location;
    void *unused;
    uint64_t flags;
};

struct physical {
    struct object object;
    struct properties properties;
    struct device *device; /* NULL if it costs this process no device memory */
    uint64_t size;
    int handles, mappings;
    int file, hold; /* through which it was exported, and imported; or -1 */
};

struct mapping {
    struct object object;
    uintptr_t address;
    uint64_t size;
    struct physical *physical;
};

static bool is_held(const struct physical *physical) { return object_is(physical, PHYSICAL) && physical->handles; }

static void collect(struct physical *physical) {
    if (physical->handles || physical->mappings) return;
    if (physical->hold >= 0) close(physical->hold);
    if (physical->file >= 0) share_end(physical->file, physical->device, physical->size);
    else if (physical->device) device_give(physical->device, physical->size);
    object_destroy(physical);
}

static struct physical *physical_new(struct properties properties, struct device *device, uint64_t size) {
    struct physical *physical = object_new(PHYSICAL, sizeof *physical);
    *physical = (struct physical){physical->object, properties, device, size, .handles = 1, .file = -1, .hold = -1};
    return physical;
}

static struct mapping *mapping_within(uintptr_t address, uint64_t size) {
    EACH(struct mapping, mapping, MAPPING)
        if (mapping->address < address + size && address < mapping->address + mapping->size) return mapping;
    return NULL;
}

bool mapping_ordinal(uintptr_t address, int *ordinal) {
    struct mapping *mapping = mapping_within(address, 1);
    return mapping && !location_ordinal(mapping->physical->properties.location, ordinal);
}

bool physical_shared(void) {
    EACH(struct physical, physical, PHYSICAL) if (physical->file >= 0 || physical->hold >= 0) return true;
    return false;
}

API(cuMemGetAllocationGranularity, , 10020, size_t *granularity, const struct properties *properties, int option) {
    ENTER;
    REQUIRE(granularity && properties, INVALID_VALUE);
    *granularity = PAGE;
    return SUCCESS;
}

API(cuMemCreate, , 10020, struct physical **physical, size_t size, const struct properties *properties,
    uint64_t flags) {
    ENTER;
    int ordinal;
    struct device *device = NULL;
    REQUIRE(physical && properties && size && size % PAGE == 0 && !flags, INVALID_VALUE);
    TRY(location_ordinal(properties->location, &ordinal));
    if (ordinal >= 0) TRY(device_at(ordinal, &device) ?: memory_take(device, size));
    *physical = physical_new(*properties, device, size);
    return SUCCESS;
}

API(cuMemRelease, , 10020, struct physical *physical) {
    ENTER;
    REQUIRE(is_held(physical), INVALID_VALUE);
    physical->handles--;
    collect(physical);
    return SUCCESS;
}

API(cuMemRetainAllocationHandle, , 11000, struct physical **physical, uintptr_t address) {
    ENTER;
    struct mapping *mapping = mapping_within(address, 1);
    REQUIRE(physical && mapping, INVALID_VALUE);
    mapping->physical->handles++;
    *physical = mapping->physical;
    return SUCCESS;
}

API(cuMemGetAllocationPropertiesFromHandle, , 10020, struct properties *properties, struct physical *physical) {
    ENTER;
    REQUIRE(properties && is_held(physical), INVALID_VALUE);
    *properties = physical->properties;
    return SUCCESS;
}

API(cuMemAddressReserve, , 10020, void **address, size_t size, size_t alignment, uintptr_t hint, uint64_t flags) {
    ENTER;
    REQUIRE(address && size && size % PAGE == 0 && !(alignment & (alignment - 1)), INVALID_VALUE);
    alignment = MAX(alignment, PAGE);
    struct allocation *range = size + alignment > size ? allocation_new(RESERVED, size + alignment, 0) : NULL;
    REQUIRE(range, OUT_OF_MEMORY);
    char *start = (char *)round_up((uintptr_t)range->address, alignment);
    munmap(range->address, start - range->address);
    munmap(start + size, alignment - (start - range->address));
    *address = range->address = start;
    range->size = size;
    return SUCCESS;
}

API(cuMemAddressFree, , 10020, uintptr_t address, size_t size) {
    ENTER;
    struct allocation *range = allocation_at(address);
    REQUIRE(range && range->source == RESERVED && (uintptr_t)range->address == address && range->size == size &&
                !mapping_within(address, size),
            INVALID_VALUE);
    allocation_destroy(range);
    return SUCCESS;
}

API(cuMemMap, , 10020, uintptr_t address, size_t size, size_t offset, struct physical *physical, uint64_t flags) {
    ENTER;
    struct allocation *range = allocation_at(address);
    REQUIRE(is_held(physical) && size && size <= physical->size && (address | size) % PAGE == 0, INVALID_VALUE);
    REQUIRE(range && range->source == RESERVED && range == allocation_at(address + size - 1), INVALID_VALUE);
    REQUIRE(!offset, NOT_SUPPORTED);
    REQUIRE(!mapping_within(address, size), INVALID_VALUE);
    struct mapping *mapping = object_new(MAPPING, sizeof *mapping);
    *mapping = (struct mapping){mapping->object, address, size, physical};
    physical->mappings++;
    return SUCCESS;
}

/* One call may undo several mappings, but not part of one. It waits for the context's work first. */
API(cuMemUnmap, , 10020, uintptr_t address, size_t size) {
    ENTER;
    int ordinal;
    REQUIRE(mapping_ordinal(address, &ordinal), INVALID_VALUE);
    struct context *context = context_on(ordinal);
    lock_wait(context);
    locked_drain(context);
    struct mapping *first = mapping_within(address, 1), *last = mapping_within(address + size - 1, 1);
    REQUIRE(size && first && first->address == address && last && last->address + last->size == address + size,
            INVALID_VALUE);
    for (struct mapping *mapping; (mapping = mapping_within(address, size));) {
        mapping->physical->mappings--;
        collect(mapping->physical);
        object_destroy(mapping);
    }
    madvise((void *)address, size, MADV_DONTNEED);
    return SUCCESS;
}

API(cuMemSetAccess, , 10020, uintptr_t address, size_t size, const void *access, size_t count) {
    ENTER;
    return access && count && mapping_within(address, size) ? SUCCESS : INVALID_VALUE;
}

API(cuMemExportToShareableHandle, , 10020, int *descriptor, struct physical *physical, int type, uint64_t flags) {
    ENTER;
    REQUIRE(is_held(physical) && physical->properties.handle_types & type, INVALID_VALUE);
    REQUIRE(physical->hold < 0, INVALID_VALUE); /* an import cannot be exported again */
    return share_export(&physical->file, physical->device, physical->size, descriptor);
}

API(cuMemImportFromShareableHandle, , 10020, struct physical **physical, void *descriptor, int type) {
    ENTER;
    uint64_t size;
    REQUIRE(physical, INVALID_VALUE);
    int ordinal, hold;
    TRY(share_import(descriptor, &size, &ordinal, &hold));
    struct location location = {ordinal < 0 ? ON_HOST : ON_DEVICE, MAX(ordinal, 0)};
    *physical = physical_new((struct properties){1, type, .location = location}, NULL, size);
    (*physical)->hold = hold;
    return SUCCESS;
}
