"""A real agent on mock GPUs, and real processes in its slices."""

import asyncio
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import gpuslice
from gpuslice.agent import control
from gpuslice.gpu import mock, mock_record, mock_spec

MIB, GIB = 1 << 20, 1 << 30
OUT_OF_MEMORY = 2
SPEC = "2xA100"
GPUSLICE = (sys.executable, "-m", "gpuslice")
SHIM = Path(gpuslice.__file__).parent / "lib" / "libgpuslice.so"
PUPPET = (sys.executable, "-SE", str(Path(__file__).with_name("puppet.py")))
GPUS = mock_spec.parse(SPEC, "")
CONTEXT = GPUS[0].profile.context_cost


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return result


class CudaError(Exception):
    @property
    def code(self):
        return self.args[0]


@contextmanager
def refused(code=OUT_OF_MEMORY):
    with pytest.raises(CudaError) as caught:
        yield
    assert caught.value.code == code


class Puppet:
    """Called with Python, it runs that in puppet.py and returns the value of the last line."""

    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def receive(self, seconds=None):
        assert not seconds or select.select([self.process.stdout], [], [], seconds)[0], "it has not answered"
        line = self.process.stdout.readline()
        assert line, f"the puppet ended with {self.process.wait()}"
        answer = json.loads(line)
        if "code" in answer:
            raise CudaError(answer["code"])
        return answer["value"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)


class Machine:
    _ids = itertools.count()

    def __init__(self, directory, *flags):
        self.directory = directory
        self.state = directory / "mock"
        self.flags = flags
        self.agent = None
        self._processes = ExitStack()

    def start_agent(self):
        command = *GPUSLICE, "agent", "--standalone", "--state-dir", self.directory, "--mock", SPEC
        self.agent = subprocess.Popen([*command, *self.flags])
        eventually(self.answers)

    def kill_agent(self):
        self.agent.kill()
        self.agent.wait()

    def answers(self):
        assert self.agent.poll() is None, "the agent has ended"
        try:
            return self.status() is not None
        except control.AgentUnavailable:
            return False

    def clear(self):
        self._processes.close()
        if self.agent.poll() is None:
            for use in self.status().slices:
                asyncio.run(control.remove_slice(self.directory, use.slice.id))

    def status(self):
        return asyncio.run(control.status(self.directory))

    def use(self, slice_id):
        return next(use for use in self.status().slices if use.slice.id == slice_id)

    def add(self, memory=2 * GIB, compute=20, limit=None, gpu=0, id=None, shim=True):
        name = id or f"slice-{next(self._ids)}"
        wanted = control.Slice(
            id=name, gpu=GPUS[gpu].uuid, memory=memory, compute=compute, limit=limit, shim=shim
        )
        self.mounts = asyncio.run(control.add_slice(self.directory, wanted))
        return name

    def environment(self, *slice_ids):
        """With no slice, that of a process which has no shim."""
        variables = mock.environment(self.state, {"PATH": os.environ["PATH"]})
        if slice_ids:
            directories = ":".join(str(self.directory / "slices" / name) for name in slice_ids)
            variables |= {"LD_PRELOAD": str(SHIM), "GPUSLICE_SLICES": directories}
        return variables

    def start(self, command, environment=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env=environment, text=True, **pipes, **options)
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        return process

    def puppet(self, *slice_ids, started=True):
        puppet = Puppet(self.start(PUPPET, self.environment(*slice_ids)))
        if started:
            puppet("context = start()")
        return puppet

    def run_command(self, *arguments):
        return [*GPUSLICE, "run", "--state-dir", str(self.directory), *arguments]

    def held(self, puppet, gpu=0):
        """What the GPU itself says that a process holds."""
        clients = mock_record.read(self.state, gpu).clients
        return sum(client.memory for client in clients if client.alive and client.pid == puppet.pid)

    def busy(self, puppet, since=0.0, gpu=0):
        """Seconds for which the GPU itself says that a process has kept it busy."""
        record = mock_record.read(self.state, gpu)
        return record.busy(max(since, record.since), record.until, pid=puppet.pid)


@contextmanager
def running(directory, *flags):
    if not SHIM.exists():
        pytest.skip("the shim is not built: it needs Linux, and `make`")
    machine = Machine(directory, *flags)
    try:
        machine.start_agent()
        yield machine
        machine.clear()
    finally:
        machine._processes.close()
        machine.kill_agent()


@pytest.fixture(scope="session")
def shared_machine(tmp_path_factory):
    with running(tmp_path_factory.mktemp("agent")) as machine:
        yield machine


@pytest.fixture
def machine(shared_machine):
    """One agent serves many tests. Each finds it with no slice and no process."""
    yield shared_machine
    assert shared_machine.agent.poll() is None, "the agent has died"
    shared_machine.clear()


@pytest.fixture
def own_machine(tmp_path):
    """For a test that kills the agent."""
    with running(tmp_path) as machine:
        yield machine
