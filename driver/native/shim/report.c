/* CUDA and NVML show the slice's memory, so that programs which size themselves by the card fit the slice. */
#include "shim.h"

struct figures {
    uint64_t total, free;
};

/* The card's own figures, cut down to the slice's. */
static struct figures within(struct gpu *gpu, uint64_t card_total, uint64_t card_free) {
    if (!gpu) return (struct figures){card_total, card_free};
    /* A call to NVML may come while the process is suspended. */
    if (begin_own_calls()) {
        recount_pools(gpu);
        if (gpu->used) catch_up(gpu, card_free);
        end_own_calls();
    }
    return (struct figures){min(card_total, slice_total(gpu)), min(card_free, slice_free(gpu))};
}

/* Either output may be NULL. */
#define REPORT(symbol)                                                                                        \
    struct context *context;                                                                                  \
    TRY(DRIVER(symbol, unused, total));                                                                       \
    TRY(context_of(NULL, &context));                                                                          \
    struct figures figures = within(context->gpu, total ? *total : 0, unused ? *unused : 0);                  \
    if (total) *total = figures.total;                                                                        \
    if (unused) *unused = figures.free;                                                                       \
    return CUDA_SUCCESS

CUresult cuMemGetInfo(unsigned *unused, unsigned *total) { REPORT(cuMemGetInfo); }

CUresult cuMemGetInfo_v2(size_t *unused, size_t *total) { REPORT(cuMemGetInfo_v2); }

#define REPORT_TOTAL(symbol)                                                                                  \
    struct gpu *gpu;                                                                                          \
    TRY(DRIVER(symbol, total, device));                                                                       \
    TRY(gpu_of_device(device, &gpu));                                                                         \
    if (gpu && total) *total = min(*total, slice_total(gpu));                                                 \
    return CUDA_SUCCESS

CUresult cuDeviceTotalMem(unsigned *total, CUdevice device) { REPORT_TOTAL(cuDeviceTotalMem); }

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) { REPORT_TOTAL(cuDeviceTotalMem_v2); }

static nvmlReturn_t gpu_of_handle(nvmlDevice_t device, struct gpu **gpu) {
    char uuid[96];
    __typeof__(&nvmlDeviceGetUUID) get_uuid = REAL(nvmlDeviceGetUUID);
    nvmlReturn_t result = get_uuid ? get_uuid(device, uuid, sizeof uuid) : NVML_ERROR_UNINITIALIZED;
    if (result != NVML_SUCCESS) return result;
    return gpu_named(uuid, gpu) == CUDA_SUCCESS ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

#define REPORT_TO_NVML(symbol, and_then)                                                                      \
    struct gpu *gpu = NULL;                                                                                   \
    __typeof__(&symbol) real = REAL(symbol);                                                                  \
    nvmlReturn_t result = real ? real(device, memory) : NVML_ERROR_UNINITIALIZED;                             \
    if (result != NVML_SUCCESS || (result = gpu_of_handle(device, &gpu)) != NVML_SUCCESS || !gpu)             \
        return result;                                                                                        \
    struct figures figures = within(gpu, memory->total, memory->free);                                        \
    memory->total = figures.total;                                                                            \
    memory->free = figures.free;                                                                              \
    memory->used = less(figures.total, figures.free);                                                         \
    and_then;                                                                                                 \
    return NVML_SUCCESS

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    REPORT_TO_NVML(nvmlDeviceGetMemoryInfo, );
}

/* What the driver reserves is no part of any slice. */
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    REPORT_TO_NVML(nvmlDeviceGetMemoryInfo_v2, memory->reserved = 0);
}
