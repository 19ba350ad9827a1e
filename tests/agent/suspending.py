"""What the tests of suspension share: an agent that suspends only when asked, and programs with data."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from gpuslice.agent import control
from gpuslice.agent.control import Phase
from gpuslice.gpu import mock, mock_faults, mock_spec
from tests.shim.machine import GPUSLICE, SHIM, SPEC, Machine, eventually

READ = 'do("cuMemcpyDtoH_v2", copy := ctypes.create_string_buffer(4096), data, 4096)\ncopy.raw == written'


class Node(Machine):
    """Has the agent of a node, which leaves every decision to its caller."""

    def __init__(self, directory, flags, spec, program):
        super().__init__(directory, *flags)
        self.command = sys.executable, *program, "agent", "--state-dir", directory, "--mock", spec, *flags

    def start_agent(self):
        self.agent = subprocess.Popen(self.command)
        eventually(self.answers)


@contextmanager
def node(directory, *flags, spec=SPEC, program=GPUSLICE[1:]):
    if not SHIM.exists():
        pytest.skip("the shim is not built: it needs Linux, and `make`")
    machine = Node(directory, flags, spec, program)
    try:
        machine.start_agent()
        yield machine
    finally:
        machine._processes.close()
        machine.kill_agent()


def set_copy_rate(machine, rate):
    costs = mock_spec.Costs(checkpoint_rate=rate, restore_rate=rate)
    mock.create(machine.state, SPEC, costs=costs)


@contextmanager
def fault(machine, name):
    mock_faults.inject(machine.state, 0, name)
    try:
        yield
    finally:
        mock_faults.inject(machine.state, 0, "recover")


def fill(program, size):
    """Has a program allocate memory, and write what `intact` looks for."""
    program(f'data, written = alloc({size}), os.urandom(4096)\ndo("cuMemcpyHtoD_v2", data, written, 4096)')
    return program


def intact(program):
    program.send(READ)
    return program.receive(60)


def activity(machine, name):
    return machine.use(name).activity


def reaches(machine, name, phase):
    return eventually(lambda: (found := activity(machine, name)).phase is phase and found)


def suspend(machine, *names, **options):
    """Returns the first slice's activity once the suspension has ended, either way."""
    asyncio.run(control.suspend(machine.directory, names, **options))
    return eventually(lambda: (found := activity(machine, names[0])).phase is not Phase.SUSPENDING and found)


def resume(machine, *names):
    asyncio.run(control.resume(machine.directory, names))


def watch(machine, *claims):
    """Returns the first slice's activity, once the driver's round trip is not under way."""

    def look():
        status = asyncio.run(control.next_status(machine.directory, None, claims))
        found = next(use.activity for use in status.slices if use.slice.id == claims[0][0])
        return not found.pending and found

    return eventually(look)


def children(machine, program):
    """Returns the pids of the agent's children that run this file."""
    pids, pid = [], machine.agent.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            if program.encode() in Path(f"/proc/{child}/cmdline").read_bytes():
                pids.append(int(child))
    return pids
