/* What the agent cannot tell from when we are busy: how much of that time was gaps between short kernels, and how
 * much was spent waiting for peers. The kernels' costs are learned here too. */
#include "flight.h"

/* Short work that ends this soon after it is due, neighbours' turns apart, took the time that we expected. */
#define PROMPT (300 * US)
/* A lane whose launches have waited for room this lately keeps the GPU busy, and has no gaps. */
#define CROWDED_FOR (10 * MS)
/* Work that runs beside a collective is taken to go on for this long after the last of it was seen to finish. */
#define OVERLAP (10 * MS)
/* A collective that overruns by this much has a late peer. Any other kernel must overrun by far more, unless the
 * slice has a limit: its peers then lose their tokens in mid-step, and all ranks must notice for any to gain. */
#define LATE_PEER (5 * MS)
#define IRREGULAR (50 * MS)
#define UNKNOWN_COST (1000000 * SECOND) /* A kernel that has never ended cannot overrun. */

static uint64_t slack(struct gpu *gpu) { return PROMPT + TURN * busy_neighbours(gpu); }

static void report_spin(struct page *page, uint64_t from, uint64_t until) {
    if (from < page->spin_until) from = page->spin_from; /* The same wait, or one beside it. */
    page->spin_from = from;
    page->spin_until = max(until, page->spin_until);
}

/* The lane's work up to `serial` had not ended at `at`. Unless the launch call itself took that time, which a
 * descheduled thread would show too, a kernel that has overrun by far is taken to wait for peers. */
static void note_overrun(struct lane *lane, uint64_t serial, uint64_t at, bool in_call) {
    struct gpu *gpu = lane->context->gpu;
    if (!is_running(lane) || !lane->first || lane->first->serial > serial) return;
    struct kernel *only = lane->first->kernel;
    struct work *last = NULL;
    uint64_t cost = 0, least = 0, sharers = 1 + busy_neighbours(gpu);
    for (struct work *work = lane->first; work && work->serial <= serial; work = work->next) {
        if (!work->kernel) return;
        if (work->kernel != only) only = NULL;
        cost += work->cost;
        least += work->kernel->least ?: work->kernel->collective ? 0 : UNKNOWN_COST;
        last = work;
    }
    if (at > last->due + slack(gpu)) lane->late_at = at;

    uint64_t began = max(lane->since, in_call ? last->launched_at : last->accepted_at), taken = less(at, began);
    if (taken > 4 * cost * sharers + slack(gpu) + TURN)
        for (struct work *work = lane->first; work != last->next; work = work->next) doubt_cost(work->kernel);

    bool limited = gpu->charged->page->lone_rate < MILLION;
    bool irregular = !in_call && taken > 4 * least * sharers + slack(gpu) + (limited ? 2 * LATE_PEER : IRREGULAR);
    if (irregular && only && !only->collective) only->irregular = at;
    if (irregular || (may_wait_for_peers(only) && taken > least * sharers + LATE_PEER))
        report_spin(gpu->charged->page, began + least, at);
}

void note_unfinished(struct lane *lane, uint64_t serial, uint64_t at) { note_overrun(lane, serial, at, false); }

void note_blocking(struct lane *lane, uint64_t serial, uint64_t returned_at) { note_overrun(lane, serial, returned_at, true); }

/* While another stream may have been keeping the GPU busy, this one's gaps are no gaps. */
static bool others_keep_up(struct lane *lane, uint64_t end) {
    struct gpu *gpu = lane->context->gpu;
    if (gpu->long_lane != lane && gpu->long_until > lane->since) return false;
    for (struct lane *other = gpu->lanes; other; other = other->next)
        if (other != lane && is_running(other) && (other->long_count || other->late_at + CROWDED_FOR > end))
            return false;
    return true;
}

/* A program that launches short kernels more slowly than they run is busy all the while, by our count. We report
 * what the kernels took instead, but only if they ended when kernels of that length should have. */
static void report_gaps(struct lane *lane, uint64_t work, uint64_t gaps, bool all_short, uint64_t end) {
    struct gpu *gpu = lane->context->gpu;
    if (lane->late_at > lane->since || lane->crowded_at + CROWDED_FOR > end || !others_keep_up(lane, end)) return;
    uint64_t span = less(end, max(lane->since, gpu->sparse_until));
    if (!all_short) span = min(span, gaps);
    gpu->sparse_until = max(gpu->sparse_until, end);
    struct page *page = gpu->charged->page;
    page->sparse_work += all_short ? work : 0;
    page->sparse_gaps += gaps;
    page->sparse_time += span;
}

/* The lane's work before `after` has finished, at `end`. A wait among it was too brief to be seen. */
void note_finished(struct lane *lane, struct work *after, uint64_t end) {
    struct gpu *gpu = lane->context->gpu;
    uint64_t short_cost = 0, long_cost = 0, gaps = 0;
    for (struct work *work = lane->first; work != after; work = work->next) {
        gaps += work->gap;
        if (!work->kernel) continue;
        *(work->is_short && is_short(work->kernel) ? &short_cost : &long_cost) += work->cost;
        work->kernel->count += work->is_short && is_short(work->kernel);
        if (work->kernel->collective) continue;
        gpu->worked_serial = work->serial;
        gpu->worked_at = end;
    }
    report_gaps(lane, short_cost, gaps, !long_cost, end);
    if (!long_cost) return;
    gpu->long_lane = lane;
    gpu->long_until = end;
    uint64_t span = less(end, lane->since), idle = min(gaps, span / 2);
    double scale = (double)less(span - idle, short_cost) / long_cost;
    for (struct work *work = lane->first; work != after; work = work->next)
        if (work->kernel && !(work->is_short && is_short(work->kernel))) learn_cost(work->kernel, work->cost * scale, end);
}

/* The oldest launch in flight waits for no other, so it is running. Later ones may be held behind it by events, and
 * count as running only while they are seen to finish. */
void time_collectives(struct gpu *gpu, uint64_t now) {
    if (gpu->meeting_at) gpu->charged->page->meeting_time += less(now, gpu->meeting_at);
    struct work *oldest = NULL;
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next)
        if (lane->first && lane->first->kernel && (!oldest || lane->first->serial < oldest->serial)) oldest = lane->first;
    bool meeting =
        oldest && oldest->kernel->collective && (gpu->worked_serial < oldest->serial || now > gpu->worked_at + OVERLAP);
    gpu->meeting_at = meeting ? max(now, gpu->meeting_at) : 0;
}
