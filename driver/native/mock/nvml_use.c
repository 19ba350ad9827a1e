/* NVML: memory, processes and utilisation. */
#include "nvml_abi.h"

#include <time.h>

#define SAMPLE_PERIOD (1000 * MS)
#define NO_INSTANCE 0xffffffffu

struct memory {
    uint64_t total, free, used;
};

struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};

struct process {
    unsigned pid;
    uint64_t memory;
    unsigned gpu_instance, compute_instance;
};

struct sample {
    unsigned pid;
    uint64_t microseconds;
    unsigned compute, memory, encoder, decoder;
};

/* What is asked of a card covers its MIG instances. */
static bool covers(struct device *device, struct device *part) {
    return part == device || nvml_is_instance(part, device);
}

static uint64_t used(struct device *device) {
    uint64_t bytes = 0;
    for (int i = 0; i < nvml_device_count; i++)
        if (covers(device, nvml_devices[i])) bytes += device_used(nvml_devices[i]);
    return bytes;
}

NVML nvmlDeviceGetMemoryInfo(struct device *device, struct memory *memory) {
    QUERY(device, memory);
    uint64_t taken = facts->reserved + used(device);
    *memory = (struct memory){facts->memory, facts->memory - taken, taken};
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetMemoryInfo_v2(struct device *device, struct memory_v2 *memory) {
    QUERY(device, memory);
    REQUIRE(memory->version == (2 << 24 | sizeof *memory), NVML_VERSION_MISMATCH);
    uint64_t taken = used(device), left = facts->memory - facts->reserved - taken;
    *memory = (struct memory_v2){memory->version, facts->memory, facts->reserved, left, taken};
    return NVML_SUCCESS;
}

/* Processes outside the caller's pid namespace are left out. */
NVML nvmlDeviceGetComputeRunningProcesses_v3(struct device *device, unsigned *count, struct process *processes) {
    QUERY(device, count && (processes || !*count));
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < nvml_device_count; i++) {
        if (!covers(device, nvml_devices[i])) continue;
        struct sighting clients[MOST_CLIENTS];
        int instance = nvml_devices[i]->gpu->facts.mig_index, live = device_clients(nvml_devices[i], clients);
        for (struct sighting *client = clients; client < clients + live; client++) {
            if (!client->pid || !client->memory || (*count)++ >= room) continue;
            processes[*count - 1] = (struct process){client->pid, client->memory, NO_INSTANCE, NO_INSTANCE};
            if (instance < 0) continue;
            processes[*count - 1].gpu_instance = instance + 1;
            processes[*count - 1].compute_instance = 0;
        }
    }
    return *count > room ? NVML_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

NVML nvmlDeviceGetComputeRunningProcesses_v2(struct device *device, unsigned *count, struct process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
}

NVML nvmlDeviceGetGraphicsRunningProcesses_v3(struct device *device, unsigned *count, struct process *processes) {
    QUERY(device, count);
    *count = 0;
    return NVML_SUCCESS;
}

/* The percent of the last `period` in which a client, or with serial 0 anyone, kept the GPU busy. */
static unsigned utilisation(struct device *device, uint32_t serial, uint64_t period) {
    struct gpu *gpu = device->gpu;
    device_enter(device, false);
    uint64_t count = gpu->turn_count, end = gpu->timeline.clock, start = end - MIN(period, end), busy = 0;
    device_leave(device);
    for (uint64_t back = 1; back <= MIN(count, (uint64_t)MOST_TURNS); back++) {
        struct turn turn = gpu->turns[(count - back) % MOST_TURNS];
        if (turn.start + turn.length <= start) break;
        if (!serial || (turn.who & ~TURN_WAITING) == serial)
            busy += MIN(turn.start + turn.length, end) - MAX(turn.start, start);
    }
    return (100 * busy + period / 2) / period;
}

NVML nvmlDeviceGetUtilizationRates(struct device *device, unsigned rates[2]) {
    QUERY(device, rates);
    REQUIRE(!facts->mig_enabled, NVML_NOT_SUPPORTED);
    rates[0] = utilisation(device, 0, SAMPLE_PERIOD);
    rates[1] = 0;
    return NVML_SUCCESS;
}

/* One sample for each process that ran since `last_seen`, in microseconds of the wall clock. */
NVML nvmlDeviceGetProcessUtilization(struct device *device, struct sample *samples, unsigned *count,
                                     uint64_t last_seen) {
    QUERY(device, count);
    REQUIRE(!facts->mig_enabled, NVML_NOT_SUPPORTED);
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    uint64_t microseconds = wall.tv_sec * (uint64_t)1000000 + wall.tv_nsec / 1000;
    REQUIRE(last_seen < microseconds, NVML_NOT_FOUND);
    uint64_t period = MIN(microseconds - last_seen, SAMPLE_PERIOD / 1000) * 1000;

    struct sighting clients[MOST_CLIENTS];
    int live = device_clients(device, clients);
    unsigned room = samples ? *count : 0;
    *count = 0;
    for (struct sighting *client = clients; client < clients + live; client++) {
        unsigned percent = client->pid ? utilisation(device, client->serial, period) : 0;
        if (percent && (*count)++ < room) samples[*count - 1] = (struct sample){client->pid, microseconds, percent, 0, 0, 0};
    }
    if (!*count) return NVML_NOT_FOUND;
    if (*count <= room) return NVML_SUCCESS;
    *count = MOST_CLIENTS; /* room for whoever starts before the second call */
    return NVML_INSUFFICIENT_SIZE;
}
