"""Makes the agent's NVML calls, in threads: one may take seconds or for ever, and launches cannot wait."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gpuslice.agent import nvml_pause
from gpuslice.agent.audit import Audit
from gpuslice.agent.node import Node
from gpuslice.gpu import nvml
from gpuslice.gpu.discovery import Gpu, discover
from gpuslice.gpu.usage import Utilisation, UtilisationReader, process_memory

T = TypeVar("T")

log = logging.getLogger(__name__)

_AUDIT_SECONDS = 1.0
_RETRY_SECONDS = 5.0
# A GPU that takes longer is passed over until it has answered. A shim waits 5 s for its answer.
_READING_SECONDS = 3.0
# Between rounds of answers, so that a slice that asks without end costs little.
_BREATHER_SECONDS = 0.01


class Driver:
    def __init__(self, node: Node, root: Path | None) -> None:
        self.gpus: tuple[Gpu, ...] = ()  # Those that can be sliced.
        self.audits: dict[str, Audit] = {}
        self.own_pid: int | None = None  # The agent's own process on a GPU, which audits leave out.
        self._node = node
        self._root = root
        self._session = ExitStack()
        self._failures: dict[str, str] = {}
        self._touched = self._found_any = False
        self._overdue: dict[str, asyncio.Future[Any]] = {}
        self._readers: dict[str, UtilisationReader] = {}

    def close(self) -> None:
        """Closes NVML without waiting, so that a driver that hangs cannot hold up the next agent."""
        _in_thread(self._session.close)

    async def open(self) -> None:
        """Opens NVML and finds the GPUs, or raises `nvml.NvmlError` if there is no driver yet."""
        self._touched = True
        found = await _in_thread(self._discover)
        if isinstance(found, nvml.NvmlError):
            raise found
        self._found_any = bool(found)  # If only cards in MIG mode, which are not to be looked at for ever.
        self.gpus = tuple(gpu for gpu in found if gpu.mig_instances is None)
        self.audits = {gpu.uuid: self.audits.get(gpu.uuid) or Audit(gpu.uuid) for gpu in self.gpus}

    async def keep_looking(self) -> None:
        """Keeps looking for a driver or a GPU that is not there yet. Slices are enforced meanwhile."""
        while True:
            sliced = {tenant.slice.gpu for tenant in self._node.tenants.values()}
            pause = _AUDIT_SECONDS
            lacking = not self._found_any or sliced - self.audits.keys()
            if lacking and not nvml_pause.is_requested(self._node.store.root):
                try:
                    await self.open()
                except nvml.NvmlError as error:
                    self._complain("the driver", error)
                pause = _RETRY_SECONDS
            await asyncio.sleep(pause)

    async def keep_auditing(self) -> None:
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            # What is freed while NVML is being read may still be in its figure.
            for tenant in self._node.tenants.values():
                tenant.ledger.reset_peaks()
            own_pid = self.own_pid
            readings = await self.read(self.audits, self._memory_and_time)
            self._node.sweep()
            for gpu, (memory, seen) in readings.items():
                others = {pid: held for pid, held in memory.items() if pid not in (own_pid, self.own_pid)}
                self.audits[gpu].compare(self._node.on(gpu), others, seen)

    async def pause_nvml_when_requested(self) -> None:
        """Restarts the agent without NVML when the plugin asks.

        It is a task of its own, since the others may be stuck in the very driver that is to be replaced.
        """
        while not (self._touched and nvml_pause.is_requested(self._node.store.root)):
            await asyncio.sleep(_AUDIT_SECONDS)
        nvml_pause.restart_process()

    async def keep_answering(self) -> None:
        """Tells processes that have made a context, or loaded something, what they now hold."""
        while True:
            await self._node.asked.wait()
            self._node.asked.clear()
            questions, self._node.questions = self._node.questions, {}
            gpus = {tenant.slice.gpu for tenant, _ in questions.values()}
            readings = await self.read(gpus & self.audits.keys(), process_memory)
            for client, (tenant, question) in questions.items():
                memory = 0
                if client.process and tenant.slice.gpu in readings:
                    memory = readings[tenant.slice.gpu].get(client.process.pid, 0)
                    self.audits[tenant.slice.gpu].forget(client.process.pid)
                tenant.measured(client, question, memory)
            await asyncio.sleep(_BREATHER_SECONDS)

    async def until_freed(self, gpus: Collection[str], pids: Collection[int], seconds: float) -> None:
        """Waits, for so long at most, until NVML counts no memory of these processes."""
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            readings = await self.read(gpus, process_memory)
            if not any(memory.get(pid) for memory in readings.values() for pid in pids):
                return
            await asyncio.sleep(_BREATHER_SECONDS)

    def _discover(self) -> tuple[Gpu, ...]:
        self._session.close()
        if self._root:
            nvml.load(self._root)
        self._session.enter_context(nvml.opened())
        return discover()

    def _memory_and_time(self, gpu: str) -> tuple[dict[int, int], Utilisation]:
        return process_memory(gpu), self._readers.setdefault(gpu, UtilisationReader(gpu)).read()

    async def read(self, gpus: Iterable[str], query: Callable[[str], T]) -> dict[str, T]:
        """Returns the readings of the GPUs that answer.

        Each has a thread of its own, and one that hangs is given no more.
        """
        self._overdue = {gpu: call for gpu, call in self._overdue.items() if not call.done()}
        calls = {gpu: _in_thread(partial(query, gpu)) for gpu in gpus if gpu not in self._overdue}
        if calls:
            await asyncio.wait(calls.values(), timeout=_READING_SECONDS)
        readings = {}
        for gpu, call in calls.items():
            if not call.done():
                self._overdue[gpu] = call
                self._complain(gpu, nvml.NvmlError(f"NVML has not answered in {_READING_SECONDS:g} s"))
            elif isinstance(reading := call.result(), nvml.NvmlError):
                self._complain(gpu, reading)
            elif gpu in self.audits:
                readings[gpu] = reading
        return readings

    def _complain(self, subject: str, error: Exception) -> None:
        if self._failures.get(subject) != str(error):
            log.warning("cannot audit %s: %s", subject, error)
        self._failures[subject] = str(error)


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T | nvml.NvmlError]:
    """Runs a call in a daemon thread of its own.

    A hung GPU would use up the few threads of `asyncio.to_thread`, and exit would wait for them.
    """
    outcome: Future[T | nvml.NvmlError] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except nvml.NvmlError as error:
            outcome.set_result(error)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
