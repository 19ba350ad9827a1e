/* NVML: events, errors, compute modes, and GPUs that are lost or do not answer. */
#include "nvml_abi.h"

#include <stdlib.h>
#include <unistd.h>

#define POLL_MICROSECONDS 50000
#define NO_INSTANCE 0xffffffffu

enum { RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1, UNCORRECTED = 1 };
enum { CORRECTED_ECC = 1, UNCORRECTED_ECC = 2, XID = 8, EVENT_TYPES = CORRECTED_ECC | UNCORRECTED_ECC | XID };

struct event_set {
    int count;
    struct watch {
        struct device *card;
        uint64_t types;
        uint32_t seen;
    } watches[MOST_DEVICES];
};

struct event {
    struct device *device;
    uint64_t type, data;
    unsigned gpu_instance, compute_instance;
};

struct field {
    unsigned id, scope;
    int64_t timestamp, latency;
    unsigned type;
    nvmlReturn result;
    uint64_t value;
};

/* A MIG instance shares its card's fate. */
static struct faults faults_of(const struct device *device) {
    for (int i = 0; i < nvml_device_count; i++)
        if (nvml_is_instance(device, nvml_devices[i])) device = nvml_devices[i];
    return device_faults(device);
}

bool nvml_reaches(const struct device *device) {
    while (nvml_knows(device)) {
        struct faults faults = faults_of(device);
        if (!faults.hung) return !faults.lost;
        usleep(POLL_MICROSECONDS);
    }
    return false;
}

NVML nvmlDeviceGetSupportedEventTypes(struct device *device, uint64_t *types) {
    QUERY(device, types);
    *types = EVENT_TYPES;
    return NVML_SUCCESS;
}

NVML nvmlEventSetCreate(struct event_set **set) {
    SYSTEM_QUERY(set);
    *set = calloc(1, sizeof **set);
    return NVML_SUCCESS;
}

NVML nvmlEventSetFree(struct event_set *set) {
    free(set);
    return NVML_SUCCESS;
}

/* What happened before is never delivered. */
NVML nvmlDeviceRegisterEvents(struct device *device, uint64_t types, struct event_set *set) {
    QUERY(device, set && set->count < MOST_DEVICES && device->gpu->facts.mig_index < 0);
    REQUIRE(!(types & ~(uint64_t)EVENT_TYPES), NVML_NOT_SUPPORTED);
    set->watches[set->count++] = (struct watch){device, types, faults_of(device).event_count};
    return NVML_SUCCESS;
}

static nvmlReturn next_event(struct watch *watch, struct event *event) {
    REQUIRE(nvml_knows(watch->card), NVML_GPU_IS_LOST);
    struct faults faults = faults_of(watch->card);
    if (faults.event_count - watch->seen > KEPT_EVENTS) watch->seen = faults.event_count - KEPT_EVENTS;
    while (watch->seen != faults.event_count) {
        uint32_t slot = watch->seen++ % KEPT_EVENTS;
        if (!(faults.events[slot].type & watch->types)) continue;
        unsigned instance = faults.event_instances[slot];
        *event = (struct event){watch->card, faults.events[slot].type, faults.events[slot].data,
                                instance ? instance : NO_INSTANCE, instance ? 0 : NO_INSTANCE};
        return NVML_SUCCESS;
    }
    return faults.lost ? NVML_GPU_IS_LOST : NVML_TIMEOUT;
}

NVML nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned milliseconds) {
    SYSTEM_QUERY(set && event);
    for (uint64_t until = now_ns() + milliseconds * MS;;) {
        nvmlReturn result = NVML_TIMEOUT;
        for (int i = 0; i < set->count; i++) {
            nvmlReturn own = next_event(&set->watches[i], event);
            if (own == NVML_SUCCESS) return own;
            if (own != NVML_TIMEOUT) result = own;
        }
        uint64_t now = now_ns();
        if (result != NVML_TIMEOUT || now >= until) return result;
        usleep(MIN((until - now) / 1000 + 1, (uint64_t)4 * POLL_MICROSECONDS));
    }
}

NVML nvmlDeviceGetTotalEccErrors(struct device *device, unsigned kind, unsigned counter, uint64_t *count) {
    QUERY(device, count);
    struct faults faults = faults_of(device);
    *count = kind == UNCORRECTED ? faults.uncorrected : faults.corrected;
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetComputeMode(struct device *device, unsigned *mode) {
    QUERY(device, mode);
    *mode = faults_of(device).compute_mode;
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetFieldValues(struct device *device, int count, struct field *fields) {
    QUERY(device, fields);
    for (struct field *field = fields; field < fields + count; field++) {
        field->result = field->id == RECOVERY_ACTION_FIELD ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
        field->type = UNSIGNED_INT;
        field->value = field->result ? 0 : faults_of(device).recovery_action;
    }
    return NVML_SUCCESS;
}
