"""Joins the history to the slices that run now, workload by workload. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.accounting.pages import LENGTH, MIB, Figures, Page
from gpuslice.accounting.subjects import subject_of, workload_of
from gpuslice.api.errors import BadInput
from gpuslice.api.grant import grant_status_of
from gpuslice.api.names import DRIVER, RESIZE
from gpuslice.api.receipt import ChargedDevice, receipt_of
from gpuslice.api.resource import Allocation, ResourceClaim, ResourceClaimTemplate, Result
from gpuslice.api.share import ALL_COMPUTE, share_of
from gpuslice.api.times import parse_instant
from gpuslice.api.usage import HeldSlice
from gpuslice.commands.advise.rows import Size
from gpuslice.commands.diagnosis.pod_templates import CronJob, Pod
from gpuslice.commands.resize.claims import resize_progress
from gpuslice.commands.resize.progress import State
from gpuslice.scheduling.cluster.resources import UNIT

_LASTING = ("pod", "deployment", "replicaset", "statefulset", "daemonset")


@dataclass(frozen=True)
class Facts:
    """Holds what was read of one namespace or, if that is empty, of all. `now` is in milliseconds."""

    namespace: str
    now: int
    pages: Sequence[Page]
    pods: Sequence[Pod] | None
    """None if the user may not see what runs."""
    claims: Sequence[ResourceClaim] = ()
    held: Sequence[HeldSlice] = ()
    templates: Mapping[str, ResourceClaimTemplate] = field(default_factory=dict)
    cron_jobs: Mapping[str, CronJob] = field(default_factory=dict)
    notes: Sequence[str] = ()


class Period(NamedTuple):
    """A workload's figures for an hour or a day."""

    start: int
    length: int
    figures: Figures


@dataclass(frozen=True)
class Running:
    claim: ResourceClaim
    pods: Sequence[Pod]
    size: Size
    device: ChargedDevice
    is_mig: bool
    in_use: int
    resized_at: int
    """When its size last changed, or 0."""
    awaits_resize: bool
    is_suspended: bool


@dataclass
class Workload:
    """Holds what is known of a workload on one model of GPU."""

    namespace: str
    name: str
    model: str
    periods: list[Period] = field(default_factory=list)
    """The oldest comes first."""
    running: list[Running] = field(default_factory=list)
    pods: Sequence[Pod] = ()
    """Its pods that still exist, whether or not they have ended."""
    device_memory: int | None = None

    @property
    def renewed_at(self) -> int:
        """Returns when the oldest of its lasting pods was made, before which it may have run something else.

        It is 0 for jobs, whose pods come and go.
        """
        made = (pod.metadata.creation_timestamp for each in self.running for pod in each.pods)
        oldest = min(filter(None, made), default=None) if self.name.partition("/")[0] in _LASTING else None
        return int(parse_instant(oldest) * 1000) if oldest else 0


def workloads_of(facts: Facts) -> list[Workload]:
    sums = defaultdict[tuple[str, str, str], dict[tuple[int, int], Figures]](lambda: defaultdict(Figures))
    for page in facts.pages:
        when = page.start, LENGTH[page.period]
        for series, figures in zip(page.series, page.figures, strict=True):
            if series.model and facts.namespace in ("", series.namespace):
                sums[series.namespace, series.workload, series.model][when].add(figures)
    found = {
        key: Workload(*key, [Period(*when, each[when]) for when in sorted(each)])
        for key, each in sums.items()
    }
    memories = {}
    for name, each in _running(facts):
        key = each.claim.metadata.namespace, name, each.device.product
        found.setdefault(key, Workload(*key)).running.append(each)
        if not each.is_mig:
            memories[each.device.product] = each.device.memory
    pods = defaultdict[tuple[str, str], list[Pod]](list)
    for pod in facts.pods or ():
        if pod.spec.resource_claims:
            pods[pod.metadata.namespace, workload_of(pod)].append(pod)
    for workload in found.values():
        live = [pod for each in workload.running for pod in each.pods]
        workload.pods = live or pods[workload.namespace, workload.name]
        own = (each.device.memory for each in workload.running)
        workload.device_memory = min(own, default=memories.get(workload.model))
    return list(found.values())


def last_size(workload: Workload) -> Size | None:
    """Returns the size of its largest slice in the last period in which it held one."""
    last = next((each.figures for each in reversed(workload.periods) if each.figures.slice_memory), None)
    if last is None:
        return None
    whole = last.slice_compute == ALL_COMPUTE and last.slice_memory >= (workload.device_memory or 0) // MIB
    return Size(last.slice_memory * MIB, last.slice_compute, None, whole)


def _running(facts: Facts) -> Iterator[tuple[str, Running]]:
    users = defaultdict[str, list[Pod]](list)
    for pod in facts.pods or ():
        for key in () if pod.finished or pod.metadata.deletion_timestamp else pod.claim_keys:
            users[key].append(pod)
    held = {(each.claim_uid, each.request, each.device): each for each in facts.held}
    for claim in facts.claims:
        if (allocation := claim.status.allocation) and (pods := users.get(claim.key)):
            name = subject_of(claim, pods)[0]
            for result in allocation.devices.results:
                if result.driver == DRIVER and not result.admin_access:
                    shown = held.get((claim.metadata.uid, result.request, result.device))
                    with suppress(BadInput):  # A node prepares no claim whose config is invalid.
                        if device := _device_of(claim, result, shown):
                            in_use = (shown and shown.use.memory) or 0
                            yield name, _slice(claim, allocation, result, pods, device, in_use)


def _device_of(claim: ResourceClaim, result: Result, shown: HeldSlice | None) -> ChargedDevice | None:
    receipt = receipt_of(claim)
    if device := next((e for e in (receipt.devices if receipt else ()) if e.device == result.device), None):
        return device
    if shown and shown.device_memory:
        return ChargedDevice(result.device, shown.product, UNIT, shown.device_memory)
    return None


def _slice(
    claim: ResourceClaim,
    allocation: Allocation,
    result: Result,
    pods: Sequence[Pod],
    device: ChargedDevice,
    in_use: int,
) -> Running:
    status = grant_status_of(claim, result)
    is_granted = status and status.grant.generation and result.share_id
    now = status.in_force if status and is_granted else share_of(allocation, result, device.memory)
    whole = now.memory >= device.memory
    limit = None if now.limit == ALL_COMPUTE and not whole else now.limit
    # A grant that leaves the size alone suspends or resumes it.
    answer = status.answer if status and status.grant.figures != status.grant.before else None
    changed = answer.last_transition_time if answer and answer.status == "True" else None
    asked = claim.metadata.annotations.get(RESIZE, "")
    return Running(
        claim=claim,
        pods=pods,
        size=Size(now.memory, ALL_COMPUTE if whole else now.compute, limit, whole),
        device=device,
        is_mig=device.nano_gpus < UNIT or "-mig-" in result.device,
        in_use=in_use,
        resized_at=int(parse_instant(changed) * 1000) if changed else 0,
        awaits_resize=bool(asked)
        and resize_progress(claim.metadata.uid, asked, [claim]).state is State.WAITING,
        is_suspended=bool(status and (status.suspended or status.grant.suspension)),
    )
