/* The calls that give a GPU's processors work, and those that wait for it. (Graphs are in graphs.c.)
 *
 * Copies to and from the host run on the copy engines, beside other tenants' kernels, and are not held back. */
#include <stdlib.h>

#include "shim.h"

#define SHAPE_PARAMETERS unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_ARGUMENTS gx, gy, gz, bx, by, bz, shared
#define ARGUMENTS(...) __VA_ARGS__

/* Defines a hook and its per-thread twin. `kernel` is any key under which to learn how long such work takes. */
#define TWINS(symbol, suffix, stream, kernel, parameters, arguments)                                          \
    CUresult symbol parameters { return GATED(legacy(stream), kernel, DRIVER(symbol, ARGUMENTS arguments)); } \
    CUresult symbol##suffix parameters {                                                                      \
        return GATED(per_thread(stream), kernel, DRIVER(symbol##suffix, ARGUMENTS arguments));                \
    }

TWINS(cuLaunchKernel, _ptsz, stream, kernel,
      (CUfunction kernel, SHAPE_PARAMETERS, CUstream stream, void **values, void **extra),
      (kernel, SHAPE_ARGUMENTS, stream, values, extra))

TWINS(cuLaunchKernelEx, _ptsz, config ? config->hStream : NULL, kernel,
      (const CUlaunchConfig *config, CUfunction kernel, void **values, void **extra), (config, kernel, values, extra))

TWINS(cuLaunchCooperativeKernel, _ptsz, stream, kernel,
      (CUfunction kernel, SHAPE_PARAMETERS, CUstream stream, void **values), (kernel, SHAPE_ARGUMENTS, stream, values))

/* Passes each device's gate in turn, and launches once. */
static CUresult launch_on_all(CUDA_LAUNCH_PARAMS *each, unsigned count, unsigned flags, unsigned passed) {
    if (!each || passed == min(count, ROWS)) return DRIVER(cuLaunchCooperativeKernelMultiDevice, each, count, flags);
    return GATED(legacy(each[passed].hStream), each[passed].function, launch_on_all(each, count, flags, passed + 1));
}

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *each, unsigned count, unsigned flags) {
    return launch_on_all(each, count, flags, 0);
}

CUresult cuLaunch(CUfunction kernel) { return GATED(CU_STREAM_LEGACY, kernel, DRIVER(cuLaunch, kernel)); }

CUresult cuLaunchGrid(CUfunction kernel, int width, int height) {
    return GATED(CU_STREAM_LEGACY, kernel, DRIVER(cuLaunchGrid, kernel, width, height));
}

CUresult cuLaunchGridAsync(CUfunction kernel, int width, int height, CUstream stream) {
    return GATED(legacy(stream), kernel, DRIVER(cuLaunchGridAsync, kernel, width, height, stream));
}

/* Fills and copies of about one size take about one time. */
static const void *by_size(size_t size) { return (const void *)(uintptr_t)__builtin_clzll(size | 1); }

TWINS(cuMemcpyDtoD_v2, _ptds, NULL, by_size(size), (CUdeviceptr to, CUdeviceptr from, size_t size), (to, from, size))

TWINS(cuMemcpyDtoDAsync_v2, _ptsz, stream, by_size(size), (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
      (to, from, size, stream))

#define FILLS(bits, type)                                                                                     \
    TWINS(cuMemsetD##bits##_v2, _ptds, NULL, by_size(count), (CUdeviceptr to, type value, size_t count),      \
          (to, value, count))                                                                                 \
    TWINS(cuMemsetD##bits##Async, _ptsz, stream, by_size(count),                                              \
          (CUdeviceptr to, type value, size_t count, CUstream stream), (to, value, count, stream))            \
    TWINS(cuMemsetD2D##bits##_v2, _ptds, NULL, by_size(width * height),                                       \
          (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height),                            \
          (to, pitch, value, width, height))                                                                  \
    TWINS(cuMemsetD2D##bits##Async, _ptsz, stream, by_size(width * height),                                   \
          (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height, CUstream stream),           \
          (to, pitch, value, width, height, stream))

FILLS(8, unsigned char)
FILLS(16, unsigned short)
FILLS(32, unsigned)

/* A wait that has just ended is the earliest sign that a gap has begun, which a neighbour can fill. */
static CUresult waited(CUresult result) {
    notice_finished_work();
    recount_pools();
    return result;
}

CUresult cuCtxSynchronize(void) { return waited(DRIVER(cuCtxSynchronize)); }
CUresult cuCtxSynchronize_v2(CUcontext context) { return waited(DRIVER(cuCtxSynchronize_v2, context)); }
CUresult cuStreamSynchronize(CUstream stream) { return waited(DRIVER(cuStreamSynchronize, stream)); }
CUresult cuStreamSynchronize_ptsz(CUstream stream) { return waited(DRIVER(cuStreamSynchronize_ptsz, stream)); }
CUresult cuEventSynchronize(CUevent event) { return waited(DRIVER(cuEventSynchronize, event)); }

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    return waited(DRIVER(cuMemcpyDtoH_v2, to, from, size));
}

CUresult cuMemcpyDtoH_v2_ptds(void *to, CUdeviceptr from, size_t size) {
    return waited(DRIVER(cuMemcpyDtoH_v2_ptds, to, from, size));
}
