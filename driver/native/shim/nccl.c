/* Tells whether the process has NCCL ranks whose peers are in other processes. Its checkpoint would hang.
 *
 * That is so if it has made fewer ranks of a communicator than there are. Where NCCL is built into a program, or was
 * found with dlsym, we see only its kernels, and presume that those on a single GPU have their peers elsewhere. */
#include <stdlib.h>
#include <string.h>

#include "nccl.h"
#include "shim.h"

enum { DONE = 0, SYSTEM_ERROR = 2, IN_PROGRESS = 7, NO_COLOUR = -1 };

/* The ranks that were made with one id, and those that were derived from them. */
struct group {
    struct group *next;
    ncclUniqueId id;
    int missing; /* Ranks that this process has not made. */
    int users;
};

struct rank {
    struct rank *next;
    ncclComm_t handle;
    struct group *group;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct group *groups;
static struct rank *ranks;
static bool has_peers;

void nccl_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    groups = NULL;
    ranks = NULL;
    has_peers = false;
}

static void recount(void) {
    unsigned unexplained = 0;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) unexplained += gpu->unexplained_collectives > 0;
    bool found = unexplained == 1;
    for (struct group *group = groups; group; group = group->next) found |= group->missing > 0;
    if (found != has_peers) count_obstacles(HAS_NCCL_PEERS, found ? +1 : -1);
    has_peers = found;
}

void note_collectives(struct context *context, bool launched) {
    LOCKED(&lock);
    if (launched == context->has_unexplained_collectives || (launched && groups)) return;
    context->has_unexplained_collectives = launched;
    context->gpu->unexplained_collectives += launched ? +1 : -1;
    recount();
}

/* Before NCCL's call, which waits for the peers. With no id, all ranks are made at once. NULL without memory. */
static struct group *join_group(const ncclUniqueId *id, int size) {
    LOCKED(&lock);
    struct group *group = id ? groups : NULL;
    while (group && !(group->missing && !memcmp(&group->id, id, sizeof *id))) group = group->next;
    if (!group) {
        if (!(group = calloc(1, sizeof *group))) return NULL;
        if (id) group->id = *id;
        group->missing = id && size > 1 ? size : 1;
        group->next = groups;
        groups = group;
    }
    group->missing--;
    group->users++;
    recount();
    return group;
}

static void leave_group(struct group *group) {
    if (--group->users) return;
    struct group **place = &groups;
    while (*place != group) place = &(*place)->next;
    *place = group->next;
    free(group);
    recount();
}

/* If NCCL has not yet given a rank's handle, we will not see it end, and its group stays. */
static int add_ranks(struct group *group, int result, ncclComm_t *made, int count) {
    if (!group) return result;
    LOCKED(&lock);
    for (int i = 0; made && i < count && (result == DONE || result == IN_PROGRESS); i++) {
        group->users++;
        struct rank *rank = made[i] ? malloc(sizeof *rank) : NULL;
        if (!rank) continue;
        *rank = (struct rank){ranks, made[i], group};
        ranks = rank;
    }
    leave_group(group);
    return result;
}

static struct rank **place_of(ncclComm_t handle) {
    struct rank **place = &ranks;
    while (*place && (*place)->handle != handle) place = &(*place)->next;
    return place;
}

static struct group *join_group_of(ncclComm_t handle) {
    LOCKED(&lock);
    struct rank *rank = *place_of(handle);
    if (rank) rank->group->users++;
    return rank ? rank->group : NULL;
}

/* Before NCCL frees the handle, which it may at once give to another thread. */
static struct rank *take_rank(ncclComm_t handle) {
    LOCKED(&lock);
    struct rank **place = place_of(handle), *rank = *place;
    if (rank) *place = rank->next;
    return rank;
}

static int end_rank(struct rank *rank, int result) {
    LOCKED(&lock);
    if (rank && (result == DONE || result == IN_PROGRESS)) leave_group(rank->group);
    free(rank);
    return result;
}

#define NCCL(symbol, ...)                                                                                     \
    ({                                                                                                        \
        __typeof__(&symbol) real = nccl_symbol(#symbol, __builtin_return_address(0));                         \
        real ? real(__VA_ARGS__) : SYSTEM_ERROR;                                                              \
    })

/* Joining counts as a CUDA call, so that it cannot happen to a process that is being suspended. */
#define MAKE(id, size, count, call)                                                                           \
    begin_call();                                                                                             \
    struct group *group = join_group(id, size);                                                               \
    end_call();                                                                                               \
    return group ? add_ranks(group, call, made, count) : SYSTEM_ERROR

int ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    MAKE(&id, size, 1, NCCL(ncclCommInitRank, made, size, id, rank));
}

int ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, void *config) {
    MAKE(&id, size, 1, NCCL(ncclCommInitRankConfig, made, size, id, rank, config));
}

int ncclCommInitRankScalable(ncclComm_t *made, int size, int rank, int id_count, ncclUniqueId *ids, void *config) {
    MAKE(id_count > 0 ? ids : NULL, size, 1, NCCL(ncclCommInitRankScalable, made, size, rank, id_count, ids, config));
}

int ncclCommInitAll(ncclComm_t *made, int size, const int *devices) {
    MAKE(NULL, size, size, NCCL(ncclCommInitAll, made, size, devices));
}

int ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *made, void *config) {
    struct group *group = join_group_of(parent);
    return add_ranks(group, NCCL(ncclCommSplit, parent, colour, key, made, config), made, colour != NO_COLOUR);
}

int ncclCommShrink(ncclComm_t parent, int *excluded, int count, ncclComm_t *made, void *config, int flags) {
    struct group *group = join_group_of(parent);
    return add_ranks(group, NCCL(ncclCommShrink, parent, excluded, count, made, config, flags), made, 1);
}

int ncclCommDestroy(ncclComm_t handle) {
    struct rank *rank = take_rank(handle);
    return end_rank(rank, NCCL(ncclCommDestroy, handle));
}

int ncclCommAbort(ncclComm_t handle) {
    struct rank *rank = take_rank(handle);
    return end_rank(rank, NCCL(ncclCommAbort, handle));
}
