/* Contexts: each costs memory, takes turns on its GPU, and takes what it owns with it when it goes. */
#include "driver.h"

#include <stdlib.h>

enum { DEEPEST_STACK = 64 };

static struct context *primaries[MOST_DEVICES];
static __thread struct context *stack[DEEPEST_STACK];
static __thread int depth;

CUresult context_current(struct context **context) { return context_resolve(NULL, context); }

CUresult context_resolve(struct context *handle, struct context **context) {
    *context = handle ?: depth ? stack[depth - 1] : NULL;
    REQUIRE(object_is(*context, CONTEXT), *context && !handle ? CONTEXT_IS_DESTROYED : INVALID_CONTEXT);
    return (*context)->active ? SUCCESS : CONTEXT_IS_DESTROYED;
}

struct context *context_on(int ordinal) {
    struct context *current, *primary = ordinal < 0 ? NULL : primaries[ordinal];
    if (!context_current(&current) && (ordinal < 0 || current->ordinal == ordinal)) return current;
    return primary && primary->active ? primary : NULL;
}

void context_drain(struct context *context) {
    int count = 0;
    EACH(struct context, part, CONTEXT) count += part->active && (part == context || part->owner == context);
    struct point tails[count * LANES + 1], *end = tails;
    EACH(struct context, part, CONTEXT) {
        if (!part->active || (part != context && part->owner != context)) continue;
        for (int lane = 0; lane < LANES; lane++) *end++ = lane_tail(part, lane);
    }
    for (struct point *tail = tails; tail < end; tail++) point_await(*tail);
}

static uint64_t cost_of(const struct device *device, bool green) { return green ? 0 : device->gpu->facts.context_cost; }

CUresult context_activate(struct context *context, int ordinal, struct context *owner) {
    struct device *device;
    TRY(device_at(ordinal, &device));
    TRY(memory_take(device, cost_of(device, owner)));
    int queue = device_add_queue(device);
    if (queue < 0) {
        device_give(device, cost_of(device, owner));
        return OUT_OF_MEMORY;
    }
    *context = (struct context){context->object, device, ordinal, queue, context->references, context->primary,
                                .active = true, .flags = context->flags, .owner = owner ?: context, .id = new_id()};
    context->marks = calloc(LANES, sizeof *context->marks);
    context->legacy = stream_new(context, true);
    limits_start(context);
    return SUCCESS;
}

void context_deactivate(struct context *context) {
    if (context->active) context_drain(context);
    if (!context->active) return; /* also if another thread got here while we waited */
    context->active = false;
    EACH(struct context, green, CONTEXT) if (green->owner == context) context_deactivate(green);
    callbacks_stop(context);
    EACH(struct stream, stream, STREAM) {
        if (stream->context != context) continue;
        capture_abandon(stream);
        object_destroy(stream);
    }
    EACH(struct event, event, EVENT) if (event->context == context) object_destroy(event);
    arrays_forget_context(context);
    modules_forget_context(context);
    memory_forget_context(context);
    limits_end(context);
    free(context->marks);
    device_remove_queue(context->device, context->queue);
    device_give(context->device, cost_of(context->device, context->owner != context));
}

static CUresult create(struct context **created, unsigned flags, int ordinal) {
    ENTER;
    REQUIRE(created && depth < DEEPEST_STACK, INVALID_VALUE);
    struct context *context = object_new(CONTEXT, sizeof *context);
    context->flags = flags;
    CUresult result = context_activate(context, ordinal, NULL);
    if (result) object_destroy(context);
    else *created = stack[depth++] = context;
    return result;
}

API(cuCtxCreate, , 2000, struct context **context, unsigned flags, int ordinal) {
    return create(context, flags, ordinal);
}

API(cuCtxCreate, _v2, 3020, struct context **context, unsigned flags, int ordinal) {
    return create(context, flags, ordinal);
}

API(cuCtxCreate, _v3, 11040, struct context **context, void *affinities, int count, unsigned flags, int ordinal) {
    return create(context, flags, ordinal);
}

API(cuCtxCreate, _v4, 12050, struct context **context, void *parameters, unsigned flags, int ordinal) {
    return create(context, flags, ordinal);
}

API(cuCtxDestroy, _v2, 4000, struct context *context) {
    ENTER;
    REQUIRE(object_is(context, CONTEXT) && !context->primary && !context->green, INVALID_CONTEXT);
    context_deactivate(context);
    if (object_is(context, CONTEXT)) object_destroy(context);
    if (depth && stack[depth - 1] == context) depth--;
    return SUCCESS;
}

API(cuCtxDestroy, , 2000, struct context *context) { return cuCtxDestroy_v2(context); }

/* A primary context keeps its handle for the life of the process, active or not. */
static CUresult primary_of(int ordinal, struct context **context) {
    struct device *device;
    TRY(device_at(ordinal, &device));
    if (!primaries[ordinal]) {
        primaries[ordinal] = object_new(CONTEXT, sizeof(struct context));
        primaries[ordinal]->primary = true;
    }
    *context = primaries[ordinal];
    return SUCCESS;
}

#define ENTER_PRIMARY(context, ordinal) \
    ENTER; \
    struct context *context; \
    TRY(primary_of(ordinal, &context))

CUresult primary_retain(int ordinal, struct context **retained) {
    struct context *context;
    TRY(primary_of(ordinal, &context));
    REQUIRE(retained, INVALID_VALUE);
    if (!context->active) TRY(context_activate(context, ordinal, NULL));
    context->references++;
    *retained = context;
    return SUCCESS;
}

CUresult primary_release(struct context *context) {
    REQUIRE(context->references, INVALID_CONTEXT);
    if (!--context->references) context_deactivate(context);
    return SUCCESS;
}

API(cuDevicePrimaryCtxRetain, , 7000, struct context **retained, int ordinal) {
    ENTER;
    return primary_retain(ordinal, retained);
}

API(cuDevicePrimaryCtxRelease, _v2, 11000, int ordinal) {
    ENTER_PRIMARY(context, ordinal);
    return primary_release(context);
}

API(cuDevicePrimaryCtxReset, _v2, 11000, int ordinal) {
    ENTER_PRIMARY(context, ordinal);
    context_deactivate(context);
    return SUCCESS;
}

API(cuDevicePrimaryCtxSetFlags, _v2, 11000, int ordinal, unsigned flags) {
    ENTER_PRIMARY(context, ordinal);
    context->flags = flags;
    return SUCCESS;
}

API(cuDevicePrimaryCtxRelease, , 7000, int ordinal) { return cuDevicePrimaryCtxRelease_v2(ordinal); }
API(cuDevicePrimaryCtxReset, , 7000, int ordinal) { return cuDevicePrimaryCtxReset_v2(ordinal); }

API(cuDevicePrimaryCtxGetState, , 7000, int ordinal, unsigned *flags, int *active) {
    ENTER_PRIMARY(context, ordinal);
    REQUIRE(flags && active, INVALID_VALUE);
    *flags = context->flags;
    *active = context->active;
    return SUCCESS;
}

API(cuCtxPushCurrent, _v2, 4000, struct context *context) {
    ENTER;
    REQUIRE(object_is(context, CONTEXT), INVALID_CONTEXT);
    REQUIRE(depth < DEEPEST_STACK, INVALID_VALUE);
    stack[depth++] = context;
    return SUCCESS;
}

API(cuCtxPopCurrent, _v2, 4000, struct context **context) {
    ENTER;
    REQUIRE(depth, INVALID_CONTEXT);
    depth--;
    if (context) *context = stack[depth];
    return SUCCESS;
}

API(cuCtxPushCurrent, , 2000, struct context *context) { return cuCtxPushCurrent_v2(context); }
API(cuCtxPopCurrent, , 2000, struct context **context) { return cuCtxPopCurrent_v2(context); }

API(cuCtxSetCurrent, , 4000, struct context *context) {
    ENTER;
    REQUIRE(!context || object_is(context, CONTEXT), INVALID_CONTEXT);
    if (depth) depth--;
    if (context) stack[depth++] = context;
    return SUCCESS;
}

API(cuCtxGetCurrent, , 4000, struct context **context) {
    ENTER;
    REQUIRE(context, INVALID_VALUE);
    *context = depth ? stack[depth - 1] : NULL;
    return SUCCESS;
}

API(cuCtxGetDevice, _v2, 13000, int *ordinal, struct context *context) {
    ENTER;
    TRY(context_resolve(context, &context));
    REQUIRE(ordinal, INVALID_VALUE);
    *ordinal = context->ordinal;
    return SUCCESS;
}

API(cuCtxGetDevice, , 2000, int *ordinal) { return cuCtxGetDevice_v2(ordinal, NULL); }

API(cuCtxGetId, , 12000, struct context *context, uint64_t *id) {
    ENTER;
    TRY(context_resolve(context, &context));
    REQUIRE(id, INVALID_VALUE);
    *id = context->id;
    return SUCCESS;
}

API(cuCtxSynchronize, _v2, 13000, struct context *context) {
    ENTER;
    TRY(context_resolve(context, &context));
    TRY(capture_check_context(context));
    context_drain(context);
    pools_trim(false);
    return SUCCESS;
}

API(cuCtxSynchronize, , 2000, void) { return cuCtxSynchronize_v2(NULL); }
