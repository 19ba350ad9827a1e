/* Starting the driver, its objects, and what it says of its devices. */
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_VERSION = 13050 }; /* as CUDA_VERSION in gpu/mock_spec.py */
#define SLOW_INIT_TAKES (2700 * MS)

pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;
__thread bool in_callback;
__thread uint64_t busy_until;
bool launches_block, driver_started, driver_forked;
int calls_under_way;
struct object *newest[KINDS];

static struct device *devices[MOST_DEVICES];
static int device_count;
static bool calls_block;
static pthread_cond_t unblocked = PTHREAD_COND_INITIALIZER;
/* Destroyed objects wait in line to be reused, so that a stale handle stays recognisable for a while. */
static struct { struct object *first, *last; int count; } spare[KINDS];

void driver_block_calls(bool on) {
    pthread_mutex_lock(&driver_mutex);
    calls_block = on;
    pthread_cond_broadcast(&unblocked);
    pthread_mutex_unlock(&driver_mutex);
}

static void await_entry(void) {
    pthread_mutex_lock(&driver_mutex);
    while (calls_block && !in_callback) pthread_cond_wait(&unblocked, &driver_mutex);
}

CUresult driver_enter(void) {
    REQUIRE(driver_started && !driver_forked, NOT_INITIALIZED);
    REQUIRE(!in_callback, NOT_PERMITTED);
    await_entry();
    calls_under_way++;
    return SUCCESS;
}

void driver_leave(CUresult *refusal) {
    if (*refusal) return;
    calls_under_way--;
    pthread_mutex_unlock(&driver_mutex);
    while (busy_until && now_ns() < busy_until) continue;
    busy_until = 0;
}

uint64_t new_id(void) {
    static uint64_t last;
    return ++last;
}

uint64_t thread_id(void) {
    static __thread uint64_t id;
    return id ?: (id = new_id());
}

void *object_new(enum kind kind, size_t size) {
    struct object *object;
    if (spare[kind].count > 64) {
        object = spare[kind].first;
        spare[kind].first = object->newer;
        spare[kind].count--;
    } else if (!(object = malloc(size))) {
        abort();
    }
    memset(object, 0, size);
    *object = (struct object){.kind = kind, .older = newest[kind]};
    if (object->older) object->older->newer = object;
    return newest[kind] = object;
}

void object_destroy(void *handle) {
    struct object *object = handle;
    enum kind kind = object->kind;
    if (object->older) object->older->newer = object->newer;
    *(object->newer ? &object->newer->older : &newest[kind]) = object->older;
    object->kind = 0;
    *(spare[kind].count++ ? &spare[kind].last->newer : &spare[kind].first) = object;
    spare[kind].last = object;
}

bool object_is(const void *handle, enum kind kind) {
    return (uintptr_t)handle >= 1 << 16 && ((const struct object *)handle)->kind == kind;
}

/* One entry of CUDA_VISIBLE_DEVICES: an index, or the start of a UUID. */
static struct device *named(const char *name, struct device **usable, int count) {
    char *end, uuid[UUID_TEXT];
    long index = strtol(name, &end, 10);
    if (end != name && !*end) return index >= 0 && index < count ? usable[index] : NULL;
    for (int i = 0; i < count; i++) {
        device_uuid(usable[i], uuid);
        if (strlen(name) > 4 && !strncmp(uuid, name, strlen(name))) return usable[i];
    }
    return NULL;
}

static void find_devices(void) {
    struct device *found[MOST_DEVICES], *usable[MOST_DEVICES];
    int count = 0, scanned = device_scan(found, 0);
    for (int i = 0; i < scanned; i++) /* a card in MIG mode is used through its instances */
        if (found[i]->gpu->facts.mig_index >= 0 || !found[i]->gpu->facts.mig_enabled) usable[count++] = found[i];

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) {
        memcpy(devices, usable, count * sizeof *usable);
        device_count = count;
        return;
    }
    char *names = strdup(visible), *rest = names; /* the list ends at the first name that matches nothing */
    while (rest && device_count < count && (devices[device_count] = named(strsep(&rest, ","), usable, count)))
        device_count++;
    free(names);
}

static void note_fork(void) { driver_forked = true; }

static void start(void) {
    bool slow = false;
    for (int ordinal = 0; ordinal < device_count; ordinal++) slow |= device_faults(devices[ordinal]).checkpoint & SLOW_INIT;
    if (slow) sleep_for(SLOW_INIT_TAKES);
    pthread_atfork(NULL, NULL, note_fork);
    restorer_start(devices[0]);
    driver_started = true;
}

int driver_version(void) {
    static int version;
    if (driver_started) return devices[0]->gpu->facts.cuda_version;
    pthread_mutex_lock(&driver_mutex);
    struct device *found[MOST_DEVICES];
    for (int left = version || driver_started ? 0 : device_scan(found, 0); left--; device_close(found[left]))
        version = found[left]->gpu->facts.cuda_version;
    pthread_mutex_unlock(&driver_mutex);
    return version ?: NEWEST_VERSION;
}

API(cuInit, , 2000, unsigned flags) {
    REQUIRE(!driver_forked, NOT_INITIALIZED);
    REQUIRE(!flags, INVALID_VALUE);
    await_entry();
    if (!driver_started) {
        find_devices();
        launches_block = !strcmp(getenv("CUDA_LAUNCH_BLOCKING") ?: "", "1");
        if (device_count) start();
    }
    pthread_mutex_unlock(&driver_mutex);
    return driver_started ? SUCCESS : NO_DEVICE;
}

CUresult device_at(int ordinal, struct device **device) {
    REQUIRE(ordinal >= 0 && ordinal < device_count, INVALID_DEVICE);
    *device = devices[ordinal];
    return SUCCESS;
}

int uuid_ordinal(const uint8_t uuid[16], int otherwise) {
    for (int ordinal = 0; ordinal < device_count; ordinal++)
        if (!memcmp(devices[ordinal]->gpu->facts.uuid, uuid, 16)) return ordinal;
    return otherwise;
}

CUresult location_ordinal(struct location location, int *ordinal) {
    if (location.type >= ON_HOST && location.type <= ON_CURRENT_NUMA_NODE) {
        *ordinal = -1;
        return SUCCESS;
    }
    REQUIRE(location.type == ON_DEVICE || location.type == ON_PART_OF_DEVICE, INVALID_VALUE);
    *ordinal = location.type == ON_DEVICE ? location.id : location.id & 0xff;
    return *ordinal >= 0 && *ordinal < device_count ? SUCCESS : INVALID_DEVICE;
}

/* Checks the ordinal and the output, and declares `facts`. */
#define ENTER_FACTS(ordinal, output) \
    ENTER; \
    struct device *device; \
    TRY(device_at(ordinal, &device)); \
    REQUIRE(output, INVALID_VALUE); \
    __attribute__((unused)) const struct facts *facts = &device->gpu->facts

API(cuDeviceGetCount, , 2000, int *count) {
    ENTER_FACTS(0, count);
    *count = device_count;
    return SUCCESS;
}

API(cuDeviceGet, , 2000, int *handle, int ordinal) {
    ENTER_FACTS(ordinal, handle);
    *handle = ordinal;
    return SUCCESS;
}

API(cuDeviceGetName, , 2000, char *name, int size, int ordinal) {
    ENTER_FACTS(ordinal, name && size > 0);
    snprintf(name, size, "%s", facts->name);
    return SUCCESS;
}

API(cuDeviceGetUuid, _v2, 11040, uint8_t *uuid, int ordinal) {
    ENTER_FACTS(ordinal, uuid);
    memcpy(uuid, facts->uuid, sizeof facts->uuid);
    return SUCCESS;
}

API(cuDeviceGetUuid, , 9020, uint8_t *uuid, int ordinal) { return cuDeviceGetUuid_v2(uuid, ordinal); }

API(cuDeviceGetPCIBusId, , 4010, char *address, int size, int ordinal) {
    ENTER_FACTS(ordinal, address && size > 0);
    snprintf(address, size, "0000:%02X:00.0", facts->bus);
    return SUCCESS;
}

API(cuDeviceTotalMem, _v2, 3020, size_t *bytes, int ordinal) {
    ENTER_FACTS(ordinal, bytes);
    *bytes = facts->memory - facts->reserved;
    return SUCCESS;
}

API(cuDeviceTotalMem, , 2000, unsigned *bytes, int ordinal) {
    ENTER_FACTS(ordinal, bytes);
    *bytes = MIN(facts->memory - facts->reserved, UINT32_MAX);
    return SUCCESS;
}

API(cuDeviceGetAttribute, , 2000, int *value, int attribute, int ordinal) {
    enum { THREADS_PER_BLOCK = 1, WARP = 10, MULTIPROCESSORS = 16, MAPS_HOST = 19, CONCURRENT_KERNELS = 31,
           PCI_BUS = 33, THREADS_PER_MULTIPROCESSOR = 39, UNIFIED_ADDRESSING = 41, MAJOR = 75, MINOR = 76,
           MANAGED_MEMORY = 83, COOPERATIVE = 95, VIRTUAL_MEMORY = 102, POOLS = 115 };
    ENTER_FACTS(ordinal, value && attribute > 0);
    switch (attribute) {
    case THREADS_PER_BLOCK: *value = 1024; break;
    case WARP: *value = 32; break;
    case MULTIPROCESSORS: *value = facts->multiprocessors; break;
    case THREADS_PER_MULTIPROCESSOR: *value = facts->threads_per_multiprocessor; break;
    case PCI_BUS: *value = facts->bus; break;
    case MAJOR: *value = facts->major; break;
    case MINOR: *value = facts->minor; break;
    case MAPS_HOST: case CONCURRENT_KERNELS: case UNIFIED_ADDRESSING: case MANAGED_MEMORY: case COOPERATIVE:
    case VIRTUAL_MEMORY: case POOLS: *value = 1; break;
    default: *value = 0;
    }
    return SUCCESS;
}
