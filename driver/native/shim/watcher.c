/* Two threads for each GPU. One polls the work in flight. The other tells the agent that this process is not
 * stopped, and never calls the driver, where the first may be blocked for as long as a kernel runs. */
#include <stdlib.h>
#include <sys/prctl.h>

#include "flight.h"

#define FASTEST_POLL (100 * US)
#define STEADY_POLL (500 * US) /* While launches keep coming, or work is held up by a wait. */
#define SLOWEST_POLL (1 * MS)
#define BEAT (20 * MS)
#define IDLE_BEATS 50 /* After which that thread sleeps too. */
/* How long the exiting thread waits for a poll to end. It may hold the lock itself, if a signal handler exits. */
#define EXIT_PATIENCE (100 * MS)

_Atomic bool exiting;

/* Often near the moment when the last work should end, and seldom before or long after it. */
static uint64_t next_poll(struct gpu *gpu) {
    uint64_t now = clock_now(), wait = SLOWEST_POLL;
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next) {
        if (!lane->first) continue;
        uint64_t due = max(lane->since + lane->cost, lane->due);
        bool launching = !lane->crowded && lane->last->is_short && now < lane->last->launched_at + SHORT / 2;
        if (!is_running(lane))
            wait = min(wait, min(less(now, lane->since) / 4, STEADY_POLL));
        else
            wait = min(wait, launching ? STEADY_POLL : due > now ? (due - now) / 2 : (now - due) / 4);
    }
    return max(wait, FASTEST_POLL);
}

static void poll_all(struct gpu *gpu) {
    for (struct lane *lane = gpu->lanes; lane; lane = lane->next) {
        if (!lane->first) continue;
        bool ran = is_running(lane);
        poll_lane(lane);
        announce(gpu, ran == is_running(lane) ? clock_now() : lane->since);
    }
    collect_samples(gpu);
    note_progress(gpu, clock_now());
}

static void *watch(void *argument) {
    struct gpu *gpu = argument;
    prctl(PR_SET_NAME, "gpuslice");
    prctl(PR_SET_TIMERSLACK, 10 * US);
    ignore_this_thread();
    for (bool relaxed = false;;) {
        gpu->polling = true;
        if (exiting) break;
        bool may_ask = begin_own_calls();
        if (may_ask && !relaxed) set_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
        relaxed |= may_ask;
        pthread_mutex_lock(&gpu->flight_lock);
        if (may_ask) {
            poll_all(gpu);
            end_own_calls();
        }
        gpu->parked = !any_in_flight(gpu);
        uint64_t wait = gpu->parked ? FOR_GOOD : next_poll(gpu);
        uint32_t seen = gpu->work;
        pthread_mutex_unlock(&gpu->flight_lock);
        gpu->polling = false;
        futex_wait(&gpu->work, seen, wait);
    }
    gpu->polling = false;
    return NULL;
}

static void *keep_beating(void *argument) {
    struct gpu *gpu = argument;
    prctl(PR_SET_NAME, "gpuslice-beat");
    for (unsigned idle = 0; !exiting; idle = gpu->running ? 0 : idle + 1) {
        heartbeat(gpu, clock_now());
        if (idle >= IDLE_BEATS) gpu->beating = 0;
        if (idle >= IDLE_BEATS && !gpu->running)
            futex_wait(&gpu->beating, 0, FOR_GOOD);
        else
            futex_wait(&gpu->beating, gpu->beating, BEAT);
    }
    return NULL;
}

/* The driver takes itself apart at exit, and must not be polled meanwhile. It was there before us, so it goes after. */
static void stop_watching(void) {
    exiting = true;
    uint64_t give_up = clock_now() + EXIT_PATIENCE;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        while (gpu->polling && clock_now() < give_up) usleep(100);
}

bool start_watching(struct gpu *gpu) {
    if (gpu->watched) return true;
    if (!gpu->has_beat) gpu->has_beat = start_thread(keep_beating, gpu);
    if (gpu->has_beat && (gpu->watched = start_thread(watch, gpu))) atexit(stop_watching);
    return gpu->watched;
}

void wake_watcher(struct gpu *gpu) {
    gpu->parked = false;
    gpu->work++;
    futex_wake(&gpu->work);
}

void start_beating(struct gpu *gpu) {
    if (gpu->beating) return;
    gpu->beating = 1;
    futex_wake(&gpu->beating);
}
