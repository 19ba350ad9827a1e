/* The shim's own state, and what its files offer each other.
 *
 * Locks are taken in this order: a GPU's primary_lock and its pools_lock; pools; contexts; blocks or NCCL's ranks;
 * a GPU's memory_lock; hold_lock; a GPU's flight_lock. Only the first two are held across a call to the driver, and
 * only one about that GPU. */
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "hooks.h"
#include "protocol.h"

#define US 1000ull
#define MS 1000000ull
#define SECOND 1000000000ull
#define MILLION 1000000
#define FOR_GOOD (3600 * SECOND)
#define MIB (1ull << 20)
#define NEVER (1ull << 62) /* As a time; as a size, more than any GPU has. */

struct slice {
    struct slice *next;
    char *directory;
    _Atomic int socket; /* -1 while the agent is away. */
    uint32_t serial;
    struct page *page;
    struct lights *node; /* All rows. */
    uint64_t held;
    bool followed; /* A thread waits for a knock at its page. */
    /* Under flight_lock. */
    enum state state;
    bool lit;
    uint64_t changed_at, busy_before; /* The last edge, and all busy time up to it. */
    uint64_t paced_at, paced_busy;
    int64_t allowance;
};

/* A GPU on which this process has a slice. Several slices of one GPU add up. */
struct gpu {
    struct gpu *next;
    CUuuid uuid;
    struct slice *slices;
    _Atomic bool joined;

    pthread_mutex_t memory_lock; /* Also guards the slices' sockets. */
    _Atomic uint64_t used;
    _Atomic uint64_t unseen;    /* The part of it that no call named a size for: modules, stacks and graphs. */
    _Atomic uint64_t overdraft; /* The part of that which the slice had no room for, */
    uint64_t overdrawn_at;      /* and since when. */
    bool has_importers;         /* Some of the unseen bytes may be memory that we exported and released, */
    uint64_t unseen_unshared;   /* and so many are not. */
    _Atomic uint64_t managed;
    _Atomic bool in_nvml;         /* NVML has given a figure for this process. */
    uint64_t tended;              /* How much more we had booked than the audit found, when we last looked. */
    _Atomic unsigned loads;       /* Calls under way in which the driver may take memory by itself. */
    _Atomic uint64_t card_then;   /* The card's free memory plus our allocations, when we last measured. */

    unsigned unexplained_collectives; /* Contexts that have them, under the lock of nccl.c. */

    pthread_mutex_t primary_lock;
    pthread_mutex_t pools_lock;
    CUdevice device;
    _Atomic bool has_pools, has_graph_memory;
    _Atomic uint64_t graph_memory;

    pthread_mutex_t flight_lock;
    struct lane *lanes;
    struct kernel *kernels;
    struct sample *samples;
    struct work *spare_work;
    struct slice *charged; /* The slice that let the last launch through. */
    _Atomic bool running;  /* Some lane has a kernel on the GPU. */
    bool held_up;          /* None has, but work is queued behind a copy or a wait. */
    unsigned token_waiters, room_waiters, resting;
    uint64_t progress_at, deep_until, deep_for;
    uint64_t launches, chance;
    uint64_t worked_serial, worked_at; /* The latest launch to finish that was no collective. */
    uint64_t meeting_at;               /* When a collective was last seen to be all that ran, or 0 if it was not. */
    uint64_t sparse_until;             /* Up to when gaps have been reported. */
    uint64_t long_until;               /* When a long kernel last ended, */
    struct lane *long_lane;            /* and where. */
    bool watched, has_beat, parked;
    _Atomic bool polling;
    _Atomic uint32_t room, work, beating; /* Futexes: a launch may be queued; each of our threads has work. */
};

struct context {
    struct context *next;
    CUcontext handle;
    CUdevice device;
    struct gpu *gpu;        /* NULL where we have no slice, and stay out of the way. */
    struct context *parent; /* Of a green context: the primary one, which owns its memory. */
    bool primary;
    uint64_t cost;
    bool has_unexplained_collectives; /* It has launched one, and we saw no communicator made. */
    /* Under flight_lock. */
    bool closing;
    unsigned callers;             /* Our calls to the driver about it that are under way. */
    uint64_t waits, legacy_waits; /* Copies and waits queued so far: in any stream, and in the legacy one. */
    CUevent *spare_events;
    unsigned spare_count, spare_room;
};

static inline struct lights *row(struct slice *slice) { return &slice->node[slice->page->row % ROWS]; }
static inline _Atomic uint8_t *own_light(struct slice *slice) { return &row(slice)->seat[slice->page->seat % SEATS]; }

static inline uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t max(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t less(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t round_up(uint64_t size, uint64_t unit) { return (min(size, NEVER) + unit - 1) / unit * unit; }

static inline uint64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline void futex_wait(_Atomic uint32_t *word, uint32_t seen, uint64_t at_most) {
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &(struct timespec){at_most / SECOND, at_most % SECOND}, NULL, 0);
}

static inline void futex_wake(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

/* The caller holds the GPU's flight_lock, and has it again afterwards. */
static inline void sleep_unlocked(struct gpu *gpu, _Atomic uint32_t *word, uint32_t seen, uint64_t at_most) {
    pthread_mutex_unlock(&gpu->flight_lock);
    futex_wait(word, seen, at_most);
    pthread_mutex_lock(&gpu->flight_lock);
}

/* Holds a mutex to the end of the enclosing block. */
static inline void unlock_at_exit(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define LOCKED(mutex)                                                                                         \
    pthread_mutex_t *locked __attribute__((cleanup(unlock_at_exit))) = (pthread_mutex_lock(mutex), (mutex))

/* A capture in one thread makes queries illegal in all, unless they say that they know better. This says so to the
 * end of the enclosing block. */
static inline CUstreamCaptureMode set_capture_mode(CUstreamCaptureMode mode) {
    DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
    return mode;
}
static inline void restore_capture_mode(CUstreamCaptureMode *mode) { set_capture_mode(*mode); }
#define RELAXED                                                                                               \
    CUstreamCaptureMode relaxed __attribute__((cleanup(restore_capture_mode))) =                              \
        set_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)

/* slices.c. Each gives NULL for a GPU we have no slice of, and fails if we have one but no agent answers. */
extern struct gpu *_Atomic gpus;
CUresult gpu_named(const char *uuid, struct gpu **);
CUresult gpu_of_device(CUdevice, struct gpu **);
CUresult gpu_at(CUmemLocation, CUdevice *, struct gpu **);
CUresult may_use_whole(CUdevice);
bool start_thread(void *(*run)(void *), void *argument);

/* link.c. The caller holds the GPU's memory_lock. */
bool join(struct gpu *, struct slice *);
bool call(struct slice *, struct message *);
void tell(struct slice *, enum kind, uint64_t a);
void *keep_joined(void *gpu);

/* calls.c */
bool is_holding(void);
bool await_release(void); /* From inside a call. False if the process is ending, and must not enter the driver. */
bool begin_call(void);    /* As a stub does, and as `await_release`. Either way, `end_call` follows. */
void end_call(void);
void ignore_this_thread(void);
bool begin_own_calls(void); /* Outside any call of the program's. False if we must stay out of the driver. */
void end_own_calls(void);

/* hold.c */
extern pthread_mutex_t hold_lock;
void follow_hold(struct slice *);
void tend_hold(void); /* Now and then, in case a knock was lost. */
void knock_at(struct page *);
void show_obstacles(void);
void hold_after_fork(void);

/* budget.c */
bool charge(struct gpu *, uint64_t bytes);
void overcharge(struct gpu *, uint64_t bytes);
void refund(struct gpu *, uint64_t bytes);
bool pay_overdraft(struct gpu *);
void drop_unseen(struct gpu *, uint64_t bytes);
void move_to_unseen(struct gpu *, uint64_t bytes);
void leave_to_importers(struct gpu *, uint64_t bytes);
void note_unloaded(struct gpu *, uint64_t bytes);
void count_managed(struct gpu *, int64_t change);
bool measure(struct gpu *);
uint64_t context_cost(struct gpu *, uint64_t booked, uint64_t guess);
uint64_t slice_total(struct gpu *);
uint64_t slice_free(struct gpu *);

/* unseen.c */
struct load {
    struct context *context; /* NULL if it is none of our business. */
    uint64_t card_free;
};

void catch_up(struct gpu *, uint64_t card_free);
uint64_t card_free(struct context *);
void show_loading(struct gpu *, int change);
struct load before_load(struct context *);
bool after_load(struct load);
void finish_load(struct load, bool undone);
void after_unload(struct load);
void tend_unseen(struct gpu *);
bool may_have_room_soon(struct gpu *, uint64_t size, uint64_t *refused_at, uint64_t *blamed_at);

/* A call for which the slice has room. If the card has none because a neighbour is beyond its slice, this waits. */
#define PATIENTLY(gpu, size, call)                                                                            \
    ({                                                                                                        \
        uint64_t refused_at = 0, blamed_at = 0;                                                               \
        CUresult answer;                                                                                      \
        while ((answer = call) == CUDA_ERROR_OUT_OF_MEMORY && may_have_room_soon(gpu, size, &refused_at, &blamed_at)) \
            continue;                                                                                         \
        answer;                                                                                               \
    })

/* A call in which the driver may take memory by itself. If the slice cannot hold that, `undo` gives back what it can. */
#define LOAD_IN(where, call, undo)                                                                            \
    ({                                                                                                        \
        struct load load = before_load(where);                                                                \
        CUresult loaded = PATIENTLY(load.context ? load.context->gpu : NULL, 0, call);                        \
        bool refused = !after_load(load) && loaded == CUDA_SUCCESS;                                           \
        if (refused) undo;                                                                                    \
        finish_load(load, refused);                                                                           \
        refused ? CUDA_ERROR_OUT_OF_MEMORY : loaded;                                                          \
    })
#define LOAD(call, undo) LOAD_IN(sliced_context(NULL), call, undo)

#define UNLOAD(call)                                                                                          \
    ({                                                                                                        \
        struct context *where = exiting ? NULL : sliced_context(NULL);                                        \
        struct load load = {where, where ? card_free(where) : 0};                                             \
        CUresult unloaded = call;                                                                             \
        after_unload(load);                                                                                   \
        unloaded;                                                                                             \
    })

/* modules.c */
extern _Atomic unsigned module_epoch;
struct first_launch {
    bool begun;
    uint64_t card_free, stack;
};
CUresult load_kernel(struct context *, CUfunction, bool capturing, struct first_launch *);
void after_first_launch(struct context *, struct first_launch);

/* contexts.c. With no context current, the result is one with no GPU, and the driver does the complaining. */
CUresult context_of(CUstream, struct context **);
struct context *known_context(CUcontext);
struct context *sliced_context(CUstream);
void contexts_after_fork(void);

/* blocks.c */
enum space { POINTER, ARRAY, PHYSICAL, MAPPING, ARRAY_MAPPING, PLAIN_GRAPH, CAPTURE, OBSTACLE };

struct block {
    enum space space;
    uint64_t key, second_key;
    struct block *previous, *next;
    struct gpu *gpu;
    const void *owner;     /* The context, pool or array with which it goes. */
    uint64_t size, charge; /* A pool's block has no charge of its own: the pool pays. */
    unsigned references;   /* Physical memory: its handles and its mappings. An obstacle: how often it is open. */
    struct block *backing; /* A mapping: its physical memory. */
    bool managed, exported;
    unsigned obstacles; /* What it is, of `enum obstacle`, for as long as it is remembered. */
};

void remember(struct block);
struct block *take(enum space, uint64_t key);
void settle(struct block *, CUresult freed);
bool is_remembered(enum space, uint64_t key);
struct block *physical_memory(CUmemGenericAllocationHandle);
void refer(struct block *physical, int change);
void remember_mapping(struct block, CUmemGenericAllocationHandle);
void remember_obstacle(struct block, bool opened); /* What is opened again must be closed again. */
unsigned obstacles_of(uint64_t handle);
void share(struct block *physical);
bool share_mapped(CUdeviceptr start, size_t size); /* False if no physical memory is mapped there. */
void forget_owned_by(const void *owner);
uint64_t orphan_blocks_of(const void *pool);
void blocks_after_fork(void);

/* obstacles.c */
unsigned obstacles(void);
void count_obstacles(unsigned bits, int change);
void add_to_context(uint64_t handle, unsigned bits, bool opened); /* It ends with the current context at the latest. */
void add_to_process(uint64_t handle, unsigned bits);
void obstacles_after_fork(void);

/* A call that ends the obstacle with this handle, if there is one. */
#define RELEASE(handle, call)                                                                                 \
    ({                                                                                                        \
        struct block *obstacle = obstacles() ? take(OBSTACLE, (uint64_t)(handle)) : NULL;                     \
        CUresult released = call;                                                                             \
        settle(obstacle, released);                                                                           \
        released;                                                                                             \
    })

/* nccl.c */
void note_collectives(struct context *, bool launched); /* Or else the context is gone. */
void nccl_after_fork(void);

/* pools.c and graphs.c */
CUresult reserve(struct gpu *, uint64_t bytes);
void recount_pools(struct gpu *);
void trim_pools(struct gpu *);
void pools_after_fork(void);
CUresult admit_graph_allocation(struct gpu *, CUdevice, uint64_t bytes);
void trim_graph_memory(struct gpu *);

/* token.c. The caller holds the GPU's flight_lock. */
struct slice *open_slice(struct gpu *, uint64_t now);
void wait_for_token(struct gpu *);
uint64_t debt(struct slice *, uint64_t now);
void publish(struct gpu *, uint64_t at);
void note_progress(struct gpu *, uint64_t now);
/* These need no lock. */
void heartbeat(struct gpu *, uint64_t now);
unsigned count_lights(struct gpu *, uint8_t bit);
static inline unsigned busy_neighbours(struct gpu *gpu) { return count_lights(gpu, HAS_WORK); }

/* flight.c and lanes.c */
struct job {
    const void *handle; /* A kernel or a graph; NULL for a fill or a copy. */
    uint64_t size;      /* Its blocks, or its bytes. */
    bool is_kernel;
};

struct launch {
    struct lane *lane; /* NULL if the launch is none of our business. */
    struct kernel *kernel;
    struct sample *sample;
    uint64_t at;
    struct gpu *loading;     /* Set for a kernel's first launch in its context, which may take memory. */
    struct first_launch first;
};

bool is_capturing(CUstream);
CUresult before_launch(struct launch *, CUstream, struct job);
CUresult after_launch(struct launch *, CUresult);
void set_closing(struct context *, bool);
void abandon_work(struct context *);

#define GATED(stream, job, call)                                                                              \
    ({                                                                                                        \
        struct launch launch;                                                                                 \
        CUresult admitted = before_launch(&launch, stream, job);                                              \
        admitted == CUDA_SUCCESS ? after_launch(&launch, PATIENTLY(launch.loading, launch.first.stack, call)) : admitted;      \
    })

/* watcher.c */
extern _Atomic bool exiting;

/* streams.c */
extern _Atomic int captures; /* Under way, in any stream. */
void before_wait(CUstream);
void before_host_copy(CUstream);

#define WAIT(stream, call) (before_wait(stream), call)

/* Defines a hook and its per-thread twin. `AROUND` is given the stream and the driver's call. */
#define ARGUMENTS(...) __VA_ARGS__
#define TWINS(AROUND, symbol, suffix, stream, parameters, arguments)                                          \
    CUresult symbol parameters { return AROUND(legacy(stream), DRIVER(symbol, ARGUMENTS arguments)); }        \
    CUresult symbol##suffix parameters {                                                                      \
        return AROUND(per_thread(stream), DRIVER(symbol##suffix, ARGUMENTS arguments));                       \
    }
