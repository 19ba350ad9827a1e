/* Knows which of the program's threads are inside a CUDA call, and makes new calls wait while a slice is held.
 *
 * Nothing here takes a lock, since a signal handler that exits makes CUDA calls on top of the one it interrupted. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "entry.h"
#include "hold.h"

/* One thread. A record is used again when its thread has ended, and is never freed. */
struct caller {
    _Atomic unsigned depth; /* Calls that it is inside. entry.S expects this first. */
    _Atomic bool taken;
    struct caller *next;
} __attribute__((aligned(64)));

_Atomic uint32_t attention = NOTE_NEXT;
_Atomic uint64_t last_call, waiting_since;
_Atomic unsigned own_calls;
__thread struct caller *this_caller __attribute__((tls_model("initial-exec")));

static struct caller *_Atomic callers;
static struct caller uncounted; /* Stands for the driver's threads and ours. */
static _Atomic uint32_t wakes;  /* Futex. */
static pthread_key_t ends_with_thread;

static void free_record(struct caller *caller) {
    caller->depth = 0;
    caller->taken = false;
}

static void give_up_record(void *record) {
    this_caller = NULL;
    free_record(record);
}

static void make_key(void) { pthread_key_create(&ends_with_thread, give_up_record); }

static struct caller *take_record(void) {
    static pthread_once_t made = PTHREAD_ONCE_INIT;
    pthread_once(&made, make_key);
    struct caller *caller = callers;
    while (caller && atomic_exchange(&caller->taken, true)) caller = caller->next;
    if (!caller) {
        if (!(caller = aligned_alloc(sizeof *caller, sizeof *caller))) return &uncounted;
        *caller = (struct caller){.taken = true, .next = callers};
        while (!atomic_compare_exchange_weak(&callers, &caller->next, caller)) continue;
    }
    pthread_setspecific(ends_with_thread, caller);
    return this_caller = caller;
}

void calls_after_fork(void) {
    for (struct caller *caller = callers; caller; caller = caller->next)
        if (caller != this_caller) free_record(caller);
    attention = NOTE_NEXT;
    last_call = waiting_since = own_calls = 0;
}

bool any_call_under_way(void) {
    for (struct caller *caller = callers; caller; caller = caller->next)
        if (caller->depth) return true;
    return false;
}

void note_waiting(void) { atomic_compare_exchange_strong(&waiting_since, &(uint64_t){0}, clock_now()); }

void wake_held_calls(void) {
    wakes++;
    futex_wake(&wakes);
}

bool is_holding(void) { return attention & HOLDING; }

/* The thread counts as inside before it looks, so either it sees the hold or hold.c sees it. */
bool await_release(void) {
    struct caller *caller = this_caller ?: &uncounted;
    for (unsigned depth = caller->depth;; caller->depth = depth) {
        uint32_t seen = wakes, bits = attention;
        if (!(bits & HOLDING) || (captures && !(bits & SEALED))) return true;
        if (is_ending()) return false;
        caller->depth = 0;
        note_waiting();
        knock();
        futex_wait(&wakes, seen, FOR_GOOD);
    }
}

/* A call that another has made goes on, since the outer one cannot end without it. */
static bool enter(struct caller *caller) {
    if (!caller->depth++ && !await_release()) return false;
    if (attention & NOTE_NEXT) {
        last_call = clock_now();
        atomic_fetch_and(&attention, ~NOTE_NEXT);
        if (!sampling) knock();
    }
    return true;
}

static CUresult no_driver(void) { return CUDA_ERROR_NOT_INITIALIZED; }

struct admitted {
    struct caller *caller;
    void *target;
};

/* For entry.S, whenever a call needs more than to be counted. The driver may call its own exported symbols. */
struct admitted admit_call(struct entry *entry, uintptr_t return_address) {
    int error = errno;
    if (!entry->target) entry->target = next_definition(entry->name);
    struct admitted call = {is_drivers_code(return_address) ? &uncounted : this_caller ?: take_record(),
                            entry->target ?: (void *)no_driver};
    if (call.caller != &uncounted && !enter(call.caller)) call.target = answer_while_ending(entry->name);
    errno = error;
    return call;
}

bool begin_call(void) {
    struct caller *caller = this_caller ?: take_record();
    return caller == &uncounted || enter(caller);
}

void end_call(void) { (this_caller ?: &uncounted)->depth--; }

void ignore_this_thread(void) { this_caller = &uncounted; }

bool begin_own_calls(void) {
    own_calls++;
    if (!(attention & SEALED)) return true;
    own_calls--;
    return false;
}

void end_own_calls(void) { own_calls--; }
