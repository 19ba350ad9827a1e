/* For each line of input, times a round of launches and a round of calls that have no hook, and prints the
 * nanoseconds of this thread's CPU time that each took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define LAUNCHES 200
#define CALLS 10000

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuCtxGetCurrent(void **);
int cuModuleLoadData(void **, const void *), cuModuleGetFunction(void **, void *, const char *), cuCtxSynchronize(void);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

static void need(int result) {
    if (!result) return;
    fprintf(stderr, "sharing_calls: a CUDA call failed with %d\n", result);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    void *context, *module, *kernel;
    need(cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, 0) ?: cuCtxSetCurrent(context));
    need(cuModuleLoadData(&module, "") ?: cuModuleGetFunction(&kernel, module, "empty"));
    while (getchar() != EOF) {
        double began = now();
        for (int i = 0; i < LAUNCHES; i++) need(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
        double launch = (now() - began) / LAUNCHES;
        need(cuCtxSynchronize());
        began = now();
        for (int i = 0; i < CALLS; i++) need(cuCtxGetCurrent(&context));
        printf("%f %f\n", launch, (now() - began) / CALLS);
        fflush(stdout);
    }
}
