/* Copies and fills. Within a GPU they are kernels and take its time; to and from the host they go by copy engines,
 * which take none.
 */
#include "driver.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BYTES_PER_NANOSECOND = 500, OVERHEAD = 2000 /* nanoseconds */ };
enum { IN_HOST = 1, IN_DEVICE = 2 };
enum { MEMORY_TYPE = 2, IS_MANAGED = 8 }; /* CUpointer_attribute */

void move_data(const struct command *command) {
    if (command->kind == COPY) {
        memmove(command->copy.to, command->copy.from, command->copy.bytes);
        return;
    }
    unsigned char *to = command->fill.to;
    size_t done = 0, bytes = command->fill.bytes, page = sysconf(_SC_PAGESIZE);
    /* Clearing gigabytes of device memory must not take as much of the host's. */
    const struct allocation *allocation = allocation_at((uintptr_t)to);
    if (!command->fill.pattern && allocation && allocation->source != REGISTERED &&
        !madvise(to, bytes / page * page, MADV_DONTNEED))
        done = bytes / page * page;
    for (; done < bytes; done++) to[done] = command->fill.pattern >> done % 4 * 8;
}

static bool is_allocated(const void *address, size_t bytes) {
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    return allocation && bytes <= allocation->size - ((const char *)address - allocation->address);
}

/* By CUmemorytype; 0 for memory that the driver does not know. */
static unsigned memory_type(const void *address) {
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    return !allocation ? 0 : allocation->source == HOST || allocation->source == REGISTERED ? IN_HOST : IN_DEVICE;
}

API(cuPointerGetAttributes, , 7000, unsigned count, int *attributes, void **values, void *address) {
    ENTER;
    REQUIRE(attributes && values, INVALID_VALUE);
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(attributes[i] == MEMORY_TYPE || attributes[i] == IS_MANAGED, NOT_SUPPORTED);
        REQUIRE(values[i], INVALID_VALUE);
        *(unsigned *)values[i] =
            attributes[i] == MEMORY_TYPE ? memory_type(address) : allocation && allocation->source == MANAGED;
    }
    return SUCCESS;
}

API(cuPointerGetAttribute, , 4000, void *value, int attribute, void *address) {
    unsigned type;
    TRY(cuPointerGetAttributes(1, &(int){MEMORY_TYPE}, (void *[]){&type}, address));
    REQUIRE(type, INVALID_VALUE);
    return cuPointerGetAttributes(1, &attribute, &value, address);
}

static CUresult copy(bool per_thread, struct stream *handle, bool waits, void *to, bool to_device, const void *from,
                     bool from_device, size_t bytes) {
    ENTER_STREAM(stream, handle);
    if (!bytes) return SUCCESS;
    REQUIRE(to && from && (!to_device || is_allocated(to, bytes)) && (!from_device || is_allocated(from, bytes)),
            INVALID_VALUE);
    bool stays = memory_type(to) == IN_DEVICE && memory_type(from) == IN_DEVICE;
    if (waits && !stays) TRY(stream_synchronize(stream));
    uint64_t nanoseconds = stays ? OVERHEAD + bytes / BYTES_PER_NANOSECOND : 0;
    return stream_submit(stream, (struct command){COPY, nanoseconds, .copy = {to, from, bytes}});
}

static CUresult fill(bool per_thread, struct stream *handle, void *to, uint32_t pattern, size_t bytes) {
    ENTER_STREAM(stream, handle);
    if (!bytes) return SUCCESS;
    REQUIRE(is_allocated(to, bytes), INVALID_VALUE);
    uint64_t nanoseconds = OVERHEAD + bytes / BYTES_PER_NANOSECOND;
    return stream_submit(stream, (struct command){FILL, nanoseconds, .fill = {to, pattern, bytes}});
}

#define COPIES(direction, abi, version, to_device, from_device) \
    TWINS(cuMemcpy##direction, abi, _ptds, version, (void *to, const void *from, size_t bytes), (to, from, bytes)) { \
        return copy(per_thread, NULL, true, to, to_device, from, from_device, bytes); \
    } \
    TWINS(cuMemcpy##direction##Async, abi, _ptsz, version, \
          (void *to, const void *from, size_t bytes, struct stream *handle), (to, from, bytes, handle)) { \
        return copy(per_thread, handle, false, to, to_device, from, from_device, bytes); \
    }

COPIES(, , 4000, false, false)
COPIES(HtoD, _v2, 3020, true, false)
COPIES(DtoH, _v2, 3020, false, true)
COPIES(DtoD, _v2, 3020, true, true)

#define FILLS(bits, repeat) \
    TWINS(cuMemsetD##bits, _v2, _ptds, 3020, (void *to, uint##bits##_t value, size_t count), (to, value, count)) { \
        return fill(per_thread, NULL, to, value * repeat, count * sizeof value); \
    } \
    TWINS(cuMemsetD##bits##Async, , _ptsz, 3020, \
          (void *to, uint##bits##_t value, size_t count, struct stream *handle), (to, value, count, handle)) { \
        return fill(per_thread, handle, to, value * repeat, count * sizeof value); \
    }

FILLS(8, 0x01010101u)
FILLS(16, 0x00010001u)
FILLS(32, 1u)
