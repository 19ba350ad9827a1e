/* What the shim and the agent share: messages on a slice's socket, and two kinds of shared memory.
 * agent/wire.py and agent/pages.py are the other side. What a released version says never changes. An
 * unused word may be given a meaning, if zero there means what the word's absence did.
 *
 * Containers outlive upgrades and rollbacks. So an agent serves every version up to its own, and hangs up on a
 * JOIN of a later one; a shim of a later one must then try the one before. */
#pragma once
#include <stdint.h>

#define PROTOCOL 1

/* In a slice's directory. */
#define SOCKET_FILE "agent.sock"
#define GPU_FILE "gpu"

enum kind {
    JOIN = 1, /* a: bytes held already. Answered with two descriptors: our page, and the lights. */
    ASK,      /* To hold between a and b bytes in all. Answered with a: bytes held, b: the slice's free bytes. */
    KEEP,     /* a: bytes held now. Not answered. */
    MEASURE,  /* a: 0 if we hold only a new context. Answered with a: all that NVML says we hold, or 0. */
    RING,     /* We have begun to wait. Not answered. */
    GRANTED = 64,
    REFUSED,
    LATER, /* The agent has just started, and has not yet heard from every process of the slice. */
};

struct message {
    uint16_t protocol, kind;
    uint32_t serial;
    uint64_t a, b;
};

#define SEATS 256 /* Processes on one GPU. */
#define ROWS 64   /* GPUs on one node. */
#define EDGES 512

enum state { IDLE, WAITING, BUSY };

/* What a process has that the driver cannot checkpoint. */
enum obstacle { HAS_MANAGED_MEMORY = 1, HAS_SHARED_HANDLES = 2, HAS_NCCL_PEERS = 4 };

/* One process's view of one slice. Times are nanoseconds of CLOCK_MONOTONIC. */
struct page {
    /* Written by the agent. */
    _Atomic uint64_t protocol, row, seat;
    _Atomic uint64_t lease_until; /* After this the agent is presumed gone, and we pace ourselves. */
    _Atomic uint64_t open_until;  /* No launch after this. */
    _Atomic uint64_t depth;       /* How much GPU time may be queued. From 2^62 on, there is no bound at all. */
    _Atomic uint64_t must_ring;   /* The policy wants a message when we begin to wait. */
    _Atomic uint64_t rescue_rows; /* In how many rows to look for a stuck peer while we have no token. */
    _Atomic uint64_t memory;      /* The slice's size. */
    _Atomic uint64_t context_cost;
    _Atomic uint64_t lone_memory; /* With the agent gone: the most we may hold, */
    _Atomic uint64_t lone_rate;   /* and our part of the limit, in millionths. */
    _Atomic uint64_t yield_words; /* How much of yield_to is in use. */
    _Atomic uint64_t meet_after;  /* Always 0. Shims of release 0.2.0 read it. */
    _Atomic uint64_t debt;        /* Busy time had beyond its due, signed, */
    _Atomic uint64_t debt_at;     /* at this moment, */
    _Atomic uint64_t debt_rate;   /* and the millionths of time that are its due. 0 if it is to pay at no collective. */
    _Atomic uint64_t measured;    /* What NVML said we held, at the last audit. */
    _Atomic uint64_t hold;         /* Unless 0, no new CUDA call may enter the driver. Each suspension has a new value. */

    /* Written by the shim. */
    _Atomic uint64_t held;          /* The value of `hold`, once no call, launched work or capture is under way. */
    _Atomic uint64_t last_call;     /* The latest CUDA call or work in flight; 1 for none. 0 if it cannot hold calls. */
    _Atomic uint64_t waiting_since; /* Since when a call has been held, which it tells by a RING; or 0. */
    _Atomic uint64_t obstacles;     /* The bits of `enum obstacle`. */

    _Atomic uint64_t knock; /* Futex. The agent adds one and wakes it when it has changed `hold`. So may the shim. */
    _Atomic uint64_t unused[4];

    /* Written by the shim. Each is a total so far. */
    _Atomic uint64_t sparse_time; /* Busy time in which it launched short kernels, and they kept up; */
    _Atomic uint64_t sparse_work; /* what those kernels took; */
    _Atomic uint64_t sparse_gaps; /* and the gaps that it left between them. */
    _Atomic uint64_t collectives; /* Launches that may wait for peers. */

    /* Written by the agent. */
    _Atomic uint64_t yield_to[SEATS / 8]; /* A byte a seat: we launch only while those seats' lights are off. */

    /* Written by the shim. */
    _Atomic uint64_t heartbeat;
    _Atomic uint64_t edge_count;
    _Atomic uint64_t meeting_time; /* How much of its busy time has gone on collectives, so far. */
    _Atomic uint64_t spin_from, spin_until; /* Its latest long wait for a peer, on the GPU. */
    _Atomic uint64_t managed;      /* How much of what it holds is managed memory, which NVML does not count. */
    _Atomic uint64_t missed_time;  /* Busy time that it learned of too late for an edge, so far. */
    _Atomic uint64_t spare[1];
    _Atomic uint64_t edges[EDGES]; /* A ring of changes: the time, with an `enum state` in its lowest two bits. */
};

/* The bits of a light. */
#define HAS_WORK 1   /* Queued, or about to be. */
#define MAY_EXCEED 2 /* The driver is loading something for it, or has, and its slice may not have the room. */

/* One GPU's row of the lights, which every process on the node can write. They are hints, by which a gap in
 * one tenant's work is filled without waking the agent. The agent never believes them. */
struct lights {
    union {
        _Atomic uint8_t seat[SEATS];
        _Atomic uint64_t words[SEATS / 8];
    };
    _Atomic uint32_t dimmed; /* Futex: a light went off, or the order changed. Odd while someone sleeps on it. */
    _Atomic uint32_t opened; /* Futex: the agent gave out a token. */
    _Atomic uint64_t dimmed_at;
    _Atomic uint64_t stuck_at; /* When work without a token was last seen making no progress. */
    _Atomic uint64_t refused_at; /* When the driver last refused a process memory that its slice had room for, */
    _Atomic uint64_t short_by;   /* and how much of that slice the card was lacking. */
    uint64_t unused[3];
};

_Static_assert(sizeof(struct message) == 24 && sizeof(struct page) == 4672 && sizeof(struct lights) == 320, "");
