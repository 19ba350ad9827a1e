/* The work that this process has in flight, shared by the files that admit it, follow it and time it.
 *
 * Everything here is under its GPU's flight_lock. That lock is never held across a call to the driver, which may
 * block for as long as another thread's kernel runs. A function that calls the driver says that it unlocks. */
#pragma once
#include "shim.h"

/* A kernel that takes less GPU time than this is too short for polling to time. */
#define SHORT (200 * US)
/* The longest that we expect to wait for one neighbour's turn on the GPU. */
#define TURN (3 * MS)

/* What we have learned of one kernel, graph or fill, at one order of size, in one context. */
struct kernel {
    const void *handle;
    struct context *context;
    unsigned size;   /* The logarithm of its grid or of its bytes. */
    unsigned loaded; /* The `module_epoch` in which its memory was accounted for. */
    uint64_t used_at;
    uint64_t cost, least, count; /* From start to end, neighbours' turns included; and how often that was seen. */
    uint64_t own;                /* Its GPU time alone, by timing events. */
    unsigned samples, attempts;
    bool doubted;    /* Its last sample was as long as a neighbour's turn. */
    bool collective; /* By its name. */
    uint64_t irregular; /* When it last ran far longer than it can, perhaps waiting for a peer; 0 if long ago. */
};

/* One launch. With no kernel, it stands for a copy or a wait that holds up the stream, and is not charged. */
struct work {
    struct work *next;
    struct kernel *kernel;
    CUevent event; /* Recorded after it, if at all. */
    uint64_t serial;
    uint64_t launched_at, accepted_at; /* When the call began, and when it returned. */
    uint64_t cost;   /* Our best guess. */
    uint64_t weight; /* How much of the queue it takes: more than its cost, while that is in doubt. */
    uint64_t due;    /* When it would end on a GPU of its own, */
    uint64_t gap;    /* and for how long that GPU would have waited for it. */
    bool is_short;
};

/* A stream with work in flight. */
struct lane {
    struct lane *next;
    struct context *context;
    CUstream stream;
    pthread_t thread; /* For the per-thread stream, whose handle is the same in every thread. */
    unsigned users;   /* Threads that will come back to it. Without any, an empty lane may serve another stream. */
    unsigned calling; /* Launches that have been admitted, and that the driver has not yet returned from. */
    unsigned queries; /* Threads that are asking the driver about the stream itself. */

    struct work *first, *last;
    unsigned count, long_count;
    unsigned finished;               /* Since it was last empty. */
    unsigned unmarked;               /* Launches after the last event, */
    uint64_t unmarked_cost, marked_at; /* the GPU time they take, and when the first of them was launched. */
    uint64_t cost, weight;           /* Of all its work. */
    uint64_t due;                    /* Of its latest launch. */
    uint64_t since;                  /* When the first began to run, as far as we know. */
    uint64_t polled_at;              /* When it was last known to have unfinished work. */
    uint64_t late_at;                /* When work was last seen to be overdue. */
    uint64_t crowded_at;             /* When a launch last waited for room. */
    bool crowded;                    /* One is waiting now. */
    bool held;                       /* A copy or a wait has been queued since its last launch. */
    uint64_t waits_seen;             /* Of those in other streams that this one follows. */
};

static inline bool is_short(const struct kernel *kernel) {
    return kernel->samples >= 2 && kernel->own < SHORT && !kernel->collective && !kernel->irregular;
}

static inline bool may_wait_for_peers(const struct kernel *kernel) {
    return kernel && (kernel->collective || kernel->irregular);
}

static inline bool is_running(const struct lane *lane) { return lane->first ? lane->first->kernel != NULL : lane->calling; }

/* Gives up the lock for a call to the driver about this context, which cannot be destroyed meanwhile. */
#define UNLOCKED(context, call)                                                                               \
    ({                                                                                                        \
        (context)->callers++;                                                                                 \
        pthread_mutex_unlock(&(context)->gpu->flight_lock);                                                   \
        __typeof__(call) outcome = call;                                                                      \
        pthread_mutex_lock(&(context)->gpu->flight_lock);                                                     \
        (context)->callers--;                                                                                 \
        outcome;                                                                                              \
    })

/* kernels.c */
struct kernel *kernel_of(struct context *, struct job);
bool is_collective(CUfunction); /* The caller has unlocked. */
void learn_cost(struct kernel *, uint64_t took, uint64_t now);
void learn_own_time(struct kernel *, uint64_t took, bool beside_others);
void doubt_cost(struct kernel *);

/* lanes.c. `mark`, `seal`, `poll_lane` and `is_drained` unlock. */
struct lane *find_lane(struct context *, CUstream);
struct lane *open_lane(struct context *, CUstream); /* The caller is one of its users. NULL without memory. */
bool append(struct lane *, struct work);
void mark(struct lane *);
void seal(struct lane *);
bool is_drained(struct lane *);
void poll_lane(struct lane *);
void retire(struct lane *, uint64_t serial, uint64_t end);
CUevent new_event(struct context *, unsigned flags); /* The caller has unlocked. */
bool any_running(struct gpu *);
bool any_in_flight(struct gpu *);
void announce(struct gpu *, uint64_t at);

/* usage.c */
void note_unfinished(struct lane *, uint64_t serial, uint64_t at);
void note_blocking(struct lane *, uint64_t serial, uint64_t returned_at);
void note_finished(struct lane *, struct work *after, uint64_t end);
void time_collectives(struct gpu *, uint64_t now);

/* samples.c. Each unlocks. */
struct sample *begin_sample(struct lane *, struct kernel *);
void end_sample(struct sample *, struct lane *, bool launched); /* But this one's caller has unlocked. */
void collect_samples(struct gpu *);
void spoil_samples(struct gpu *); /* This one and the next do not. */
void drop_samples(struct context *);

/* admission.c. `await_admission` unlocks. */
void await_admission(struct lane *, struct kernel *, uint64_t *now);
bool is_half_unmarked(struct lane *, uint64_t now);
bool has_room(struct lane *, const struct kernel *next, uint64_t now);

/* watcher.c */
bool start_watching(struct gpu *);
void wake_watcher(struct gpu *);
void start_beating(struct gpu *);
