"""However a program reaches the driver it meets the shim, and a program that does not never notices it."""

import ctypes.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.gpu import mock, mock_files
from tests.shim.machine import CONTEXT, GIB, OUT_OF_MEMORY, PUPPET, SHIM, Puppet, refused

LINKED = """
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, unsigned long);
int main(void) {
    void *context;
    unsigned long long made;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 99;
    return cuMemAlloc_v2(&made, 1ul << 30) ? 98 : cuMemAlloc_v2(&made, 1ul << 30);
}
"""

# Its exit handler is older than the shim's, so it runs later, as the driver's own does.
LATE_WORKER = """
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
int cuInit(), cuDevicePrimaryCtxRetain(), cuCtxSetCurrent(), cuModuleLoadData(), cuModuleGetFunction();
int cuLaunchKernel(), cuCtxSynchronize();
static void *made, *spin;
static long ns = 1e6;
static int launch(void) { return cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, 0L, (void *[]){&ns}, 0L); }
static int threads(void) { struct stat task; stat("/proc/self/task", &task); return task.st_nlink - 2; }
static int before;
static void at_end(void) {
    alarm(30);
    for (int i = 0; i < 100; i++) if (launch()) _exit(3);
    while (threads() == before) usleep(1000);
    _exit(cuCtxSynchronize());
}
int main(void) {
    atexit(at_end);
    cuInit(0), cuDevicePrimaryCtxRetain(&made, 0), cuCtxSetCurrent(made);
    cuModuleLoadData(&made, ""), cuModuleGetFunction(&spin, made, "spin"), launch();
    before = threads();
    return 4;
}
"""

# As OpenMP and many profilers do: wraps a function, and finds the real one with RTLD_NEXT.
INTERPOSER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int getpagesize(void) { return ((int (*)(void))dlsym(RTLD_NEXT, "getpagesize"))() + 1; }
int cuMemAlloc_v2(void *made, unsigned long size) {
    int result = ((int (*)(void *, unsigned long))dlsym(RTLD_NEXT, "cuMemAlloc_v2"))(made, size);
    return result ? 40 + result : 0;
}
"""


def output(code, environment):
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()


@pytest.mark.parametrize("flag", ["-Wl,-z,lazy", "-Wl,-z,now", "-fno-plt"])
def test_a_program_linked_to_the_driver_is_limited(machine, build, flag):
    program = build(LINKED, "linked", flag, mock_files.library("libcuda.so.1"))
    assert subprocess.run([program], env=machine.environment()).returncode == 0
    assert subprocess.run([program], env=machine.environment(machine.add())).returncode == OUT_OF_MEMORY


def test_at_exit_the_shim_stops_polling_the_driver_and_late_work_still_runs(machine, build):
    program = build(LATE_WORKER, "late", "-std=gnu11", mock_files.library("libcuda.so.1"))
    assert subprocess.run([program], env=machine.environment(machine.add())).returncode == 0


LOOKUPS = """
def address(function): return ctypes.cast(function, ctypes.c_void_p).value
def look_up(name, version, flags=0, through=None):
    found = c_uint64()
    (through or cuda.cuGetProcAddress_v2)(name.encode(), byref(found), version, c_uint64(flags), None)
    return found.value
shim = ctypes.CDLL(os.environ["LD_PRELOAD"])
"""


@pytest.mark.parametrize("form", ["cuGetProcAddress", "cuGetProcAddress_v2"])
def test_a_lookup_gives_the_hook_of_the_abi_and_stream_flavour_asked_for(machine, form):
    program = machine.puppet(machine.add(), started=False)  # Real clients look up before cuInit.
    program(LOOKUPS + "None")
    for name, version, flags, symbol in (
        ("cuMemAlloc", 2000, 0, "cuMemAlloc"),
        ("cuMemAlloc", 3020, 0, "cuMemAlloc_v2"),
        ("cuMemAlloc", 12000, 2, "cuMemAlloc_v2"),
        ("cuLaunchKernel", 7000, 1, "cuLaunchKernel"),
        ("cuLaunchKernel", 7000, 2, "cuLaunchKernel_ptsz"),
        ("cuMemsetD8", 7000, 2, "cuMemsetD8_v2_ptds"),
        ("cuCtxCreate", 11040, 0, "cuCtxCreate_v3"),
        ("cuCtxSynchronize", 13000, 0, "cuCtxSynchronize_v2"),
        ("cuGetProcAddress", 11030, 0, "cuGetProcAddress"),
        ("cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2"),
    ):
        assert program(f"look_up({name!r}, {version}, {flags}, cuda.{form}) == address(shim.{symbol})"), (
            symbol
        )
    assert program(f'look_up("cuInit", 2000, 0, cuda.{form}) == address(cuda.cuInit)')
    assert program(f'[look_up(name, 0, 0, cuda.{form}) for name in ("", "cuNothing")]') == [0, 0]


# Its lookup gives private entry points, and it has an allocator newer than any that we know.
SECRETIVE_DRIVER = """
#include <string.h>
static int known(void) { return 77; }
static int future(void) { return 78; }
int cuMemAlloc_v2(void) { return 77; }
int cuGetProcAddress_v2(const char *name, void **found, int version) {
    *found = strcmp(name, "cuMemAlloc") || version < 3020 ? 0 : version < 99000 ? known : future;
    return 0;
}
"""


def test_a_driver_that_hides_its_addresses_is_hooked_and_an_unknown_abi_is_not(machine, build, tmp_path):
    build(SECRETIVE_DRIVER, "libcuda.so.1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
    environment = machine.environment(machine.add()) | {"LD_LIBRARY_PATH": str(tmp_path)}
    program = Puppet(machine.start(PUPPET, environment))
    assert program(LOOKUPS + 'look_up("cuMemAlloc", 12000) == address(shim.cuMemAlloc_v2)')
    assert program('ctypes.CFUNCTYPE(ctypes.c_int)(look_up("cuMemAlloc", 99000))()') == 78


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_nvidias_python_bindings_are_limited(machine, per_thread):
    pytest.importorskip("cuda.bindings")
    code = (
        "from cuda.bindings import driver as d; d.cuInit(0);"
        "d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1]);"
        "print(int(d.cuMemAlloc(1 << 30)[0]), int(d.cuMemAllocAsync(1 << 30, 0)[0]), d.cuMemGetInfo()[2])"
    )
    environment = machine.environment(machine.add()) | {
        "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread
    }
    assert output(code, environment) == ["0", str(OUT_OF_MEMORY), str(2 * GIB)]


def test_nvml_reports_the_slice_to_a_process_that_uses_no_cuda(machine):
    name = machine.add()
    machine.puppet(name)("alloc(GIB)")
    code = (
        "from pynvml import *; nvmlInit(); sliced, other = map(nvmlDeviceGetHandleByIndex, (0, 1));"
        "a, b = nvmlDeviceGetMemoryInfo(sliced), nvmlDeviceGetMemoryInfo(sliced, nvmlMemory_v2);"
        "print(a.total, a.used, a.free, b.total, b.used, b.reserved);"
        "print(nvmlDeviceGetMemoryInfo(other).total >> 30)"
    )
    figures = list(map(int, output(code, machine.environment(name))))
    assert figures == [2 * GIB, GIB + CONTEXT, GIB - CONTEXT, 2 * GIB, GIB + CONTEXT, 0, 80]


@pytest.mark.parametrize("shim_first", [False, True])
def test_a_users_own_preload_finds_the_next_function_and_not_itself(machine, build, shim_first):
    preloads = [str(build(INTERPOSER, "theirs.so", "-shared", "-fPIC")), str(SHIM)]
    environment = {"LD_PRELOAD": ":".join(reversed(preloads) if shim_first else preloads)}
    code = "import ctypes; print(*(ctypes.CDLL(None).getpagesize() for _ in range(2)))"
    assert output(code, environment) == [str(os.sysconf("SC_PAGESIZE") + 1)] * 2


def test_a_users_own_cuda_interposer_is_chained_to_ours(machine, build):
    theirs = build(INTERPOSER, "theirs.so", "-shared", "-fPIC")
    program = build(LINKED, "linked", mock_files.library("libcuda.so.1"))
    environment = machine.environment(machine.add()) | {"LD_PRELOAD": f"{theirs}:{SHIM}"}
    assert subprocess.run([program], env=environment).returncode == 40 + OUT_OF_MEMORY


def test_another_librarys_function_of_the_same_name_is_left_alone(machine, build):
    source = "int cudnnCreate(void) { return 5; } int cuMemAlloc_v2(void) { return 6; }"
    other = build(source, "other.so", "-shared", "-fPIC")
    program = machine.puppet(machine.add())
    assert program(f"other = ctypes.CDLL({str(other)!r})\nother.cudnnCreate(), other.cuMemAlloc_v2()") == [
        5,
        6,
    ]


def test_a_program_with_no_driver_sees_no_hook_and_gets_no_thread_or_socket(machine):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a real driver")
    code = (
        "import ctypes, os; print(hasattr(ctypes.CDLL(None), 'cuMemAlloc_v2'),"
        "len(os.listdir('/proc/self/task')), len(os.listdir('/proc/self/fd')))"
    )
    environment = machine.environment(machine.add()) | {"LD_LIBRARY_PATH": ""}
    assert output(code, environment) == output(code, {})


def test_a_hook_with_no_driver_behind_it_fails_cleanly(machine, build):
    program = build("int cuMemFree_v2(long); int main(void) { return cuMemFree_v2(1); }", "alone", SHIM)
    assert subprocess.run([program], env={}).returncode == 3


def test_a_slice_that_cannot_be_read_stops_the_program_instead_of_freeing_it(machine, capfd):
    program = machine.puppet("never-added", started=False)
    with refused(46):
        program("start()")
    assert "never-added" in capfd.readouterr().err


def test_a_forked_child_is_limited_with_its_parent(machine):
    name = machine.add()
    machine.puppet(name)("alloc(GIB)")
    parent = machine.puppet(name, started=False)
    code = parent("""
        nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), c_uint64()
        nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device))
        assert nvml.nvmlDeviceGetMemoryInfo(device, buffer("")) == 0  # So the parent has joined.
        if not (child := os.fork()):
            start()
            os._exit(call("cuMemAlloc_v2", byref(c_uint64()), GIB))
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """)
    assert code == OUT_OF_MEMORY


def test_a_child_that_outlives_its_parent_does_not_keep_the_parents_memory(machine):
    name = machine.add()
    parent = machine.puppet(name)
    parent("""
        alloc(GIB)
        forked, tell = os.pipe()
        if not os.fork():
            os.write(tell, b".")  # Until fork has returned in it, the child has the parent's sockets.
            sys.stdin.read()
            os._exit(0)
        len(os.read(forked, 1))
    """)
    parent.kill()
    assert machine.use(name).memory == 0


def test_exec_gives_up_the_old_programs_memory_and_keeps_the_limit(machine):
    name = machine.add()
    program = machine.puppet(name)
    program("alloc(GIB)")
    program(f"print('{{\"value\": 0}}', flush=True)\nos.execv(sys.executable, {PUPPET!r})")
    assert program("start()\nmemory()") == [2 * GIB - CONTEXT, 2 * GIB]


def contained(machine, tmp_path, mounts, *command):
    """A command with these mounts, in a mount namespace of its own, as a container runtime would start it."""
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root, for a mount namespace and another user id")
    etc = tmp_path / "etc"
    etc.mkdir(exist_ok=True)
    shutil.copy("/etc/ld.so.cache", etc)
    steps = [["mount", "-t", "tmpfs", "none", "/run"], ["mount", "--bind", etc, "/etc"]]
    for host, target in [
        *dict.fromkeys((m.host, m.container) for m in mounts),
        (machine.state, mock.DEFAULT_STATE),
    ]:
        steps += [["mkdir", "-p", target if Path(host).is_dir() else Path(target).parent], ["touch", target]]
        steps += [["mount", "--bind", *(["-r"] if host != machine.state else []), host, target]]
    script = " && ".join(shlex.join(map(str, step)) for step in [*steps, ["exec", *command]])
    return ["unshare", "--mount", "sh", "-c", script]


def test_mounts_alone_hold_another_user_with_an_empty_environment_to_several_claims(machine, tmp_path):
    machine.add(GIB, gpu=0)
    mounts = machine.mounts
    machine.add(3 * GIB, gpu=1)
    command = "env", "-i", f"LD_LIBRARY_PATH={mock_files.LIBRARY_DIR}", *PUPPET
    program = Puppet(machine.start(contained(machine, tmp_path, mounts + machine.mounts, *command)))
    program("os.setgid(65534), os.setuid(65534)")
    assert program("[(start(device), memory()[1])[1] for device in (0, 1)]") == [GIB, 3 * GIB]
    with refused():
        program("alloc(3 * GIB)")
