/* The connection to the agent: one socket for each slice, joined again whenever the agent comes back. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "shim.h"

#define REPLY_PATIENCE (5 * SECOND)
#define REJOIN_EVERY_MS 50
#define TEND_EVERY_MS 1000

static int connect_to(const char *directory) {
    /* The directory's path may be too long for a socket address. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int near = -1, room = sizeof address.sun_path;
    if (snprintf(address.sun_path, room, "%s/" SOCKET_FILE, directory) >= room) {
        if ((near = open(directory, O_PATH | O_CLOEXEC)) < 0) return -1;
        snprintf(address.sun_path, room, "/proc/self/fd/%d/" SOCKET_FILE, near);
    }
    int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (link >= 0 && connect(link, (struct sockaddr *)&address, sizeof address)) {
        close(link);
        link = -1;
    }
    if (near >= 0) close(near);
    return link;
}

static bool ready(int link, short event, uint64_t deadline) {
    for (;;) {
        int found = poll(&(struct pollfd){link, event, 0}, 1, less(deadline, clock_now()) / MS);
        if (found >= 0 || errno != EINTR) return found > 0;
    }
}

static bool put(int link, struct message *message, uint64_t deadline) {
    message->protocol = PROTOCOL;
    while (send(link, message, sizeof *message, MSG_NOSIGNAL) < 0)
        if (errno != EAGAIN || !ready(link, POLLOUT, deadline)) return false;
    return true;
}

/* Replaces `message` with its answer. An answer to a call that we gave up on is skipped. */
static bool exchange(struct slice *slice, int link, struct message *message, int files[2]) {
    uint64_t deadline = clock_now() + REPLY_PATIENCE;
    message->serial = ++slice->serial;
    if (!put(link, message, deadline)) return false;
    while (ready(link, POLLIN, deadline)) {
        union {
            char bytes[CMSG_SPACE(2 * sizeof(int))];
            struct cmsghdr header;
        } control = {0};
        struct msghdr packet = {.msg_iov = &(struct iovec){message, sizeof *message}, .msg_iovlen = 1,
                                .msg_control = &control, .msg_controllen = files ? sizeof control : 0};
        if (recvmsg(link, &packet, MSG_CMSG_CLOEXEC) != sizeof *message) return false;
        if (control.header.cmsg_len) memcpy(files, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
        if (message->serial == slice->serial) return true;
    }
    return false;
}

bool call(struct slice *slice, struct message *message) {
    return slice->socket >= 0 && exchange(slice, slice->socket, message, NULL);
}

/* If this is lost with the agent, joining again says the same. */
void tell(struct slice *slice, enum kind kind, uint64_t a) {
    bool agent_listens = kind != RING && clock_now() < slice->page->lease_until;
    if (slice->socket >= 0)
        put(slice->socket, &(struct message){.kind = kind, .a = a}, agent_listens ? clock_now() + SECOND : 0);
}

/* At the same address as before, if there was one, so that other threads' pointers stay good. */
static void *map(void *before, size_t size, int file) {
    void *mapped = mmap(before, size, PROT_READ | PROT_WRITE, MAP_SHARED | (before ? MAP_FIXED : 0), file, 0);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static bool map_pages(struct gpu *gpu, struct slice *slice, int files[2]) {
    LOCKED(&gpu->flight_lock);
    struct lights *node = map(slice->node, ROWS * sizeof *node, files[1]);
    struct page *page = node ? map(slice->page, sizeof *page, files[0]) : NULL;
    if (!page) return false;
    slice->page = page;
    slice->node = node;
    /* A new page says that we are idle. */
    slice->state = IDLE;
    slice->lit = false;
    page->managed = gpu->managed;
    if (gpu->joined) publish(gpu, clock_now());
    return true;
}

static bool take_seat(struct gpu *gpu, struct slice *slice, int files[2]) {
    LOCKED(&hold_lock);
    /* Nobody could wake a thread that went on sleeping at the old page. */
    knock_at(slice->page);
    return map_pages(gpu, slice, files);
}

bool join(struct gpu *gpu, struct slice *slice) {
    int link = connect_to(slice->directory), files[2] = {-1, -1};
    if (link < 0) return false;
    struct message message = {.kind = JOIN, .a = slice->held};
    bool seated = exchange(slice, link, &message, files) && message.kind == GRANTED && take_seat(gpu, slice, files);
    for (int i = 0; i < 2; i++)
        if (files[i] >= 0) close(files[i]);
    if (!seated) {
        close(link);
        return false;
    }
    slice->socket = link;
    follow_hold(slice);
    return true;
}

/* A thread, because a restarted agent must learn what we hold even if the program calls nothing. */
void *keep_joined(void *argument) {
    struct gpu *gpu = argument;
    size_t count = 0;
    for (struct slice *slice = gpu->slices; slice; slice = slice->next) count++;
    struct pollfd links[count];
    for (;;) {
        bool away = false;
        struct pollfd *link = links;
        for (struct slice *slice = gpu->slices; slice; slice = slice->next) {
            *link++ = (struct pollfd){slice->socket, POLLRDHUP, 0};
            away |= slice->socket < 0;
        }
        poll(links, count, away || gpu->overdraft ? REJOIN_EVERY_MS : TEND_EVERY_MS);
        tend_hold();
        /* NVML's figure for a process that is being checkpointed or restored is only a part of what it holds. */
        if (begin_own_calls()) {
            tend_unseen(gpu);
            end_own_calls();
        }

        LOCKED(&gpu->memory_lock);
        link = links;
        for (struct slice *slice = gpu->slices; slice; slice = slice->next, link++) {
            if (link->revents) {
                slice->socket = -1;
                slice->page->lease_until = 0;
                if (!(link->revents & POLLNVAL)) close(link->fd);
            }
            if (slice->socket < 0) join(gpu, slice);
        }
    }
    return NULL;
}
