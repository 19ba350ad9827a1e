"""`suspend` and `resume` with `--state-dir`, against a real agent."""

import json

import pytest

from gpuslice.agent.control import Phase
from tests.agent.suspending import READ, fill, intact
from tests.cli.running import gpuslice
from tests.shim.machine import MIB, PUPPET, Puppet, eventually, own_machine

__all__ = ["own_machine"]
pytestmark = pytest.mark.slow


def test_a_command_is_suspended_held_and_resumed_by_its_pid_and_loses_nothing(own_machine):
    machine = own_machine
    program = Puppet(machine.start(machine.run_command("--memory=2Gi", "--", *PUPPET)))
    program("context = start()")
    fill(program, 16 * MIB)
    target = "--state-dir", machine.directory, program.pid

    said = f"the slice of process {program.pid} is suspended, until its next CUDA call\n"
    assert gpuslice("suspend", *target) == (0, said, "")
    assert machine.held(program) == 0 and intact(program)

    assert json.loads(gpuslice("suspend", "--hold", "--json", *target).out)["suspended"]
    program.send(READ)
    eventually(lambda: machine.status().slices[0].activity.waiting_for)
    assert machine.status().slices[0].activity.phase is Phase.SUSPENDED
    assert gpuslice("resume", *target).out.endswith("is running\n") and program.receive(60)

    program('do("cuMemAllocManaged", ctypes.byref(ctypes.c_uint64()), 4096, 1)')
    refused = gpuslice("suspend", *target)
    assert refused.status == 1 and "(ManagedMemory)" in refused.err
    assert gpuslice("suspend", "--state-dir", machine.directory, 1).status == 1
