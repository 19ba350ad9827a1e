/* This process's part of its slices' memory. The agent keeps the ledger, since a slice has many processes.
 *
 * Every message states a total, never a change, so one that is lost or repeated does no lasting harm. */
#include "shim.h"

/* How long an allocation that needs the agent's word waits for it to come back. */
#define OUTAGE_PATIENCE (20 * SECOND)

enum answer { YES, NO, UNKNOWN };

/* Raises what `slice` holds by up to `*wanted` bytes, and lowers `*wanted` by as much. */
static enum answer grow(struct slice *slice, uint64_t *wanted) {
    uint64_t most = slice->held + *wanted, least = slice->next ? slice->held : most;
    struct message message = {.kind = ASK, .a = least, .b = most};
    if (clock_now() < slice->page->lease_until && call(slice, &message) && message.kind != LATER) {
        if (message.kind != GRANTED) return NO;
        most = message.a;
    } else {
        /* The agent divided the slice's free memory among its processes, for just this case. */
        most = max(slice->held, min(most, slice->page->lone_memory));
        tell(slice, KEEP, most < least ? slice->held : most);
        if (most < least) return least > slice->page->memory ? NO : UNKNOWN;
        /* To shrink the slice, the agent lowers our part and then listens. So it has heard us, or we see that. */
        if (most > max(slice->held, slice->page->lone_memory)) {
            tell(slice, KEEP, slice->held);
            return UNKNOWN;
        }
    }
    *wanted -= most - slice->held;
    slice->held = most;
    return YES;
}

static void give_back(struct gpu *gpu, uint64_t bytes) {
    for (struct slice *slice = gpu->slices; slice && bytes; slice = slice->next) {
        uint64_t part = min(bytes, slice->held);
        if (part) tell(slice, KEEP, slice->held -= part);
        bytes -= part;
    }
}

static enum answer take_if_room(struct gpu *gpu, uint64_t bytes) {
    uint64_t wanted = bytes;
    enum answer answer = YES;
    for (struct slice *slice = gpu->slices; slice && wanted; slice = slice->next) answer = grow(slice, &wanted);
    if (answer == YES)
        gpu->used += bytes;
    else
        give_back(gpu, bytes - wanted);
    return answer;
}

static void take_anyway(struct gpu *gpu, uint64_t bytes) {
    gpu->used += bytes;
    tell(gpu->slices, KEEP, gpu->slices->held += bytes);
}

static void release(struct gpu *gpu, uint64_t bytes) {
    gpu->used -= bytes;
    give_back(gpu, bytes);
}

static enum answer try_charge(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    return take_if_room(gpu, bytes);
}

/* Books `bytes` before they are allocated, if the slices have room. */
bool charge(struct gpu *gpu, uint64_t bytes) {
    uint64_t give_up = clock_now() + OUTAGE_PATIENCE;
    enum answer answer;
    while ((answer = try_charge(gpu, min(bytes, NEVER))) == UNKNOWN && clock_now() < give_up) usleep(20000);
    return answer == YES;
}

/* Books what the driver has taken and will not yet give back, room or no room. */
void overcharge(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    take_anyway(gpu, bytes);
}

void refund(struct gpu *gpu, uint64_t bytes) {
    if (!gpu || !bytes) return;
    LOCKED(&gpu->memory_lock);
    release(gpu, bytes);
}

/* True if there is no overdraft, or if the slices have room for it by now. */
bool pay_overdraft(struct gpu *gpu) {
    if (!gpu->overdraft) return true;
    LOCKED(&gpu->memory_lock);
    uint64_t bytes = gpu->overdraft;
    release(gpu, bytes);
    if (take_if_room(gpu, bytes) == YES)
        gpu->overdraft = 0;
    else
        take_anyway(gpu, bytes);
    return !gpu->overdraft;
}

static void book_unseen(struct gpu *gpu, uint64_t bytes) {
    uint64_t more = less(bytes, gpu->unseen), fewer = less(gpu->unseen, bytes);
    gpu->unseen = bytes;
    gpu->overdraft = less(gpu->overdraft, fewer);
    release(gpu, fewer);
    if (gpu->has_importers && bytes <= gpu->unseen_unshared) {
        gpu->has_importers = false;
        count_obstacles(HAS_SHARED_HANDLES, -1);
    }
    if (!more || take_if_room(gpu, more) == YES) return;
    take_anyway(gpu, more);
    *own_light(gpu->slices) |= MAY_EXCEED;
    if (!gpu->overdraft) gpu->overdrawn_at = clock_now();
    gpu->overdraft += more;
}

/* Refunds up to so many of the unseen bytes. */
void drop_unseen(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    book_unseen(gpu, less(gpu->unseen, bytes));
}

/* Bytes that are booked already stay so until NVML is seen not to count them. */
void move_to_unseen(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    gpu->unseen += bytes;
}

/* Exported memory that we have released. It is an obstacle until the unseen bytes are back where they were. */
void leave_to_importers(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    if (!gpu->has_importers) {
        gpu->unseen_unshared = gpu->unseen;
        count_obstacles(HAS_SHARED_HANDLES, +1);
    }
    gpu->has_importers = true;
    gpu->unseen += bytes;
}

/* Call before measuring, so that these bytes are not taken for the end of exported memory. */
void note_unloaded(struct gpu *gpu, uint64_t bytes) {
    LOCKED(&gpu->memory_lock);
    gpu->unseen_unshared = less(gpu->unseen_unshared, bytes);
}

void count_managed(struct gpu *gpu, int64_t change) {
    LOCKED(&gpu->memory_lock);
    gpu->managed += change;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) slice->page->managed = gpu->managed;
}

/* All that NVML says this process holds, or 0 if that cannot be learned. */
static uint64_t ask_nvml(struct gpu *gpu, bool only_a_context) {
    struct message message = {.kind = MEASURE, .a = !only_a_context};
    uint64_t held = call(gpu->slices, &message) && message.kind == GRANTED ? message.a : 0;
    if (held) gpu->in_nvml = true;
    return held;
}

/* Books what NVML counts beyond our allocations. What the slices cannot hold is an overdraft. False if NVML cannot
 * say. */
bool measure(struct gpu *gpu) {
    LOCKED(&gpu->memory_lock);
    uint64_t held = clock_now() < gpu->slices->page->lease_until ? ask_nvml(gpu, false) : 0;
    if (held) book_unseen(gpu, less(held + gpu->managed, gpu->used - gpu->unseen));
    return held;
}

/* What a new context has cost by NVML, given that `booked` is charged for it; `guess` if that cannot be learned. */
uint64_t context_cost(struct gpu *gpu, uint64_t booked, uint64_t guess) {
    LOCKED(&gpu->memory_lock);
    uint64_t besides = less(gpu->used - booked, gpu->managed), held = ask_nvml(gpu, gpu->used == booked);
    return less(held, besides) ?: guess;
}

uint64_t slice_total(struct gpu *gpu) {
    uint64_t total = 0;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) total += slice->page->memory;
    return total;
}

uint64_t slice_free(struct gpu *gpu) {
    LOCKED(&gpu->memory_lock);
    uint64_t total = 0;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) {
        struct message message = {.kind = ASK, .a = slice->held, .b = slice->held};
        bool answered = clock_now() < slice->page->lease_until && call(slice, &message) && message.kind == GRANTED;
        total += answered ? message.b : less(slice->page->lone_memory, slice->held);
    }
    return total;
}
