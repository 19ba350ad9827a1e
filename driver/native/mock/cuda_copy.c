/* Copies and fills. Within a GPU they are kernels and take its time. To and from the host or a peer they take the
 * time of a copy engine, which holds up their stream and leaves the GPU's processors to others.
 */
#include "driver.h"

/* An asynchronous copy of pageable memory to a device returns at once only if it is this small. */
enum { LARGEST_STAGED = 64 << 10 };

static uint64_t duration(const struct stream *stream, enum copy_engine engine, size_t bytes) {
    const struct costs *costs = &stream->context->device->gpu->facts.costs;
    uint64_t rate = engine == TO_PEER ? costs->peer_copy_rate : costs->host_copy_rate;
    if (engine == NO_ENGINE) rate = costs->device_copy_rate;
    return costs->copy_latency + (uint64_t)(1e9 * bytes / rate);
}

static enum copy_engine engine_between(struct place to, struct place from) {
    if (to.type != IN_DEVICE) return TO_HOST;
    if (from.type != IN_DEVICE) return TO_DEVICE;
    return to.ordinal == from.ordinal ? NO_ENGINE : TO_PEER;
}

static bool blocks_caller(struct place to, struct place from, size_t bytes, bool synchronous) {
    if (to.type == IN_DEVICE && from.type == IN_DEVICE) return false;
    if (synchronous || to.type == PAGEABLE || (to.type != IN_DEVICE && from.type != IN_DEVICE)) return true;
    return from.type == PAGEABLE && bytes > LARGEST_STAGED;
}

static CUresult copy(bool per_thread, struct stream *handle, bool synchronous, void *to, bool to_device,
                     const void *from, bool from_device, size_t bytes) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, launch);
    if (!bytes) return SUCCESS;
    REQUIRE(to && from && (!to_device || is_allocated(to, bytes)) && (!from_device || is_allocated(from, bytes)),
            INVALID_VALUE);
    struct place target = place_of(to), source = place_of(from);
    enum copy_engine engine = engine_between(target, source);
    struct command command = {COPY, duration(stream, engine, bytes), .copy = {to, from, bytes, engine}};
    if (!blocks_caller(target, source, bytes, synchronous) || (stream->capture && !synchronous))
        return stream_submit(stream, command);

    /* The data moves last, so that it includes what the stream's host functions and writes have left there. */
    if (synchronous) TRY(stream_check_wait(stream));
    TRY(stream_submit(stream, (struct command){COPY, command.nanoseconds, .copy.engine = engine}));
    if (target.type == PAGEABLE || source.type == PAGEABLE) locked_await(stream->context, stream->tail);
    else point_await(stream->tail);
    move_data(&command);
    return SUCCESS;
}

static CUresult fill(bool per_thread, struct stream *handle, void *to, uint32_t pattern, size_t bytes) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, launch);
    if (!bytes) return SUCCESS;
    REQUIRE(is_allocated(to, bytes), INVALID_VALUE);
    uint64_t nanoseconds = duration(stream, NO_ENGINE, bytes);
    return stream_submit(stream, (struct command){FILL, nanoseconds, .fill = {to, pattern, bytes}});
}

#define COPIES(direction, abi, version, to_device, from_device) \
    TWINS(cuMemcpy##direction, abi, _ptds, version, (void *to, const void *from, size_t bytes), (to, from, bytes)) { \
        return copy(per_thread, NULL, true, to, to_device, from, from_device, bytes); \
    } \
    TWINS(cuMemcpy##direction##Async, abi, _ptsz, version, \
          (void *to, const void *from, size_t bytes, struct stream *handle), (to, from, bytes, handle)) { \
        return copy(per_thread, handle, false, to, to_device, from, from_device, bytes); \
    }

COPIES(, , 4000, false, false)
COPIES(HtoD, _v2, 3020, true, false)
COPIES(DtoH, _v2, 3020, false, true)
COPIES(DtoD, _v2, 3020, true, true)

#define PEERS void *to, struct context *to_context, const void *from, struct context *from_context, size_t bytes

TWINS(cuMemcpyPeer, , _ptds, 4000, (PEERS), (to, to_context, from, from_context, bytes)) {
    REQUIRE(object_is(to_context, CONTEXT) && object_is(from_context, CONTEXT), INVALID_CONTEXT);
    return copy(per_thread, NULL, true, to, true, from, true, bytes);
}

TWINS(cuMemcpyPeerAsync, , _ptsz, 4000, (PEERS, struct stream *handle),
      (to, to_context, from, from_context, bytes, handle)) {
    REQUIRE(object_is(to_context, CONTEXT) && object_is(from_context, CONTEXT), INVALID_CONTEXT);
    return copy(per_thread, handle, false, to, true, from, true, bytes);
}

#define FILLS(bits, repeat) \
    TWINS(cuMemsetD##bits, _v2, _ptds, 3020, (void *to, uint##bits##_t value, size_t count), (to, value, count)) { \
        return fill(per_thread, NULL, to, value * repeat, count * sizeof value); \
    } \
    TWINS(cuMemsetD##bits##Async, , _ptsz, 3020, \
          (void *to, uint##bits##_t value, size_t count, struct stream *handle), (to, value, count, handle)) { \
        return fill(per_thread, handle, to, value * repeat, count * sizeof value); \
    }

FILLS(8, 0x01010101u)
FILLS(16, 0x00010001u)
FILLS(32, 1u)
