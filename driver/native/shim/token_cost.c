/* Times the check of the token, and a launch with and without the shim. It is built from the shim's own sources, runs
 * under `gpuslice run`, and prints nanoseconds as JSON. Each figure is the median of many short rounds. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "shim.h"

#define ROUNDS 201
#define CHECKS 10000
#define LAUNCHES 200

#define NEED(call)                                                                                            \
    if (call) {                                                                                               \
        fprintf(stderr, "token-cost: %s failed\n", #call);                                                     \
        exit(1);                                                                                              \
    }

#define UNHOOKED(symbol, ...) ((int (*)())driver_symbol(symbol))(__VA_ARGS__)

static const char empty_kernel[] = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }\n";

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *rounds) {
    qsort(rounds, ROUNDS, sizeof *rounds, ascending);
    return rounds[ROUNDS / 2];
}

/* As a launch does it: the lock, the clock and the page. */
static double time_checks(struct gpu *gpu) {
    uint64_t began = clock_now();
    for (int i = 0; i < CHECKS; i++) {
        LOCKED(&gpu->flight_lock);
        NEED(!open_slice(gpu, clock_now()));
    }
    return (double)(clock_now() - began) / CHECKS;
}

static double time_launches(__typeof__(&cuLaunchKernel) launch, CUfunction kernel) {
    uint64_t began = clock_now();
    for (int i = 0; i < LAUNCHES; i++) NEED(launch(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    double each = (double)(clock_now() - began) / LAUNCHES;
    NEED(cuCtxSynchronize());
    return each;
}

int main(void) {
    CUcontext handle;
    void *module;
    CUfunction kernel;
    struct context *context;
    NEED(!dlopen("libcuda.so.1", RTLD_NOW));
    NEED(UNHOOKED("cuInit", 0));
    NEED(cuDevicePrimaryCtxRetain(&handle, 0));
    NEED(UNHOOKED("cuCtxSetCurrent", handle));
    NEED(UNHOOKED("cuModuleLoadData", &module, empty_kernel));
    NEED(UNHOOKED("cuModuleGetFunction", &kernel, module, "empty"));
    NEED(context_of(NULL, &context) || !context->gpu);

    static double checks[ROUNDS], launches[ROUNDS], bare[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        checks[i] = time_checks(context->gpu);
        launches[i] = time_launches(cuLaunchKernel, kernel);
        bare[i] = time_launches(REAL(cuLaunchKernel), kernel);
    }
    printf("{\"token_ns\": %.1f, \"launch_ns\": %.1f, \"bare_launch_ns\": %.1f}\n", median(checks), median(launches),
           median(bare));
}
