/* The calls of NCCL that make and end communicators. */
#pragma once

typedef struct nccl_communicator *ncclComm_t;
typedef struct {
    char bytes[128];
} ncclUniqueId;

#define NCCL_HOOKS(ONE)                                                                                       \
    ONE(ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int))                                             \
    ONE(ncclCommInitRankConfig, (ncclComm_t *, int, ncclUniqueId, int, void *))                               \
    ONE(ncclCommInitRankScalable, (ncclComm_t *, int, int, int, ncclUniqueId *, void *))                      \
    ONE(ncclCommInitAll, (ncclComm_t *, int, const int *))                                                    \
    ONE(ncclCommSplit, (ncclComm_t, int, int, ncclComm_t *, void *))                                          \
    ONE(ncclCommShrink, (ncclComm_t, int *, int, ncclComm_t *, void *, int))                                  \
    ONE(ncclCommDestroy, (ncclComm_t))                                                                        \
    ONE(ncclCommAbort, (ncclComm_t))

#define DECLARE_NCCL(symbol, parameters) EXPORT int symbol parameters;
NCCL_HOOKS(DECLARE_NCCL)

/* resolve.c. NCCL's own function, as the code at `caller` would have been linked to it; or NULL. */
void *nccl_symbol(const char *symbol, void *caller);
