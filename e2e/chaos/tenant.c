/* A pod of the chaos run: tenant MILLISECONDS MEBIBYTES GREEDY REST SCRATCH
 *
 * It takes MEBIBYTES of the GPU, which it was promised, and launches a short kernel ten times a second: for
 * MILLISECONDS, or with 0 for ever. If GREEDY is 1 it keeps taking all the memory that it can get. After every
 * ten kernels it makes no CUDA call for REST milliseconds, which do not count. Then it briefly takes SCRATCH
 * mebibytes more, which it was promised too. It checks its data after every pause, in which it may have been
 * suspended.
 *
 * As a container's first process with no handler, it does not hear SIGTERM. So it is slow to leave, and after a
 * forced deletion it still runs when the API has given its room away.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { STEP_MS = 100, BURST = 10, KERNEL_NS = 1000000, PAGE = 4096, BITE = 256 << 20, OUT_OF_MEMORY = 2 };
/* Exit codes, which checker/pods.py knows. */
enum { STATE_LOST = 3, PROMISE_BROKEN = 4 };

static int failure_means = 1;

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuCtxSynchronize(void);
int cuModuleLoadData(void **, const char *), cuModuleGetFunction(void **, void *, const char *);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t);
int cuMemcpyHtoD_v2(uint64_t, const void *, size_t), cuMemcpyDtoH_v2(void *, uint64_t, size_t);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

#define MUST(call) must(call, #call)

static void must(int failure, const char *call) {
    if (!failure) return;
    fprintf(stderr, "%s gave %d\n", call, failure);
    exit(failure == OUT_OF_MEMORY ? PROMISE_BROKEN : failure_means);
}

static void take_all(void) {
    uint64_t address;
    for (size_t size = (size_t)BITE << 8; size >= BITE; size /= 4) {
        int failure;
        while (!(failure = cuMemAlloc_v2(&address, size))) continue;
        if (failure != OUT_OF_MEMORY) must(failure, "cuMemAlloc");
    }
}

/* Each end of the allocation holds a page of words that depend on the step. */
static void keep(uint64_t address, size_t size, long step, int check) {
    uint64_t page[PAGE / 8], found[PAGE / 8];
    for (size_t offset = 0; offset < size; offset += size - PAGE) {
        for (size_t word = 0; word < PAGE / 8; word++) page[word] = (step + 1) * 0x9e3779b97f4a7c15 + offset + word;
        if (!check) {
            MUST(cuMemcpyHtoD_v2(address + offset, page, PAGE));
            continue;
        }
        MUST(cuMemcpyDtoH_v2(found, address + offset, PAGE));
        if (memcmp(page, found, PAGE)) {
            fprintf(stderr, "its data at %zu changed after step %ld\n", offset, step);
            exit(STATE_LOST);
        }
    }
}

int main(int count, char **arguments) {
    if (count != 6) return 2;
    long duration = atol(arguments[1]), rest = atol(arguments[4]);
    size_t size = (size_t)atol(arguments[2]) << 20, scratch = (size_t)atol(arguments[5]) << 20;
    uint64_t address, more, length = KERNEL_NS;
    void *context, *module, *spin;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    MUST(cuModuleLoadData(&module, "the mock loads anything"));
    MUST(cuModuleGetFunction(&spin, module, "spin"));
    MUST(cuMemAlloc_v2(&address, size));
    failure_means = STATE_LOST;
    for (long step = 0; !duration || step * STEP_MS < duration; step++) {
        MUST(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&length}, NULL));
        MUST(cuCtxSynchronize());
        if (atoi(arguments[3]) && step % BURST == 0) take_all();
        if (scratch && step % BURST == 0) {
            MUST(cuMemAlloc_v2(&more, scratch));
            MUST(cuMemFree_v2(more));
        }
        keep(address, size, step, 0);
        long pause = rest && step % BURST == BURST - 1 ? rest : STEP_MS;
        nanosleep(&(struct timespec){pause / 1000, pause % 1000 * 1000000}, NULL);
        keep(address, size, step, 1);
    }
}
