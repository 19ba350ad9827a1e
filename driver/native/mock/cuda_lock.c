/* A context's lock. The driver keeps it while a call waits for the GPU, so that the context's other threads block
 * in calls that never wait by themselves, such as cuEventQuery. The cu*Synchronize calls wait without it.
 *
 * The driver's mutex already keeps running calls apart, so the lock is marked as held only during a sleep.
 */
#include "driver.h"

struct waiter {
    struct context *context;
    struct waiter *next;
};

/* In order of arrival, so that a thread which launches in a loop does not starve the others. */
static struct waiter *waiters;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static struct waiter **first_waiter(const struct context *context) {
    struct waiter **link = &waiters;
    while (*link && (*link)->context != context) link = &(*link)->next;
    return link;
}

bool lock_wait(struct context *context) {
    if (!context || (!context->locked && !*first_waiter(context))) return false;
    struct waiter me = {context, NULL};
    *first_waiter(NULL) = &me;
    while (context->locked || *first_waiter(context) != &me) pthread_cond_wait(&changed, &driver_mutex);
    *first_waiter(context) = me.next;
    pthread_cond_broadcast(&changed);
    return true;
}

static void unlock(struct context *context) {
    context->locked = false;
    pthread_cond_broadcast(&changed);
}

void locked_await(struct context *context, struct point point) {
    context->locked = true;
    point_await(point);
    unlock(context);
}

void locked_drain(struct context *context) {
    if (!context || !context->active) return;
    context->locked = true;
    context_drain(context);
    unlock(context);
}
