/* The memory of graphs' allocation nodes. It is taken in chunks, and kept until cuDeviceGraphMemTrim. */
#include "driver.h"

enum { GRAPH_USED_NOW, GRAPH_USED_MOST, GRAPH_RESERVED_NOW, GRAPH_RESERVED_MOST };

static struct reserve graph_reserves[MOST_DEVICES];

CUresult graph_memory_new(int ordinal, uint64_t size, struct allocation **allocation) {
    REQUIRE(ordinal >= 0 && size, INVALID_VALUE);
    TRY(device_at(ordinal, &graph_reserves[ordinal].device));
    REQUIRE(*allocation = allocation_new(GRAPH_OWNED, size, 0), OUT_OF_MEMORY);
    (*allocation)->ordinal = ordinal;
    return SUCCESS;
}

CUresult graph_memory_reserve(int ordinal, uint64_t more) {
    struct reserve *reserve = &graph_reserves[ordinal];
    REQUIRE(more < (uint64_t)1 << 60, OUT_OF_MEMORY);
    uint64_t needed = MAX(round_up(reserve->used + more, CHUNK), reserve->reserved);
    if (needed > reserve->reserved) TRY(memory_take(reserve->device, needed - reserve->reserved));
    reserve_set(reserve, needed);
    return SUCCESS;
}

void graph_memory_set_resident(struct allocation *allocation, bool resident) {
    if (allocation->resident != resident)
        reserve_use(&graph_reserves[allocation->ordinal], resident ? allocation->size : -allocation->size);
    allocation->resident = resident;
}

API(cuDeviceGraphMemTrim, , 11040, int ordinal) {
    ENTER;
    struct device *device;
    TRY(device_at(ordinal, &device));
    reserve_trim(&graph_reserves[ordinal], graph_reserves[ordinal].used);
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
