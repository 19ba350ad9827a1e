/* The restore thread, which every process has from cuInit on. It locks, checkpoints, restores and unlocks its own
 * process when a caller (cuda_checkpoint.c) asks.
 *
 * Device memory is the process's own address space already, so what was written to it stays where it is. The image
 * is more memory, written for real so that a cgroup is charged for it. It is cut to LARGEST_IMAGE, or the host could
 * hold the image of hardly one slice.
 */
#include "driver.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define THREAD_NAME "cuda-restore"
#define LARGEST_IMAGE (64 * MIB)
#define EACH_USED(ordinal, device) \
    for (int ordinal = 0; !device_at(ordinal, &device); ordinal++) \
        if (device->client)

static struct device *home; /* the GPU that has the mailbox */
static struct mailbox *mailbox;
static uint64_t saved[MOST_DEVICES], image_size;
static void *image;
static bool named, restore_failed;

static void set_state(enum process_state state) { __atomic_store_n(&mailbox->state, state, __ATOMIC_RELEASE); }

/* Those of the GPUs that the process has used. */
static uint32_t faults(void) {
    struct device *device;
    uint32_t faults = 0;
    EACH_USED(ordinal, device) faults |= device_faults(device).checkpoint;
    return faults;
}

static bool is_quiet(void) {
    pthread_mutex_lock(&driver_mutex);
    bool quiet = !calls_under_way;
    EACH(struct context, context, CONTEXT)
        for (int lane = 0; quiet && context->active && lane < LANES; lane++)
            quiet = point_reached(lane_tail(context, lane));
    pthread_mutex_unlock(&driver_mutex);
    return quiet;
}

/* New calls block from the start, even if the queued work cannot end without them. */
static CUresult lock(uint32_t timeout) {
    REQUIRE(mailbox->state == RUNNING, ILLEGAL_STATE);
    uint64_t until = timeout ? now_ns() + timeout * MS : UINT64_MAX;
    driver_block_calls(true);
    while (!is_quiet()) {
        if (now_ns() >= until) {
            driver_block_calls(false);
            return NOT_READY;
        }
        sleep_for(MS);
    }
    set_state(LOCKED);
    return SUCCESS;
}

static CUresult unlock(void) {
    REQUIRE(mailbox->state == LOCKED, ILLEGAL_STATE);
    set_state(RUNNING);
    driver_block_calls(false);
    return SUCCESS;
}

static CUresult fail(CUresult reason) {
    set_state(FAILED);
    return reason;
}

static bool shares_memory(void) {
    pthread_mutex_lock(&driver_mutex);
    bool shares = physical_shared() || shares_lingering();
    EACH(struct allocation, allocation, ALLOCATION)
        shares |= allocation->source == MANAGED || allocation->source == IMPORTED || allocation->exported;
    pthread_mutex_unlock(&driver_mutex);
    return shares;
}

/* Returns when the copy that began at `start` ends. One thread copies, so the GPUs' times add up. */
static void await_copy(uint64_t start, bool restoring) {
    struct device *device;
    uint64_t end = start + device_checkpoint_costs(home).latency;
    EACH_USED(ordinal, device) {
        struct checkpoint_costs costs = device_checkpoint_costs(device);
        uint64_t rate = restoring ? costs.restore_rate : costs.checkpoint_rate;
        if (rate) end += 1e9 * saved[ordinal] / rate;
    }
    sleep_for(end - MIN(end, now_ns()));
    while (faults() & (restoring ? RESTORE_HANGS : CHECKPOINT_HANGS)) sleep_for(FAULT_POLL);
}

static CUresult checkpoint(void) {
    struct device *device;
    REQUIRE(mailbox->state == LOCKED, ILLEGAL_STATE);
    EACH_USED(ordinal, device)
        REQUIRE(device->gpu->facts.mig_index < 0 && !device->client->graphics_memory, NOT_SUPPORTED);
    if (shares_memory()) return fail(NOT_SUPPORTED);
    if (faults() & CHECKPOINT_BREAKS) return fail(UNKNOWN);
    REQUIRE(!(faults() & CHECKPOINT_FAILS), UNKNOWN);

    uint64_t start = now_ns(), bytes = 0;
    EACH_USED(ordinal, device) bytes += saved[ordinal] = device->client->memory;
    set_state(CHECKPOINTING);
    image_size = MAX(faults() & FULL_IMAGE ? bytes : MIN(bytes, LARGEST_IMAGE), 1);
    image = mmap(NULL, image_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (image == MAP_FAILED) return fail(OUT_OF_MEMORY);
    await_copy(start, false);
    EACH_USED(ordinal, device) device_give(device, saved[ordinal]);
    set_state(CHECKPOINTED);
    return SUCCESS;
}

/* Flips one bit of the last byte that is not zero, so that only a comparison of all the data notices. */
static void corrupt(const struct allocation *allocation) {
    unsigned char *bytes = (unsigned char *)allocation->address;
    size_t page = sysconf(_SC_PAGESIZE), pages = round_up(allocation->size, page) / page, end = 0;
    unsigned char *resident = calloc(pages, 1);
    if (resident && !mincore(bytes, allocation->size, resident))
        for (end = allocation->size; end && !(resident[(end - 1) / page] & 1 && bytes[end - 1]);)
            end = resident[(end - 1) / page] & 1 ? end - 1 : (end - 1) / page * page;
    if (end) bytes[end - 1] ^= 1;
    free(resident);
}

/* The memory is taken before the copy. If there is not enough, the process is lost: no later restore works,
 * though its state is still CHECKPOINTED. */
static CUresult restore(void) {
    struct device *device;
    REQUIRE(!restore_failed, OPERATING_SYSTEM);
    REQUIRE(mailbox->state == CHECKPOINTED, ILLEGAL_STATE);
    uint64_t start = now_ns();
    set_state(RESTORING);
    EACH_USED(ordinal, device) {
        restore_failed = faults() & RESTORE_FAILS || !device_take(device, saved[ordinal]);
        if (!restore_failed) continue;
        set_state(CHECKPOINTED);
        return OUT_OF_MEMORY;
    }
    await_copy(start, true);
    munmap(image, image_size);
    if (faults() & RESTORE_CORRUPTS)
        EACH(struct allocation, allocation, ALLOCATION)
            if (allocation->source != HOST && allocation->source != REGISTERED) corrupt(allocation);
    set_state(LOCKED);
    return SUCCESS;
}

static CUresult carry_out(enum request request) {
    switch (request) {
    case LOCK: return lock(mailbox->timeout);
    case CHECKPOINT: return checkpoint();
    case RESTORE: return restore();
    default: return unlock();
    }
}

static void *serve(void *unused) {
    prctl(PR_SET_NAME, THREAD_NAME);
    __atomic_store_n(&named, true, __ATOMIC_RELEASE);
    for (;;) {
        uint32_t number = __atomic_load_n(&mailbox->asked, __ATOMIC_ACQUIRE);
        if (number == mailbox->answered) {
            futex_wait(&mailbox->asked, number, now_ns() + 1000 * MS);
            device_show_pid(home); /* again, in case the program has closed a copy of the file */
            continue;
        }
        mailbox->results[number % KEPT_RESULTS] = carry_out(mailbox->request);
        __atomic_store_n(&mailbox->answered, number, __ATOMIC_RELEASE);
        futex_wake(&mailbox->answered);
    }
    return NULL;
}

void restorer_start(struct device *device) {
    home = device;
    if (!(mailbox = device_add_mailbox(home))) return;
    thread_start(serve, NULL);
    while (!__atomic_load_n(&named, __ATOMIC_ACQUIRE)) sleep_for(MS / 10);
}

int restorer_thread(int pid) {
    char path[320], name[sizeof THREAD_NAME];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    int found = 0;
    for (struct dirent *thread; threads && !found && (thread = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/comm", pid, thread->d_name);
        int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file < 0) continue;
        if (read(file, name, sizeof name) == sizeof name && !memcmp(name, THREAD_NAME "\n", sizeof name))
            found = strtol(thread->d_name, NULL, 10);
        close(file);
    }
    if (threads) closedir(threads);
    return found;
}
