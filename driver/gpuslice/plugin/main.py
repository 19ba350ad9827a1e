"""Runs the plugin, which offers a node's GPUs to Kubernetes and prepares claims for kubelet.

During an upgrade a node has two plugins. Both answer kubelet, and pass its calls on to the active plugin,
which is the one that holds the lock. `_run_active` shows all that the active plugin does.
"""

import asyncio
import logging
from asyncio import sslproto
from contextlib import AsyncExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from gpuslice.agent import handover
from gpuslice.api import interning
from gpuslice.api.errors import GpusliceError
from gpuslice.api.names import DRIVER
from gpuslice.kube.client import Client, connect
from gpuslice.kube.events import Recorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import PODS
from gpuslice.plugin.claims.reconcile import Reconciler
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.claims.store import Store
from gpuslice.plugin.devices.mock import MockDriver
from gpuslice.plugin.devices.node import Driver, ThisNode
from gpuslice.plugin.devices.nvidia import NvidiaDriver
from gpuslice.plugin.devices.publisher import Publisher
from gpuslice.plugin.devices.unpublish import is_removed, unpublish_if_disabled
from gpuslice.plugin.grants.context import Context
from gpuslice.plugin.grants.watcher import GrantWatcher
from gpuslice.plugin.health.monitor import HealthMonitor, HealthPaths
from gpuslice.plugin.health.preflight import HostChecks
from gpuslice.plugin.host.selinux import Labeller
from gpuslice.plugin.kubelet import probes
from gpuslice.plugin.kubelet.grace_periods import enforce_cut_grace_periods
from gpuslice.plugin.kubelet.registration import Registration, remove_dead
from gpuslice.plugin.kubelet.server import registered, relaying, serving
from gpuslice.plugin.metrics import NodeMetrics
from gpuslice.plugin.settings import Settings
from gpuslice.plugin.violations import ViolationReporter

log = logging.getLogger(__name__)


@dataclass
class _Active:
    """The parts of the active plugin that leaving the node needs, while this one is active."""

    parts: tuple[asyncio.Task[None], GrantWatcher] | None = None


async def run(settings: Settings) -> None:
    """Serves kubelet even with no API server, agent or GPU, so that pods can always end.

    When cancelled it closes its sockets and leaves all else, so running pods do not notice a restart. Only if
    gpuslice is leaving the node does it first withdraw the GPUs, and resume what is suspended.
    """
    # Each prepared claim has a watch, and asyncio would give each 256 KiB. This holds a TLS record.
    sslproto.SSLProtocol.max_size = 17 << 10
    interning.limit_table(64 << 10)
    registration = Registration(settings.registration_socket, settings.endpoint)
    async with AsyncExitStack() as stack:
        lock = stack.enter_context(_open_lock(settings.directory))
        if settings.alive_file:
            handover.try_lock(stack.enter_context(settings.alive_file.open("a")))
        client = await stack.enter_async_context(connect(settings.kubeconfig))
        if settings.pod_uid:
            await stack.enter_async_context(relaying(settings.endpoint, settings.dra_socket))
            await stack.enter_async_context(registered(registration))
        if settings.probe_port:
            answering = probes.answering(settings.probe_port, registration, settings.agent_directory)
            await stack.enter_async_context(answering)
        run_with_lock = handover.run_with_handover if settings.pod_uid else handover.run_when_free
        active = _Active()
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(
                run_with_lock(lock, partial(_run_active, settings, client, registration, active))
            )
            try:
                await asyncio.wait([working])
            except asyncio.CancelledError:
                if not working.done():  # It goes on until this block ends.
                    await _leave_if_removed(settings, client, active)
                raise


async def _leave_if_removed(settings: Settings, client: Client, active: _Active) -> None:
    publishing, grants = active.parts or (None, None)
    if publishing and grants:
        publishing.cancel()
        grants.stop_suspending()
    disabled = await unpublish_if_disabled(client, settings.node_name, settings.join_by_label)
    if grants is None or grants.all_run:
        return
    if disabled or (settings.namespace and await is_removed(client, settings.namespace)):
        await grants.resume_all(settings.leave_within)


async def _run_active(
    settings: Settings, client: Client, registration: Registration, active: _Active
) -> None:
    """Does all that only one plugin on a node may do at a time. It may be cancelled, and run again."""
    log.info("this is now the active plugin, with the checkpoint %s", settings.checkpoint)
    remove_dead(settings.registration_socket.parent.glob(f"{DRIVER}-*reg.sock"))
    remove_dead(settings.directory.glob("dra-*.sock"))
    agent, boot_id = settings.agent_directory, _boot_id(settings)
    events = Recorder(client, "gpuslice-plugin", settings.node_name)
    node = ThisNode(settings.node_name, _driver(settings), events)
    pods = Informer(client, PODS, fields=f"spec.nodeName={node.name}")
    labeller = Labeller(settings.host_root, settings.selinux_context)
    with closing(Store(settings.checkpoint, settings.cdi_directory, boot_id)) as store:
        # Claims. Kubelet, the reconciler and the grant watcher ask for changes, and `state` makes them.
        state = DeviceState(client, node, store, agent, labeller, settings.patience)
        state.load()
        reconciler = Reconciler(client, node, state, pods, agent)
        context = Context(
            client=client,
            node=node,
            state=state,
            pods=pods.objects,
            agent=agent,
            patience=settings.patience,
            use_interval=settings.use_interval,
            wake_after=settings.wake_after,
        )
        grants = GrantWatcher(context)

        # Devices. The monitor keeps `node` up to date, and the publisher puts that in the ResourceSlice.
        publisher = Publisher(client, node, in_daemon_set=bool(settings.pod_uid))
        paths = HealthPaths(file=settings.directory / "health/gpus.json", agent=agent, boot_id=boot_id)
        host = HostChecks(settings.host_root, labeller, agent, allow_unclaimed=settings.allow_unclaimed)
        monitor = HealthMonitor(client, node, state, pods, paths, settings.health, host, publisher.wake)

        # Use, as the agent and NVML measure it.
        violations = ViolationReporter(client, node, state, pods, settings.evict, settings.proc)
        metrics = NodeMetrics(
            node, state, pods, violations, context, settings.directory / "usage/totals.json"
        )

        async with (
            serving(node, state, settings.dra_socket),
            nullcontext() if settings.pod_uid else registered(registration),
            asyncio.TaskGroup() as tasks,
        ):
            for work in (
                events.run(),
                registration.report_refusals(node),
                pods.run(),
                monitor.run(),
                reconciler.run(settings.interval),
                reconciler.sweep(settings.sweep_interval, settings.sweep_grace, settings.short_grace),
                grants.run(),
                violations.run(agent, settings.interval),
                enforce_cut_grace_periods(pods.objects, settings.proc, settings.interval),
                metrics.serve(client, settings.metrics, settings.use_interval),
            ):
                tasks.create_task(work)
            active.parts = tasks.create_task(publisher.run()), grants
            try:
                await asyncio.Future()
            finally:
                active.parts = None


def _driver(settings: Settings) -> Driver:
    programs = settings.directory / "programs"
    if settings.mock_state is not None:
        return MockDriver(settings.mock_state, programs)
    return NvidiaDriver(settings.host_root, settings.driver_root, programs, settings.proc)


def _boot_id(settings: Settings) -> str:
    return (settings.proc / "sys/kernel/random/boot_id").read_text().strip()


def _open_lock(directory: Path) -> IO[str]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return (directory / "plugin.lock").open("w")
    except OSError as error:
        raise GpusliceError(
            f"cannot write in {directory} ({error.strerror}): run as root, and check --kubelet-dir"
        ) from error
