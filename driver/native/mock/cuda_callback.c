/* The driver's own threads, one for each lane that needs it. They do what only this process can: call its host
 * functions, wait on another context's event, wait for or write a value, and meet peers at a counter in its memory.
 */
#include "driver.h"

#include <signal.h>
#include <stdlib.h>

FIRST_VERSION(pthread_create);
FIRST_VERSION(pthread_detach);
FIRST_VERSION(pthread_sigmask);

struct job {
    struct job *next;
    struct command command;
    struct point start, awaited;
};

struct callbacks {
    pthread_cond_t changed;
    struct job *first, **last;
    bool stopped;
};

/* The kernel has begun. It stays on the GPU, spinning, until its peers have begun too. */
static void meet(uint32_t *counter, uint32_t target) {
    __atomic_add_fetch(counter, 1, __ATOMIC_SEQ_CST);
    futex_wake(counter);
    for (uint32_t seen; (seen = __atomic_load_n(counter, __ATOMIC_SEQ_CST)) < target;)
        futex_wait(counter, seen, now_ns() + 10 * MS); /* a host that writes the counter wakes nobody */
}

static void do_job(struct callbacks *callbacks, const struct job *job) {
    point_await(job->start);
    point_await(job->awaited);
    if (callbacks->stopped) return;
    pthread_mutex_unlock(&driver_mutex);
    if (job->command.kind == CALL) job->command.call.function(job->command.call.argument);
    if (job->command.kind == VALUE) value_apply(&job->command);
    if (job->command.kind == KERNEL) meet(job->command.meeting.counter, job->command.meeting.target);
    pthread_mutex_lock(&driver_mutex);
    if (callbacks->stopped) return;
    device_enter(job->start.device, false);
    timeline_release(job->start.device->gpu, job->start.queue, job->start.lane);
    device_leave(job->start.device);
}

static void *serve(void *argument) {
    struct callbacks *callbacks = argument;
    in_callback = true;
    pthread_mutex_lock(&driver_mutex);
    while (callbacks->first || !callbacks->stopped) {
        struct job *job = callbacks->first;
        if (!job) {
            pthread_cond_wait(&callbacks->changed, &driver_mutex);
            continue;
        }
        if (!(callbacks->first = job->next)) callbacks->last = &callbacks->first;
        do_job(callbacks, job);
        free(job);
    }
    pthread_mutex_unlock(&driver_mutex);
    free(callbacks);
    return NULL;
}

void thread_start(void *(*function)(void *), void *argument) {
    sigset_t all, before; /* the program's signals are not for our thread */
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, function, argument)) abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
}

static struct callbacks *start(void) {
    struct callbacks *callbacks = malloc(sizeof *callbacks);
    *callbacks = (struct callbacks){PTHREAD_COND_INITIALIZER, NULL, &callbacks->first, false};
    thread_start(serve, callbacks);
    return callbacks;
}

void callback_add(struct stream *stream, const struct command *command, struct point point) {
    struct callbacks **callbacks = &stream->context->callbacks[stream->tail.lane];
    if (!*callbacks) *callbacks = start();
    struct job *job = malloc(sizeof *job);
    *job = (struct job){NULL, *command, stream->tail, point};
    job->start.count--; /* the stream's last entry is the one to release */
    *(*callbacks)->last = job;
    (*callbacks)->last = &job->next;
    pthread_cond_signal(&(*callbacks)->changed);
}

void callbacks_stop(struct context *context) {
    for (int lane = 0; lane < LANES; lane++) {
        if (!context->callbacks[lane]) continue;
        context->callbacks[lane]->stopped = true;
        pthread_cond_signal(&context->callbacks[lane]->changed);
    }
}
