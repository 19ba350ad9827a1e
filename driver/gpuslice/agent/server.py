"""Runs the agent, which picks up its slices from its directory, serves them, and answers control calls."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from gpuslice.agent import control, handover, processes, standalone, store
from gpuslice.agent.control import Add, Admit, AgentRefused, Remove, Reply, Report, SliceUse, Status
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.processes import Process
from gpuslice.agent.tenant import Tenant
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.sharing.policy import Policy

log = logging.getLogger(__name__)

_CALLS = msgspec.json.Decoder(Add | Remove | Report | Admit)


async def serve(
    state_dir: Path,
    make_policy: Callable[[int], Policy],
    *,
    driver_root: Path | None = None,
    admits: Mapping[str, str] | None = None,
    take_over: bool = False,
) -> None:
    """Runs until cancelled, and then leaves every slice as it is, for the next agent.

    With `admits`, it also gives slices to `gpuslice run`, whose commands get those variables.
    With `take_over`, it takes the place of an agent that is there, and gives its own up to a later one.
    """
    if admits is not None and any(mark.isspace() or mark == ":" for mark in str(state_dir)):
        raise BadInput(f"LD_PRELOAD cannot name a file in {state_dir}: choose a path with no space or colon")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    work = partial(_work, state_dir, make_policy, driver_root, admits)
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
    admits: Mapping[str, str] | None,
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
        if admits is not None:
            await driver.open()
            if not driver.gpus:
                raise GpusliceError(
                    "NVML shows no GPU that can be sliced: check with nvidia-smi, or try --mock"
                )
        with (
            closing(_ControlServer(node, driver, admits)) as server,
            closing(await asyncio.start_unix_server(server.handle, sock=_listen(state_dir))),
        ):
            log.info("serving %d slices from %s", len(node.tenants), state_dir)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(driver.keep_looking())
                tasks.create_task(driver.keep_auditing())
                tasks.create_task(driver.keep_answering())
                if admits is None:
                    tasks.create_task(driver.pause_nvml_when_requested())


def _listen(state_dir: Path) -> socket.socket:
    path = state_dir / control.SOCKET
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with control.socket_address(state_dir, control.SOCKET) as address:
        listener.bind(address)
    path.chmod(0o600)  # Before it listens.
    return listener


class _ControlServer:
    def __init__(self, node: Node, driver: Driver, admits: Mapping[str, str] | None) -> None:
        self._node = node
        self._driver = driver
        self._admits = admits
        self._closed = False
        self._started = time.monotonic()

    def close(self) -> None:
        """Stops answering, so that a call that is still on its way is made again to the next agent."""
        self._closed = True

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            line = await reader.readuntil()
            if self._closed:
                return
            try:
                reply = self._answer(_CALLS.decode(line), processes.peer(writer.get_extra_info("socket")))
            except (msgspec.DecodeError, UnicodeError) as error:
                reply = Reply(error=f"the agent cannot read this call: {error}")
            except GpusliceError as error:
                reply = Reply(error=str(error))
            except OSError as error:
                reply = Reply(error=f"the agent cannot write in {self._node.store.root}: {error}")
            writer.write(msgspec.json.encode(reply) + b"\n")
            await writer.drain()

    def _answer(self, call: Add | Remove | Report | Admit, caller: Process | None) -> Reply:
        if call.version > control.VERSION:
            raise AgentRefused(f"the call is of version {call.version}, and this agent is older: upgrade it")
        node = self._node
        match call:
            case Add(slice=wanted):
                node.add(store.Record(slice=wanted))
                return Reply(mounts=node.store.mounts(wanted.id) if wanted.shim else ())
            case Remove(id=slice_id):
                node.remove(slice_id)
                return Reply()
            case Report():
                node.sweep()
                findings = (finding for audit in self._driver.audits.values() for finding in audit.findings)
                slices, uptime = (
                    tuple(map(self._use, node.tenants.values())),
                    time.monotonic() - self._started,
                )
                return Reply(status=Status(slices=slices, findings=tuple(findings), uptime=uptime))
            case Admit():
                if self._admits is None:
                    raise AgentRefused(
                        "this agent's GPUs are Kubernetes' to give: start one with --standalone"
                    )
                if caller is None:
                    raise AgentRefused("the agent cannot see this process: run both in one pid namespace")
                return Reply(lease=standalone.admit(node, self._driver.gpus, call, caller, self._admits))

    def _use(self, tenant: Tenant) -> SliceUse:
        audit = self._driver.audits.get(tenant.slice.gpu)
        strays = audit.strays.get(tenant.slice.id, {}) if audit else {}
        pids = {client.process.pid for client in tenant.clients if client.process}
        tenant.demand.settle(now := time.monotonic())
        return SliceUse(
            slice=tenant.slice,
            memory=tenant.ledger.used,
            peak_memory=tenant.demand.peak(now, tenant.ledger.used),
            refusals=tenant.demand.refusals,
            wanted_memory=tenant.demand.wanted,
            busy_ns=tenant.scheduler.loads[tenant.slice.id].total,
            charged_ns=tenant.scheduler.loads[tenant.slice.id].charged,
            ungated=audit.time.ungated.get(tenant.slice.id, 0) if audit else 0,
            video=audit.time.video.get(tenant.slice.id, 0) if audit else 0,
            pids=tuple(sorted(pids.union(filter(processes.identify, strays)))),
        )
