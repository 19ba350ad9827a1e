/* One simulated GPU: a file that every process using it has mapped.
 *
 * No process runs the GPU. Its state is a function of what was queued and when, so whoever needs an answer takes
 * the lock and plays the timeline forward to the present. All zeros after the facts is an idle, empty GPU.
 */
#pragma once

#include "../old_strtol.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIB ((uint64_t)1 << 20)
#define MS ((uint64_t)1000000)

enum {
    MOST_DEVICES = 128, /* cards and MIG instances */
    MOST_CLIENTS = 128,
    MOST_CONTEXTS = 128,
    LANES = 8, /* hardware queues of a context; its streams are spread over them */
    RING = 1024,
    MOST_TURNS = 1 << 19,
    TURN_MARGIN = 1 << 14, /* the oldest turns, which a reader without the lock leaves out: they may be overwritten */
    MOST_SIGHTINGS = 4096,
    MOST_VIDEO_JOBS = 4096,
    MOST_MAILBOXES = 512,
    KEPT_RESULTS = 16,
    KEPT_EVENTS = 64,
    UUID_TEXT = 41,
};

/* `Costs` in gpu/mock_spec.py, which explains them. */
struct costs {
    uint64_t launch, event_record, query, event_on_gpu, launch_overlap, turn, context_switch;
    uint64_t copy_latency, device_copy_rate, host_copy_rate, peer_copy_rate;
    uint64_t process_query, sample_period, sample_delay;
    uint64_t kernel_code, graph_node;
};

/* Written once, by gpu/mock.py. */
struct facts {
    char format[16];
    uint8_t boot[16], uuid[16];
    char name[64], driver_version[16];
    uint64_t memory, reserved, context_cost;
    struct costs costs;
    int32_t cuda_version, index, major, minor, architecture, multiprocessors, threads_per_multiprocessor;
    int32_t bus, root_bus, numa_node, nvlinks, nvswitch, nvlink_peer_bus;
    int32_t mig_capable, mig_enabled, mig_index /* -1 on a card */, mig_slices;
};

enum op_kind {
    OP_WORK,  /* keeps the GPU busy for `value` nanoseconds, or a little less if it `overlaps` the work before it */
    OP_EVENT, /* takes `value` nanoseconds of its context's turn, which the record gives to nobody */
    OP_MARK,  /* takes no time, but needs its context's turn */
    OP_PASS,  /* takes no time, and needs no turn */
    OP_COPY,  /* takes `value` nanoseconds of copy engine `engine`, off the GPU's processors */
    OP_WAIT,  /* until `value` entries of lane `lane` have ended */
    OP_HOST,  /* holds up its lane, off the GPU, until its process releases it */
    OP_HOLD,  /* the same, but spinning on the GPU */
};

enum copy_engine { NO_ENGINE, TO_DEVICE, TO_HOST, TO_PEER };

struct op {
    uint64_t value, ended;
    uint32_t kind;
    union {
        uint32_t lane, engine, overlaps;
    };
};

struct lane {
    uint64_t head, tail; /* how many entries have ended, and been queued */
    uint64_t progress;   /* of the entry at the head; for a copy, when it will end */
};

struct queue {
    uint32_t client; /* a serial; 0 if this context is free */
    uint8_t pending; /* lanes with entries */
    uint8_t runnable, copying, recording; /* lanes that want the GPU, have a copy under way, or are at an event */
    struct lane lanes[LANES];
};

/* Small, and apart from the rings, so that a waiter can play a copy of it into the future. */
struct timeline {
    uint64_t clock, turn_start, turn_end;
    uint32_t current, running, loaded, used_queues;
    struct queue queues[MOST_CONTEXTS];
};

struct client {
    uint32_t ticket; /* 0 if this slot is free */
    uint32_t serial;
    uint64_t memory;
    uint64_t graphics_memory; /* the part of `memory` that it holds for drawing */
    uint64_t managed_memory;  /* not part of `memory`: it fills what is free, and gives way to any allocation */
};

#define TURN_WAITING (1u << 31)
struct turn {
    uint64_t start;
    uint32_t length, who; /* a serial, and perhaps TURN_WAITING */
};

struct sighting {
    uint64_t memory;
    uint32_t serial;
    int32_t pid, alive;
    char tag[68];
};

enum video_engine { ENCODER, DECODER, VIDEO_ENGINES };

/* An engine runs its jobs one after another, so their times are known when they are queued. */
struct video {
    uint64_t count;
    struct video_job {
        uint64_t start, end;
        uint32_t serial;
    } jobs[MOST_VIDEO_JOBS];
};

enum process_state { RUNNING, LOCKED, CHECKPOINTED, FAILED, CHECKPOINTING, RESTORING }; /* CUprocessState */
enum request { LOCK, CHECKPOINT, RESTORE, UNLOCK };

/* Where a process that has called cuInit takes checkpoint calls, one at a time. It is on the first GPU that it sees. */
struct mailbox {
    uint32_t ticket; /* 0 if this one was never used */
    uint32_t state, asked, answered, request, timeout, results[KEPT_RESULTS];
    uint64_t pid_namespace;
    int32_t pid;
};

struct gpu {
    struct facts facts;
    uint32_t lock, tickets, serials;
    uint64_t swept, turn_count;
    uint32_t wakeups[MOST_CONTEXTS];
    struct client clients[MOST_CLIENTS];
    struct timeline timeline;
    struct sighting sightings[MOST_SIGHTINGS];
    struct video video[VIDEO_ENGINES];
    struct op rings[MOST_CONTEXTS][LANES][RING];
    struct turn turns[MOST_TURNS];
    struct mailbox mailboxes[MOST_MAILBOXES];
};

/* The last page of a GPU's file has its faults, and then the costs of checkpoints. */
#define FAULTS_AT (40 * MIB - 4096)
#define CHECKPOINT_COSTS_AT (40 * MIB - 2048)

/* In the order of `_CHECKPOINT_FAULTS` in gpu/mock_faults.py. */
enum { CALL_HANGS = 1, CHECKPOINT_HANGS = 2, CHECKPOINT_FAILS = 4, CHECKPOINT_BREAKS = 8, RESTORE_HANGS = 16,
       RESTORE_FAILS = 32, RESTORE_CORRUPTS = 64, SLOW_INIT = 128, FULL_IMAGE = 256 };

/* Written by gpu/mock_faults.py, for a card. All zeros is a GPU that is well. */
struct faults {
    uint32_t lost, hung, recovery_action, corrected, uncorrected, event_count;
    struct {
        uint32_t type, data;
    } events[KEPT_EVENTS];
    uint32_t compute_mode;
    uint32_t event_instances[KEPT_EVENTS]; /* each event's GPU instance; 0, which the mock gives to none, is the card */
    uint32_t checkpoint;
};

/* The last fields of `Costs` in gpu/mock_spec.py. */
struct checkpoint_costs {
    uint64_t latency, checkpoint_rate, restore_rate;
};

_Static_assert(sizeof(struct gpu) <= FAULTS_AT, "the faults lie beyond the GPU");

/* This process's hold on a GPU. */
struct device {
    struct gpu *gpu;
    char *path;
    ino_t inode;
    int map_fd, ticket_fd;
    uint32_t ticket;
    struct client *client; /* once it has a context or memory */
    struct device *next;
};

/* device.c */
uint64_t now_ns(void);
void futex_wait(uint32_t *word, uint32_t seen, uint64_t until);
void futex_wake(uint32_t *word);
void sleep_for(uint64_t nanoseconds);
struct device *device_open(const char *path);
void device_close(struct device *device);
/* The GPUs this process can open, each card followed by its MIG instances. Entries of `found` from an earlier
 * scan, `count` of them, are reused or closed. */
int device_scan(struct device *found[MOST_DEVICES], int count);
void device_uuid(const struct device *device, char text[UUID_TEXT]);
/* Locks the GPU and brings it up to the present. `exact` first looks for dead clients, as is otherwise done only
 * every few milliseconds. */
void device_enter(struct device *device, bool exact);
void device_leave(struct device *device);
bool device_take(struct device *device, uint64_t bytes);
void device_give(struct device *device, uint64_t bytes);
void device_add_managed(struct device *device, int64_t bytes);
uint64_t device_used(struct device *device);
/* The live clients, with pids as this process sees them (0 if it cannot). */
int device_clients(struct device *device, struct sighting seen[MOST_CLIENTS]);
/* How much of a live client's memory is for drawing. */
uint64_t device_graphics_memory(struct device *device, uint32_t serial);
struct faults device_faults(const struct device *device);
struct checkpoint_costs device_checkpoint_costs(const struct device *device);
bool device_alive(struct device *device, uint32_t ticket);
/* Lets other processes learn the pid of this one, each in its own pid namespace. */
void device_show_pid(struct device *device);
/* These two return NULL if there is none. */
struct mailbox *device_add_mailbox(struct device *device);
struct mailbox *device_find_mailbox(struct device *device, int pid);
int device_add_queue(struct device *device);
void device_remove_queue(struct device *device, int queue);

/* timeline.c; the caller has entered the device, except where it says otherwise. */
void timeline_advance(struct gpu *gpu, uint64_t until);
void timeline_drop(struct gpu *gpu, int queue);
/* Returns how many entries of the lane have ended once this one has. The ring must have room. */
uint64_t timeline_push(struct gpu *gpu, int queue, int lane, struct op op);
void timeline_release(struct gpu *gpu, int queue, int lane);
/* Enters by itself. True if `count` entries have ended; otherwise it first sleeps until they are due. */
bool timeline_await(struct device *device, int queue, int lane, uint64_t count);
