/* Work that reaches a GPU through no CUDA entry point, as that of Vulkan, OpenGL, NVENC and NVDEC does.
 *
 * Each function queues so many nanoseconds and returns a CUresult without waiting for them. It uses the GPU of the
 * current context, or the first GPU if there is none, and needs no cuInit.
 */
#include "driver.h"

EXPORT CUresult cuInit(unsigned flags);

/* What this process has opened on each GPU. Drawing and video take a page of memory each. */
static struct session {
    bool draws, plays;
    int queue;
} sessions[MOST_DEVICES];

#define ENTER_SESSION(session, device) \
    TRY(cuInit(0)); \
    ENTER; \
    struct context *context = context_on(-1); \
    struct session *session = &sessions[context ? context->ordinal : 0]; \
    struct device *device; \
    TRY(device_at(session - sessions, &device))

/* Drawing takes turns on the GPU as a context does, and is the process's busy time in the record and in NVML. */
EXPORT CUresult gpusliceMockDraw(uint64_t nanoseconds) {
    ENTER_SESSION(session, device);
    if (!session->draws) {
        TRY(memory_take(device, PAGE));
        if ((session->queue = device_add_queue(device)) < 0) {
            device_give(device, PAGE);
            return OUT_OF_MEMORY;
        }
        device->client->graphics_memory = PAGE;
        session->draws = true;
    }
    const struct lane *lane = &device->gpu->timeline.queues[session->queue].lanes[0];
    while (lane->tail - lane->head >= RING)
        point_await((struct point){device, session->queue, 0, lane->tail - RING + 1});
    device_enter(device, false);
    timeline_push(device->gpu, session->queue, 0, (struct op){nanoseconds, .kind = OP_WORK});
    device_leave(device);
    return SUCCESS;
}

/* Video has engines of its own, so only NVML's encoder and decoder figures show it. */
static CUresult play(enum video_engine engine, uint64_t nanoseconds) {
    ENTER_SESSION(session, device);
    if (!session->plays) TRY(memory_take(device, PAGE));
    session->plays = true;
    struct video *video = &device->gpu->video[engine];
    device_enter(device, false);
    uint64_t start = device->gpu->timeline.clock;
    for (uint64_t i = 0; i < MIN(video->count, MOST_VIDEO_JOBS); i++) start = MAX(start, video->jobs[i].end);
    struct video_job *last = &video->jobs[(video->count - 1) % MOST_VIDEO_JOBS];
    uint32_t serial = device->client->serial;
    if (last->serial == serial && last->end == start) last->end += nanoseconds;
    else video->jobs[video->count++ % MOST_VIDEO_JOBS] = (struct video_job){start, start + nanoseconds, serial};
    device_leave(device);
    return SUCCESS;
}

EXPORT CUresult gpusliceMockEncode(uint64_t nanoseconds) { return play(ENCODER, nanoseconds); }
EXPORT CUresult gpusliceMockDecode(uint64_t nanoseconds) { return play(DECODER, nanoseconds); }
