/* Counts what the process has that the driver cannot checkpoint. */
#include <stdatomic.h>

#include "shim.h"

#define KINDS 3

static _Atomic int counts[KINDS];

void obstacles_after_fork(void) {
    for (int kind = 0; kind < KINDS; kind++) counts[kind] = 0;
}

unsigned obstacles(void) {
    unsigned bits = 0;
    for (int kind = 0; kind < KINDS; kind++) bits |= (counts[kind] > 0) << kind;
    return bits;
}

void count_obstacles(unsigned bits, int change) {
    for (int kind = 0; kind < KINDS; kind++)
        if (bits >> kind & 1 && atomic_fetch_add(&counts[kind], change) == (change < 0)) show_obstacles();
}
