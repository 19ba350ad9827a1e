/* What the driver knows of an address. */
#include "driver.h"

enum { INVALID_ORDINAL = -2 };
/* CUpointer_attribute */
enum { OWNER = 1, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER, IS_MANAGED = 8, ORDINAL, RANGE_START = 11, RANGE_SIZE };

bool is_allocated(const void *address, size_t bytes) {
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    return allocation && bytes <= allocation->size - ((const char *)address - allocation->address);
}

struct place place_of(const void *address) {
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    int ordinal = allocation ? allocation->ordinal : 0;
    if (!allocation || (allocation->source == RESERVED && !mapping_ordinal((uintptr_t)address, &ordinal)))
        return (struct place){PAGEABLE, INVALID_ORDINAL};
    bool in_host = allocation->source == HOST || allocation->source == REGISTERED || ordinal < 0;
    return (struct place){in_host ? IN_HOST : IN_DEVICE, MAX(ordinal, 0)};
}

static CUresult describe(void *address, int attribute, void *value) {
    struct place place = place_of(address);
    const struct allocation *allocation = place.type ? allocation_at((uintptr_t)address) : &(struct allocation){0};
    bool managed = allocation->source == MANAGED;
    REQUIRE(value, INVALID_VALUE);
    switch (attribute) {
    case OWNER: *(void **)value = allocation->context; break;
    case MEMORY_TYPE: *(unsigned *)value = place.type; break;
    case DEVICE_POINTER: *(void **)value = place.type ? address : NULL; break;
    case HOST_POINTER: *(void **)value = place.type != IN_DEVICE || managed ? address : NULL; break;
    case IS_MANAGED: *(unsigned *)value = managed; break;
    case ORDINAL: *(int *)value = place.ordinal; break;
    case RANGE_START: *(void **)value = allocation->address; break;
    case RANGE_SIZE: *(size_t *)value = allocation->size; break;
    default: return NOT_SUPPORTED;
    }
    return SUCCESS;
}

/* An address that the driver does not know gets null values here, and an error from cuPointerGetAttribute. */
API(cuPointerGetAttributes, , 7000, unsigned count, int *attributes, void **values, void *address) {
    ENTER;
    REQUIRE(attributes && values, INVALID_VALUE);
    for (unsigned i = 0; i < count; i++) TRY(describe(address, attributes[i], values[i]));
    return SUCCESS;
}

API(cuPointerGetAttribute, , 4000, void *value, int attribute, void *address) {
    ENTER;
    return place_of(address).type ? describe(address, attribute, value) : INVALID_VALUE;
}
