/* Holds a launch until its slice has the token and the queue has room.
 *
 * Losing the token does not stop what is already queued, so queues are kept short. */
#include <sched.h>

#include "flight.h"

#define MOST_QUEUED 256 /* With their events, well within the driver's own queue. */
/* A kernel that was quick may be slow on the next input. So a stream that has run dry queues only this many launches,
 * and one more for each that finishes. Beside a busy neighbour they must last through its turns. */
#define FIRST_QUEUED 8
#define FIRST_QUEUED_BESIDE_OTHERS 128
/* So many quick launches may always follow a running kernel, which may be waiting for them to be queued. XLA times
 * its candidates behind such a kernel. */
#define ALWAYS_BEHIND 4
#define QUICK (1 * MS)
#define LONGEST_SPIN (300 * US) /* For room that is about to come. */

/* A queue that does not move may be waiting for something that this thread has yet to launch, on another
 * stream or another GPU. So after a while the launch goes anyway, and queues may be deep for a time. */
#define STALL (500 * MS)
#define DEEP (1 * SECOND)
#define DEEP_AT_FIRST (10 * SECOND)
#define DEEP_AT_MOST (600 * SECOND)

static uint64_t depth(struct gpu *gpu, uint64_t now) {
    return max(gpu->charged->page->depth, now < gpu->deep_until ? DEEP : 0);
}

static uint64_t remaining(struct lane *lane, uint64_t now) {
    return lane->weight - (is_running(lane) ? min(lane->first->cost, less(now, lane->since)) : 0);
}

/* Of the whole GPU. A stream that is held up, or runs a collective, delays only its own launches. */
static uint64_t queued(struct lane *lane, uint64_t now) {
    uint64_t total = remaining(lane, now);
    for (struct lane *other = lane->context->gpu->lanes; other; other = other->next)
        if (other != lane && other->first && is_running(other) && !other->first->kernel->collective)
            total += remaining(other, now);
    return total;
}

static unsigned window(struct lane *lane, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    if (lane->finished >= MOST_QUEUED || now < gpu->deep_until || gpu->charged->page->depth >= NEVER) return MOST_QUEUED;
    return min(lane->finished + (busy_neighbours(gpu) ? FIRST_QUEUED_BESIDE_OTHERS : FIRST_QUEUED), MOST_QUEUED);
}

/* Whether the launches with no event after them are half of what may be queued. Room comes only as events are passed. */
bool is_half_unmarked(struct lane *lane, uint64_t now) {
    return 2 * lane->unmarked_cost >= depth(lane->context->gpu, now) ||
           (2 * lane->unmarked >= FIRST_QUEUED && 2 * lane->unmarked >= window(lane, now));
}

static bool is_quick(const struct kernel *kernel) { return kernel && (is_short(kernel) || kernel->cost < QUICK); }

static bool may_follow_first(struct lane *lane, const struct kernel *next) {
    if (lane->count > ALWAYS_BEHIND || !is_quick(next) || next == lane->first->kernel) return false;
    for (struct work *work = lane->first->next; work; work = work->next)
        if (!is_quick(work->kernel)) return false;
    return true;
}

bool has_room(struct lane *lane, const struct kernel *next, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    if (!lane->first || (!lane->first->kernel && lane->count == 1) || gpu->charged->page->depth >= NEVER) return true;
    if (lane->count >= FIRST_QUEUED && lane->count >= window(lane, now)) return false;
    return queued(lane, now) < depth(gpu, now) || may_follow_first(lane, next);
}

static bool launches_on_other_gpus(struct gpu *gpu) {
    for (struct gpu *other = gpus; other; other = other->next)
        if (other != gpu && other->watched) return true;
    return false;
}

/* If a process with one GPU is in a collective, its streams wait for other processes, which a deeper queue would not
 * hurry. */
static void deepen(struct lane *lane, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    struct kernel *kernel = lane->first ? lane->first->kernel : NULL;
    /* It may just be long. Then more of the same must not be taken for short. */
    if (kernel && !kernel->collective) kernel->cost = max(kernel->cost, less(now, lane->since));
    for (struct lane *any = gpu->lanes; any && !launches_on_other_gpus(gpu); any = any->next)
        if (any->first && may_wait_for_peers(any->first->kernel)) return;
    bool recurs = now < gpu->deep_until + DEEP_AT_FIRST;
    gpu->deep_for = min(max(recurs ? 2 * gpu->deep_for : 0, DEEP_AT_FIRST), DEEP_AT_MOST);
    gpu->deep_until = now + gpu->deep_for;
}

/* Waits until there may be room. True if the lane has stalled since `began`, and the launch should go. */
static bool wait_for_room(struct lane *lane, uint64_t began, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    uint64_t give_up = max(began, lane->since) + max(STALL, 4 * lane->first->cost);
    if (now >= give_up) {
        deepen(lane, now);
        return true;
    }
    if (lane->finished < MOST_QUEUED && lane->cost < QUICK && now < began + LONGEST_SPIN) {
        /* The queue is too short to last until the watcher next looks. */
        mark(lane);
        poll_lane(lane);
        announce(gpu, clock_now());
        UNLOCKED(lane->context, sched_yield());
        return false;
    }
    lane->crowded = true;
    lane->crowded_at = now;
    if (lane->cost < QUICK) wake_watcher(gpu);
    sleep_unlocked(gpu, &gpu->room, gpu->room, give_up - now);
    return false;
}

/* A rank pays its debt just before a collective, by leaving the GPU alone for as long as it owes. Resting until the
 * debt was gone would take several times that, its peers would spin meanwhile and owe more still, and each
 * collective would be slower than the last. This way all ranks owe the same after one step. False if it need not wait. */
static bool rest(struct lane *lane, struct slice *slice, uint64_t began, uint64_t now) {
    struct gpu *gpu = lane->context->gpu;
    uint64_t owed = debt(slice, now), give_up = now < gpu->deep_until ? began : began + STALL;
    if (!owed) return false;
    bool draining = gpu->running && now < give_up;
    if (gpu->running && !draining && launches_on_other_gpus(gpu) && now >= gpu->deep_until) deepen(lane, now);
    uint64_t until = draining ? give_up : (gpu->running ? began : gpu->progress_at) + owed;
    if (now >= until) return false;
    gpu->resting++;
    publish(gpu, now);
    heartbeat(gpu, now);
    sleep_unlocked(gpu, &gpu->room, gpu->room, min(until - now, 10 * MS));
    gpu->resting--;
    return true;
}

/* `now` is kept up to date. A launch that a hold finds here goes at once, since the hold waits for it to end. */
void await_admission(struct lane *lane, struct kernel *kernel, uint64_t *now) {
    struct gpu *gpu = lane->context->gpu;
    bool stalled = false, rested = !may_wait_for_peers(kernel);
    for (uint64_t began = *now; !exiting && (!is_holding() || captures); *now = clock_now()) {
        bool room = stalled || has_room(lane, kernel, *now);
        if (room && !rested && rest(lane, gpu->charged, began, *now)) continue;
        rested |= room;
        if (gpu->resting && !may_wait_for_peers(kernel)) {
            /* Another thread's rest pays nothing unless this one rests too. */
            sleep_unlocked(gpu, &gpu->room, gpu->room, MS);
            continue;
        }
        struct slice *slice = room ? open_slice(gpu, *now) : NULL;
        if (slice) {
            gpu->charged = slice;
            return;
        }
        unsigned *waiters = room ? &gpu->token_waiters : &gpu->room_waiters;
        ++*waiters;
        if (room)
            wait_for_token(gpu);
        else
            stalled = wait_for_room(lane, began, *now);
        --*waiters;
    }
}
