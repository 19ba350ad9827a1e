/* Finds the slices that this process was given, and which GPU each belongs to.
 *
 * Nothing happens before the first call that concerns a GPU, so other programs never notice the shim. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define MOUNTED_SLICES "/run/gpuslice.dev/slices"
#define JOIN_PATIENCE (30 * SECOND)

struct gpu *_Atomic gpus;

static pthread_once_t found = PTHREAD_ONCE_INIT;
static bool unreadable; /* Some slice's GPU is unknown, so no GPU is safe to pass through. */
static char *named_slices;
static bool confined; /* To its slices. In a pod, the device nodes see to that. */

/* `gpuslice run` has no mounts, and names directories instead. The program may yet clear its environment. */
__attribute__((constructor)) static void read_environment(void) {
    const char *value = getenv("GPUSLICE_SLICES");
    if (value && !named_slices) named_slices = strdup(value);
    if (getenv("GPUSLICE_CONFINED")) confined = true;
}

static bool parse_uuid(const char *text, CUuuid *uuid) {
    static const char digits[] = "0123456789abcdef";
    if (strncmp(text, "GPU-", 4)) return false;
    text += 4;
    for (int i = 0; i < 32; i++, text++) {
        if (*text == '-') text++;
        const char *digit = *text ? strchr(digits, *text) : NULL;
        if (!digit) return false;
        uuid->bytes[i / 2] = (i % 2 ? uuid->bytes[i / 2] * 16 : 0) + (digit - digits);
    }
    return true;
}

static struct gpu *find_gpu(const CUuuid *uuid) {
    struct gpu *gpu = gpus;
    while (gpu && memcmp(&gpu->uuid, uuid, sizeof *uuid)) gpu = gpu->next;
    return gpu;
}

static bool add_slice(const char *directory) {
    char path[PATH_MAX], text[64] = "";
    snprintf(path, sizeof path, "%s/" GPU_FILE, directory);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    CUuuid uuid;
    bool named = read(file, text, sizeof text - 1) > 0 && parse_uuid(text, &uuid);
    close(file);
    if (!named) return false;

    struct gpu *gpu = find_gpu(&uuid);
    if (!gpu) {
        if (!(gpu = malloc(sizeof *gpu))) return false;
        *gpu = (struct gpu){.next = gpus, .uuid = uuid, .memory_lock = PTHREAD_MUTEX_INITIALIZER,
                            .primary_lock = PTHREAD_MUTEX_INITIALIZER,
                            .pools_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                            .flight_lock = PTHREAD_MUTEX_INITIALIZER};
        gpus = gpu;
    }
    struct slice *slice = malloc(sizeof *slice);
    if (!slice) return false;
    *slice = (struct slice){.next = gpu->slices, .directory = strdup(directory), .socket = -1};
    gpu->slices = gpu->charged = slice;
    return slice->directory;
}

static void add_or_complain(const char *directory) {
    if (add_slice(directory)) return;
    fprintf(stderr, "gpuslice: cannot read the slice in %s; it may have been removed\n", directory);
    unreadable = true;
}

/* A child starts afresh. Were it to keep the sockets, the agent would not see its parent die. */
static void after_fork(void) {
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        for (struct slice *slice = gpu->slices; slice; slice = slice->next)
            if (slice->socket >= 0) close(slice->socket);
    gpus = NULL;
    captures = 0;
    found = (pthread_once_t)PTHREAD_ONCE_INIT;
    contexts_after_fork();
    blocks_after_fork();
    pools_after_fork();
    hold_after_fork();
    obstacles_after_fork();
    nccl_after_fork();
}

static void find_slices(void) {
    static bool forks_handled;
    if (!forks_handled) forks_handled = !pthread_atfork(NULL, NULL, after_fork);
    read_environment(); /* Another library's constructor may have brought us here before our own ran. */

    char path[PATH_MAX];
    for (const char *name = named_slices, *end; name && *name; name = *end ? end + 1 : end) {
        end = strchrnul(name, ':');
        snprintf(path, sizeof path, "%.*s", (int)(end - name), name);
        add_or_complain(path);
    }
    DIR *mounted = opendir(MOUNTED_SLICES);
    if (!mounted) return;
    for (struct dirent *entry; (entry = readdir(mounted));) {
        snprintf(path, sizeof path, MOUNTED_SLICES "/%s", entry->d_name);
        if (entry->d_name[0] != '.') add_or_complain(path);
    }
    closedir(mounted);
}

/* Our threads take no signals: the program's handlers expect its own threads. */
bool start_thread(void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = !pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(thread);
    return started;
}

/* Returns a slice that no agent has admitted us to, or NULL. */
static struct slice *join_all(struct gpu *gpu, uint64_t patience) {
    LOCKED(&gpu->memory_lock);
    uint64_t give_up = clock_now() + patience;
    for (struct slice *slice = gpu->slices; slice && !gpu->joined; slice = slice->next) {
        while (slice->socket < 0 && !join(gpu, slice)) {
            if (clock_now() >= give_up) return slice;
            usleep(50000);
        }
    }
    if (!gpu->joined) gpu->joined = start_thread(keep_joined, gpu);
    return gpu->joined ? NULL : gpu->slices;
}

/* Without an agent we do not know our limits, and running without them is not an option. */
static CUresult gpu_with(const CUuuid *uuid, struct gpu **gpu) {
    pthread_once(&found, find_slices);
    if (unreadable) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    *gpu = find_gpu(uuid);
    struct slice *refused = *gpu && !(*gpu)->joined ? join_all(*gpu, JOIN_PATIENCE) : NULL;
    if (!refused) return CUDA_SUCCESS;
    fprintf(stderr, "gpuslice: no agent admits this process to the slice in %s; see the agent's log\n", refused->directory);
    return CUDA_ERROR_DEVICE_UNAVAILABLE;
}

CUresult gpu_named(const char *text, struct gpu **gpu) {
    CUuuid uuid;
    *gpu = NULL;
    return parse_uuid(text, &uuid) ? gpu_with(&uuid, gpu) : CUDA_SUCCESS;
}

/* By UUID, since CUDA_VISIBLE_DEVICES renumbers devices. */
static CUresult uuid_of(CUdevice device, CUuuid *uuid) {
    return REAL(cuDeviceGetUuid_v2) ? DRIVER(cuDeviceGetUuid_v2, uuid, device) : DRIVER(cuDeviceGetUuid, uuid, device);
}

/* A call that has only now joined a slice could not know that it is held. */
static CUresult await_joined(void) { return await_release() ? CUDA_SUCCESS : CUDA_ERROR_DEINITIALIZED; }

CUresult gpu_of_device(CUdevice device, struct gpu **gpu) {
    CUuuid uuid;
    TRY(uuid_of(device, &uuid));
    TRY(gpu_with(&uuid, gpu));
    return await_joined();
}

/* From here on the process has state in the driver, so the agent must know of it. If no agent answers, the first call
 * that needs one waits, and says so. */
CUresult cuInit(unsigned flags) {
    load_driver();
    TRY(DRIVER(cuInit, flags));
    pthread_once(&found, find_slices);
    int count = 0;
    DRIVER(cuDeviceGetCount, &count);
    for (CUdevice device = 0; device < count && !unreadable; device++) {
        CUuuid uuid;
        struct gpu *gpu = uuid_of(device, &uuid) == CUDA_SUCCESS ? find_gpu(&uuid) : NULL;
        if (gpu && !gpu->joined) join_all(gpu, 0);
    }
    return await_joined();
}

CUresult gpu_at(CUmemLocation location, CUdevice *device, struct gpu **gpu) {
    *gpu = NULL;
    *device = (int)location.type == LOCATION_IN_DEVICE ? location.id & 0xff : location.id;
    bool on_device = location.type == CU_MEM_LOCATION_TYPE_DEVICE || (int)location.type == LOCATION_IN_DEVICE;
    return on_device ? gpu_of_device(*device, gpu) : CUDA_SUCCESS;
}

/* Many scripts set CUDA_VISIBLE_DEVICES themselves, and under `gpuslice run` would land on others' GPUs. */
CUresult may_use_whole(CUdevice device) {
    if (!confined) return CUDA_SUCCESS;
    fprintf(stderr, "gpuslice: this command has no slice of CUDA device %d; leave CUDA_VISIBLE_DEVICES as it is, and "
                    "choose with `gpuslice run --gpu`\n", device);
    return CUDA_ERROR_DEVICE_UNAVAILABLE;
}
