/* Finds a thread whose call got past the stubs, and is blocked in the driver of a checkpointed process.
 *
 * The CUDA runtime calls through private tables, and checks that nobody has replaced them. A signal would disturb the
 * program, so we ask the kernel where each thread sleeps, and see whether the driver made that call. */
#include <dirent.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hold.h"

/* In words. */
#define NEAR 64         /* More stack than the C library takes to sleep. */
#define BEHIND_LIST 128 /* The function is about 110 behind it, on both architectures. */

struct sleeper {
    long thread;
    uintptr_t stack;
};

/* The segment of code that holds a function. */
struct code {
    _Atomic uintptr_t function, from, until;
};

static struct code drivers, ours;
static struct sleeper *innocent, suspect;
static size_t innocent_count, innocent_room;

void strays_after_fork(void) {
    innocent = NULL;
    innocent_count = innocent_room = 0;
}

static int note_segment(struct dl_phdr_info *library, size_t size, void *wanted) {
    (void)size;
    struct code *code = wanted;
    for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
        uintptr_t from = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD || code->function - from >= segment->p_memsz) continue;
        code->from = from;
        code->until = from + segment->p_memsz;
        return 1;
    }
    return 0;
}

static bool is_beside(void *function, struct code *code, uintptr_t address) {
    if (!code->until && function) {
        code->function = (uintptr_t)function;
        dl_iterate_phdr(note_segment, code);
    }
    return address < code->until && address >= code->from;
}

bool is_drivers_code(uintptr_t address) { return is_beside(REAL(cuInit), &drivers, address); }

static bool is_drivers_or_ours(uintptr_t address) { return is_drivers_code(address) || is_beside(note_threads, &ours, address); }

static bool points_to(bool (*is_wanted)(uintptr_t), uintptr_t from, size_t count) {
    uintptr_t words[count];
    for (size_t i = read_words(from, words, count); i--;)
        if (is_wanted(words[i])) return true;
    return false;
}

/* The driver's own threads always sleep in it, and ours have its addresses on their stacks. glibc's record of a thread
 * names the function that it began with, some way behind its list of robust mutexes, whose place the kernel knows. */
static bool is_programs(long thread) {
    uintptr_t list;
    return thread == getpid() || syscall(SYS_get_robust_list, thread, &list, &(size_t){0}) ||
           !points_to(is_drivers_or_ours, list, BEHIND_LIST);
}

/* The kernel's line ends with the stack pointer and the program counter. False for a thread that is running. */
static bool find_sleeper(int threads, const char *name, struct sleeper *sleeper, uintptr_t *counter) {
    char text[300];
    snprintf(text, sizeof text, "%s/syscall", name);
    int file = name[0] == '.' ? -1 : openat(threads, text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    char *last = strrchr(text, ' '), *before = last ? memrchr(text, ' ', last - text) : NULL;
    if (!before) return false;
    *sleeper = (struct sleeper){strtol(name, NULL, 10), strtol(before, NULL, 16)};
    *counter = strtol(last, NULL, 16);
    return true;
}

/* Where the caller cannot be found, any of the driver's addresses near the top of the stack counts. One may be left over
 * from an earlier call. That resumes the slice needlessly, but only once, since a thread is not suspected at the place
 * where it slept when the hold began. */
static bool sleeps_in_driver(struct sleeper sleeper, uintptr_t counter) {
    uintptr_t caller = caller_of_libc(counter, &sleeper.stack);
    return (caller ? is_drivers_code(caller) : points_to(is_drivers_code, sleeper.stack, NEAR)) && is_programs(sleeper.thread);
}

/* Calls `visit` with each thread that seems to sleep in the driver, until that returns true. */
static bool find_in_driver(bool (*visit)(struct sleeper)) {
    DIR *threads = drivers.until ? opendir("/proc/self/task") : NULL;
    if (!threads) return false;
    bool found = false;
    for (struct dirent *entry; !found && (entry = readdir(threads));) {
        struct sleeper sleeper;
        uintptr_t counter;
        found = find_sleeper(dirfd(threads), entry->d_name, &sleeper, &counter) && sleeps_in_driver(sleeper, counter) &&
                visit(sleeper);
    }
    closedir(threads);
    return found;
}

static bool is_same(struct sleeper a, struct sleeper b) { return a.thread == b.thread && a.stack == b.stack; }

static bool excuse(struct sleeper sleeper) {
    if (innocent_count == innocent_room) {
        struct sleeper *more = realloc(innocent, (2 * innocent_room + 8) * sizeof *more);
        if (!more) return true;
        innocent = more;
        innocent_room = 2 * innocent_room + 8;
    }
    innocent[innocent_count++] = sleeper;
    return false;
}

/* Before the checkpoint, when nobody can be waiting for its end. */
void note_threads(void) {
    innocent_count = 0;
    suspect = (struct sleeper){0};
    find_in_driver(excuse);
}

static bool accuse(struct sleeper sleeper) {
    for (size_t i = 0; i < innocent_count; i++)
        if (is_same(sleeper, innocent[i])) return false;
    suspect = sleeper;
    return true;
}

/* 0 if no thread is in the driver, 2 if one is where it was at the last look, or else 1. */
unsigned look_for_strays(void) {
    struct sleeper before = suspect;
    suspect = (struct sleeper){0};
    return find_in_driver(accuse) + (suspect.thread && is_same(suspect, before));
}
