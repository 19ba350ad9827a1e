/* The calls that load code, and the limits that size a context's stack and heap. unseen.c counts what they take. */
#include "shim.h"

#define NOTHING (void)0

/* Once code is unloaded its handles may be used again, and once the stack shrinks a kernel may grow it again. */
_Atomic unsigned module_epoch = 1;

#define LOAD_MODULE(symbol, ...) LOAD(DRIVER(symbol, made, __VA_ARGS__), DRIVER(cuModuleUnload, *made))

CUresult cuModuleLoad(CUmodule *made, const char *path) { return LOAD_MODULE(cuModuleLoad, path); }
CUresult cuModuleLoadData(CUmodule *made, const void *image) { return LOAD_MODULE(cuModuleLoadData, image); }
CUresult cuModuleLoadFatBinary(CUmodule *made, const void *image) { return LOAD_MODULE(cuModuleLoadFatBinary, image); }

CUresult cuModuleLoadDataEx(CUmodule *made, const void *image, unsigned count, CUjit_option *options, void **values) {
    return LOAD_MODULE(cuModuleLoadDataEx, image, count, options, values);
}

#define OPTION_PARAMETERS                                                                                     \
    CUjit_option *jit, void **jit_values, unsigned jit_count, CUlibraryOption *options, void **values, unsigned count
#define LOAD_LIBRARY(symbol, source)                                                                          \
    LOAD(DRIVER(symbol, made, source, jit, jit_values, jit_count, options, values, count), DRIVER(cuLibraryUnload, *made))

CUresult cuLibraryLoadData(CUlibrary *made, const void *image, OPTION_PARAMETERS) {
    return LOAD_LIBRARY(cuLibraryLoadData, image);
}

CUresult cuLibraryLoadFromFile(CUlibrary *made, const char *path, OPTION_PARAMETERS) {
    return LOAD_LIBRARY(cuLibraryLoadFromFile, path);
}

CUresult cuModuleUnload(CUmodule module) {
    module_epoch++;
    return UNLOAD(RELEASE(module, DRIVER(cuModuleUnload, module)));
}

CUresult cuLibraryUnload(CUlibrary library) {
    module_epoch++;
    return UNLOAD(RELEASE(library, DRIVER(cuLibraryUnload, library)));
}

/* These load lazily what the program has a handle to already, so nothing can be given back. */

CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
    return LOAD(DRIVER(cuModuleGetFunction, found, module, name), NOTHING);
}

CUresult cuFuncLoad(CUfunction function) { return LOAD(DRIVER(cuFuncLoad, function), NOTHING); }

CUresult cuKernelGetFunction(CUfunction *found, CUkernel kernel) {
    return LOAD(DRIVER(cuKernelGetFunction, found, kernel), NOTHING);
}

CUresult cuLibraryGetModule(CUmodule *found, CUlibrary library) {
    return LOAD(DRIVER(cuLibraryGetModule, found, library), NOTHING);
}

CUresult cuLibraryGetGlobal(CUdeviceptr *found, size_t *size, CUlibrary library, const char *name) {
    return LOAD(DRIVER(cuLibraryGetGlobal, found, size, library, name), NOTHING);
}

/* What raising a limit of the current context takes. Every thread that the GPU can hold gets a stack. */
static uint64_t growth(struct context *context, CUlimit limit, size_t from, size_t to) {
    if (limit == CU_LIMIT_PRINTF_FIFO_SIZE || limit == CU_LIMIT_MALLOC_HEAP_SIZE) return less(to, from);
    int processors = 0, threads = 0;
    if (limit != CU_LIMIT_STACK_SIZE) return 0;
    DRIVER(cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, context->device);
    DRIVER(cuDeviceGetAttribute, &threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, context->device);
    return min(less(to, from), 1ull << 32) * processors * threads;
}

/* Once the driver has taken what we booked for it, NVML's figure replaces our estimate. */
static void settle_estimate(struct gpu *gpu, uint64_t bytes) {
    move_to_unseen(gpu, bytes);
    measure(gpu);
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    struct context *context = sliced_context(NULL);
    size_t before;
    if (!context || DRIVER(cuCtxGetLimit, &before, limit) != CUDA_SUCCESS) return DRIVER(cuCtxSetLimit, limit, value);
    struct gpu *gpu = context->gpu;
    if (value <= before) {
        module_epoch += value < before;
        TRY(DRIVER(cuCtxSetLimit, limit, value));
        note_unloaded(gpu, growth(context, limit, value, before));
        if (!measure(gpu)) drop_unseen(gpu, growth(context, limit, value, before));
        return CUDA_SUCCESS;
    }
    uint64_t booked = growth(context, limit, before, value);
    TRY(reserve(gpu, booked));
    CUresult result = LOAD_IN(context, DRIVER(cuCtxSetLimit, limit, value), DRIVER(cuCtxSetLimit, limit, before));
    if (result == CUDA_SUCCESS)
        settle_estimate(gpu, booked);
    else
        refund(gpu, booked);
    return result;
}

/* Loads the kernel into the current context, and says how much stack each of its threads needs. A launch takes
 * either kind of handle. Any fault but a lack of memory is the launch's to report. */
static CUresult load_function(CUfunction function, int *stack) {
    CUresult result = DRIVER(cuFuncGetAttribute, stack, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    if (result != CUDA_SUCCESS && (result = DRIVER(cuKernelGetFunction, &function, (CUkernel)function)) == CUDA_SUCCESS)
        result = DRIVER(cuFuncGetAttribute, stack, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    if (result == CUDA_SUCCESS) result = DRIVER(cuFuncLoad, function);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? result : CUDA_SUCCESS;
}

static CUresult load_and_book(struct context *context, CUfunction function, bool capturing, struct first_launch *first) {
    int needed = 0;
    size_t stack;
    RELAXED;
    TRY(LOAD_IN(context, load_function(function, &needed), NOTHING));
    if (capturing) return CUDA_SUCCESS;
    if (DRIVER(cuCtxGetLimit, &stack, CU_LIMIT_STACK_SIZE) == CUDA_SUCCESS)
        first->stack = growth(context, CU_LIMIT_STACK_SIZE, stack, needed);
    first->card_free = card_free(context);
    TRY(reserve(context->gpu, first->stack));
    show_loading(context->gpu, +1);
    first->begun = true;
    return CUDA_SUCCESS;
}

/* Before a kernel's first launch, while that can still be refused. The launch itself grows the stack. */
CUresult load_kernel(struct context *context, CUfunction function, bool capturing, struct first_launch *first) {
    if (!function || DRIVER(cuCtxPushCurrent_v2, context->handle) != CUDA_SUCCESS) return CUDA_SUCCESS;
    CUresult result = load_and_book(context, function, capturing, first);
    DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL});
    return result;
}

void after_first_launch(struct context *context, struct first_launch first) {
    if (!first.begun) return;
    if (first.stack || card_free(context) != first.card_free) settle_estimate(context->gpu, first.stack);
    show_loading(context->gpu, -1);
}
