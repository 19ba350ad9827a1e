"""Turns changes to admitted workloads into the ledger's events, so that held time is what quota charges."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.accounting.events import Event, Held, Released, Terms, Waited
from gpuslice.accounting.pages import MIB, Series
from gpuslice.accounting.steps import Steps
from gpuslice.accounting.subjects import labels_of, subject_of, workload_of
from gpuslice.api.core import Pod
from gpuslice.api.grant import Grant, grant_status_of
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY
from gpuslice.api.receipt import ChargedDevice, receipt_of
from gpuslice.api.resource import Allocation, ResourceClaim, Result
from gpuslice.api.share import ALL_COMPUTE, held_capacity, resized
from gpuslice.api.times import parse_instant
from gpuslice.api.usage import HeldSlice, slice_id_of
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.workload import AdmittedWorkload

Change = tuple[AdmittedWorkload | None, AdmittedWorkload | None]


class Charge(Struct, frozen=True, gc=False):
    held: Held
    """What the ledger was last told of the slice."""
    workload_key: str
    shown: HeldSlice


class Batch(NamedTuple):
    """Holds changes that happened together."""

    changes: Sequence[Change]
    at: int
    listed: bool = False
    """Whether a new leader's first list brought them, so that slices date from their last change."""
    unwritten: Collection[str] = ()
    """The uids of claims that are only assumed. A decision costs nothing until it is stored."""
    written: Collection[str] = ()
    """The uids of claims that were only assumed until now."""


class PricedSlice(NamedTuple):
    slice_id: int
    result: Result
    product: str
    device_memory: int
    terms: Terms


class _Claim(NamedTuple):
    claim: ResourceClaim
    part: AdmittedWorkload
    users: list[Pod]


class Charges:
    def __init__(self, costs: CostModel) -> None:
        self.slices: dict[int, Charge] = {}
        self.gpus: dict[str, int] = {}
        """What each namespace is charged, in billionths of a GPU."""
        self.errors: list[tuple[str, Exception]] = []
        self._costs = costs

    def follow(self, batch: Batch) -> Steps[list[Event]]:
        changes, at, listed, unwritten, written = batch
        events: list[Event] = []
        leaving: dict[int, str] = {}  # A slice may leave one workload for another, and is then not released.
        for old, new in changes:
            before, after = (yield from _claims_of(old)), (yield from _claims_of(new))
            for uid, was in before.items():
                if uid in after and uid not in written and _is_same(was, after[uid]):
                    del after[uid]
                else:
                    leaving |= {slice_id: was.part.key for slice_id, _ in _slices_of(was.claim)}
                yield
            running = {p.metadata.uid for p in old.pods if p.status.phase != "Pending"} if old else set()
            for uid, each in after.items():
                if uid in unwritten:
                    self._keep(each, leaving)
                    continue
                try:
                    start = min(at, _last_changed(each)) if listed else at
                    waiting = [] if listed else [p for p in each.users if p.metadata.uid not in running]
                    events += self._charge(each, start, waiting, leaving)
                except Exception as error:  # One claim must not keep all others from being counted.
                    self.errors.append((each.claim.key, error))
                yield
        for slice_id, key in leaving.items():
            if slice_id in self.slices and self.slices[slice_id].workload_key == key:
                self._set(slice_id, None)
                events.append(Released(at, slice_id))
            yield
        return events

    def _keep(self, held: _Claim, leaving: dict[int, str]) -> None:
        """Leaves a claim's charge as it is, in whichever workload the claim now is."""
        for slice_id, _ in _slices_of(held.claim):
            if known := self.slices.get(slice_id):
                self.slices[slice_id] = replace(known, workload_key=held.part.key)
                if leaving.get(slice_id) == held.part.key:
                    del leaving[slice_id]

    def _charge(
        self, held: _Claim, at: int, waiting: Sequence[Pod], leaving: dict[int, str]
    ) -> Iterator[Event]:
        """Yields the events for one claim. If it is new, the wait of the pods in `waiting` ends."""
        claim, part, users = held
        workload, labels = subject_of(claim, users)
        # While ranks are rebalanced, their queue is still charged for what is on its way between them.
        total = sum(part.charged.in_full.values())
        settled = total - sum((part.charged.in_transit or {}).values())
        admitted = None
        for slice_id, result, product, device_memory, terms in priced_slices(claim, self._costs):
            if leaving.get(slice_id) == part.key:
                del leaving[slice_id]
            known = self.slices[slice_id].held if slice_id in self.slices else None
            if known and not users:  # A claim outlasts its pod by a moment.
                workload, labels = known.series.workload, known.series.labels
            series = Series(part.charged.queue, claim.metadata.namespace, workload, product, labels)
            if settled and settled != total:
                terms = replace(terms, gpus=terms.gpus * total // settled)
            shown = HeldSlice(
                claim_uid=claim.metadata.uid,
                request=result.request,
                device=result.device,
                share_id=result.share_id,
                node=result.pool,
                product=product,
                device_memory=device_memory or None,
            )
            event = known
            if event is None or (event.series, event.terms) != (series, terms):
                yield (event := Held(max(at, known.at) if known else at, slice_id, series, terms))
            self._set(slice_id, Charge(event, part.key, shown))
            admitted = admitted if known else product
        if admitted is not None:
            yield from (waited(pod, part.charged.queue, at, admitted) for pod in waiting)

    def _set(self, slice_id: int, charge: Charge | None) -> None:
        for each, sign in ((self.slices.pop(slice_id, None), -1), (charge, 1)):
            if each:
                namespace = each.held.series.namespace
                if total := self.gpus.pop(namespace, 0) + sign * each.held.terms.gpus:
                    self.gpus[namespace] = total
        if charge:
            self.slices[slice_id] = charge


def priced_slices(claim: ResourceClaim, costs: CostModel) -> Iterator[PricedSlice]:
    """Yields a claim's slices, each at the size that its queue is charged for, or would be if it ran."""
    allocation, receipt = claim.status.allocation or Allocation(), receipt_of(claim)
    devices = {e.device: e for e in (receipt and receipt.devices) or costs.charged_devices(allocation)}
    for slice_id, result in _slices_of(claim):
        status = grant_status_of(claim, result)
        billed = resized(result, status.billed) if status and status.grant.generation else result
        (cost,) = costs.costs([replace(allocation, devices=replace(allocation.devices, results=(billed,)))])
        device = devices.get(result.device) or ChargedDevice(result.device, cost.product, UNIT, 0)
        terms = _terms(billed, device, cost.gpus)
        if status and status.suspended:
            terms = replace(terms, gpus=0, saved=cost.gpus)
        yield PricedSlice(slice_id, result, cost.product, device.memory, terms)


def series_of(pod: Pod, queue: str, model: str = "") -> Series:
    return Series(queue, pod.metadata.namespace, workload_of(pod), model, labels_of([pod]))


def waited(pod: Pod, queue: str, until: int, model: str = "") -> Waited:
    created = pod.metadata.creation_timestamp
    since = int(parse_instant(created) * 1000) if created else until
    return Waited(until, pod.metadata.uid, series_of(pod, queue, model), since)


def _claims_of(workload: AdmittedWorkload | None) -> Steps[dict[str, _Claim]]:
    """Returns the workload's claims that are charged, by their uids."""
    if workload is None:
        return {}
    users = defaultdict[str, list[Pod]](list)
    for pod in workload.pods:
        for key in pod.claim_keys:
            users[key].append(pod)
        yield
    parts = {uid: part for part in workload.parts for uid in part.charged.claims}
    return {
        claim.metadata.uid: _Claim(claim, parts[claim.metadata.uid], users[claim.key])
        for claim in workload.running.claims
        if claim.metadata.uid in parts
    }


def _last_changed(held: _Claim) -> int:
    """Returns when it started, or when its node's answer lowered its charge. Only a leader raises one."""
    statuses = (grant_status_of(held.claim, result) for _, result in _slices_of(held.claim))
    answered = (
        each.answer.last_transition_time
        for each in statuses
        if each and each.answer and each.answer.status == "True" and _lowers(each.grant)
    )
    return int(max([held.part.started, *map(parse_instant, filter(None, answered))]) * 1000)


def _lowers(grant: Grant) -> bool:
    old, new = grant.before, grant.figures
    return bool(grant.suspension) or (new != old and new.memory <= old.memory and new.compute <= old.compute)


def _is_same(old: _Claim, new: _Claim) -> bool:
    return (
        old.claim is new.claim
        and len(old.part.running.claims) > 1  # The cache replaces a lone claim even in an old workload.
        and old.part.charged.queue == new.part.charged.queue
        and not (old.part.charged.in_transit or new.part.charged.in_transit)
        and set(map(id, old.users)) == set(map(id, new.users))
    )


def _slices_of(claim: ResourceClaim) -> Iterator[tuple[int, Result]]:
    for result in claim.status.allocation.devices.results if claim.status.allocation else ():
        if result.driver == DRIVER and not result.admin_access:
            yield slice_id_of(claim.metadata.uid, result.request, result.device, result.share_id), result


def _terms(result: Result, device: ChargedDevice, gpus: int) -> Terms:
    held = held_capacity(result) or {}
    memory = int(held.get(MEMORY, device.memory))
    compute = ALL_COMPUTE if memory >= device.memory else int(held.get(COMPUTE, 1))
    return Terms(result.pool, gpus, device.nano_gpus, memory // MIB, compute)
