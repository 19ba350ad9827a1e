/* Memory of another process. It stays on the exporter's account, and the importer gets a range of the same size.
 * The contents are not shared.
 *
 * Each exported descriptor holds a shared lock on its file, and each importer keeps a copy of the descriptor. So the
 * exporter can lock the file only when the last of them has been closed, in whatever process.
 */
#include "driver.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SEAL 0x6d6f636b69706332

struct exported {
    uint64_t seal, size, exporter;
    uint8_t uuid[16];
    uint64_t on_device, unused[2];
};

struct lingering {
    int file;
    struct device *device;
    uint64_t size;
};

static int lingering_count;

/* Differs between processes whatever their pid namespaces. */
static uint64_t process_mark(void) {
    static uint64_t mark;
    return mark ?: (mark = now_ns());
}

static struct exported description(const struct device *device, uint64_t size) {
    struct exported exported = {SEAL, size, process_mark(), .on_device = device != NULL};
    if (device) memcpy(exported.uuid, device->gpu->facts.uuid, sizeof exported.uuid);
    return exported;
}

CUresult share_export(int *file, struct device *device, uint64_t size, int *descriptor) {
    struct exported exported = description(device, size);
    REQUIRE(descriptor, INVALID_VALUE);
    if (*file < 0) *file = syscall(SYS_memfd_create, "gpuslice-mock", MFD_CLOEXEC);
    REQUIRE(pwrite(*file, &exported, sizeof exported, 0) == sizeof exported, OUT_OF_MEMORY);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", *file);
    REQUIRE((*descriptor = open(path, O_RDONLY | O_CLOEXEC)) >= 0, OUT_OF_MEMORY);
    flock(*descriptor, LOCK_SH);
    return SUCCESS;
}

CUresult share_import(void *descriptor, uint64_t *size, int *ordinal, int *hold) {
    struct exported exported;
    REQUIRE(pread((intptr_t)descriptor, &exported, sizeof exported, 0) == sizeof exported && exported.seal == SEAL,
            INVALID_VALUE);
    REQUIRE((*hold = fcntl((intptr_t)descriptor, F_DUPFD_CLOEXEC, 0)) >= 0, OUT_OF_MEMORY);
    *size = exported.size;
    *ordinal = exported.on_device ? uuid_ordinal(exported.uuid, 0) : -1;
    return SUCCESS;
}

static void *give_back(void *argument) {
    struct lingering *memory = argument;
    flock(memory->file, LOCK_EX);
    close(memory->file);
    if (memory->device) device_give(memory->device, memory->size);
    free(memory);
    __atomic_sub_fetch(&lingering_count, 1, __ATOMIC_RELEASE);
    return NULL;
}

void share_end(int file, struct device *device, uint64_t size) {
    struct lingering *memory = malloc(sizeof *memory);
    *memory = (struct lingering){file, device, size};
    __atomic_add_fetch(&lingering_count, 1, __ATOMIC_RELAXED);
    if (flock(file, LOCK_EX | LOCK_NB)) thread_start(give_back, memory);
    else give_back(memory);
}

bool shares_lingering(void) { return __atomic_load_n(&lingering_count, __ATOMIC_ACQUIRE); }

static CUresult export(struct exported *exported, uintptr_t address, enum source source) {
    ENTER;
    struct allocation *allocation = allocation_at(address);
    struct device *device = NULL;
    REQUIRE(exported && allocation && allocation->source == source, INVALID_VALUE);
    if (allocation->ordinal >= 0) TRY(device_at(allocation->ordinal, &device));
    *exported = description(device, allocation->size);
    allocation->exported = true;
    return SUCCESS;
}

static CUresult import(void **address, const struct exported *exported) {
    ENTER_CONTEXT(context);
    REQUIRE(address && exported && exported->seal == SEAL, INVALID_VALUE);
    REQUIRE(exported->exporter != process_mark(), INVALID_CONTEXT);
    struct allocation *allocation = allocation_new(IMPORTED, exported->size, 0);
    REQUIRE(allocation, OUT_OF_MEMORY);
    allocation->context = context->owner;
    allocation->ordinal = exported->on_device ? uuid_ordinal(exported->uuid, context->ordinal) : -1;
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
