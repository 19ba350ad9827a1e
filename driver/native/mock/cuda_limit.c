/* Memory that a context takes with no allocation call: stacks, the printf FIFO, the malloc heap, and code. */
#include "driver.h"

#include <string.h>

/* The context's own cost covers the default limits, and this much code. */
#define CODE_INCLUDED MIB

enum { STACK_ALIGNMENT = 16, LARGEST_STACK = 512 << 10 };

static const uint64_t DEFAULTS[LIMITS] = {1024, MIB, 8 * MIB, 2, 2048, 64, 0};

static uint64_t pages_beyond(uint64_t bytes, uint64_t included) { return round_up(bytes - MIN(bytes, included), PAGE); }

static CUresult resize(struct context *context, uint64_t before, uint64_t after) {
    if (after > before) return memory_take(context->device, after - before);
    device_give(context->device, before - after);
    return SUCCESS;
}

/* Every thread that the GPU can hold at once has a stack. */
static uint64_t taken_by(const struct context *context, enum limit limit, uint64_t value) {
    const struct facts *facts = &context->device->gpu->facts;
    uint64_t copies = limit == STACK_SIZE ? facts->multiprocessors * facts->threads_per_multiprocessor : 1;
    return limit < MEMORY_LIMITS ? pages_beyond(value * copies, DEFAULTS[limit] * copies) : 0;
}

static CUresult set(struct context *context, enum limit limit, uint64_t value) {
    if (limit == STACK_SIZE) {
        REQUIRE(value <= LARGEST_STACK, INVALID_VALUE);
        value = round_up(value, STACK_ALIGNMENT);
        locked_drain(context);
        REQUIRE(context->active, CONTEXT_IS_DESTROYED);
    }
    context = context->owner;
    TRY(resize(context, taken_by(context, limit, context->limits[limit]), taken_by(context, limit, value)));
    context->limits[limit] = value;
    return SUCCESS;
}

void limits_start(struct context *context) { memcpy(context->limits, DEFAULTS, sizeof DEFAULTS); }

void limits_end(struct context *context) {
    for (enum limit limit = 0; limit < MEMORY_LIMITS; limit++)
        device_give(context->device, taken_by(context, limit, context->limits[limit]));
    device_give(context->device, pages_beyond(context->code_bytes, CODE_INCLUDED));
}

CUresult stack_grow(struct context *context, uint64_t bytes) {
    return bytes > context->owner->limits[STACK_SIZE] ? set(context, STACK_SIZE, bytes) : SUCCESS;
}

static CUresult set_code(struct context *owner, uint64_t bytes) {
    TRY(resize(owner, pages_beyond(owner->code_bytes, CODE_INCLUDED), pages_beyond(bytes, CODE_INCLUDED)));
    owner->code_bytes = bytes;
    return SUCCESS;
}

CUresult code_take(struct context *context, uint64_t bytes) {
    REQUIRE(bytes <= context->device->gpu->facts.memory, OUT_OF_MEMORY);
    return set_code(context->owner, context->owner->code_bytes + bytes);
}

void code_give(struct context *context, uint64_t bytes) {
    set_code(context->owner, context->owner->code_bytes - bytes);
}

API(cuCtxSetLimit, , 3010, enum limit limit, size_t value) {
    LOCK_CONTEXT(context);
    REQUIRE(limit < LIMITS, UNSUPPORTED_LIMIT);
    return set(context, limit, value);
}

API(cuCtxGetLimit, , 3010, size_t *value, enum limit limit) {
    ENTER_CONTEXT(context);
    REQUIRE(value, INVALID_VALUE);
    REQUIRE(limit < LIMITS, UNSUPPORTED_LIMIT);
    *value = context->owner->limits[limit];
    return SUCCESS;
}
