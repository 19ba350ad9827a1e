/* The checkpoint calls, as their caller makes them. Each is a request to the target's restore thread
 * (cuda_restorer.c), which carries it through even if the caller is killed meanwhile.
 */
#include "driver.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ARGUMENT_BYTES = 64 };

struct target {
    struct device *device;
    struct mailbox *mailbox;
    uint32_t ticket;
};

/* Every GPU that has a file, whatever CUDA_VISIBLE_DEVICES says. */
static struct device *cards[MOST_DEVICES];
static int card_count;

static uint32_t faults_anywhere(void) {
    uint32_t faults = 0;
    for (int i = 0; i < card_count; i++) faults |= device_faults(cards[i]).checkpoint;
    return faults;
}

/* The kernel guards this link as it guards ptrace: it takes the same user, or CAP_SYS_PTRACE. */
static bool may_trace(int pid) {
    char path[32], unused;
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return readlink(path, &unused, 1) >= 0 || errno != EACCES;
}

static CUresult find(int pid, struct target *target) {
    REQUIRE(!driver_forked, NOT_INITIALIZED);
    REQUIRE(driver_version() >= CHECKPOINT_VERSION, NOT_SUPPORTED);
    REQUIRE(pid > 0, INVALID_VALUE);
    pthread_mutex_lock(&driver_mutex);
    if (!card_count) card_count = device_scan(cards, 0);
    pthread_mutex_unlock(&driver_mutex);
    while (faults_anywhere() & CALL_HANGS) sleep_for(FAULT_POLL);

    REQUIRE(!kill(pid, 0) || errno != ESRCH, OPERATING_SYSTEM);
    REQUIRE(may_trace(pid), OPERATING_SYSTEM);
    for (int i = 0; i < card_count; i++) {
        *target = (struct target){cards[i], device_find_mailbox(cards[i], pid), 0};
        if (!target->mailbox) continue;
        target->ticket = target->mailbox->ticket;
        return SUCCESS;
    }
    return NOT_INITIALIZED; /* it has not called cuInit */
}

static bool lives(const struct target *target) {
    return target->mailbox->ticket == target->ticket && device_alive(target->device, target->ticket);
}

static CUresult await_answer(const struct target *target, uint32_t number) {
    uint32_t *answered = &target->mailbox->answered;
    for (uint32_t seen; (seen = __atomic_load_n(answered, __ATOMIC_ACQUIRE)) < number;) {
        REQUIRE(lives(target), OPERATING_SYSTEM);
        futex_wait(answered, seen, now_ns() + FAULT_POLL);
    }
    return SUCCESS;
}

/* A request waits behind another's Lock, but a copy under way is a wrong state. */
static CUresult ask(int pid, enum request request, uint32_t timeout) {
    struct target target;
    TRY(find(pid, &target));
    struct mailbox *mailbox = target.mailbox;
    for (;;) {
        REQUIRE(lives(&target), OPERATING_SYSTEM);
        device_enter(target.device, false);
        uint32_t number = mailbox->asked, state = mailbox->state;
        bool ours = mailbox->answered == number;
        if (ours) {
            mailbox->request = request;
            mailbox->timeout = timeout;
            __atomic_store_n(&mailbox->asked, ++number, __ATOMIC_RELEASE);
        }
        device_leave(target.device);
        REQUIRE(ours || (state != CHECKPOINTING && state != RESTORING), ILLEGAL_STATE);
        futex_wake(&mailbox->asked);
        TRY(await_answer(&target, number));
        if (ours) return mailbox->results[number % KEPT_RESULTS];
    }
}

static bool is_zero(const void *arguments, size_t from, size_t to) {
    static const char zeros[ARGUMENT_BYTES];
    return !arguments || !memcmp((const char *)arguments + from, zeros, to - from);
}

API(cuCheckpointProcessGetState, , CHECKPOINT_VERSION, int pid, int *state) {
    struct target target;
    REQUIRE(state, INVALID_VALUE);
    TRY(find(pid, &target));
    *state = __atomic_load_n(&target.mailbox->state, __ATOMIC_ACQUIRE);
    return SUCCESS;
}

/* By the thread's name, since its id differs between pid namespaces. */
API(cuCheckpointProcessGetRestoreThreadId, , CHECKPOINT_VERSION, int pid, int *thread) {
    struct target target;
    REQUIRE(thread, INVALID_VALUE);
    TRY(find(pid, &target));
    return (*thread = restorer_thread(pid)) ? SUCCESS : OPERATING_SYSTEM;
}

API(cuCheckpointProcessLock, , CHECKPOINT_VERSION, int pid, const uint32_t *arguments) {
    REQUIRE(is_zero(arguments, sizeof *arguments, ARGUMENT_BYTES), INVALID_VALUE);
    return ask(pid, LOCK, arguments ? *arguments : 0);
}

/* Custom storage is not simulated. */
API(cuCheckpointProcessCheckpoint, , CHECKPOINT_VERSION, int pid, const void *arguments) {
    REQUIRE(is_zero(arguments, 8, ARGUMENT_BYTES), INVALID_VALUE);
    REQUIRE(is_zero(arguments, 0, 8), NOT_SUPPORTED);
    return ask(pid, CHECKPOINT, 0);
}

/* Nor is a move to other GPUs. The mock has no persistence mode, so the caller must have called cuInit. */
API(cuCheckpointProcessRestore, , CHECKPOINT_VERSION, int pid, const void *arguments) {
    REQUIRE(is_zero(arguments, 24, ARGUMENT_BYTES), INVALID_VALUE);
    REQUIRE(is_zero(arguments, 0, 24), NOT_SUPPORTED);
    REQUIRE(driver_started, NOT_INITIALIZED);
    return ask(pid, RESTORE, 0);
}

API(cuCheckpointProcessUnlock, , CHECKPOINT_VERSION, int pid, const void *arguments) {
    REQUIRE(is_zero(arguments, 0, ARGUMENT_BYTES), INVALID_VALUE);
    return ask(pid, UNLOCK, 0);
}
