/* The bytes of copies and fills. Tests move gigabytes that nobody has written, which must take neither the host's
 * memory nor its time.
 */
#include "driver.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define LARGE (16 * MIB)
#define PRESENT_OR_SWAPPED ((uint64_t)3 << 62)

/* The driver's own mappings are private and anonymous, so a page that the kernel does not hold reads as zeros. */
static bool is_ours(const void *address, size_t bytes) {
    return is_allocated(address, bytes) && allocation_at((uintptr_t)address)->source != REGISTERED;
}

static bool is_untouched(const void *address, size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), next = (uintptr_t)address / page;
    size_t end = round_up((uintptr_t)address + bytes, page) / page;
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool untouched = map >= 0;
    for (uint64_t entries[1024]; untouched && next < end; next += 1024) {
        size_t count = MIN(end - next, (size_t)1024);
        untouched = pread(map, entries, count * 8, next * 8) == (ssize_t)count * 8;
        for (size_t i = 0; untouched && i < count; i++) untouched = !(entries[i] & PRESENT_OR_SWAPPED);
    }
    if (map >= 0) close(map);
    return untouched;
}

static void clear(char *to, size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), before = MIN(bytes, -(uintptr_t)to % page);
    size_t whole = (bytes - before) / page * page;
    if (!whole || !is_ours(to, bytes) || madvise(to + before, whole, MADV_DONTNEED)) whole = 0;
    memset(to, 0, before);
    memset(to + before + whole, 0, bytes - before - whole);
}

void move_data(const struct command *command) {
    if (command->kind == COPY) {
        const void *from = command->copy.from;
        size_t bytes = command->copy.bytes;
        if (bytes >= LARGE && is_ours(from, bytes) && is_untouched(from, bytes)) clear(command->copy.to, bytes);
        else if (bytes) memmove(command->copy.to, from, bytes);
    } else if (!command->fill.pattern) {
        clear(command->fill.to, command->fill.bytes);
    } else {
        unsigned char *to = command->fill.to;
        for (size_t done = 0; done < command->fill.bytes; done++) to[done] = command->fill.pattern >> done % 4 * 8;
    }
}
