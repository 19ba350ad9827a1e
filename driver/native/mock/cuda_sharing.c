/* Memory of another process. It stays on the exporter's account, and the importer gets a range of the same size.
 * The contents are not shared.
 */
#include "driver.h"

#include <sys/syscall.h>
#include <unistd.h>

#define SEAL 0x6d6f636b69706331

struct exported {
    uint64_t seal, size, exporter, unused[5];
};

/* Differs between processes whatever their pid namespaces. */
static uint64_t process_mark(void) {
    static uint64_t mark;
    return mark ?: (mark = now_ns());
}

CUresult share_size(uint64_t size, int *descriptor) {
    struct exported exported = {SEAL, .size = size};
    REQUIRE(descriptor, INVALID_VALUE);
    *descriptor = syscall(SYS_memfd_create, "gpuslice-mock", 0);
    return write(*descriptor, &exported, sizeof exported) == sizeof exported ? SUCCESS : OUT_OF_MEMORY;
}

CUresult shared_size(void *descriptor, uint64_t *size) {
    struct exported exported;
    REQUIRE(pread((intptr_t)descriptor, &exported, sizeof exported, 0) == sizeof exported && exported.seal == SEAL,
            INVALID_VALUE);
    *size = exported.size;
    return SUCCESS;
}

static CUresult export(struct exported *exported, uintptr_t address, enum source source) {
    ENTER;
    struct allocation *allocation = allocation_at(address);
    REQUIRE(exported && allocation && allocation->source == source, INVALID_VALUE);
    *exported = (struct exported){SEAL, allocation->size, .exporter = process_mark()};
    return SUCCESS;
}

static CUresult import(void **address, const struct exported *exported) {
    ENTER_CONTEXT(context);
    REQUIRE(address && exported && exported->seal == SEAL, INVALID_VALUE);
    REQUIRE(exported->exporter != process_mark(), INVALID_CONTEXT);
    struct allocation *allocation = allocation_new(IMPORTED, exported->size, 0);
    REQUIRE(allocation, OUT_OF_MEMORY);
    allocation->context = context;
    allocation->ordinal = context->ordinal;
    *address = allocation->address;
    return SUCCESS;
}

API(cuIpcGetMemHandle, , 4010, struct exported *handle, uintptr_t address) { return export(handle, address, PLAIN); }
API(cuIpcOpenMemHandle, , 4010, void **address, struct exported handle, unsigned flags) { return import(address, &handle); }

API(cuIpcOpenMemHandle, _v2, 11000, void **address, struct exported handle, unsigned flags) {
    return import(address, &handle);
}

API(cuIpcCloseMemHandle, , 4010, uintptr_t address) {
    ENTER;
    struct allocation *allocation = allocation_at(address);
    return allocation && allocation->source == IMPORTED ? allocation_free(allocation) : INVALID_VALUE;
}

API(cuMemPoolExportPointer, , 11020, struct exported *data, uintptr_t address) { return export(data, address, POOLED); }

API(cuMemPoolImportPointer, , 11020, void **address, struct pool *pool, struct exported *data) {
    return object_is(pool, POOL) ? import(address, data) : INVALID_VALUE;
}
