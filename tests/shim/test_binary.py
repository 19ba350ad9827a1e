"""The shim against NVIDIA's header and runtime, and against the oldest glibc that it must load into."""

import re
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import pytest

from gpuslice.agent import pages, wire
from tests.shim.machine import SHIM

SOURCES = Path(__file__).parents[2] / "driver/native/shim"
CC = ("cc", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-include", "glibc.h", f"-I{SOURCES}")

pytestmark = pytest.mark.skipif(not SHIM.exists(), reason="the shim is not built: it needs Linux, and `make`")

# Whatever NVIDIA names like this takes memory or time, so each is either hooked or excused below.
SUSPECT = re.compile(
    r"Launch|Alloc(?!ation)|(Array|Array3D|Ctx|Mem|MemPool)Create|PrimaryCtxRe|Mem(set|cpy)(?!Node)"
)
EXCUSED = {
    "cuMemAllocHost": "host memory",
    "cuMemHostAlloc": "host memory",
    "cuLaunchHostFunc": "runs on the CPU",
    "cuGraphMemAllocNodeGetParams": "a query",
}
COPY_ENGINES = re.compile(r"cuMemcpy.*(Hto|toH|Peer)")
# With 32-bit pointers, and a slice refuses to allocate any.
ANCIENT = re.compile(r"cuMem(set|cpy|Free)|cuModuleGetGlobal")
NEEDS_NO_GPU = re.compile(r"cu(GetError|DriverGetVersion|CheckpointProcessGet)")
IN_OTHER_HEADERS = re.compile(r"cu\w*(GL|Egl|VDPAU|Profiler)|ncclComm")


def nvidias(name):
    try:
        return next(Path(file.locate()) for file in files("nvidia-cuda-runtime") if file.match(name))
    except PackageNotFoundError:
        pytest.skip("nvidia-cuda-runtime is not installed")


def run(*command, source=None):
    return subprocess.run(command, input=source, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def hooks():
    """Symbol, by the name, version and stream flavour that cuGetProcAddress knows it by."""
    source = """
        #include "hooks.h"
        #define ONE(symbol, name, version, ...) ROW symbol name version -
        #define TWO(symbol, name, version, suffix, twin, ...) \
            ONE(symbol, name, version) ROW symbol##suffix name twin suffix
        HOOKS(ONE, TWO)
    """
    rows = re.findall(r"ROW (\w+) (\w+) (\d+) (\S+)", run(*CC, "-E", "-P", "-", source=source))
    return {(name, int(version), flavour.strip("-")): symbol for symbol, name, version, flavour in rows}


def test_every_abi_of_whatever_takes_memory_or_time_is_hooked(hooks):
    typedefs = re.findall(r"PFN_(\w+)_v(\d+)(_pt[sd][zs]|)\)", nvidias("cudaTypedefs.h").read_text())
    names = {name for name, _, _ in hooks}
    wanted = {
        (name, int(version), flavour)
        for name, version, flavour in typedefs
        if (name in names or (SUSPECT.search(name) and name not in EXCUSED and not COPY_ENGINES.match(name)))
        and not (int(version) < 3020 and ANCIENT.match(name))
    }
    newest = int(re.search(r"#define CUDA_VERSION (\d+)", nvidias("cuda.h").read_text())[1])
    assert wanted == {hook for hook in hooks if hook[1] <= newest}


@pytest.mark.slow
def test_nvidias_header_gives_the_same_machine_code_as_our_declarations(tmp_path):
    """So every signature agrees, or it would not compile; and every constant and offset that we use."""

    def machine_code(source, *flags):
        run(*CC, "-O1", "-fPIC", "-fvisibility=hidden", "-c", source, "-o", tmp_path / "one.o", *flags)
        return run("objdump", "-dr", "-j.text", tmp_path / "one.o")

    header = "-DAGAINST_NVIDIA_HEADER", f"-isystem{nvidias('cuda.h').parent}"
    for source in sorted(SOURCES.glob("*.c")):
        if re.search(r"\bCU[a-z_D]", source.read_text()):
            assert machine_code(source) == machine_code(source, *header), source.name


def test_the_real_cuda_runtime_resolves_our_hooks_and_none_of_the_drivers_behind_them(machine, hooks):
    """It stops at the driver's private tables, but only after it has filled its own table of entry points."""
    program = machine.puppet(machine.add(), started=False)
    ours, theirs = program(f"""
        runtime = ctypes.CDLL({str(nvidias("libcudart.so.*"))!r})
        runtime.cudaGetDeviceCount(byref(c_uint64()))
        words, after_runtime = set(), False
        for line in open("/proc/self/maps"):
            span, mode, *rest = line.split()
            low, high = (int(end, 16) for end in span.split("-"))
            if mode.startswith("rw") and ("libcudart" in line or (after_runtime and len(rest) == 3)):
                words.update(memoryview(ctypes.string_at(low, high - low)).cast("Q"))
            after_runtime = "libcudart" in line
        symbols = [symbol for symbol in {sorted(hooks.values())!r} if hasattr(cuda, symbol)]
        ours = [s for s in symbols if ctypes.cast(getattr(cuda, s), ctypes.c_void_p).value in words]
        ours, [s for s in symbols if unhooked_address(s) in words]
    """)
    assert theirs == []
    assert {"cuMemAlloc_v2", "cuMemAllocAsync_ptsz", "cuLaunchKernel", "cuGraphLaunch_ptsz"} <= set(ours)


@pytest.mark.parametrize("library", [SHIM, SHIM.with_name("libgpuslice-exec.so")], ids=lambda path: path.name)
def test_it_needs_only_glibc_2_17_and_not_the_driver(library):
    dynamic = run("objdump", "-p", "-T", library)
    versions = {tuple(map(int, version.split("."))) for version in re.findall(r"GLIBC_([0-9.]+)", dynamic)}
    assert max(versions) <= (2, 17)
    assert not re.search("GLIBC_[A-Z]", dynamic)
    needed = {name for name in re.findall(r"NEEDED +(\S+)", dynamic) if not name.startswith("ld-linux")}
    assert needed == {"libc.so.6", "libdl.so.2", "libpthread.so.0"}


def test_it_exports_every_call_that_needs_the_gpu_and_nothing_else(hooks):
    exported = set(run("nm", "-D", "--defined-only", "-j", SHIM).split())
    header = run("cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", nvidias("cuda.h"))
    calls = {name for name in re.findall(r"CUresult\s+(cu\w+)\s*\(", header) if not NEEDS_NO_GPU.match(name)}
    others = {name for name in exported - calls if not IN_OTHER_HEADERS.match(name)}
    assert calls | set(hooks.values()) <= exported
    assert others - set(hooks.values()) == {"dlsym", "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"}


@pytest.mark.slow
def test_it_builds_for_aarch64(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("there is no aarch64-linux-gnu-gcc")
    run("make", "-sC", SOURCES, "CC=aarch64-linux-gnu-gcc", f"OUT={tmp_path}")
    assert set(re.findall(r"GLIBC_(\S+)", run("readelf", "-V", tmp_path / SHIM.name))) == {"2.17", "2.17)"}


def test_the_agent_and_the_shim_agree_on_the_protocol():
    facts = {
        **{f"offsetof(struct page, {word.name.lower()})": 8 * word for word in pages.Word},
        **{kind.name: kind.value for kind in (*wire.Kind, *wire.Answer)},
        **{name: getattr(pages, name) for name in ("SEATS", "ROWS", "EDGES", "PROTOCOL", "IDLE", "BUSY")},
        "sizeof(struct message)": wire.SIZE,
        "sizeof(struct lights)": pages.ROW_SIZE,
        "offsetof(struct lights, dimmed)": pages.Lights.DIMMED,
        "offsetof(struct lights, opened)": pages.Lights.OPENED,
    }
    checks = "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    run(*CC, "-fsyntax-only", "-xc", "-", source=f'#include <stddef.h>\n#include "protocol.h"\n{checks}')
