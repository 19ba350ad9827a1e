/* A tenant of the sharing benchmark: tenant LOG [COUNTER RANKS COLLECTIVE]
 *
 * It says "ready" once it has a context, and then follows orders from standard input, one a line:
 *
 *   START END KERNEL COUNT GAP MEET PACE LOG_LAUNCHES
 *
 * From START, and again until END, it runs a step: COUNT kernels of length KERNEL, then a collective of length MEET
 * with its peers if that is not 0, a wait for all of it, and a rest of GAP. It computes on the CPU between launches, so
 * that each takes PACE at least. Times are monotonic nanoseconds.
 *
 * LOG is a mapped file, so it is complete whenever the tenant is killed: pairs of (begin, end) for each step and, if
 * asked, (0, time) for each launch that the driver has accepted. The RANKS of a job share the file COUNTER, and
 * meet in the kernel named COLLECTIVE.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST_ENTRIES = 1 << 20, CUDA_VERSION = 11030, SECOND = 1000000000 };

struct order {
    uint64_t start, end, kernel, count, gap, meet, pace, log_launches;
};

static struct entry { uint64_t begin, end; } *entries;
static int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
static int (*synchronize)(void *);
static void *spin, *meet;
static uint32_t *counter, ranks, meetings;

static void check(int failure, const char *what) {
    if (!failure) return;
    fprintf(stderr, "tenant: %s failed (%d)\n", what, failure);
    exit(1);
}

/* As the CUDA runtime does it. */
static void *entry_point(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function;
    check(!driver, "loading libcuda.so.1");
    int (*look_up)(const char *, void **, int, uint64_t) = dlsym(driver, "cuGetProcAddress");
    check(look_up(name, &function, CUDA_VERSION, 0), name);
    return function;
}

#define CALL(name, types, ...) check(((int(*) types)entry_point(name))(__VA_ARGS__), name)

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + time.tv_nsec;
}

static void sleep_until(uint64_t time) {
    if (time > now()) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){time / SECOND, time % SECOND}, NULL);
}

static void *map(const char *path, size_t size) {
    int file = open(path, O_RDWR | O_CREAT, 0644);
    check(file < 0 || ftruncate(file, size), path);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check(memory == MAP_FAILED, path);
    return memory;
}

static void note(uint64_t begin) {
    static int count;
    if (count < MOST_ENTRIES) entries[count++] = (struct entry){begin, now()};
}

static void step(struct order *order) {
    uint64_t begin = now();
    for (uint64_t i = 0; i < order->count; i++) {
        uint64_t next = order->pace ? now() + order->pace : 0;
        check(launch(spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&order->kernel}, NULL), "a launch");
        if (order->log_launches) note(0);
        while (next && now() < next) continue;
    }
    uint32_t target = order->meet ? ++meetings * ranks : 0;
    if (target) check(launch(meet, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&order->meet, &counter, &target}, NULL), "a launch");
    check(synchronize(NULL), "a wait");
    note(begin);
}

int main(int count, char **arguments) {
    void *context, *module;
    entries = map(arguments[1], MOST_ENTRIES * sizeof *entries);
    if (count > 2) {
        counter = map(arguments[2], sizeof *counter);
        ranks = atoi(arguments[3]);
    }
    CALL("cuInit", (unsigned), 0);
    CALL("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    CALL("cuCtxSetCurrent", (void *), context);
    CALL("cuModuleLoadData", (void **, const char *), &module, "the mock loads anything");
    CALL("cuModuleGetFunction", (void **, void *, const char *), &spin, module, "spin");
    CALL("cuModuleGetFunction", (void **, void *, const char *), &meet, module, count > 2 ? arguments[4] : "meet");
    launch = entry_point("cuLaunchKernel");
    synchronize = entry_point("cuStreamSynchronize");
    puts("ready");
    fflush(stdout);

    struct order order;
    while (scanf("%" SCNu64 "%" SCNu64 "%" SCNu64 "%" SCNu64 "%" SCNu64 "%" SCNu64 "%" SCNu64 "%" SCNu64, &order.start,
                 &order.end, &order.kernel, &order.count, &order.gap, &order.meet, &order.pace, &order.log_launches) == 8) {
        sleep_until(order.start);
        do {
            step(&order);
            if (order.gap) sleep_until(now() + order.gap);
        } while (now() < order.end);
    }
}
