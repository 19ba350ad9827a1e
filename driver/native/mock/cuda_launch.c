/* Kernel launches, of a CUfunction or a CUkernel. Two names mean something:
 *
 *   spin(uint64 nanoseconds)
 *   meet(uint64 nanoseconds, uint32 *counter, uint32 target)   adds 1 to the counter, which is in host memory,
 *                                                              spins until it reaches the target, and then spins on
 *
 * `ncclMeet` is `meet` under a name like those of NCCL's kernels.
 */
#include "driver.h"

#include <string.h>

enum { SHORTEST_KERNEL = 1000, OTHER_KERNEL = 5000 /* nanoseconds */, MOST_THREADS = 1024 };
enum { EXTRA_END, EXTRA_BUFFER, EXTRA_SIZE };
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

struct launch_attribute {
    int id, padding, value, rest[15];
};

struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
    const struct launch_attribute *attributes;
    unsigned attribute_count;
};

struct device_launch {
    struct function *function;
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
    void **arguments;
};

static CUresult read_arguments(const struct kernel_parameters *parameters, bool meets, struct arguments *arguments) {
    if (parameters->arguments) {
        memcpy(&arguments->nanoseconds, parameters->arguments[0], sizeof arguments->nanoseconds);
        if (meets) memcpy(&arguments->counter, parameters->arguments[1], sizeof arguments->counter);
        if (meets) memcpy(&arguments->target, parameters->arguments[2], sizeof arguments->target);
        return SUCCESS;
    }
    for (void **entry = parameters->extra; entry && (uintptr_t)*entry != EXTRA_END; entry += 2) {
        if ((uintptr_t)*entry != EXTRA_BUFFER) continue;
        memcpy(arguments, entry[1], meets ? offsetof(struct arguments, target) + 4 : sizeof arguments->nanoseconds);
        return SUCCESS;
    }
    return INVALID_VALUE;
}

CUresult kernel_command(const struct kernel_parameters *parameters, struct context *context, struct command *command) {
    const unsigned *grid = parameters->grid, *block = parameters->block;
    uint64_t threads = (uint64_t)block[0] * block[1] * block[2];
    struct function *function = parameters->function;
    REQUIRE(object_is(function, FUNCTION) || object_is(function, LIBRARY_KERNEL), INVALID_HANDLE);
    REQUIRE(grid[0] && grid[1] && grid[2] && threads && threads <= MOST_THREADS, INVALID_VALUE);
    struct arguments arguments = {.nanoseconds = OTHER_KERNEL};
    bool meets = !strcmp(function->name, "meet") || !strcmp(function->name, "ncclMeet");
    if (meets || !strcmp(function->name, "spin")) TRY(read_arguments(parameters, meets, &arguments));
    REQUIRE(!meets || arguments.counter, INVALID_VALUE);
    *command = (struct command){KERNEL, MAX(arguments.nanoseconds, (uint64_t)SHORTEST_KERNEL),
                                .meeting = {arguments.counter, arguments.target}, .function = function,
                                .context = context};
    return SUCCESS;
}

CUresult kernel_prepare(struct function *handle, struct context *context) {
    struct function *function;
    TRY(function_load(handle, context, &function));
    return stack_grow(context, function->local_bytes);
}

static CUresult launch(bool per_thread, struct stream *handle, struct kernel_parameters parameters, bool overlaps) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, launch);
    struct command command;
    TRY(kernel_command(&parameters, stream->context, &command));
    if (!stream->capture) TRY(kernel_prepare(parameters.function, stream->context));
    REQUIRE(object_is(stream, STREAM), INVALID_HANDLE);
    command.overlaps = overlaps;
    TRY(stream_submit(stream, command));
    stream_end_launch(stream);
    return SUCCESS;
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared_bytes

TWINS(cuLaunchKernel, , _ptsz, 4000,
      (struct function *function, SHAPE, struct stream *handle, void **arguments, void **extra),
      (function, gx, gy, gz, bx, by, bz, shared_bytes, handle, arguments, extra)) {
    struct kernel_parameters parameters = {function, {gx, gy, gz}, {bx, by, bz}, shared_bytes, arguments, extra};
    return launch(per_thread, handle, parameters, false);
}

TWINS(cuLaunchCooperativeKernel, , _ptsz, 9000,
      (struct function *function, SHAPE, struct stream *handle, void **arguments),
      (function, gx, gy, gz, bx, by, bz, shared_bytes, handle, arguments)) {
    return cuLaunchKernel_body(per_thread, function, gx, gy, gz, bx, by, bz, shared_bytes, handle, arguments, NULL);
}

TWINS(cuLaunchKernelEx, , _ptsz, 11060,
      (const struct launch_config *config, struct function *function, void **arguments, void **extra),
      (config, function, arguments, extra)) {
    REQUIRE(config, INVALID_VALUE);
    REQUIRE(config->attributes || !config->attribute_count, INVALID_VALUE);
    bool overlaps = false;
    for (unsigned i = 0; i < config->attribute_count; i++)
        overlaps |= config->attributes[i].id == PROGRAMMATIC_STREAM_SERIALIZATION && config->attributes[i].value;
    struct kernel_parameters parameters = {function, .arguments = arguments, .extra = extra};
    memcpy(parameters.grid, config->grid, sizeof config->grid);
    memcpy(parameters.block, config->block, sizeof config->block);
    return launch(per_thread, config->stream, parameters, overlaps);
}

API(cuLaunchCooperativeKernelMultiDevice, , 9000, struct device_launch *launches, unsigned count, unsigned flags) {
    REQUIRE(launches && count, INVALID_VALUE);
    for (struct device_launch *one = launches; one < launches + count; one++)
        TRY(cuLaunchKernel(one->function, one->grid[0], one->grid[1], one->grid[2], one->block[0], one->block[1],
                           one->block[2], one->shared_bytes, one->stream, one->arguments, NULL));
    return SUCCESS;
}

API(cuParamSetv, , 2000, struct function *function, int offset, void *value, unsigned size) {
    ENTER;
    REQUIRE(object_is(function, FUNCTION), INVALID_HANDLE);
    REQUIRE(value && offset >= 0, INVALID_VALUE);
    if ((size_t)offset + size <= sizeof function->preset) memcpy((char *)&function->preset + offset, value, size);
    return SUCCESS;
}

API(cuParamSetSize, , 2000, struct function *function, unsigned size) {
    return object_is(function, FUNCTION) ? SUCCESS : INVALID_HANDLE;
}

API(cuFuncSetBlockShape, , 2000, struct function *function, int x, int y, int z) {
    return object_is(function, FUNCTION) ? SUCCESS : INVALID_HANDLE;
}

API(cuLaunchGridAsync, , 2000, struct function *function, int width, int height, struct stream *handle) {
    REQUIRE(object_is(function, FUNCTION), INVALID_HANDLE);
    void *extra[] = {(void *)EXTRA_BUFFER, &function->preset, (void *)EXTRA_END};
    return cuLaunchKernel(function, width, height, 1, 1, 1, 1, 0, handle, NULL, extra);
}

API(cuLaunchGrid, , 2000, struct function *function, int width, int height) {
    return cuLaunchGridAsync(function, width, height, NULL);
}

API(cuLaunch, , 2000, struct function *function) { return cuLaunchGridAsync(function, 1, 1, NULL); }
