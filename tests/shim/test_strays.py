"""A thread that is blocked in the driver wakes its slice. No other thread does, whatever its stack holds."""

import platform
import time

import pytest

from tests.shim.holding import Suspender, on_driver, pages_of
from tests.shim.machine import eventually

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="elsewhere a thread may be suspected once without cause"
)


def stays_asleep(page):
    """For as long as the shim takes to look at every thread twice, and again."""
    time.sleep(2.3)
    return not page.waiting_since


def test_a_thread_that_once_used_the_gpu_may_sleep_elsewhere(machine):
    program = machine.puppet(machine.add(gpu=0), machine.add(gpu=1))
    suspender = Suspender(machine, program)
    program("import select")
    program('launch(kernel(), 1), do("cuCtxSynchronize"), alloc(MIB), make("cuEventCreate", 0)')
    suspender.suspend()
    program.send("(lambda: select.select([], [], [], 600))()")
    assert stays_asleep(suspender.page)


# As Ubuntu 24.04 builds its C library. The first function leaves addresses where the second has its frame.
FRAMED_LIBC = """
#include <sys/syscall.h>
void litter(void *address) { void *volatile room[64]; for (int i = 0; i < 64; i++) room[i] = address; }
__attribute__((noinline)) static void inner(void) {
    volatile char room[200];
    for (long result; room[0] = 1;)
        __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_pause) : "rcx", "r11", "rbx");
}
void block(void) { volatile char room[24]; room[0] = 1, inner(), room[1] = 1; }
"""
# It has a thread of its own, which calls one of its exported symbols by way of the shim's.
CHATTY_DRIVER = """
#include <pthread.h>
#include <unistd.h>
void litter(void *), block(void);
static _Atomic int calls;
int cuEventQuery(void) { usleep(10000); return ++calls; }
int cuStreamQuery(void) { return cuEventQuery() < 0; }
static void *chat(void *unused) { for (;;) cuEventQuery(); }
int start_chatting(void) { return pthread_create(&(pthread_t){0}, 0, chat, 0); }
int count(void) { return calls; }
void private_call(void) { block(); }
"""
# Each sleeps on a stack that is full of the driver's addresses.
IDLERS = """
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>
void litter(void *), block(void);
static pthread_mutex_t mutex, taken;
static pthread_cond_t condition;
static sem_t semaphore;
void idle(void *address, int way) {
    litter(address);
    if (way == 0) block();
    if (way == 1) sleep(600);
    if (way == 2) poll(0, 0, -1);
    if (way == 3) sem_wait(&semaphore);
    if (way == 4) pthread_mutex_lock(&mutex), pthread_cond_wait(&condition, &mutex);
    pthread_mutex_lock(&taken), pthread_mutex_lock(&taken);
}
"""


@pytest.fixture
def chatty(machine, build):
    flags = (
        "-shared",
        "-fPIC",
        "-O2",
        "-fno-omit-frame-pointer",
        "-mno-omit-leaf-frame-pointer",
        "-mno-red-zone",
    )
    libc = build(FRAMED_LIBC, "libc.so.framed", *flags)
    program = on_driver(machine, build, CHATTY_DRIVER, libc)
    program("import threading\ndo('cuStreamQuery')")
    (page,) = pages_of(machine, program)
    page.set_hold(1)
    page.await_held()
    return program, page, libc


def test_only_a_thread_of_the_program_that_the_driver_has_put_to_sleep_is_waiting(chatty, build):
    program, page, libc = chatty
    library = build(IDLERS, "idle.so", "-shared", "-fPIC", "-Wl,-z,now", libc)
    last_call = page.last_call
    program(f"""
        do("start_chatting")
        idle = ctypes.CDLL({str(library)!r}).idle
        [threading.Thread(target=idle, args=[cuda.private_call, way]).start() for way in range(6)]
    """)
    eventually(lambda: program("cuda.count()") > 3)
    assert stays_asleep(page)
    assert page.last_call == last_call
    program("threading.Thread(target=cuda.private_call).start()")
    eventually(lambda: page.waiting_since)
