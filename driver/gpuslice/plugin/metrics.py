"""Serves the node's metrics. Collecting them does no I/O, so a scrape waits for neither agent nor NVML."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Metric

from gpuslice.agent.control import Phase
from gpuslice.api import usage as use_page
from gpuslice.api.core import Pod
from gpuslice.api.health import State
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.kube.client import Client
from gpuslice.kube.informer import Informer
from gpuslice.metrics import endpoint
from gpuslice.metrics.daemon import of_events
from gpuslice.metrics.families import Labels, counter, gauge
from gpuslice.plugin.claims.capacity import held_on
from gpuslice.plugin.claims.prepared import claim_names
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.grants.context import Context
from gpuslice.plugin.kubelet import calls
from gpuslice.plugin.usage import UsageReader, use_of
from gpuslice.plugin.usage_history import UsageHistory
from gpuslice.plugin.violations import ViolationReporter

_COMPONENT = "plugin"


@dataclass(frozen=True, slots=True)
class _Row:
    """Holds what is exported of one GPU or one slice."""

    labels: Labels
    memory: int
    compute: int
    history: UsageHistory | None


class NodeMetrics:
    def __init__(
        self,
        node: ThisNode,
        state: DeviceState,
        pods: Informer[Pod],
        reporter: ViolationReporter,
        grants: Context,
        totals_file: Path,
    ) -> None:
        self._node, self._state, self._pods, self._reporter = node, state, pods, reporter
        self._grants = grants
        self._usage = UsageReader(node, state, grants.agent, totals_file)

    async def serve(self, client: Client, address: endpoint.Address, interval: float) -> None:
        """Serves the metrics if there is a port, and reads use every `interval` seconds."""
        if address.port:
            labels, pages = {"node": self._node.name}, {use_page.PATH: self._usage.report}
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._usage.run(interval))
                await endpoint.serve(
                    address, _COMPONENT, client, self.collect, labels=labels, json_pages=pages
                )

    def collect(self) -> Iterator[Metric]:
        yield gauge("gpuslice_agent_up", "1 if the agent answers.", [({}, self._usage.agent_answers)])
        yield from self._of_service()
        yield from self._of_gpus()
        yield from self._of_slices()
        yield from calls.PREPARE.collect()
        yield from calls.UNPREPARE.collect()
        yield from self._grants.suspends.collect()
        yield from self._grants.resumes.collect()
        yield from of_events(_COMPONENT, self._node.events)

    def _of_service(self) -> Iterator[Metric]:
        offers = self._node.offers
        outages = {name: self._node.outage_of(offer) for name, offer in offers.items()}
        yield gauge(
            "gpuslice_gpu_healthy",
            "0 if the GPU is unhealthy.",
            (({"gpu": name}, not each or each.state != State.SICK) for name, each in outages.items()),
        )
        yield gauge(
            "gpuslice_gpu_out_of_service",
            "1 while the GPU takes no new claims.",
            (
                ({"gpu": name, "state": str(each.state), "reason": str(each.reason)}, 1)
                for name, each in outages.items()
                if each
            ),
        )
        names = {offer.uuid: name for name, offer in offers.items()}
        yield gauge(
            "gpuslice_gpu_breaches",
            "Uses of the GPU that no claim allows.",
            (
                ({"gpu": names[uuid], "reason": reason}, count)
                for (reason, uuid), count in self._reporter.counts.items()
                if uuid in names
            ),
        )

    def _of_gpus(self) -> Iterator[Metric]:
        offers, claims = self._node.offers, self._state.claims.values()
        facts = (
            {"gpu": name, "uuid": offer.uuid, "product": offer.gpu.product_name}
            | {"profile": offer.mig.profile if offer.mig else "", "driver_version": offer.gpu.driver_version}
            for name, offer in offers.items()
        )
        yield gauge("gpuslice_gpu_info", "Always 1.", ((each, 1) for each in facts))
        yield gauge(
            "gpuslice_gpu_memory_capacity_bytes",
            "The memory that can be claimed.",
            (({"gpu": name}, offer.memory) for name, offer in offers.items()),
        )
        rows = [
            _Row({"gpu": name}, *held_on(claims, offer.uuid), self._usage.gpus.get(offer.uuid))
            for name, offer in offers.items()
        ]
        yield from _guaranteed_and_used("gpu", rows)
        suspended = [each for claim in claims if claim.suspended for each in claim.devices]
        yield gauge(
            "gpuslice_gpu_memory_suspended_bytes",
            "The memory that its suspended slices have given back.",
            (
                ({"gpu": name}, sum(each.memory for each in suspended if each.uuid == offer.uuid))
                for name, offer in offers.items()
            ),
        )

    def _of_slices(self) -> Iterator[Metric]:
        users, rows, limits, reported, suspended = self._users(), [], [], [], []
        for claim, held in self._usage.held():
            pods = users.get(claim.key, [])
            labels = {"gpu": held.name, "slice": held.id, "kind": held.kind, "namespace": claim.namespace}
            labels |= {"claim": claim.name, "pod": pods[0] if len(pods) == 1 else ""}
            rows.append(_Row(labels, held.memory, held.compute, self._usage.slices.get(held.id)))
            limits.append((labels, (held.limit or ALL_COMPUTE) / ALL_COMPUTE))
            suspended.append((labels, claim.suspended))
            if use := self._usage.reported.get(held.id):
                reported.append((labels, use))
        yield from _guaranteed_and_used("slice", rows)
        yield gauge(
            "gpuslice_slice_compute_limit_ratio", "The most of its GPU's time that it may use.", limits
        )
        yield gauge("gpuslice_slice_suspended", "1 while it is suspended.", suspended)
        yield gauge(
            "gpuslice_slice_suspended_bytes",
            "The memory of its pod that holds its GPU state while it is suspended.",
            (
                (labels, use.activity.host_memory if use.activity.phase is Phase.SUSPENDED else 0)
                for labels, use in reported
            ),
        )
        yield gauge(
            "gpuslice_slice_compute_ungated_ratio",
            "The part of its GPU's time that it uses through something other than CUDA.",
            ((labels, use.ungated / ALL_COMPUTE) for labels, use in reported),
        )
        yield gauge(
            "gpuslice_slice_video_used_ratio",
            "Its part of the video encoders' or decoders' time, whichever is more.",
            ((labels, use.video / ALL_COMPUTE) for labels, use in reported),
        )

    def _users(self) -> dict[str, list[str]]:
        """Returns the names of the live pods that use each claim, by the claim's key."""
        users: dict[str, list[str]] = {}
        for pod in self._pods.objects.values():
            for name in claim_names(pod) if not pod.finished else ():
                users.setdefault(f"{pod.metadata.namespace}/{name}", []).append(pod.metadata.name)
        return users


def _guaranteed_and_used(kind: str, rows: Sequence[_Row]) -> Iterator[Metric]:
    now = time.monotonic()
    uses = [(row.labels, use_of(row.history, now)) for row in rows]
    yield gauge(
        f"gpuslice_{kind}_memory_guaranteed_bytes",
        "The memory that is claimed, as resized.",
        ((row.labels, row.memory) for row in rows),
    )
    yield gauge(
        f"gpuslice_{kind}_memory_used_bytes",
        "The memory in use, contexts included.",
        ((labels, use.memory) for labels, use in uses),
    )
    yield gauge(
        f"gpuslice_{kind}_compute_guaranteed_ratio",
        "The part of the GPU's time that is guaranteed, as resized.",
        ((row.labels, row.compute / ALL_COMPUTE) for row in rows),
    )
    yield counter(
        f"gpuslice_{kind}_compute_used_seconds_total",
        "GPU time used. Its rate compares with the guaranteed ratio.",
        (
            (labels, row.history.seconds)
            for row, (labels, use) in zip(rows, uses, strict=True)
            if row.history and use.memory is not None
        ),
    )
    yield gauge(
        f"gpuslice_{kind}_idle_seconds",
        "The time since it last ran a kernel, or since the plugin started.",
        ((labels, use.idle_seconds) for labels, use in uses),
    )
