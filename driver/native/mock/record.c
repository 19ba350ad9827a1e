/* Hands a GPU's record to gpu/mock_record.py. It is a library of its own so that a reader loads no driver. */
#include "device.h"

#include <string.h>

struct summary {
    uint64_t turns, clients, since, until;
};

EXPORT int read_record(const char *path, struct turn turns[MOST_TURNS], struct sighting clients[MOST_SIGHTINGS],
                       struct summary *summary) {
    struct device *device = device_open(path);
    if (!device) return -1;
    struct gpu *gpu = device->gpu;
    struct sighting live[MOST_CLIENTS];
    int live_count = device_clients(device, live);

    device_enter(device, false);
    uint64_t end = gpu->turn_count, first = end - MIN(end, (uint64_t)MOST_TURNS - TURN_MARGIN);
    uint32_t serials = gpu->serials;
    *summary = (struct summary){.turns = end - first, .until = gpu->timeline.clock};
    device_leave(device);

    for (uint64_t i = first; i < end; i++) turns[i - first] = gpu->turns[i % MOST_TURNS];
    summary->since = first ? turns[0].start : 0;
    for (uint32_t serial = serials - MIN(serials, MOST_SIGHTINGS) + 1; serial <= serials; serial++) {
        struct sighting *client = &clients[summary->clients++];
        *client = gpu->sightings[serial % MOST_SIGHTINGS];
        for (int i = 0; i < live_count; i++) {
            if (live[i].serial != serial) continue;
            live[i].pid = live[i].pid ?: client->pid;
            *client = live[i];
        }
    }
    device_close(device);
    return 0;
}
