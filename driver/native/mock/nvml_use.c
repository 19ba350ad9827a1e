/* NVML: memory and processes. */
#include "nvml_abi.h"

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

/* Processes outside the caller's pid namespace are left out. One that both computes and draws is in both lists,
 * with all its memory. The call is slow, and its answer is as old as the call. */
static nvmlReturn list(struct device *device, bool graphics, unsigned *count, struct process *processes) {
    QUERY(device, count && (processes || !*count));
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < nvml_device_count; i++) {
        if (!covers(device, nvml_devices[i])) continue;
        struct sighting clients[MOST_CLIENTS];
        int instance = nvml_devices[i]->gpu->facts.mig_index, live = device_clients(nvml_devices[i], clients);
        for (struct sighting *client = clients; client < clients + live; client++) {
            uint64_t drawing = device_graphics_memory(nvml_devices[i], client->serial);
            bool listed = graphics ? drawing : client->memory > drawing;
            if (!client->pid || !listed || (*count)++ >= room) continue;
            processes[*count - 1] = (struct process){client->pid, client->memory, NO_INSTANCE, NO_INSTANCE};
            if (instance < 0) continue;
            processes[*count - 1].gpu_instance = instance + 1;
            processes[*count - 1].compute_instance = 0;
        }
    }
    sleep_for(facts->costs.process_query);
    return *count > room ? NVML_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

NVML nvmlDeviceGetComputeRunningProcesses_v3(struct device *device, unsigned *count, struct process *processes) {
    return list(device, false, count, processes);
}

NVML nvmlDeviceGetComputeRunningProcesses_v2(struct device *device, unsigned *count, struct process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
}

NVML nvmlDeviceGetGraphicsRunningProcesses_v3(struct device *device, unsigned *count, struct process *processes) {
    return list(device, true, count, processes);
}
