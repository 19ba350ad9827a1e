/* Opening a GPU, locking it, and keeping track of who is alive.
 *
 * Clients sit in different pid namespaces, where pids and the thread ids in robust mutexes mean nothing to each
 * other. So each opener draws a ticket, and holds a kernel lock on the byte with that number for as long as it
 * lives. The ticket names it in the GPU's lock word and in the table of clients.
 */
#include "device.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define FORMAT "gpuslice-mock-2"
#define CONTENDED (1u << 31)
#define SWEEP_EVERY (10 * MS)

_Static_assert(sizeof(struct facts) == 352 && sizeof(struct gpu) <= 40 * MIB, "gpu/mock.py lays out the file");

static struct device *opened;

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

/* The real driver spins and so wakes at once. We sleep, without the kernel's 50 us of slack. */
void futex_wait(uint32_t *word, uint32_t seen, uint64_t until) {
    struct timespec deadline = {until / (1000 * MS), until % (1000 * MS)};
    int slack = prctl(PR_GET_TIMERSLACK), error = errno;
    prctl(PR_SET_TIMERSLACK, 1ul);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen, &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
    prctl(PR_SET_TIMERSLACK, (unsigned long)slack);
    errno = error;
}

void futex_wake(uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

void sleep_for(uint64_t nanoseconds) {
    uint32_t never = 0;
    for (uint64_t until = now_ns() + nanoseconds; now_ns() < until;) futex_wait(&never, 0, until);
}

/* A ticket has two bytes. The first, locked by open file, shows life. The second, locked by process, makes the
 * kernel translate the holder's pid for whoever asks; that kind is lost if the process closes any copy of the
 * file, so it cannot show life too. */
static struct flock byte_of(uint32_t ticket, int which) {
    return (struct flock){.l_type = F_WRLCK, .l_start = 2 * (off_t)ticket + which, .l_len = 1};
}

bool device_alive(struct device *device, uint32_t ticket) {
    struct flock byte = byte_of(ticket, 0);
    return ticket == device->ticket || fcntl(device->map_fd, F_OFD_GETLK, &byte) || byte.l_type != F_UNLCK;
}

void device_show_pid(struct device *device) {
    struct flock byte = byte_of(device->ticket, 1);
    fcntl(device->ticket_fd, F_SETLK, &byte);
}

/* The holder's pid as this process sees it (0 if it cannot), or `otherwise` if the holder has lost that lock. */
static int pid_of(struct device *device, uint32_t ticket, int otherwise) {
    struct flock byte = byte_of(ticket, 1);
    return !fcntl(device->map_fd, F_OFD_GETLK, &byte) && byte.l_type != F_UNLCK ? byte.l_pid : otherwise;
}

/* On a descriptor of its own, because a mapping keeps its file open, also in a forked child. */
static bool draw_ticket(struct device *device) {
    device->ticket_fd = open(device->path, O_RDWR | O_CLOEXEC);
    device->ticket = __atomic_add_fetch(&device->gpu->tickets, 1, __ATOMIC_RELAXED) & ~CONTENDED;
    struct flock byte = byte_of(device->ticket, 0);
    return fcntl(device->ticket_fd, F_OFD_SETLK, &byte) == 0;
}

static void forget_tickets(void) {
    for (struct device *device = opened; device; device = device->next) {
        close(device->ticket_fd);
        device->ticket_fd = -1;
        device->client = NULL;
    }
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_tickets); }

struct device *device_open(const char *path) {
    struct device *device = calloc(1, sizeof *device);
    *device = (struct device){.path = strdup(path), .ticket_fd = -1, .gpu = MAP_FAILED, .next = opened};
    opened = device;
    device->map_fd = open(path, O_RDWR | O_CLOEXEC);
    if (lseek(device->map_fd, 0, SEEK_END) >= (off_t)sizeof(struct gpu))
        device->gpu = mmap(NULL, sizeof(struct gpu), PROT_READ | PROT_WRITE, MAP_SHARED, device->map_fd, 0);
    if (device->gpu != MAP_FAILED) {
        madvise(device->gpu, sizeof(struct gpu), MADV_RANDOM); /* or read-ahead fills the holes */
        if (!memcmp(device->gpu->facts.format, FORMAT, sizeof FORMAT) && draw_ticket(device)) return device;
    }
    device_close(device);
    return NULL;
}

void device_close(struct device *device) {
    struct device **link = &opened;
    while (*link != device) link = &(*link)->next;
    *link = device->next;
    if (device->gpu != MAP_FAILED) munmap(device->gpu, sizeof(struct gpu));
    close(device->map_fd);
    close(device->ticket_fd);
    free(device->path);
    free(device);
}

static int is_gpu(const struct dirent *entry) { return !strncmp(entry->d_name, "gpu-", 4); }

static struct device *reuse(struct device **earlier, int count, const char *path, ino_t inode) {
    for (int i = 0; i < count; i++) {
        struct device *device = earlier[i];
        if (device && device->inode == inode && !strcmp(device->path, path)) {
            earlier[i] = NULL;
            return device;
        }
    }
    return device_open(path);
}

int device_scan(struct device *found[MOST_DEVICES], int earlier_count) {
    const char *state = getenv("GPUSLICE_MOCK_STATE") ?: "/run/gpuslice-mock";
    struct device *earlier[MOST_DEVICES];
    memcpy(earlier, found, earlier_count * sizeof *earlier);
    struct dirent **entries = NULL;
    int count = 0, listed = scandir(state, &entries, is_gpu, versionsort);
    for (int i = 0; i < listed; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", state, entries[i]->d_name);
        if (count < MOST_DEVICES && (found[count] = reuse(earlier, earlier_count, path, entries[i]->d_ino)))
            found[count++]->inode = entries[i]->d_ino;
        free(entries[i]);
    }
    free(entries);
    for (int i = 0; i < earlier_count; i++)
        if (earlier[i]) device_close(earlier[i]);
    return count;
}

void device_uuid(const struct device *device, char text[UUID_TEXT]) {
    const struct facts *facts = &device->gpu->facts;
    text += sprintf(text, facts->mig_index < 0 ? "GPU" : "MIG");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", facts->uuid[i]);
}

static bool swap(uint32_t *word, uint32_t from, uint32_t to) {
    return __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

/* Held for well under a microsecond, and never across a system call that could sleep. */
static void lock(struct device *device) {
    uint32_t *word = &device->gpu->lock;
    if (device->ticket_fd < 0) draw_ticket(device);
    if (swap(word, 0, device->ticket)) return;
    for (;;) {
        uint32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
        if (!seen || !device_alive(device, seen & ~CONTENDED)) {
            if (swap(word, seen, device->ticket | CONTENDED)) return;
        } else if (swap(word, seen, seen | CONTENDED)) {
            futex_wait(word, seen | CONTENDED, now_ns() + SWEEP_EVERY);
        }
    }
}

void device_leave(struct device *device) {
    if (__atomic_exchange_n(&device->gpu->lock, 0, __ATOMIC_RELEASE) & CONTENDED) futex_wake(&device->gpu->lock);
}

static void drop_video_jobs(struct gpu *gpu, uint32_t serial) {
    for (struct video *video = gpu->video; video < gpu->video + VIDEO_ENGINES; video++) {
        for (struct video_job *job = video->jobs; job < video->jobs + MIN(video->count, MOST_VIDEO_JOBS); job++) {
            if (job->serial != serial) continue;
            job->start = MIN(job->start, gpu->timeline.clock);
            job->end = MIN(job->end, gpu->timeline.clock);
        }
    }
}

/* Nobody saw when a dead client died, so its work ends where the GPU was last brought up to date. */
static void sweep(struct device *device) {
    struct gpu *gpu = device->gpu;
    for (struct client *client = gpu->clients; client < gpu->clients + MOST_CLIENTS; client++) {
        uint32_t ticket = __atomic_load_n(&client->ticket, __ATOMIC_RELAXED);
        if (!ticket || device_alive(device, ticket)) continue;
        lock(device);
        if (client->ticket == ticket) {
            for (uint32_t queue = 0; queue < gpu->timeline.used_queues; queue++)
                if (gpu->timeline.queues[queue].client == client->serial) timeline_drop(gpu, queue);
            drop_video_jobs(gpu, client->serial);
            *client = (struct client){0};
        }
        device_leave(device);
    }
}

void device_enter(struct device *device, bool exact) {
    uint64_t now = now_ns();
    if (exact || now > __atomic_load_n(&device->gpu->swept, __ATOMIC_RELAXED) + SWEEP_EVERY) {
        sweep(device);
        __atomic_store_n(&device->gpu->swept, now, __ATOMIC_RELAXED);
    }
    lock(device);
    timeline_advance(device->gpu, now);
}

static bool attach(struct device *device) {
    struct gpu *gpu = device->gpu;
    struct sighting me = {.pid = getpid()};
    const char *tag = getenv("GPUSLICE_MOCK_TAG");
    if (tag) snprintf(me.tag, sizeof me.tag, "%s", tag);
    else gethostname(me.tag, sizeof me.tag - 1);
    device_show_pid(device);

    device_enter(device, true);
    for (int i = 0; i < MOST_CLIENTS && !device->client; i++) {
        if (gpu->clients[i].ticket) continue;
        me.serial = ++gpu->serials;
        gpu->sightings[me.serial % MOST_SIGHTINGS] = me;
        gpu->clients[i] = (struct client){.ticket = device->ticket, .serial = me.serial};
        device->client = &gpu->clients[i];
    }
    device_leave(device);
    return device->client;
}

static uint64_t used(const struct gpu *gpu) {
    uint64_t bytes = 0;
    for (int i = 0; i < MOST_CLIENTS; i++) bytes += gpu->clients[i].memory;
    return bytes;
}

bool device_take(struct device *device, uint64_t bytes) {
    struct gpu *gpu = device->gpu;
    if (!device->client && !attach(device)) return false;
    device_enter(device, true);
    bool fits = bytes <= gpu->facts.memory - gpu->facts.reserved - used(gpu);
    if (fits) device->client->memory += bytes;
    device_leave(device);
    return fits;
}

void device_give(struct device *device, uint64_t bytes) {
    if (!bytes) return;
    device_enter(device, false);
    device->client->memory -= bytes;
    device_leave(device);
}

void device_add_managed(struct device *device, int64_t bytes) {
    device_enter(device, false);
    device->client->managed_memory += bytes;
    device_leave(device);
}

uint64_t device_used(struct device *device) {
    const struct gpu *gpu = device->gpu;
    device_enter(device, true);
    uint64_t bytes = used(gpu);
    for (int i = 0; i < MOST_CLIENTS; i++) bytes += gpu->clients[i].managed_memory;
    device_leave(device);
    return MIN(bytes, gpu->facts.memory - gpu->facts.reserved);
}

int device_clients(struct device *device, struct sighting seen[MOST_CLIENTS]) {
    struct gpu *gpu = device->gpu;
    struct client clients[MOST_CLIENTS];
    device_enter(device, true);
    memcpy(clients, gpu->clients, sizeof clients);
    device_leave(device);

    int count = 0;
    for (struct client *client = clients; client < clients + MOST_CLIENTS; client++) {
        if (!client->ticket) continue;
        struct sighting one = gpu->sightings[client->serial % MOST_SIGHTINGS];
        if (one.serial != client->serial) one = (struct sighting){.serial = client->serial};
        one.pid = pid_of(device, client->ticket, one.pid);
        one.memory = client->memory;
        one.alive = true;
        seen[count++] = one;
    }
    return count;
}

uint64_t device_graphics_memory(struct device *device, uint32_t serial) {
    for (struct client *client = device->gpu->clients; client < device->gpu->clients + MOST_CLIENTS; client++)
        if (client->serial == serial) return client->graphics_memory;
    return 0;
}

struct faults device_faults(const struct device *device) {
    struct faults faults;
    return pread(device->map_fd, &faults, sizeof faults, FAULTS_AT) == sizeof faults ? faults : (struct faults){0};
}

struct checkpoint_costs device_checkpoint_costs(const struct device *device) {
    struct checkpoint_costs costs;
    bool known = pread(device->map_fd, &costs, sizeof costs, CHECKPOINT_COSTS_AT) == sizeof costs;
    return known ? costs : (struct checkpoint_costs){0};
}

/* The number in "pid:[4026531836]". Not by stat, which old images' glibc does not export. */
static uint64_t pid_namespace(void) {
    char link[32] = "";
    return readlink("/proc/self/ns/pid", link, sizeof link - 1) > 5 ? strtol(link + 5, NULL, 10) : 0;
}

struct mailbox *device_add_mailbox(struct device *device) {
    struct mailbox ours = {.ticket = device->ticket, .pid_namespace = pid_namespace(), .pid = getpid()};
    device_show_pid(device);
    for (int i = 0; i < MOST_MAILBOXES; i++) {
        struct mailbox *mailbox = &device->gpu->mailboxes[i];
        uint32_t ticket = __atomic_load_n(&mailbox->ticket, __ATOMIC_RELAXED);
        if (ticket && device_alive(device, ticket)) continue;
        lock(device);
        bool unused = mailbox->ticket == ticket;
        if (unused) *mailbox = ours;
        device_leave(device);
        if (unused) return mailbox;
    }
    return NULL;
}

struct mailbox *device_find_mailbox(struct device *device, int pid) {
    uint64_t here = pid_namespace();
    for (int i = 0; i < MOST_MAILBOXES && device->gpu->mailboxes[i].ticket; i++) {
        struct mailbox *mailbox = &device->gpu->mailboxes[i];
        int own_pid = mailbox->pid_namespace == here ? mailbox->pid : 0;
        if (pid_of(device, mailbox->ticket, own_pid) == pid && device_alive(device, mailbox->ticket)) return mailbox;
    }
    return NULL;
}

/* The process must hold memory already, as every context does. Returns -1 if the GPU has no room for another. */
int device_add_queue(struct device *device) {
    struct timeline *timeline = &device->gpu->timeline;
    device_enter(device, false);
    uint32_t queue = 0;
    while (queue < MOST_CONTEXTS && timeline->queues[queue].client) queue++;
    if (queue < MOST_CONTEXTS) {
        timeline->used_queues = MAX(timeline->used_queues, queue + 1);
        timeline->queues[queue].client = device->client->serial;
    }
    device_leave(device);
    return queue < MOST_CONTEXTS ? (int)queue : -1;
}

void device_remove_queue(struct device *device, int queue) {
    device_enter(device, false);
    timeline_drop(device->gpu, queue);
    device_leave(device);
}

/* A process that ends of its own accord has its work recorded up to that moment. */
__attribute__((destructor)) static void record_to_the_end(void) {
    for (struct device *device = opened; device; device = device->next) {
        if (!device->client) continue;
        device_enter(device, false);
        device_leave(device);
    }
}
