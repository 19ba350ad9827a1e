/* Whether a launch may go now, and telling the agent and the neighbours what we are doing.
 *
 * The agent writes a deadline, and whom to yield to. The rest is read from shared memory, so a launch costs no
 * message, and a gap in a neighbour's work is filled without the agent. */
#include <sched.h>
#include <stdatomic.h>

#include "shim.h"

/* A light must be off this long before we take it for a gap: a program that synchronises and launches again
 * has not paused, and a long kernel slipped in there would cost it dearly. */
#define LINGER (80 * US)
#define NAP (10 * MS) /* The longest a waiter sleeps, so that its heartbeat stays fresh. */
#define LONE_BURST (20 * MS)
/* Without the token, work that makes no progress for this long may be waiting for a peer. */
#define STUCK_AFTER (1200 * US)

static uint64_t busy_time(struct slice *slice, uint64_t now) {
    return slice->busy_before + (slice->state == BUSY ? less(now, slice->changed_at) : 0);
}

/* With the agent gone, we keep to our part of the limit by ourselves. */
static bool pace(struct slice *slice, uint64_t now) {
    uint64_t rate = slice->page->lone_rate, busy = max(busy_time(slice, now), slice->paced_busy);
    if (rate >= MILLION) return true;
    if (slice->paced_at) {
        slice->allowance += min(less(now, slice->paced_at), 1000 * SECOND) * rate / MILLION;
        slice->allowance -= busy - slice->paced_busy;
        if (slice->allowance > (int64_t)LONE_BURST) slice->allowance = LONE_BURST;
    }
    slice->paced_at = now;
    slice->paced_busy = busy;
    return slice->allowance >= 0;
}

static bool must_yield(struct slice *slice) {
    struct page *page = slice->page;
    for (uint64_t i = 0, count = min(page->yield_words, SEATS / 8); i < count; i++)
        if (page->yield_to[i] & row(slice)->words[i]) return true;
    return false;
}

/* If our limit has stopped us, and another GPU's work is stuck without its own token, that work may be
 * spinning until our half of a collective arrives. One launch at a time goes through, and is owed. */
static bool peer_is_stuck(struct gpu *gpu, struct slice *slice, uint64_t now) {
    uint64_t rows = min(slice->page->rescue_rows, ROWS);
    for (uint64_t i = 0; i < rows && !gpu->running; i++) {
        uint64_t at = slice->node[i].stuck_at;
        if (i != slice->page->row && at > gpu->progress_at + STUCK_AFTER && at + 2 * STUCK_AFTER > now) return true;
    }
    return false;
}

static bool has_time(struct slice *slice, uint64_t now) { return now < slice->page->open_until; }

static bool is_open(struct gpu *gpu, struct slice *slice, uint64_t now) {
    if (now >= slice->page->lease_until) return pace(slice, now);
    slice->paced_at = 0;
    return has_time(slice, now) ? !must_yield(slice) : peer_is_stuck(gpu, slice, now);
}

/* The slice under which a launch may go now, or NULL. */
struct slice *open_slice(struct gpu *gpu, uint64_t now) {
    if (is_open(gpu, gpu->charged, now)) return gpu->charged;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next)
        if (slice != gpu->charged && is_open(gpu, slice, now)) return slice;
    return NULL;
}

/* How many other processes of this GPU show `bit` in their lights. */
unsigned count_lights(struct gpu *gpu, uint8_t bit) {
    struct lights *lights = row(gpu->charged);
    unsigned count = 0;
    for (unsigned i = 0; i < SEATS / 8; i++)
        for (uint64_t word = lights->words[i] & bit * 0x0101010101010101ull; word; word &= word - 1) count++;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) count -= count && *own_light(slice) & bit;
    return count;
}

static void set_light(struct slice *slice, bool lit, uint64_t now) {
    struct lights *lights = row(slice);
    bool dimmed = slice->lit && !lit;
    if (dimmed) lights->dimmed_at = now;
    slice->lit = lit;
    if ((*own_light(slice) & HAS_WORK) != lit) *own_light(slice) ^= HAS_WORK;
    if (dimmed && atomic_fetch_add(&lights->dimmed, 2) & 1) {
        atomic_fetch_and(&lights->dimmed, ~1u);
        futex_wake(&lights->dimmed);
    }
}

/* Brings the page and the lights up to date with a change that happened at `at`. */
void publish(struct gpu *gpu, uint64_t at) {
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) {
        struct page *page = slice->page;
        /* A launch that waits for room behind a copy could not use the GPU, and one that rests does not want to. */
        bool eager = gpu->token_waiters || (gpu->room_waiters && !gpu->held_up);
        enum state state = gpu->running && slice == gpu->charged ? BUSY : eager || gpu->resting ? WAITING : IDLE;
        set_light(slice, state == BUSY || (eager && has_time(slice, at)), at);
        if (state == slice->state) continue;
        slice->busy_before = busy_time(slice, at);
        slice->changed_at = max(at, slice->changed_at);
        slice->state = state;
        page->heartbeat = max(at, page->heartbeat);
        page->edges[page->edge_count % EDGES] = (slice->changed_at & ~3ull) | state;
        page->edge_count++;
        if (state == WAITING && page->must_ring) tell(slice, RING, 0);
    }
}

/* Without it the agent takes us for stopped, and lets our neighbours go on. */
void heartbeat(struct gpu *gpu, uint64_t now) {
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) slice->page->heartbeat = now;
}

void note_progress(struct gpu *gpu, uint64_t now) {
    struct slice *slice = gpu->charged;
    heartbeat(gpu, now);
    if (gpu->running && now > max(slice->page->open_until, gpu->progress_at) + STUCK_AFTER) row(slice)->stuck_at = now;
}

static void linger(struct gpu *gpu, struct lights *lights) {
    uint64_t until = min(lights->dimmed_at, clock_now()) + LINGER;
    pthread_mutex_unlock(&gpu->flight_lock);
    while (clock_now() < until) sched_yield();
    pthread_mutex_lock(&gpu->flight_lock);
}

static uint64_t busy_since(struct page *page, uint64_t from, uint64_t until) {
    uint64_t busy = 0, count = page->edge_count;
    for (uint64_t back = 1; back <= min(count, EDGES) && until > from; back++) {
        uint64_t edge = page->edges[(count - back) % EDGES];
        if ((edge & 3) == BUSY) busy += less(until, max(edge, from));
        until = edge;
    }
    return busy;
}

/* The agent's figure, brought up to date. A job with short steps makes many collectives between two of its figures. */
uint64_t debt(struct slice *slice, uint64_t now) {
    struct page *page = slice->page;
    uint64_t rate = min(page->debt_rate, MILLION), at = page->debt_at;
    if (!rate || now >= page->lease_until) return 0;
    int64_t owed = (int64_t)page->debt + (int64_t)busy_since(page, at, now) -
                   (int64_t)(min(less(now, at), SECOND) * rate / MILLION);
    return owed > 0 ? owed : 0;
}

/* Sleeps until the token may have come. The caller looks again. */
void wait_for_token(struct gpu *gpu) {
    uint64_t now = clock_now();
    heartbeat(gpu, now);
    publish(gpu, now);
    bool yielding = false, polling = false;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) {
        yielding |= has_time(slice, now);
        polling |= slice->page->rescue_rows || now >= slice->page->lease_until;
    }
    struct lights *lights = row(gpu->charged);
    _Atomic uint32_t *word = yielding ? &lights->dimmed : &lights->opened;
    uint32_t seen = atomic_fetch_or(word, 1) | 1;
    if (open_slice(gpu, now)) return;
    sleep_unlocked(gpu, word, seen, polling ? MS : NAP);
    if (yielding && open_slice(gpu, clock_now())) linger(gpu, lights);
}
