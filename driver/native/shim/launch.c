/* The calls that launch kernels. (Graphs are in graphs.c.) */
#include "shim.h"

#define SHAPE_PARAMETERS unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_ARGUMENTS gx, gy, gz, bx, by, bz, shared

static struct job on_grid(CUfunction kernel, uint64_t blocks) { return (struct job){kernel, blocks, true}; }

static uint64_t blocks_of(const CUlaunchConfig *config) {
    return config ? (uint64_t)config->gridDimX * config->gridDimY * config->gridDimZ : 0;
}

#define ON_GRID(stream, call) GATED(stream, on_grid(kernel, (uint64_t)gx * gy * gz), call)
#define AS_CONFIGURED(stream, call) GATED(stream, on_grid(kernel, blocks_of(config)), call)

TWINS(ON_GRID, cuLaunchKernel, _ptsz, stream,
      (CUfunction kernel, SHAPE_PARAMETERS, CUstream stream, void **values, void **extra),
      (kernel, SHAPE_ARGUMENTS, stream, values, extra))

TWINS(AS_CONFIGURED, cuLaunchKernelEx, _ptsz, config ? config->hStream : NULL,
      (const CUlaunchConfig *config, CUfunction kernel, void **values, void **extra), (config, kernel, values, extra))

TWINS(ON_GRID, cuLaunchCooperativeKernel, _ptsz, stream,
      (CUfunction kernel, SHAPE_PARAMETERS, CUstream stream, void **values), (kernel, SHAPE_ARGUMENTS, stream, values))

/* Waits for each device's token in turn, and launches once. */
static CUresult launch_on_all(CUDA_LAUNCH_PARAMS *each, unsigned count, unsigned flags, unsigned passed) {
    if (!each || passed == min(count, ROWS)) return DRIVER(cuLaunchCooperativeKernelMultiDevice, each, count, flags);
    return GATED(legacy(each[passed].hStream), on_grid(each[passed].function, 0),
                 launch_on_all(each, count, flags, passed + 1));
}

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *each, unsigned count, unsigned flags) {
    return launch_on_all(each, count, flags, 0);
}

CUresult cuLaunch(CUfunction kernel) { return GATED(CU_STREAM_LEGACY, on_grid(kernel, 1), DRIVER(cuLaunch, kernel)); }

CUresult cuLaunchGrid(CUfunction kernel, int width, int height) {
    return GATED(CU_STREAM_LEGACY, on_grid(kernel, (uint64_t)width * height), DRIVER(cuLaunchGrid, kernel, width, height));
}

CUresult cuLaunchGridAsync(CUfunction kernel, int width, int height, CUstream stream) {
    return GATED(legacy(stream), on_grid(kernel, (uint64_t)width * height),
                 DRIVER(cuLaunchGridAsync, kernel, width, height, stream));
}
