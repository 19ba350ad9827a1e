"""A call passes through a stub unchanged, whatever its arguments, and finds what it would have without us."""

import platform
import shutil
import subprocess

import pytest

from tests.shim.machine import SHIM
from tests.shim.test_binary import SOURCES

SIGNATURE = """
typedef struct { char bytes[64]; } Handle;
#define WORDS(p) long p##0, long p##1, long p##2, long p##3, long p##4, long p##5, long p##6
#define PARAMETERS float x, WORDS(a), double y, Handle handle, WORDS(b)
"""
DRIVER = """
#include <execinfo.h>
#define SAME(p, n) (p##0 == n && p##1 == n + 1 && p##2 == n + 2 && p##3 == n + 3 && p##4 == n + 4 && \\
                    p##5 == n + 5 && p##6 == n + 6)
int cuInit(void) { return 0; }
long cuFromTheFuture(PARAMETERS) {
    if (backtrace((void *[8]){0}, 8) < 4) return 1; /* Ours, the stub's, main and what called that. */
    return x == 1.5 && SAME(a, 10) && y == 2.5 && handle.bytes[63] == 7 && SAME(b, 20) ? 1L << 40 : 2;
}
long cuTexRefSetMipmapLevelBias(PARAMETERS) __attribute__((alias("cuFromTheFuture")));
"""
CLIENT = """
#include <dlfcn.h>
#include <string.h>
long cuTexRefSetMipmapLevelBias(PARAMETERS);
int main(void) {
    long (*each[])(PARAMETERS) = {cuTexRefSetMipmapLevelBias, dlsym(RTLD_DEFAULT, "cuFromTheFuture")};
    for (int i = 0; i < 6; i++) { /* A function's first call takes the slow way. */
        Dl_info found;
        if (!dladdr(each[i / 3], &found) || !strstr(found.dli_fname, "libgpuslice")) return 3;
        Handle handle = {{[63] = 7}};
        long result = each[i / 3](1.5, 10, 11, 12, 13, 14, 15, 16, 2.5, handle, 20, 21, 22, 23, 24, 25, 26);
        if (result != 1L << 40) return result ?: 4;
    }
}
"""


@pytest.mark.parametrize(
    "emulated", [False, pytest.param(True, marks=pytest.mark.long)], ids=["native", "aarch64"]
)
def test_a_function_that_we_do_not_know_gets_its_arguments_and_can_be_unwound(tmp_path, emulated):
    compiler, shim, launcher = "cc", SHIM, ["env"]
    if emulated:
        compiler, shim = "aarch64-linux-gnu-gcc", tmp_path / SHIM.name
        if platform.machine() == "aarch64" or not (shutil.which(compiler) and shutil.which("qemu-aarch64")):
            pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64, on another architecture")
        subprocess.run(["make", "-sC", SOURCES, f"CC={compiler}", f"OUT={tmp_path}"], check=True)
        launcher = [shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-E"]
    driver, client = tmp_path / "libcuda.so.1", tmp_path / "client"
    for source, flags in (
        (DRIVER, ["-shared", "-Wl,-soname,libcuda.so.1", "-o", driver]),
        (CLIENT, [driver, f"-Wl,-rpath,{tmp_path}", "-o", client]),
    ):
        command = [compiler, "-D_GNU_SOURCE", "-fPIC", "-xc", "-", "-xnone", *flags]
        subprocess.run(command, input=SIGNATURE + source, text=True, check=True)
    assert subprocess.run([*launcher, f"LD_PRELOAD={shim}", client]).returncode == 0


# As XLA's libraries, which load the driver at their first call.
LAZY_PLUGIN = """
#include <dlfcn.h>
int cuDeviceGetCount(int *count) {
    return ((int (*)(int *))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGetCount"))(count);
}
int cuInit(int flags) { return ((int (*)(int))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(flags); }
int run(void) { int count; return cuInit(0) || cuDeviceGetCount(&count) ? -1 : count; }
"""
HOST = """
#include <dlfcn.h>
int main(int count, char **paths) { return ((int (*)(void))dlsym(dlopen(paths[1], RTLD_NOW), "run"))(); }
"""


def test_a_plugin_that_loads_the_driver_at_its_first_call_still_finds_it(machine, build):
    command = [build(HOST, "host"), build(LAZY_PLUGIN, "plugin.so", "-shared", "-fPIC")]
    assert subprocess.run(command, env=machine.environment(machine.add())).returncode == 2


@pytest.mark.parametrize("symbol", ["cuInit", "cuEventRecord", "ncclCommInitRank"])
def test_a_program_that_asks_for_a_library_which_is_not_there_does_not_find_our_stub(build, symbol):
    source = f'#include <dlfcn.h>\nint main(void) {{ return dlsym(0, "{symbol}") != 0; }}'
    assert subprocess.run([build(source, "asks")], env={"LD_PRELOAD": str(SHIM)}).returncode == 0
