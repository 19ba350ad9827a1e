/* The calls that wait for a stream, hold one up, capture it or destroy it. */
#include "flight.h"

_Atomic int captures;

/* Returns with the GPU's flight_lock, and as a user of the lane; or else with NULL. */
static struct lane *enter(CUstream stream, bool create) {
    struct context *context = sliced_context(stream);
    if (!context) return NULL;
    pthread_mutex_lock(&context->gpu->flight_lock);
    struct lane *lane = create || find_lane(context, stream) ? open_lane(context, stream) : NULL;
    if (!lane) pthread_mutex_unlock(&context->gpu->flight_lock);
    return lane;
}

static void leave(struct lane *lane) {
    lane->users--;
    pthread_mutex_unlock(&lane->context->gpu->flight_lock);
}

/* Something that takes none of the processors' time is about to be queued, and must not be taken for the launches
 * before it. The legacy stream and the others may follow each other, so they take note too. A wait for an event may
 * also draw the stream into a capture. */
void before_wait(CUstream stream) {
    struct lane *lane = enter(stream, true);
    if (!lane) return;
    seal(lane);
    struct lane *legacy_lane = find_lane(lane->context, CU_STREAM_LEGACY);
    if (legacy_lane && legacy_lane != lane) {
        legacy_lane->users++;
        seal(legacy_lane);
        legacy_lane->users--;
    }
    lane->held = true;
    lane->context->waits++;
    lane->context->legacy_waits += stream == CU_STREAM_LEGACY;
    leave(lane);
}

/* A capture of any blocking stream makes it illegal to ask about the legacy one. */
static void release(CUstream stream) {
    struct lane *lane = enter(stream, false);
    if (!lane) return;
    seal(lane);
    lane->held = false;
    leave(lane);
}

/* A capture is remembered by the stream that began it, since it also ends with that stream or its context. */
static uint64_t capture_key(CUstream stream) { return stream == CU_STREAM_PER_THREAD ? pthread_self() : (uint64_t)stream; }

static CUresult began_capture(CUstream stream, CUresult result) {
    if (result == CUDA_SUCCESS)
        remember((struct block){.space = CAPTURE, .key = capture_key(stream), .owner = sliced_context(stream)});
    return result;
}

#define BEGIN_CAPTURE(stream, call) (release(stream), release(CU_STREAM_LEGACY), began_capture(stream, call))
#define ENDS_CAPTURE(stream, call, ended)                                                                     \
    ({                                                                                                        \
        struct block *capture = captures ? take(CAPTURE, capture_key(stream)) : NULL;                         \
        CUresult result = call;                                                                               \
        settle(capture, capture && (ended) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);                            \
        result;                                                                                               \
    })
#define END_CAPTURE(stream, call) ENDS_CAPTURE(stream, call, !is_capturing(stream))
#define DESTROY(stream, call) (release(stream), ENDS_CAPTURE(stream, call, result == CUDA_SUCCESS))

TWINS(BEGIN_CAPTURE, cuStreamBeginCapture, _ptsz, stream, (CUstream stream), (stream))
TWINS(BEGIN_CAPTURE, cuStreamBeginCapture_v2, _ptsz, stream, (CUstream stream, CUstreamCaptureMode mode), (stream, mode))
TWINS(BEGIN_CAPTURE, cuStreamBeginCaptureToGraph, _ptsz, stream,
      (CUstream stream, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count,
       CUstreamCaptureMode mode),
      (stream, graph, after, edges, count, mode))
TWINS(BEGIN_CAPTURE, cuStreamBeginRecaptureToGraph, _ptsz, stream,
      (CUstream stream, CUstreamCaptureMode mode, CUgraph graph, CUgraphRecaptureCallback callback, void *data),
      (stream, mode, graph, callback, data))
TWINS(END_CAPTURE, cuStreamEndCapture, _ptsz, stream, (CUstream stream, CUgraph *graph), (stream, graph))

CUresult cuStreamDestroy(CUstream stream) { return DESTROY(stream, DRIVER(cuStreamDestroy, stream)); }
CUresult cuStreamDestroy_v2(CUstream stream) { return DESTROY(stream, DRIVER(cuStreamDestroy_v2, stream)); }

#define VALUE_WAITS(bits, version)                                                                            \
    TWINS(WAIT, cuStreamWaitValue##bits##version, _ptsz, stream,                                              \
          (CUstream stream, CUdeviceptr at, cuuint##bits##_t value, unsigned flags), (stream, at, value, flags))
#define BATCH_OF_WAITS(version)                                                                               \
    TWINS(WAIT, cuStreamBatchMemOp##version, _ptsz, stream,                                                   \
          (CUstream stream, unsigned count, CUstreamBatchMemOpParams *each, unsigned flags), (stream, count, each, flags))

VALUE_WAITS(32, )
VALUE_WAITS(32, _v2)
VALUE_WAITS(64, )
VALUE_WAITS(64, _v2)
BATCH_OF_WAITS()
BATCH_OF_WAITS(_v2)
TWINS(WAIT, cuStreamWaitEvent, _ptsz, stream, (CUstream stream, CUevent event, unsigned flags), (stream, event, flags))
TWINS(WAIT, cuStreamAddCallback, _ptsz, stream, (CUstream stream, CUstreamCallback callback, void *data, unsigned flags),
      (stream, callback, data, flags))
TWINS(WAIT, cuLaunchHostFunc, _ptsz, stream, (CUstream stream, CUhostFn function, void *data), (stream, function, data))
TWINS(WAIT, cuLaunchHostFunc_v2, _ptsz, stream, (CUstream stream, CUhostFn function, void *data, unsigned mode),
      (stream, function, data, mode))
TWINS(WAIT, cuWaitExternalSemaphoresAsync, _ptsz, stream,
      (const CUexternalSemaphore *each, const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS *how, unsigned count, CUstream stream),
      (each, how, count, stream))

/* A synchronisation that has just ended is the earliest sign that a gap has begun, which a neighbour can fill. All
 * that was launched before it has finished, so the driver need not be asked. */
struct synchronisation {
    struct context *context;
    CUstream stream; /* NULL for all of the context's. */
    uint64_t serial;
};

static struct synchronisation before_synchronising(struct context *context, CUstream stream) {
    if (!context || !context->gpu) return (struct synchronisation){0};
    LOCKED(&context->gpu->flight_lock);
    return (struct synchronisation){context, stream, context->gpu->launches};
}

static CUresult after_synchronising(struct synchronisation waited, CUresult result) {
    if (!waited.context || result != CUDA_SUCCESS) return result;
    struct gpu *gpu = waited.context->gpu;
    {
        LOCKED(&gpu->flight_lock);
        uint64_t now = clock_now();
        struct lane *only = waited.stream ? find_lane(waited.context, waited.stream) : NULL;
        for (struct lane *lane = gpu->lanes; lane; lane = lane->next)
            if (waited.stream ? lane == only : lane->context == waited.context) retire(lane, waited.serial, now);
        announce(gpu, now);
    }
    recount_pools(gpu);
    return result;
}

#define SYNCHRONISE(context, stream, call)                                                                    \
    ({                                                                                                        \
        struct synchronisation waited = before_synchronising(context, stream);                                \
        after_synchronising(waited, call);                                                                    \
    })
#define SYNCHRONISE_STREAM(stream, call) SYNCHRONISE(sliced_context(stream), stream, call)

TWINS(SYNCHRONISE_STREAM, cuStreamSynchronize, _ptsz, stream, (CUstream stream), (stream))

CUresult cuCtxSynchronize(void) { return SYNCHRONISE(sliced_context(NULL), NULL, DRIVER(cuCtxSynchronize)); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    return SYNCHRONISE(handle ? known_context(handle) : sliced_context(NULL), NULL, DRIVER(cuCtxSynchronize_v2, handle));
}

/* We do not know which work the event followed, so the watcher is sent to look. */
CUresult cuEventSynchronize(CUevent event) {
    TRY(DRIVER(cuEventSynchronize, event));
    struct context *context = sliced_context(NULL);
    if (!context) return CUDA_SUCCESS;
    struct gpu *gpu = context->gpu;
    {
        LOCKED(&gpu->flight_lock);
        if (gpu->running) wake_watcher(gpu);
    }
    recount_pools(gpu);
    return CUDA_SUCCESS;
}

/* A synchronous copy to or from the host first waits for the stream, and nobody may be able to poll until it ends.
 * So we do that waiting, and see the kernels end. */
void before_host_copy(CUstream stream) {
    struct lane *lane = enter(stream, false);
    bool in_flight = lane && lane->first;
    if (lane) leave(lane);
    if (in_flight && !is_capturing(stream)) {
        RELAXED;
        cuStreamSynchronize(stream);
    }
    before_wait(stream);
}
