/* Follows the `hold` in each slice's page, and writes there what the agent must know to suspend and resume.
 *
 * The driver checkpoints a whole process. So all calls wait while any one slice is held. */
#include <stdatomic.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "flight.h"
#include "hold.h"

#define SAMPLE_EVERY (100 * MS) /* While the program makes calls. So a call reads no clock. */
/* On x86-64 a stub has no fence. This is far longer than its count can take to be seen by other cores. */
#define SETTLE (1 * MS)
#define SLOWEST_DRAIN_CHECK (20 * MS)
#define LOOK_EVERY (1 * SECOND) /* For calls that got past us. */
#define LOOK_AGAIN (50 * MS)
#define EXPLAIN_AFTER (5 * SECOND)

#define EACH_SEATED(slice)                                                                                    \
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)                                                        \
        for (struct slice *slice = gpu->slices; slice; slice = slice->next)                                   \
            if (slice->page)

pthread_mutex_t hold_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic bool sampling;

static struct page *_Atomic first_page; /* The one at which the program's threads knock. */
static uint64_t next_sample, held_from, next_look;
static bool explained;

void hold_after_fork(void) {
    hold_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    first_page = NULL;
    sampling = false;
    next_sample = 0;
    calls_after_fork();
    strays_after_fork();
}

static _Atomic uint32_t *futex_of(struct page *page) { return (_Atomic uint32_t *)&page->knock; }

void knock_at(struct page *page) {
    if (!page) return;
    page->knock++;
    futex_wake(futex_of(page));
}

void knock(void) { knock_at(first_page); }

/* In this order, since a call may leave a capture or work behind it. */
static bool is_using_gpu(void) {
    if (any_call_under_way() || captures) return true;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) {
        LOCKED(&gpu->flight_lock);
        /* Once the process exits, nobody follows its work. */
        if (!exiting && any_in_flight(gpu)) return true;
    }
    return false;
}

/* Returns how soon to come again. */
static uint64_t sample(uint64_t now) {
    if (now < next_sample && !is_holding()) return next_sample - now;
    sampling = false;
    if (atomic_fetch_or(&attention, NOTE_NEXT) & NOTE_NEXT && !is_using_gpu()) return FOR_GOOD;
    sampling = true;
    last_call = now;
    next_sample = now + SAMPLE_EVERY;
    return SAMPLE_EVERY;
}

static void begin_holding(void) {
    waiting_since = 0;
    explained = false;
    watch_for_exit(true);
    attention |= HOLDING;
    held_from = clock_now();
}

static void stop_holding(void) {
    attention &= ~(HOLDING | SEALED);
    wake_held_calls();
    watch_for_exit(false);
}

/* Once the program has left the driver, we leave it too. */
static void try_to_seal(void) {
    if (is_using_gpu()) return;
    attention |= SEALED;
    if (own_calls || is_using_gpu()) {
        attention &= ~SEALED;
        if (captures) wake_held_calls();
        return;
    }
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) {
        LOCKED(&gpu->flight_lock);
        spoil_samples(gpu);
    }
    note_threads();
    next_look = 0;
}

static uint64_t drain(uint64_t now) {
    if (now >= held_from + SETTLE) try_to_seal();
    sample(now);
    return attention & SEALED ? LOOK_EVERY : min(max(less(now, held_from) / 8, SETTLE), SLOWEST_DRAIN_CHECK);
}

/* A thread that is seen in the driver twice running is waiting there. */
static uint64_t catch_strays(uint64_t now) {
    if (waiting_since && !in_exit) return FOR_GOOD;
    if (in_exit) next_look = min(next_look, now + LOOK_AGAIN);
    if (now < next_look) return next_look - now;
    unsigned sightings = look_for_strays();
    if (sightings > 1 && in_exit) end_at_once();
    if (sightings > 1) note_waiting();
    next_look = now + (sightings || in_exit ? LOOK_AGAIN : LOOK_EVERY);
    return next_look - now;
}

/* The agent reads the rest again once it has seen `held`, which therefore comes last. */
static void write_page(struct slice *slice, uint64_t now) {
    struct page *page = slice->page;
    uint64_t hold = is_holding() ? page->hold : 0, since = hold && !in_exit ? waiting_since : 0;
    page->obstacles = obstacles();
    page->last_call = max(last_call, 1);
    bool rings = slice->socket >= 0 && atomic_exchange(&page->waiting_since, since) != since && since;
    page->held = attention & SEALED ? hold : 0;
    if (rings) tell(slice, RING, 0);
    if (!since || slice->socket >= 0 || explained || now < since + EXPLAIN_AFTER) return;
    explained = true;
    dprintf(STDERR_FILENO, "gpuslice: a CUDA call is waiting, since the slice in %s is suspended and its agent is not "
                           "running; the call goes on when the agent has been started again\n", slice->directory);
}

/* Returns how soon it should be called again. */
static uint64_t review_hold(void) {
    LOCKED(&hold_lock);
    bool wanted = false;
    EACH_SEATED(slice) wanted |= slice->page->hold != 0;
    if (wanted && !is_holding()) begin_holding();
    if (!wanted && is_holding()) stop_holding();
    uint64_t now = clock_now(), wait = !wanted ? sample(now) : attention & SEALED ? catch_strays(now) : drain(now);
    EACH_SEATED(slice) write_page(slice, now);
    return wait;
}

void tend_hold(void) {
    if (review_hold() <= SAMPLE_EVERY) knock();
}

void show_obstacles(void) {
    LOCKED(&hold_lock);
    EACH_SEATED(slice) slice->page->obstacles = obstacles();
}

static void *listen_to(void *argument) {
    struct page *page = argument;
    prctl(PR_SET_NAME, "gpuslice-hold");
    for (;;) {
        uint32_t seen = *futex_of(page);
        futex_wait(futex_of(page), seen, review_hold());
    }
    return NULL;
}

/* A hold in the new page is in force when this returns. */
void follow_hold(struct slice *slice) {
    if (!slice->followed) slice->followed = start_thread(listen_to, slice->page);
    atomic_compare_exchange_strong(&first_page, &(struct page *){NULL}, slice->page);
    review_hold();
    knock_at(slice->page);
}
