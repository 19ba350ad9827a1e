"""Runs probes on one GPU, without gpuslice or in slices of its own agent, by the commands a user types."""

import asyncio
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.api.errors import GpusliceError
from gpuslice.api.quantity import MIB
from gpuslice.commands.selftest.child import PATIENCE, Child, ProbeFailed
from gpuslice.commands.selftest.probe import Result
from gpuslice.gpu import mock, nvml
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.usage import process_memory

_GPUSLICE = (sys.executable, "-m", "gpuslice")


class Job(Struct, frozen=True):
    """A probe, as module and arguments, and the slice to run it in if there is an agent."""

    module: str  # One of this package's, unless the name has a dot.
    arguments: tuple[object, ...]
    compute: int = 50
    limit: int | None = None
    memory: int | None = None  # By default, half of the GPU's.
    environment: Mapping[str, str] = {}
    suspend_after: str | None = None


class Rig(Struct, frozen=True):
    gpu: Gpu
    environment: Mapping[str, str]
    seconds: float
    agent_dir: Path | None = None
    deadline: float = math.inf  # On the monotonic clock. A probe that is awaited then has hung.

    @contextmanager
    def with_agent(self, policy: str = "adaptive") -> Iterator["Rig"]:
        with tempfile.TemporaryDirectory(prefix="gpuslice-selftest-") as directory:
            command = [*_GPUSLICE, "agent", "--standalone", "--state-dir", directory, "--policy", policy]
            with Child("the agent", command, self.environment) as agent:
                while not _answers(Path(directory)):
                    if agent.process.poll() is not None:
                        raise GpusliceError(f"at its start, {agent.exit_error()}")
                    time.sleep(0.05)
                try:
                    yield replace(self, agent_dir=Path(directory))
                except ProbeFailed as error:
                    error.add_note(agent.log())
                    raise

    def run(self, *jobs: Job) -> list[Result]:
        """Runs the jobs together. To each result it adds `held`, if NVML shows the process's memory."""
        with started(*((self, job) for job in jobs)) as children:
            for child in children:
                child.go()
            results = [child.expect("result", PATIENCE + self.seconds) for child in children]
            held = process_memory(self.gpu.uuid)
            return [
                result | ({"held": held[child.process.pid]} if child.process.pid in held else {})
                for result, child in zip(results, children, strict=True)
            ]

    def start(self, job: Job) -> Child:
        module = job.module if "." in job.module else f"gpuslice.commands.selftest.{job.module}"
        command = [sys.executable, "-m", module, *job.arguments]
        if self.agent_dir:
            memory = job.memory or self.gpu.memory // 2 // MIB * MIB
            share = ["--gpu", self.gpu.uuid, "--memory", memory, "--compute", job.compute]
            limit = ["--limit", job.limit] if job.limit else []
            idle = ["--suspend-after", job.suspend_after] if job.suspend_after else []
            command = [
                *_GPUSLICE,
                "run",
                "--state-dir",
                self.agent_dir,
                *share,
                *limit,
                *idle,
                "--",
                *command,
            ]
        name = f"the probe {job.arguments[0]!r}, {'in its slice' if self.agent_dir else 'without gpuslice'},"
        environment = {**self.environment, **job.environment, "CUDA_VISIBLE_DEVICES": self.gpu.uuid}
        return Child(name, command, environment, self.deadline)


@contextmanager
def driver(mock_spec: str | None, advice: str) -> Iterator[dict[str, str]]:
    """Holds NVML open, the mock's if there is a spec, and gives the environment in which probes find it."""
    with ExitStack() as stack:
        environment = dict(os.environ)
        if mock_spec is not None:
            state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-selftest-")))
            mock.create(state, mock_spec)
            mock.activate(state)
            environment = mock.environment(state)
        try:
            stack.enter_context(nvml.opened())
        except nvml.NvmlError as error:
            raise GpusliceError(f"{error}. Without a GPU, {advice}") from None
        yield environment


@contextmanager
def started(*jobs: tuple[Rig, Job]) -> Iterator[list[Child]]:
    """Starts each job on its rig, all side by side, and yields the processes once they are ready."""
    with ExitStack() as stack:
        children = [stack.enter_context(rig.start(job)) for rig, job in jobs]
        for child in children:
            child.expect("ready")
        yield children


def _answers(agent_dir: Path) -> bool:
    try:
        asyncio.run(control.status(agent_dir))
    except control.AgentUnavailable:
        return False
    return True
