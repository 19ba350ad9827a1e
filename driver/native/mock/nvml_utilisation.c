/* NVML: how busy a GPU and its video engines have been, in all and for each process. */
#include "nvml_abi.h"

#include <time.h>

#define DEVICE_PERIOD (1000 * MS)

enum { KEPT_SAMPLES = 30, ANYONE = 0 };

struct sample {
    unsigned pid;
    uint64_t microseconds;
    unsigned compute, memory, encoder, decoder;
};

struct interval {
    uint64_t start, end;
};

static uint64_t overlap(struct interval interval, uint64_t start, uint64_t end) {
    start = MAX(start, interval.start);
    end = MIN(end, interval.end);
    return end > start ? end - start : 0;
}

static unsigned percent(uint64_t busy, struct interval interval) {
    uint64_t length = interval.end - interval.start;
    return (100 * busy + length / 2) / length;
}

/* How many turns began before `time`. The ring's oldest part, which may be overwritten meanwhile, is not searched. */
static uint64_t turns_before(const struct gpu *gpu, uint64_t oldest, uint64_t count, uint64_t time) {
    while (oldest < count) {
        uint64_t middle = (oldest + count) / 2;
        if (gpu->turns[middle % MOST_TURNS].start < time) oldest = middle + 1;
        else count = middle;
    }
    return count;
}

static unsigned compute_percent(const struct gpu *gpu, uint32_t serial, struct interval interval) {
    uint64_t count = __atomic_load_n(&gpu->turn_count, __ATOMIC_ACQUIRE), busy = 0;
    uint64_t oldest = count - MIN(count, (uint64_t)MOST_TURNS - TURN_MARGIN);
    for (uint64_t next = turns_before(gpu, oldest, count, interval.end); next > oldest; next--) {
        struct turn turn = gpu->turns[(next - 1) % MOST_TURNS];
        if (turn.start + turn.length <= interval.start) break;
        if (serial == ANYONE || (turn.who & ~TURN_WAITING) == serial)
            busy += overlap(interval, turn.start, turn.start + turn.length);
    }
    return percent(busy, interval);
}

static unsigned video_percent(const struct video *video, uint32_t serial, struct interval interval) {
    uint64_t busy = 0;
    for (const struct video_job *job = video->jobs; job < video->jobs + MIN(video->count, MOST_VIDEO_JOBS); job++)
        if (serial == ANYONE || job->serial == serial) busy += overlap(interval, job->start, job->end);
    return percent(busy, interval);
}

/* Brings the record up to the present. */
static struct interval last_period(struct device *device) {
    device_enter(device, false);
    uint64_t end = device->gpu->timeline.clock;
    device_leave(device);
    return (struct interval){end - MIN(end, DEVICE_PERIOD), end};
}

NVML nvmlDeviceGetUtilizationRates(struct device *device, unsigned rates[2]) {
    QUERY(device, rates);
    REQUIRE(!facts->mig_enabled, NVML_NOT_SUPPORTED);
    rates[0] = compute_percent(device->gpu, ANYONE, last_period(device));
    rates[1] = 0;
    return NVML_SUCCESS;
}

static nvmlReturn video_utilisation(struct device *device, enum video_engine engine, unsigned *utilisation,
                                    unsigned *microseconds) {
    QUERY(device, utilisation && microseconds);
    REQUIRE(!facts->mig_enabled, NVML_NOT_SUPPORTED);
    *utilisation = video_percent(&device->gpu->video[engine], ANYONE, last_period(device));
    *microseconds = DEVICE_PERIOD / 1000;
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetEncoderUtilization(struct device *device, unsigned *utilisation, unsigned *microseconds) {
    return video_utilisation(device, ENCODER, utilisation, microseconds);
}

NVML nvmlDeviceGetDecoderUtilization(struct device *device, unsigned *utilisation, unsigned *microseconds) {
    return video_utilisation(device, DECODER, utilisation, microseconds);
}

/* One sample for each period and each live process that shows any use in it, oldest first. A sample appears some
 * time after its period, and is stamped with the period's end. Like `last_seen`, that is in microseconds of the
 * wall clock. */
NVML nvmlDeviceGetProcessUtilization(struct device *device, struct sample *samples, unsigned *count,
                                     uint64_t last_seen) {
    QUERY(device, count);
    REQUIRE(!facts->mig_enabled, NVML_NOT_SUPPORTED);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t wall = now.tv_sec * 1000 * MS + now.tv_nsec, ahead = wall - now_ns(), period = facts->costs.sample_period;
    uint64_t latest = (wall - facts->costs.sample_delay) / period * period;

    const struct gpu *gpu = device->gpu;
    struct sighting clients[MOST_CLIENTS];
    int live = device_clients(device, clients);
    unsigned room = samples ? *count : 0;
    *count = 0;
    for (uint64_t end = latest - (KEPT_SAMPLES - 1) * period; end <= latest; end += period) {
        if (end / 1000 <= last_seen || end - period < ahead) continue;
        struct interval interval = {end - period - ahead, end - ahead};
        for (struct sighting *client = clients; client < clients + live; client++) {
            struct sample sample = {client->pid, end / 1000, compute_percent(gpu, client->serial, interval), 0,
                                    video_percent(&gpu->video[ENCODER], client->serial, interval),
                                    video_percent(&gpu->video[DECODER], client->serial, interval)};
            if (!sample.pid || !(sample.compute | sample.encoder | sample.decoder)) continue;
            if ((*count)++ < room) samples[*count - 1] = sample;
        }
    }
    if (!*count) return NVML_NOT_FOUND;
    if (*count <= room) return NVML_SUCCESS;
    *count += MOST_CLIENTS; /* room for what appears before the second call */
    return NVML_INSUFFICIENT_SIZE;
}
