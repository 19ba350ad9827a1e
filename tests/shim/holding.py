"""The agent's steps in a suspension, taken one at a time on the page of a real process."""

import ctypes
import mmap
import platform
from pathlib import Path

from gpuslice.agent.pages import Word
from tests.shim.machine import GPUS, PUPPET, Puppet, eventually

MANAGED, SHARED, NCCL = 1, 2, 4
_FUTEX, _WAKE = 98 if platform.machine() == "aarch64" else 202, 1


class Page:
    """Has each word as an attribute."""

    def __init__(self, path):
        with path.open("r+b") as file:
            self._words = (ctypes.c_uint64 * 32).from_buffer(mmap.mmap(file.fileno(), 0))

    def __getattr__(self, name):
        return self._words[Word[name.upper()]]

    def set_hold(self, value):
        self._words[Word.HOLD] = value
        self._words[Word.KNOCK] += 1
        ctypes.CDLL(None).syscall(
            _FUTEX, ctypes.byref(self._words, 8 * Word.KNOCK), _WAKE, 1 << 30, None, None, 0
        )

    def await_held(self):
        eventually(lambda: self.held == self.hold)


def pages_of(machine, program):
    lines = Path(f"/proc/{program.pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "gpuslice-page" in line}
    found = {}
    for link in Path(f"/proc/{machine.agent.pid}/fd").iterdir():
        try:
            if "gpuslice-page" in link.readlink().name and link.stat().st_ino in inodes:
                found[link.stat().st_ino] = Page(link)
        except FileNotFoundError:
            pass
    return sorted(found.values(), key=lambda page: page.row)


def on_driver(machine, build, source, *flags):
    """A program that has joined a slice on a driver of the test's own, for what the mock does not do."""
    uuid = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(GPUS[0].uuid[4:].replace("-", "")))
    source += f"""
        int cuInit(void) {{ return 0; }}
        int cuDeviceGetCount(int *count) {{ *count = 1; return 0; }}
        int cuDeviceGetUuid(char *to) {{ __builtin_memcpy(to, "{uuid}", 16); return 0; }}
    """
    driver = build(source, "libcuda.so.1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *flags)
    environment = machine.environment(machine.add()) | {"LD_LIBRARY_PATH": str(driver.parent)}
    program = Puppet(machine.start(PUPPET, environment))
    program('do("cuInit", 0)')
    return program


def sleeps(program):
    """How often the shim's threads for holding and for the work in flight have gone to sleep."""
    statuses = [(task / "status").read_text() for task in Path(f"/proc/{program.pid}/task").iterdir()]
    ours = [status for status in statuses if status.split()[1] in ("gpuslice", "gpuslice-hold")]
    return sum(int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for status in ours)


class Suspender:
    """Checkpoints a process from outside, so that any call which the shim lets through blocks."""

    def __init__(self, machine, program):
        self.program = program
        self.pages = pages_of(machine, program)
        self.page = self.pages[0]
        self._helper = machine.puppet(started=False)
        self._helper('do("cuInit", 0)')
        self._count = 0

    def _do(self, *steps):
        for step in steps:
            self._helper(f'do("cuCheckpointProcess{step}", {self.program.pid}, None)')

    def suspend(self):
        self._count += 1
        self.page.set_hold(self._count)
        self.page.await_held()
        self._do("Lock", "Checkpoint")

    def await_call(self):
        eventually(lambda: self.page.waiting_since)

    def restore(self):
        self._do("Restore", "Unlock")

    def resume(self):
        self.restore()
        self.page.set_hold(0)
