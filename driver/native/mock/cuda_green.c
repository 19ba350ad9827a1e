/* Green contexts. Each has a handle, streams and events of its own, and keeps the primary context alive. Its memory
 * and modules are the primary one's, and so outlive it.
 */
#include "driver.h"

enum { NON_BLOCKING = 1 };

struct green {
    struct object object;
    struct context *context;
};

/* The mock has no multiprocessors to divide, so any description of resources will do. */
API(cuGreenCtxCreate, , 12040, struct green **green, void *resources, int ordinal, unsigned flags) {
    ENTER;
    struct context *primary;
    REQUIRE(green, INVALID_VALUE);
    TRY(primary_retain(ordinal, &primary));
    struct context *context = object_new(CONTEXT, sizeof *context);
    CUresult result = context_activate(context, ordinal, primary);
    if (result) {
        object_destroy(context);
        primary_release(primary);
        return result;
    }
    *green = context->green = object_new(GREEN, sizeof **green);
    (*green)->context = context;
    return SUCCESS;
}

API(cuGreenCtxDestroy, , 12040, struct green *green) {
    ENTER;
    REQUIRE(object_is(green, GREEN), INVALID_CONTEXT);
    struct context *context = green->context, *primary = context->owner;
    object_destroy(green);
    context_deactivate(context);
    object_destroy(context);
    primary_release(primary);
    return SUCCESS;
}

API(cuCtxFromGreenCtx, , 12040, struct context **context, struct green *green) {
    ENTER;
    REQUIRE(object_is(green, GREEN), INVALID_CONTEXT);
    REQUIRE(context, INVALID_VALUE);
    *context = green->context;
    return SUCCESS;
}

API(cuGreenCtxStreamCreate, , 12050, struct stream **stream, struct green *green, unsigned flags, int priority) {
    ENTER;
    REQUIRE(object_is(green, GREEN), INVALID_CONTEXT);
    REQUIRE(green->context->active, CONTEXT_IS_DESTROYED);
    REQUIRE(stream && flags == NON_BLOCKING, INVALID_VALUE);
    *stream = stream_new(green->context, false);
    return SUCCESS;
}

API(cuStreamGetGreenCtx, , 12040, struct stream *handle, struct green **green) {
    ENTER;
    struct stream *stream;
    TRY(stream_resolve(handle, false, &stream));
    REQUIRE(green, INVALID_VALUE);
    *green = stream->context->green;
    return SUCCESS;
}
