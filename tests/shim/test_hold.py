"""While a slice is held, every CUDA call waits outside the driver, asks for it back, and then succeeds."""

import asyncio
import select
import signal
import time
from pathlib import Path

import pytest

from gpuslice.agent import control
from gpuslice.gpu import mock_files
from tests.shim.holding import Suspender, pages_of, sleeps
from tests.shim.machine import CONTEXT, GIB, PUPPET, Puppet, eventually

PRELUDE = """
import threading
def looked_up(name):
    found = c_uint64()
    do("cuGetProcAddress_v2", name.encode(), byref(found), 12000, 0, None)
    return ctypes.CFUNCTYPE(ctypes.c_int)(found.value)
def past_the_shim():
    return ctypes.CFUNCTYPE(ctypes.c_int)(unhooked_address("cuCtxGetCurrent"))(byref(c_uint64()))
def in_thread(function):
    threading.Thread(target=lambda: (do("cuCtxSetCurrent", context), function())).start()
def ask_nvml():
    nvml, device, figures = ctypes.CDLL("libnvidia-ml.so.1"), c_uint64(), buffer("")
    nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device))
    assert nvml.nvmlDeviceGetMemoryInfo(device, figures) == 0
    return struct.unpack_from("QQQ", figures)
None
"""
CALLS = {
    "hooked": "alloc(MIB) > 0",
    "launch": 'launch(spin, 1) or call("cuCtxSynchronize") == 0',
    "by dlsym": 'make("cuCtxGetCurrent") == context',
    "linked": 'call_hook("cuStreamCreate", byref(c_uint64()), 0) == 0',
    "by cuGetProcAddress": 'looked_up("cuEventCreate")(byref(c_uint64()), 0) == 0',
    "initialising": 'call("cuInit", 0) == 0',
    "its own checkpoint": """
        steps = "Lock", "Checkpoint", "Restore", "Unlock"
        not any([call("cuCheckpointProcess" + step, os.getpid(), None) for step in steps])
    """,
    "past the shim": "past_the_shim() == 0",
}


def started(machine, *slices):
    program = machine.puppet(*(slices or [machine.add()]))
    program(PRELUDE)
    program('spin = kernel()\nlaunch(spin, 1)\ndo("cuCtxSynchronize")')
    return program


def has_answered(program):
    return bool(select.select([program.process.stdout], [], [], 0)[0])


def await_quiet(program):
    """Returns once the shim has stopped looking for calls."""

    def is_quiet():
        before = sleeps(program)
        time.sleep(0.3)
        return sleeps(program) == before

    eventually(is_quiet)


def test_a_call_by_any_route_waits_and_then_succeeds(machine):
    program = started(machine)
    suspender = Suspender(machine, program)
    for route, call in CALLS.items():
        suspender.suspend()
        assert not suspender.page.waiting_since, route
        program.send(call)
        suspender.await_call()
        assert not has_answered(program), route
        suspender.resume()
        assert program.receive(60), route
        eventually(lambda: not suspender.page.waiting_since and not suspender.page.held)


def test_a_call_by_any_route_through_the_shim_is_activity(machine):
    program = started(machine)
    (page,) = pages_of(machine, program)
    for route in ("hooked", "by dlsym", "linked", "by cuGetProcAddress"):
        now = time.monotonic_ns()
        program(CALLS[route])
        eventually(lambda now=now: page.last_call >= now)


def test_an_idle_process_is_left_asleep_and_nvml_is_neither_activity_nor_held(machine):
    name = machine.add()
    program = started(machine, name)
    program('do("cuMemFreeAsync", [make("cuMemAllocAsync", MIB, 0) for _ in "ab"][0], 0)')
    suspender = Suspender(machine, program)
    await_quiet(program)
    last_call, booked = suspender.page.last_call, machine.use(name).memory
    figures = program("ask_nvml()")
    suspender.suspend()
    assert program("ask_nvml()") == figures
    assert program('call("cuGetErrorName", 2, byref(c_uint64())), bool(looked_up("cuMemFree"))') == [0, True]
    await_quiet(program)
    assert (suspender.page.last_call, suspender.page.waiting_since) == (last_call, 0)
    suspender.resume()
    assert program("memory()") == [2 * GIB - booked, 2 * GIB]


def test_a_process_that_only_asks_nvml_can_be_held_and_has_never_been_active(machine):
    program = machine.puppet(machine.add(), started=False)
    program(PRELUDE)
    program("ask_nvml()")
    (page,) = pages_of(machine, program)
    page.set_hold(1)
    page.await_held()
    assert page.last_call == 1


WAIT_FOR_FLAG = """
flag = make("cuMemHostAlloc", 8, 2)
word = ctypes.c_uint32.from_address(flag)
word.value, stream = 0, make("cuStreamCreate", 1)
do("cuStreamWaitValue32_v2", stream, flag, 1, 1)
"""
USES = {
    "a call that has not returned": (
        WAIT_FOR_FLAG + 'in_thread(lambda: do("cuStreamSynchronize", stream))',
        "word.value = 1",
    ),
    "work in flight": (WAIT_FOR_FLAG + "launch(spin, 1, stream)", "word.value = 1"),
    "a capture": (
        'stream = make("cuStreamCreate", 1)\ndo("cuStreamBeginCapture_v2", stream, 0)',
        'launch(spin, 1, stream)\ndo("cuStreamEndCapture", stream, byref(c_uint64()))',
    ),
    "a capture that is abandoned": (
        'stream = make("cuStreamCreate", 1)\ndo("cuStreamBeginCapture_v2", stream, 0)',
        'do("cuStreamDestroy_v2", stream)',
    ),
}


@pytest.mark.parametrize("use", USES)
def test_what_is_under_way_is_activity_and_a_hold_lets_it_end(machine, use):
    program = started(machine)
    (page,) = pages_of(machine, program)
    begin, end = USES[use]
    program(begin)
    later = time.monotonic_ns() + 300_000_000
    eventually(lambda: page.last_call > later)
    page.set_hold(1)
    later = time.monotonic_ns() + 100_000_000
    eventually(lambda: page.last_call > later)
    assert not page.held
    program(end)
    page.await_held()
    assert not page.waiting_since


def test_no_call_is_lost_or_left_in_the_driver_when_holds_meet_busy_threads(machine):
    program = started(machine)
    program("""
        stop, failures = False, []
        def work():
            stream = make("cuStreamCreate", 1)
            try:
                while not stop:
                    launch(spin, 0.05, stream), do("cuMemFree_v2", alloc(MIB)), make("cuCtxGetCurrent")
                    do("cuStreamSynchronize", stream), time.sleep(0.001)
            except Failed as failure:
                failures.append(failure.args)
        [in_thread(work) for _ in range(3)]
    """)
    suspender = Suspender(machine, program)
    for _ in range(8):
        suspender.suspend()
        suspender.await_call()
        suspender.resume()
    program("stop = True\n[t.join() for t in threading.enumerate()[1:]]")
    assert program("failures") == []


def test_a_hold_on_one_slice_holds_the_calls_to_every_gpu_of_the_process(machine):
    program = started(machine, machine.add(gpu=0), machine.add(gpu=1))
    program("start(1)")
    suspender = Suspender(machine, program)
    suspender.suspend()
    program.send("alloc(MIB) > 0")
    suspender.await_call()
    other = suspender.pages[1]
    assert (other.held, other.waiting_since) == (0, 0)
    other.set_hold(7)
    other.await_held()
    suspender.resume()
    eventually(lambda: other.waiting_since and not suspender.page.held)
    assert not has_answered(program)
    other.set_hold(0)
    assert program.receive(60)


def test_a_signal_handler_runs_during_a_held_call_which_then_goes_on_waiting(machine):
    program = started(machine)
    program(f"""
        import signal
        heard, tell = os.pipe2(os.O_NONBLOCK)
        signal.signal({signal.SIGUSR1:d}, lambda *_: None), signal.set_wakeup_fd(tell)
        None
    """)
    pipe = Path(f"/proc/{program.pid}/fd/{program('heard')}")
    suspender = Suspender(machine, program)
    suspender.suspend()
    program.send("alloc(MIB) > 0")
    suspender.await_call()
    with pipe.open("rb", buffering=0) as heard:
        program.process.send_signal(signal.SIGUSR1)
        assert select.select([heard], [], [], 60)[0]
    assert not has_answered(program)
    suspender.resume()
    assert program.receive(60)


def test_a_child_of_a_suspended_process_runs_and_exits_without_waking_it(machine):
    program = started(machine)
    suspender = Suspender(machine, program)
    suspender.suspend()
    code = program("""
        if not (child := os.fork()):
            ctypes.CDLL(None).exit(call("cuCtxGetCurrent", byref(c_uint64())))
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """)
    assert code == 3  # As without the shim, it cannot use its parent's driver.
    assert suspender.page.held and not suspender.page.waiting_since


def test_a_suspended_process_can_replace_itself(machine):
    name = machine.add()
    program = started(machine, name)
    Suspender(machine, program).suspend()
    program(f"print('{{\"value\": 0}}', flush=True)\nos.execv(sys.executable, {PUPPET!r})")
    assert program("start()\nmemory()") == [2 * GIB - CONTEXT, 2 * GIB]


# It cleans up as libraries do. With an argument it also goes past the shim, like a handler of the driver's.
TIDY = r"""
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit(), cuDevicePrimaryCtxRetain(), cuCtxSetCurrent(), cuCtxGetCurrent();
int cuMemAlloc_v2(), cuMemFree_v2();
static void *made, *memory;
static int (*unhooked)();
static void tidy(void) {
    int freed = cuMemFree_v2(memory);
    printf("%d %d", freed, cuCtxGetCurrent(&made));
    if (unhooked) unhooked(&made);
}
static void end(int signal) { exit(7); }
int main(int count, char **arguments) {
    void *(*real_dlsym)() = dlvsym(0, "dlsym", "GLIBC_2.2.5") ?: dlvsym(0, "dlsym", "GLIBC_2.17");
    if (count > 1) unhooked = real_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
    cuInit(0), cuDevicePrimaryCtxRetain(&made, 0), cuCtxSetCurrent(made), cuMemAlloc_v2(&memory, 1L << 20);
    atexit(tidy), signal(SIGTERM, end), puts("ready"), fflush(stdout);
    while (read(0, &count, 1) > 0) cuCtxGetCurrent(&made);
}
"""


@pytest.mark.parametrize("state", ["idle", "in a held call", "blocked by the driver's own handler"])
def test_a_suspended_process_that_is_told_to_end_does_so_without_the_gpu(machine, build, state):
    binary = build(TIDY, "tidy", "-std=gnu11", "-D_GNU_SOURCE", mock_files.library("libcuda.so.1"))
    command = [binary, "past"] if "driver" in state else [binary]
    process = machine.start(command, machine.environment(machine.add()))
    process.stdout.readline()
    suspender = Suspender(machine, process)
    suspender.suspend()
    if state == "in a held call":
        print(file=process.stdin, flush=True)
        suspender.await_call()
    process.terminate()
    assert process.wait(60) == 7
    assert process.stdout.read() == "0 4"
    assert state == "in a held call" or not suspender.page.waiting_since


def test_python_destroys_its_objects_without_the_gpu_but_its_exit_hooks_may_use_it(machine):
    tensor = """
        class Tensor:
            pointer, free = c_uint64(alloc(MIB)), cuda.cuMemFree_v2
            def __del__(self, write=os.write): write(1, b"%d" % self.free(self.pointer))
        tensor = Tensor()
    """
    for saves in (False, True):
        program = started(machine)
        program(tensor)
        if saves:
            program("import atexit\natexit.register(lambda: print(memory()[1], flush=True))\nNone")
        suspender = Suspender(machine, program)
        suspender.suspend()
        program.process.stdin.close()
        if saves:
            suspender.await_call()
            suspender.resume()
        assert program.process.wait(60) == 0
        assert program.process.stdout.read().split() == [str(2 * GIB)] * saves + ["0"]
        assert saves or not suspender.page.waiting_since


def test_with_the_agent_gone_a_call_stays_held_and_says_why_once(own_machine, tmp_path):
    name = own_machine.add()
    with (tmp_path / "errors").open("w") as errors:
        program = Puppet(own_machine.start(PUPPET, own_machine.environment(name), stderr=errors))
    program("context = start()")
    suspender = Suspender(own_machine, program)
    suspender.suspend()
    own_machine.kill_agent()
    program.send("alloc(MIB) > 0")
    eventually((tmp_path / "errors").read_text)
    assert not has_answered(program)
    suspender.restore()
    own_machine.start_agent()  # It knows of no suspension, so its page has no hold.
    assert program.receive(60)
    (line,) = (tmp_path / "errors").read_text().splitlines()
    assert name in line and "agent is not running" in line
    (page,) = pages_of(own_machine, program)
    page.set_hold(1)
    page.await_held()


def test_a_held_call_asks_the_next_agent_too_and_goes_on_when_that_resumes_it(own_machine):
    name = own_machine.add()
    program = started(own_machine, name)
    eventually(lambda: not own_machine.use(name).activity.pending)
    asyncio.run(control.suspend(own_machine.directory, (name,), hold=True))
    eventually(lambda: own_machine.use(name).activity.phase is control.Phase.SUSPENDED)
    program.send("memory()")
    eventually(lambda: own_machine.use(name).activity.waiting_for)
    own_machine.kill_agent()
    own_machine.start_agent()
    eventually(lambda: own_machine.use(name).activity.waiting_for)
    assert not has_answered(program)
    asyncio.run(control.resume(own_machine.directory, (name,)))
    assert program.receive(60) == [2 * GIB - own_machine.held(program), 2 * GIB]
