"""Takes processes from one of the driver's checkpoint states to the next, through a helper process.

The driver may carry a call through although its caller was killed. So nothing is assumed of a call that did
not answer: the process's state is read again.
"""

import asyncio
import enum
import itertools
import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuslice.agent import nvml_pause
from gpuslice.agent.processes import Process
from gpuslice.gpu import nvml

log = logging.getLogger(__name__)

NO_ANSWER = -1  # As a call's code: the helper hung, died or did not start.
NOT_SUPPORTED = 801

_NOT_INITIALIZED = 3
# A restore that runs out of memory gives the first, and every later one the second.
_NO_SECOND_TRY = (2, 304)
_START_SECONDS = 60.0
_LAST_CALLS_SECONDS = 20.0  # When the agent stops, so that a copy is not cut short.
_SLOWEST_COPY = 200e6  # Bytes a second, which is a tenth of what drivers are known to do.
_PAUSE_SECONDS = 0.02


class State(enum.IntEnum):
    NO_CUDA = -3  # It has not called cuInit, or not since it last called exec.
    GONE = -2
    UNKNOWN = -1
    # The driver's own numbers.
    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3
    CHECKPOINTING = 4
    RESTORING = 5


class Step(enum.Enum):
    LOCK = "Lock", State.RUNNING, State.LOCKED
    CHECKPOINT = "Checkpoint", State.LOCKED, State.CHECKPOINTED
    RESTORE = "Restore", State.CHECKPOINTED, State.LOCKED
    UNLOCK = "Unlock", State.LOCKED, State.RUNNING


class Outcome(NamedTuple):
    state: State
    code: int = 0  # Of the last call that failed.

    @property
    def is_lost(self) -> bool:
        """Says, after a restore, whether the process can never use the GPU again."""
        return self.state is State.FAILED or (
            self.state is State.CHECKPOINTED and self.code in _NO_SECOND_TRY
        )

    def __str__(self) -> str:
        return "it did not answer in time" if self.code in (0, NO_ANSWER) else f"CUDA error {self.code}"


@dataclass(frozen=True)
class Cuda:
    """Says how a child of the agent finds the driver's libcuda."""

    root: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    async def start(self, program: str, **more: str) -> asyncio.subprocess.Process:
        """Starts a module of this package, or raises `OSError` or `nvml.NvmlError`."""
        library = nvml.find(self.root, "libcuda.so.1") if self.root else "libcuda.so.1"
        ours = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-IS", Path(__file__).with_name(program), library),
            env={**ours, **self.variables, **more},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the agent, which may then still need it.
        )


async def end(child: asyncio.subprocess.Process | None, seconds: float = 0) -> None:
    """Gives a child so long to end, kills it, and does not wait long if it is stuck in the driver."""
    if child and child.stdin:
        child.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), seconds)
        with suppress(ProcessLookupError):
            child.kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), 1)


class _Helper:
    def __init__(self) -> None:
        self.process: asyncio.subprocess.Process | None = None
        self.started = asyncio.Event()
        self.ready = False
        self.answers: dict[int, asyncio.Future[tuple[int, int]]] = {}

    def kill(self) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                self.process.kill()


class Checkpointer:
    """Keeps one helper, since cuInit takes seconds. Calls run side by side, so none waits for another."""

    def __init__(self, cuda: Cuda, state_dir: Path, tasks: asyncio.TaskGroup, patience: float) -> None:
        self.patience = patience  # The seconds that a call may take, besides its copy.
        self._cuda = cuda
        self._state_dir = state_dir
        self._tasks = tasks
        self._helper: _Helper | None = None
        self._numbers = itertools.count(1)
        self._used_at = 0.0

    async def state(self, process: Process) -> Outcome:
        code, state = await self._call("GetState", process, self.patience)
        if not process.alive:
            return Outcome(State.GONE)
        if code == _NOT_INITIALIZED:
            return Outcome(State.NO_CUDA, code)
        return Outcome(State.UNKNOWN, code) if code or state > max(State) else Outcome(State(state))

    async def take(self, step: Step, process: Process, size: int = 0) -> Outcome:
        """Makes the call if the process is in the state before it, and returns the state that it ends in."""
        name, before, after = step.value
        seconds = self.patience * (1 if step is Step.UNLOCK else 2) + size / _SLOWEST_COPY
        await self._ready()
        give_up, code = time.monotonic() + seconds, NO_ANSWER
        while True:
            found = await self.state(process)
            if found.state is before and code == NO_ANSWER:
                timeout = round(self.patience * 1000) if step is Step.LOCK else 0
                code, _ = await self._call(name, process, seconds, timeout)
                if not code:
                    return Outcome(after)
                if code != NO_ANSWER:
                    continue
            elif found.state not in (State.CHECKPOINTING, State.RESTORING) and found.code != NO_ANSWER:
                return Outcome(found.state, found.code or code)
            if time.monotonic() > give_up:
                return Outcome(State.UNKNOWN, NO_ANSWER)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def unlock(self, process: Process) -> bool:
        """Returns whether the process is sure not to be left locked.

        Unlock is called whatever the state, since it goes behind any Lock that has yet to take effect.
        """
        code, _ = await self._call("Unlock", process, self.patience)
        if code in (0, NO_ANSWER):
            return not code or not process.alive
        found = await self.state(process)
        return found.state is not State.LOCKED and found.code != NO_ANSWER

    def stop_if_unused_for(self, seconds: float) -> None:
        if self._helper and not self._helper.answers and time.monotonic() - self._used_at > seconds:
            self._helper.kill()
            self._helper = None

    def start(self) -> _Helper:
        self._used_at = time.monotonic()
        if self._helper is None:
            self._helper = _Helper()
            self._tasks.create_task(self._run(self._helper))
        return self._helper

    async def _ready(self) -> _Helper:
        helper = self.start()
        await helper.started.wait()
        return helper

    async def _call(self, name: str, process: Process, seconds: float, timeout: int = 0) -> tuple[int, int]:
        helper = await self._ready()
        if not (helper.ready and helper.process and helper.process.stdin and process.alive):
            return NO_ANSWER, 0
        number = next(self._numbers)
        answer = helper.answers[number] = asyncio.get_running_loop().create_future()
        helper.process.stdin.write(f"{number} {name} {process.pid} {timeout}\n".encode())
        await asyncio.wait([answer], timeout=seconds)
        del helper.answers[number]
        if not answer.done():
            log.warning("the driver's %s of process %d has not returned in %d s", name, process.pid, seconds)
            if self._helper is helper:
                self._helper = None
        # New calls go to a new helper, and the others that this one has are left to end.
        if self._helper is not helper and not helper.answers:
            helper.kill()
        return answer.result() if answer.done() else (NO_ANSWER, 0)

    async def _run(self, helper: _Helper) -> None:
        try:
            if nvml_pause.is_requested(self._state_dir):
                raise nvml.NvmlError("NVIDIA's driver is being replaced")
            helper.process = process = await self._cuda.start("helper.py")
            assert process.stdout
            greeting = await asyncio.wait_for(process.stdout.readline(), _START_SECONDS)
            if greeting != b"0 0 0\n":
                raise nvml.NvmlError(f"cuInit gave {greeting.split()[1].decode() if greeting else 'nothing'}")
            helper.ready = True
            helper.started.set()
            async for line in process.stdout:
                with suppress(ValueError, KeyError):  # The driver may print, too.
                    number, code, state = map(int, line.split())
                    helper.answers[number].set_result((code, state))
        except (OSError, nvml.NvmlError) as error:
            log.warning("cannot start the helper that makes checkpoint calls: %s", str(error) or "it hangs")
            await asyncio.sleep(1)
        finally:
            if self._helper is helper:
                self._helper = None
            helper.ready = False
            helper.started.set()
            for answer in helper.answers.values():
                if not answer.done():
                    answer.set_result((NO_ANSWER, 0))
            await end(helper.process, _LAST_CALLS_SECONDS if helper.answers else 0)
