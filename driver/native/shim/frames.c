/* Finds the code that called the C library, for a thread that sleeps in it, from the library's call frame information.
 *
 * The usual unwinders work only on their own thread, or need all its registers. We have the stack pointer and the
 * program counter, and must survive the thread's waking meanwhile. */
#include <fcntl.h>
#include <link.h>
#include <string.h>

#include "hold.h"

#define MOST_FRAMES 12

/* DWARF's numbers for the stack pointer, the frame pointer and the return address. */
#if defined(__x86_64__)
enum { SP = 7, FP = 6, RETURN = 16 };
#else
enum { SP = 31, FP = 29, RETURN = 30 };
#endif

/* Where a function's frame ends, and where from that end it has saved two registers; 0 if it has not. */
struct layout {
    uint64_t base;
    int64_t size, fp_at, return_at;
    int64_t lowest_saved;
};

struct frame {
    uintptr_t counter, sp, fp; /* The last is 0 until some frame has saved it. */
};

/* A copy of the top of a thread's stack. */
struct stack {
    uintptr_t from;
    size_t count;
    uintptr_t words[512];
};

/* The C library, which was two before glibc 2.34. Found once, since a fork meanwhile would inherit the loader's lock. */
static struct library {
    uintptr_t from, until;
    const uint8_t *index; /* Its .eh_frame_hdr. */
} libraries[4];
static unsigned library_count;

/* Through the kernel, since the thread may end meanwhile and take its stack with it. Returns how many it read. */
size_t read_words(uintptr_t from, uintptr_t *words, size_t count) {
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (memory < 0) return 0;
    ssize_t got = pread(memory, words, count * sizeof *words, from);
    close(memory);
    return got > 0 ? got / sizeof *words : 0;
}

static bool word_at(const struct stack *stack, uintptr_t address, uintptr_t *word) {
    size_t index = (address - stack->from) / sizeof *word;
    if (index < stack->count) *word = stack->words[index];
    return index < stack->count;
}

static int note_library(struct dl_phdr_info *loaded, size_t size, void *unused) {
    (void)size, (void)unused;
    const char *name = basename(loaded->dlpi_name);
    if (strncmp(name, "libc.so", 7) && strncmp(name, "libpthread.so", 13)) return 0;
    struct library *library = &libraries[library_count++];
    library->from = loaded->dlpi_addr;
    for (const ElfW(Phdr) *segment = loaded->dlpi_phdr; segment < loaded->dlpi_phdr + loaded->dlpi_phnum; segment++) {
        uintptr_t from = loaded->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD) library->until = from + segment->p_memsz;
        if (segment->p_type == PT_GNU_EH_FRAME) library->index = (const uint8_t *)from;
    }
    return library_count == sizeof libraries / sizeof *libraries;
}

static const struct library *library_at(uintptr_t counter) {
    if (!library_count) dl_iterate_phdr(note_library, NULL);
    for (const struct library *library = libraries; library < libraries + library_count; library++)
        if (counter >= library->from && counter < library->until) return library;
    return NULL;
}

static int64_t fixed(const uint8_t **at, size_t size) {
    uint32_t value = 0;
    memcpy(&value, *at, size);
    *at += size;
    return (int32_t)value;
}

static int64_t variable(const uint8_t **at, bool is_signed) {
    uint64_t value = 0;
    unsigned shift = 0;
    do value |= (uint64_t)(**at & 0x7f) << shift;
    while (shift += 7, *(*at)++ & 0x80);
    return is_signed && (*at)[-1] & 0x40 && shift < 64 ? value | ~0ull << shift : value;
}

static void save(struct layout *layout, uint64_t number, int64_t at) {
    if (number == FP) layout->fp_at = at;
    if (number == RETURN) layout->return_at = at;
    if (at < layout->lowest_saved) layout->lowest_saved = at;
}

/* Follows the instructions for the first `reach` units of a function's code. False at one that we do not know. */
static bool follow(const uint8_t *at, const uint8_t *end, int64_t reach, int64_t unit, struct layout *layout) {
    struct layout initial = *layout, remembered = *layout;
    while (at < end && reach >= 0) {
        uint8_t code = *at++, operand = code & 0x3f;
        switch (code & 0xc0 ?: code) {
        case 0x00: case 0x2d: break; /* Nothing; a signed return address. */
        case 0x40: reach -= operand; break;
        case 0x02 ... 0x04: reach -= fixed(&at, 1 << (code - 2)); break;
        case 0x80: save(layout, operand, variable(&at, false) * unit); break;
        case 0xc0: save(layout, operand, operand == RETURN ? initial.return_at : 0); break;
        case 0x0a: remembered = *layout; break;
        case 0x0b: *layout = remembered; break;
        case 0x0c: layout->base = variable(&at, false); /* fall through */
        case 0x0e: layout->size = variable(&at, false); break;
        case 0x0d: layout->base = variable(&at, false); break;
        case 0x2e: variable(&at, false); break;
        default: return false;
        }
    }
    return true;
}

/* Returns the start of the function, or 0. Only the encodings that linkers use on these architectures are read. */
static uintptr_t find_layout(const uint8_t *index, uintptr_t counter, struct layout *layout) {
    if (memcmp(index, "\x01\x1b\x03\x3b", 4)) return 0;
    const int32_t *count = (const int32_t *)index + 2, (*table)[2] = (const void *)(count + 1);
    int32_t low = 0;
    for (int32_t high = *count, middle; (middle = (low + high) / 2) > low;)
        *((uintptr_t)(index + table[middle][0]) <= counter ? &low : &high) = middle;
    uintptr_t start = (uintptr_t)(index + table[low][0]);

    const uint8_t *own = index + table[low][1], *own_end = own + 4;
    own_end += fixed(&own, 4);
    const uint8_t *common = own;
    common -= fixed(&own, 4);
    own += 4;
    if (counter - start >= (uint64_t)fixed(&own, 4)) return 0;
    int64_t skipped = variable(&own, false);
    own += skipped;

    const uint8_t *common_end = common + 4;
    common_end += fixed(&common, 4);
    if (common[5] != 'z') return 0;
    common += 5 + strlen((const char *)common + 5) + 1;
    int64_t code_unit = variable(&common, false), unit = variable(&common, true);
    common++;
    skipped = variable(&common, false);
    return follow(common + skipped, common_end, 0, unit, layout) &&
           follow(own, own_end, (counter - start) / code_unit, unit, layout) ? start : 0;
}

/* A library built with frame pointers says no more of the stack pointer once it has set one. So we add up its pushes
 * and the room that its prologue makes, which is `sub $size, %rsp`. */
static int64_t whole_size(const uint8_t *start, const uint8_t *counter, struct layout layout) {
#if defined(__x86_64__)
    for (const uint8_t *at = start; at + 4 <= counter; at++) {
        if (at[0] != 0x48 || (at[1] != 0x83 && at[1] != 0x81) || at[2] != 0xec) continue;
        return fixed(&(const uint8_t *){at + 3}, at[1] == 0x83 ? 1 : 4) - layout.lowest_saved;
    }
    return -layout.lowest_saved;
#else
    (void)start, (void)counter, (void)layout;
    return 0;
#endif
}

static bool step(struct frame *frame, const uint8_t *index, const struct stack *stack) {
    struct layout layout = {0};
    uintptr_t start = find_layout(index, frame->counter - 1, &layout), end = frame->sp + layout.size;
    if (!start || !layout.return_at || (layout.base != SP && layout.base != FP)) return false;
    if (layout.base == FP)
        end = frame->fp ? frame->fp + layout.size : frame->sp + whole_size((void *)start, (void *)frame->counter, layout);
    if (end <= frame->sp || !word_at(stack, end + layout.return_at, &frame->counter)) return false;
    if (layout.fp_at) word_at(stack, end + layout.fp_at, &frame->fp);
    frame->sp = end;
    return true;
}

/* Returns 0 if it cannot tell, and then `sp` is as far up the stack as it came. */
uintptr_t caller_of_libc(uintptr_t counter, uintptr_t *sp) {
    struct frame frame = {counter, *sp, 0};
    struct stack stack = {.from = *sp};
    stack.count = read_words(stack.from, stack.words, sizeof stack.words / sizeof *stack.words);
    for (int i = 0; i < MOST_FRAMES; i++) {
        const struct library *library = library_at(frame.counter);
        if (!library) return frame.counter;
        if (!library->index || !step(&frame, library->index, &stack)) break;
        *sp = frame.sp;
    }
    return 0;
}
