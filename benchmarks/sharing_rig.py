"""Runs tenants on mock GPUs under several systems at once, so that all of them see the same machine noise.

Each system has its own GPUs and its own agent, started as a user would, and each tenant is a real process.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuslice.gpu import mock, mock_record

ROOT = Path(__file__).parent.parent
GPUSLICE = (sys.executable, "-m", "gpuslice")
_LEAD = 0.2  # seconds from giving orders to their start


@dataclass(frozen=True)
class System:
    """`flags` are the agent's; None runs no agent and no shim."""

    name: str
    flags: tuple[str, ...] | None


OURS = System("gpuslice", ())
KUBESHARE = System("KubeShare", ("--policy", "kubeshare"))
UNGATED = System("no gating", None)
SYSTEMS = (OURS, KUBESHARE, UNGATED)


@dataclass(frozen=True)
class Tenant:
    """One process in a slice of its own. Tenants with the same `job` are its ranks, and meet each other."""

    name: str
    compute: int
    limit: int | None = None
    gpu: int = 0
    job: str | None = None
    collective: str = "meet"  # The shim knows "ncclMeet" for a collective by its name.
    blocking: bool = False  # CUDA_LAUNCH_BLOCKING=1.


@dataclass(frozen=True)
class Steps:
    """Steps of `work` ms in kernels of `kernel` ms, each waited for and followed by `gap` ms of rest.

    They begin `at` seconds into the run and go on `until` then, or to its end. There is always one at least.
    """

    kernel: float
    work: float = 100
    gap: float = 0
    meet: float = 0
    pace: float = 0  # The least ms from one launch to the next, which the program spends on the CPU.
    at: float = 0
    until: float | None = None
    log_launches: bool = False

    def order(self, start: float, end: float) -> str:
        stop = end if self.until is None else start + self.until
        kernels = max(1, round(self.work / self.kernel))
        fields = (
            (start + self.at) * 1e9,
            stop * 1e9,
            self.kernel * 1e6,
            kernels,
            self.gap * 1e6,
            self.meet * 1e6,
            self.pace * 1e6,
        )
        return " ".join(str(round(field)) for field in (*fields, self.log_launches)) + "\n"


Plan = Mapping[str, Steps | Sequence[Steps]]


class Rig:
    """One system's GPUs, agent and tenants."""

    def __init__(self, stack: ExitStack, system: System, gpus: int) -> None:
        self.system = system
        self._stack = stack
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-sharing-")))
        self._state = self._directory / "mock"
        self.tenants: dict[str, subprocess.Popen[str]] = {}
        if system.flags is None:
            mock.create(self._state, f"{gpus}xA100")
        else:
            flags = "--state-dir", self._directory, "--mock", f"{gpus}xA100", "--mock-state", self._state
            log = stack.enter_context((self._directory / "agent.log").open("w"))
            self.agent = self._start(*GPUSLICE, "agent", "--standalone", *flags, *system.flags, stderr=log)

    def _start(self, *command: object, **options) -> subprocess.Popen[str]:
        process = self._stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
        self._stack.callback(process.kill)
        return process

    def in_slice(self, tenant: Tenant, *command: object) -> subprocess.Popen[str]:
        environment = os.environ | {mock.TAG_VARIABLE: tenant.name}
        if tenant.blocking:
            environment["CUDA_LAUNCH_BLOCKING"] = "1"
        if self.system.flags is None:
            environment = mock.environment(self._state, environment) | {
                "CUDA_VISIBLE_DEVICES": str(tenant.gpu)
            }
        else:
            share = "--memory", "2Gi", "--compute", tenant.compute, "--gpu", tenant.gpu
            limit = ("--limit", tenant.limit) if tenant.limit else ()
            command = *GPUSLICE, "run", "--state-dir", self._directory, *share, *limit, "--", *command
        return self._start(*command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def add(self, tenant: Tenant, ranks: int) -> None:
        peers = (self._directory / f"{tenant.job}.counter", ranks, tenant.collective) if tenant.job else ()
        self.tenants[tenant.name] = self.in_slice(tenant, _program(), self._log(tenant.name), *peers)

    def await_ready(self, name: str) -> None:
        if self.tenants[name].stdout.readline() != "ready\n":
            log = self._directory / "agent.log"
            raise RuntimeError(
                f"{name} did not start under {self.system.name}\n{log.exists() and log.read_text()}"
            )

    def record(self, gpu: int) -> mock_record.Record:
        return mock_record.read(self._state, gpu)

    def log(self, name: str) -> np.ndarray:
        """Rows of (begin, end) in seconds."""
        entries = np.fromfile(self._log(name), np.uint64).reshape(-1, 2)
        return entries[entries[:, 1] > 0] / 1e9

    def _log(self, name: str) -> Path:
        return self._directory / f"{name}.log"


@dataclass(frozen=True)
class Outcome:
    """What one system did from `start` to `end`. Ask before its rig is taken down."""

    rig: Rig
    start: float
    end: float

    def shares(self, gpu: int = 0, since: float = 0, until: float | None = None) -> dict[str, float]:
        """Each tenant's percent of wall-clock time, by the mock's record. Context switches are nobody's."""
        end = self.end if until is None else self.start + until
        return self.rig.record(gpu).shares(self.start + since, end)

    def steps(self, name: str) -> np.ndarray:
        """The (begin, end) of the steps that a tenant finished."""
        log = self.rig.log(name)
        return log[(log[:, 0] >= self.start) & (log[:, 1] <= self.end)]

    def ends(self, name: str, count: int) -> np.ndarray:
        """When each of a tenant's `count` steps ended. One that never did counts as ending with the run."""
        ends = self.steps(name)[:, 1]
        return np.pad(ends, (0, count - len(ends)), constant_values=self.end)

    def launches(self, name: str) -> np.ndarray:
        log = self.rig.log(name)
        return log[log[:, 0] == 0, 1]


@contextmanager
def rigs(systems: Sequence[System], tenants: Sequence[Tenant]) -> Iterator[list[Rig]]:
    """A rig for each system, with every tenant holding a context and waiting for orders."""
    with ExitStack() as stack:
        built = [Rig(stack, system, 1 + max((t.gpu for t in tenants), default=0)) for system in systems]
        batch = (
            os.cpu_count() or 1
        )  # a crowd of starting interpreters could outlast `run`'s wait for the agent
        for rig in built:
            for first in range(0, len(tenants), batch):
                for tenant in tenants[first : first + batch]:
                    rig.add(tenant, ranks=sum(other.job == tenant.job for other in tenants))
                for tenant in tenants[first : first + batch]:
                    rig.await_ready(tenant.name)
        yield built


def run(built: Sequence[Rig], plan: Plan, seconds: float) -> dict[System, Outcome]:
    start = time.monotonic() + _LEAD
    end = start + seconds
    for rig in built:
        for name, steps in plan.items():
            orders = [steps] if isinstance(steps, Steps) else steps
            rig.tenants[name].stdin.write("".join(one.order(start, end) for one in orders))
            rig.tenants[name].stdin.flush()
    time.sleep(end - time.monotonic())
    for rig in built:
        if dead := [name for name, process in rig.tenants.items() if process.poll() is not None]:
            raise RuntimeError(f"{', '.join(dead)} died under {rig.system.name}")
    return {rig.system: Outcome(rig, start, end) for rig in built}


@functools.cache
def _program() -> Path:
    source = Path(__file__).with_name("sharing_tenant.c")
    program = ROOT / "build" / source.stem
    program.parent.mkdir(exist_ok=True)
    draft = program.with_suffix(f".{os.getpid()}")
    subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", draft, "-ldl"], check=True)
    return draft.replace(program)
