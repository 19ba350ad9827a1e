"""What the plugin relies on."""

import asyncio
import json
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from gpuslice.agent import control
from gpuslice.agent.control import AgentRefused, Violation
from tests.shim.machine import CONTEXT, GIB, GPUS, GPUSLICE, MIB, PUPPET, SHIM, Puppet, eventually, refused


def test_adding_again_changes_nothing_and_puts_back_missing_files(machine):
    name = machine.add(id="x" * 200)  # Far too long for a socket's address.
    mounts = machine.mounts
    program = machine.puppet(name)
    shim, preload, directory = (Path(mount.host) for mount in mounts)
    inode = directory.stat().st_ino
    for path in (shim, preload, *directory.iterdir()):
        path.unlink()
    machine.add(id=name)
    assert (machine.mounts, directory.stat().st_ino) == (mounts, inode)
    assert (shim.read_bytes(), preload.read_text()) == (SHIM.read_bytes(), mounts[0].container + "\n")
    assert machine.puppet(name)("memory()[0]") == program("memory()[0]") == 2 * GIB - 2 * CONTEXT


def test_removing_leaves_no_file_and_disturbs_no_neighbour(machine):
    gone, staying = machine.add(), machine.add()
    machine.puppet(gone).send("busy(600)")
    neighbour = machine.puppet(staying)
    for _ in range(2):
        asyncio.run(control.remove_slice(machine.directory, gone))
    assert not [path for path in machine.directory.rglob("*") if path.stem == gone]
    neighbour("alloc(GIB), busy(0.1)")


def test_new_figures_reach_a_running_program(machine):
    name = machine.add()
    program = machine.puppet(name)
    machine.add(4 * GIB, id=name)
    assert program("alloc(2 * GIB)\nmemory()[1]") == 4 * GIB
    with pytest.raises(AgentRefused, match="cannot shrink"):
        machine.add(2 * GIB, id=name)
    with pytest.raises(AgentRefused, match="remove it before moving"):
        machine.add(4 * GIB, id=name, gpu=1)


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"id": "../escape"}, "slice.id"),
        ({"id": "a\n"}, "slice.id"),
        ({"compute": 0}, "slice.compute"),
        ({"memory": -1}, "slice.memory"),
        ({"compute": 50, "limit": 20}, "below the guarantee"),
    ],
)
def test_a_bad_slice_is_refused_with_its_cause(machine, figures, cause):
    with pytest.raises(AgentRefused, match=cause):
        machine.add(**figures)
    assert machine.status().slices == ()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"\xff\n", "cannot read"),
        (b'{"call": "explode"}\n', "cannot read"),
        (b'{"call": "report", "version": 2}\n', "upgrade"),
        (b'{"call": "report", "version": 1, "added_later": true}\n', ""),
    ],
)
def test_calls_from_other_releases_get_an_answer(machine, line, cause):
    with (
        socket.socket(socket.AF_UNIX) as link,
        control.socket_address(machine.directory, control.SOCKET) as address,
    ):
        link.connect(address)
        link.sendall(line)
        error = json.loads(link.recv(4096)).get("error", "")
    assert cause in error and bool(cause) == bool(error)


def test_only_the_agents_user_can_give_orders_or_list_slices(machine):
    modes = [stat.S_IMODE((machine.directory / name).stat().st_mode) for name in (control.SOCKET, "slices")]
    assert modes == [0o600, 0o711]


def test_the_probe_says_whether_an_agent_answers(machine, tmp_path):
    for directory, status in ((machine.directory, 0), (tmp_path, 1)):
        probe = subprocess.run([*GPUSLICE, "agent", "--probe", "--state-dir", directory], capture_output=True)
        assert probe.returncode == status


def test_a_second_agent_will_not_share_the_directory(machine):
    second = subprocess.run(
        [*GPUSLICE, "agent", "--state-dir", machine.directory], capture_output=True, text=True
    )
    assert second.returncode == 1 and "another agent" in second.stderr
    machine.puppet(machine.add())("alloc(GIB)")


@pytest.mark.slow
def test_the_audit_reports_what_escaped_and_nothing_else(machine):
    lawful, leaky = machine.add(), machine.add()
    bare = machine.add(GPUS[1].profile.memory, compute=100, gpu=1, shim=False)
    assert machine.mounts == ()
    modules, overdrawn, intruder = machine.puppet(lawful), machine.puppet(leaky), machine.puppet()
    modules("alloc_unseen(GIB)")
    overdrawn("alloc_unseen(3 * GIB)")
    owner = machine.puppet(started=False)
    owner("start(1)")
    lease = machine.run_command("--memory", "1Gi", "--gpu", "0", "--", *PUPPET)
    bypassing = Puppet(machine.start(lease))
    bypassing("""
        do("cuInit", 0)
        ctypes.CFUNCTYPE(ctypes.c_int)(unhooked_address("cuCtxCreate_v2"))(byref(c_uint64()), 0, 0)
    """)

    eventually(lambda: len(machine.status().findings) >= 3)
    findings = {finding.violation: finding for finding in machine.status().findings}
    assert {violation: (finding.pids, finding.memory) for violation, finding in findings.items()} == {
        Violation.UNCLAIMED: ((intruder.pid,), CONTEXT),
        Violation.EXCESS: ((overdrawn.pid,), CONTEXT + 3 * GIB),
        Violation.BYPASSED: ((bypassing.pid,), CONTEXT),
    }
    assert findings[Violation.EXCESS].slice_id == leaky
    assert f"{3 * 1024 + CONTEXT // MIB} MiB" in findings[Violation.EXCESS].message
    assert machine.use(bare).pids == (owner.pid,)
    # What no hook saw counts against the slice all the same.
    assert machine.use(lawful).memory == CONTEXT + GIB
    with refused():
        modules("alloc(GIB)")

    for program in (overdrawn, intruder, bypassing):
        program.kill()
    eventually(lambda: not machine.status().findings)


def test_the_status_has_a_brief_peak_and_the_refusals_from_which_a_program_did_not_recover(machine):
    name = machine.add()
    program = machine.puppet(name)
    program('call("cuMemFree_v2", alloc(GIB))')
    assert machine.use(name).peak_memory >= GIB + CONTEXT
    with refused():
        program("alloc(3 * GIB)")
    program.kill()
    eventually(lambda: machine.use(name).refusals)
    assert (machine.use(name).refusals, machine.use(name).wanted_memory) == (1, 3 * GIB + CONTEXT)
