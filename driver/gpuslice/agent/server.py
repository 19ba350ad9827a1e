"""Runs the agent, which picks up its slices from its directory, serves them, and answers control calls."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from gpuslice.agent import control, handover, processes, standalone, store
from gpuslice.agent.control import (
    Add,
    Admit,
    AgentRefused,
    Find,
    Phase,
    Remove,
    Reply,
    Report,
    Resume,
    SliceUse,
    Status,
    Suspend,
)
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.processes import Process
from gpuslice.agent.suspension import suspender
from gpuslice.agent.suspension.suspender import Suspender
from gpuslice.agent.tenant import Tenant
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.sharing.policy import Policy

log = logging.getLogger(__name__)

_Call = Add | Remove | Report | Suspend | Resume | Find | Admit
_CALLS = msgspec.json.Decoder(_Call)
_LONGEST_REPORT_SECONDS = 3.0


async def serve(
    state_dir: Path,
    make_policy: Callable[[int], Policy],
    *,
    driver_root: Path | None = None,
    admits: standalone.Settings | None = None,
    suspension: suspender.Settings | None = None,
    take_over: bool = False,
) -> None:
    """Runs until cancelled, and then leaves every slice as it is, for the next agent.

    With `admits`, it also gives slices to `gpuslice run`, and resumes those that fit before it stops.
    With `take_over`, it takes the place of an agent that is there, and gives its own up to a later one.
    """
    if admits is not None and any(mark.isspace() or mark == ":" for mark in str(state_dir)):
        raise BadInput(f"LD_PRELOAD cannot name a file in {state_dir}: choose a path with no space or colon")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    work = partial(_work, state_dir, make_policy, driver_root, admits, suspension or suspender.Settings())
    with store.open_lock(state_dir) as lock:
        if take_over:
            await handover.run_with_handover(lock, work)
        elif handover.try_lock(lock):
            await work()
        else:
            raise GpusliceError(f"another agent is using {state_dir}: stop it, or choose another --state-dir")


async def _work(
    state_dir: Path,
    make_policy: Callable[[int], Policy],
    driver_root: Path | None,
    admits: standalone.Settings | None,
    suspension: suspender.Settings,
) -> None:
    files = store.Store(state_dir)
    with closing(Node(files, make_policy)) as node, closing(Driver(node, driver_root)) as driver:
        try:
            files.install("libgpuslice")
        except OSError as error:  # Running containers have their shim, and must not lose their agent.
            log.error("cannot install the shim in %s yet: %s", state_dir, error)
        for record in files.records():
            try:
                node.add(record)
            except (AgentRefused, OSError) as error:
                log.error("slice %s cannot be served until it is added again: %s", record.slice.id, error)
        async with asyncio.TaskGroup() as tasks:
            suspending = Suspender(node, driver, suspension, tasks)
            alone = None
            if admits is not None:
                await driver.open()
                if not driver.gpus:
                    raise GpusliceError(
                        "NVML shows no GPU that can be sliced: check with nvidia-smi, or try --mock"
                    )
                alone = standalone.Standalone(node, driver, suspending, admits)
            tasks.create_task(driver.keep_looking())
            tasks.create_task(driver.keep_auditing())
            tasks.create_task(driver.keep_answering())
            tasks.create_task(suspending.keep_tidy())
            tasks.create_task(alone.turn_taking.run() if alone else driver.pause_nvml_when_requested())
            try:
                with (
                    closing(_ControlServer(node, driver, suspending, alone)) as server,
                    closing(await asyncio.start_unix_server(server.handle, sock=_listen(state_dir))),
                ):
                    log.info("serving %d slices from %s", len(node.tenants), state_dir)
                    await asyncio.Future()
            except asyncio.CancelledError:
                if alone:
                    await alone.turn_taking.wake_what_fits()
                raise


def _listen(state_dir: Path) -> socket.socket:
    path = state_dir / control.SOCKET
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with control.socket_address(state_dir, control.SOCKET) as address:
        listener.bind(address)
    path.chmod(0o600)  # Before it listens.
    return listener


class _ControlServer:
    def __init__(
        self, node: Node, driver: Driver, suspending: Suspender, alone: standalone.Standalone | None
    ) -> None:
        self._node = node
        self._driver = driver
        self._suspender = suspending
        self._standalone = alone
        self._substance: object = None
        self._changes = time.monotonic_ns()  # Unlike any number that an earlier agent gave.
        self._closed = False
        self._started = time.monotonic()

    def close(self) -> None:
        """Stops answering, so that a call that is still on its way is made again to the next agent."""
        self._closed = True
        self._node.notify()

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            line = await reader.readuntil()
            if self._closed:
                return
            try:
                reply = await self._answer(
                    _CALLS.decode(line), processes.peer(writer.get_extra_info("socket"))
                )
            except (msgspec.DecodeError, UnicodeError) as error:
                reply = Reply(error=f"the agent cannot read this call: {error}")
            except GpusliceError as error:
                reply = Reply(error=str(error))
            except OSError as error:
                reply = Reply(error=f"the agent cannot write in {self._node.store.root}: {error}")
            writer.write(msgspec.json.encode(reply) + b"\n")
            await writer.drain()

    async def _answer(self, call: _Call, caller: Process | None) -> Reply:
        if call.version > control.VERSION:
            raise AgentRefused(f"the call is of version {call.version}, and this agent is older: upgrade it")
        node = self._node
        match call:
            case Add(slice=wanted):
                known = node.tenants.get(wanted.id)
                if not known or known.slice.memory < wanted.memory:
                    await self._suspender.round_trip.make_way([wanted.gpu])
                    self._require_open()
                self._suspender.add(store.Record(slice=wanted), call.suspended)
                return Reply(mounts=node.store.mounts(wanted.id) if wanted.shim else ())
            case Remove(id=slice_id):
                node.remove(slice_id)
            case Report():
                return Reply(status=await self._next_status(call))
            case Suspend():
                self._suspender.suspend(call.ids, call.if_idle_for, call.hold)
            case Resume() if self._standalone:
                self._standalone.turn_taking.ask_to_resume(call.ids)
            case Resume():
                self._suspender.resume(call.ids)
            case Find() | Admit() if self._standalone is None:
                raise AgentRefused("this agent's GPUs are Kubernetes' to give: start one with --standalone")
            case Find() if self._standalone:
                return Reply(ids=self._standalone.slices_of(call.pid))
            case Admit() if self._standalone:
                if caller is None:
                    raise AgentRefused("the agent cannot see this process: run both in one pid namespace")
                await self._standalone.get_ready_for(call)
                self._require_open()
                return Reply(lease=self._standalone.admit(call, caller))
        return Reply()

    def _require_open(self) -> None:
        """Drops a call that has waited while this agent stopped, so that it is made again to the next."""
        if self._closed:
            raise asyncio.CancelledError

    async def _next_status(self, call: Report) -> Status:
        if call.watched is not None and not self._standalone:
            self._suspender.watch(call.watched)
        give_up = time.monotonic() + _LONGEST_REPORT_SECONDS
        while True:
            changed = self._node.changed
            await self._suspender.examine()
            self._require_open()
            status = self._status()
            if status.changes != call.unless_changes or time.monotonic() >= give_up:
                return status
            with suppress(TimeoutError):
                async with asyncio.timeout_at(give_up):
                    await changed.wait()
            self._require_open()

    def _status(self) -> Status:
        self._node.sweep()
        slices = tuple(map(self._use, self._node.tenants.values()))
        substance = [
            (use.slice.id, activity.phase, activity.obstacle, activity.pending, activity.waiting_for is None)
            for use in slices
            for activity in [use.activity]
        ]
        if substance != self._substance:
            self._substance, self._changes = substance, self._changes + 1
        return Status(
            slices=slices,
            findings=tuple(finding for audit in self._driver.audits.values() for finding in audit.findings),
            uptime=time.monotonic() - self._started,
            changes=self._changes,
        )

    def _use(self, tenant: Tenant) -> SliceUse:
        audit = self._driver.audits.get(tenant.slice.gpu)
        strays = audit.strays.get(tenant.slice.id, {}) if audit else {}
        pids = {client.process.pid for client in tenant.clients if client.process}
        tenant.demand.settle(now := time.monotonic())
        activity = self._suspender.activity(tenant)
        return SliceUse(
            slice=tenant.slice,
            memory=0 if activity.phase is Phase.SUSPENDED else tenant.ledger.used,
            peak_memory=tenant.demand.peak(now, tenant.ledger.used),
            refusals=tenant.demand.refusals,
            wanted_memory=tenant.demand.wanted,
            busy_ns=tenant.scheduler.loads[tenant.slice.id].total,
            charged_ns=tenant.scheduler.loads[tenant.slice.id].charged,
            ungated=audit.time.ungated.get(tenant.slice.id, 0) if audit else 0,
            video=audit.time.video.get(tenant.slice.id, 0) if audit else 0,
            pids=tuple(sorted(pids.union(filter(processes.identify, strays)))),
            activity=activity,
        )
