"""Handles the annotation `gpuslice.dev/rebalance`, and keeps automatic weights in step with GPU time."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import pod_option
from gpuslice.api.names import RANK_WEIGHTS, REBALANCE, REBALANCED, TOTAL_COMPUTE
from gpuslice.api.pod_options import GangId, gang_of
from gpuslice.api.ranks import Ranks, read_ranks
from gpuslice.api.resizing import (
    MAX_MESSAGE_LENGTH,
    MAX_WEIGHTS_LENGTH,
    RebalanceResult,
    read_rebalance,
    read_rebalance_result,
)
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.controller.resize.grants import Amendment, GrantWriter
from gpuslice.controller.resize.rebalancing import RebalanceRefused, Rebalancing
from gpuslice.controller.writes import each_of
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.ranks.split import compute_portions, cpu_portions, split
from gpuslice.scheduling.ranks.weights import WeightEstimator
from gpuslice.scheduling.reasons import Reason

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.25
_RETRY_SECONDS = 2
_MAX_REQUESTS = 16  # The most differing requests of one gang that are parsed.
_MAX_ANNOTATION_BYTES = 256 << 10  # The API server's limit on all of a pod's annotations together.
_BYTES_PER_RANK = 16


@dataclass(slots=True)
class _RankedGang:
    """Holds the pods of a gang that has rank weights, and the state of its rebalancing."""

    pods: dict[str, Pod] = field(default_factory=dict)
    estimator: WeightEstimator = field(default_factory=WeightEstimator)
    asked: bool = False
    """Whether the gang has ever been asked to change. Until then there is nothing to reconcile."""
    dirty: bool = False
    has_task: bool = False
    _outcome: RebalanceResult | None = None

    @property
    def outcome(self) -> RebalanceResult:
        """Returns the result that is recorded on the oldest pod that has one."""
        if self._outcome is None:
            annotated = [pod for pod in self.pods.values() if REBALANCED in pod.metadata.annotations]
            first = min(
                annotated, key=lambda pod: (pod.metadata.creation_timestamp or "", pod.key), default=None
            )
            self._outcome = read_rebalance_result(first) if first else RebalanceResult()
        return self._outcome

    def update(self, pod: Pod, *, gone: bool) -> None:
        self.pods[pod.key] = pod
        if gone:
            del self.pods[pod.key]
        if REBALANCED in pod.metadata.annotations:
            self._outcome = None
        self.asked |= bool(pod_option(pod, REBALANCE) or pod_option(pod, REBALANCED))

    def shares(self, ranks: Ranks) -> Sequence[int]:
        """Returns the compute that each rank is to have. Raises `BadInput`."""
        shares, total = self.outcome.compute, ranks.compute or 0
        if (
            shares
            and (len(shares), sum(shares)) == (len(ranks.weights), total)
            and max(shares) <= ALL_COMPUTE
        ):
            return shares
        return compute_portions(total, ranks.weights) if total else ()

    def shares_to_conclude(self) -> Sequence[int]:
        """Falls back on the recorded shares, so that an invalid edit cannot leave a rebalancing half done."""
        with suppress(BadInput):
            if self.pods and (ranks := read_ranks(next(reversed(self.pods.values())))):
                return self.shares(ranks)
        return self.outcome.compute or ()


class Rebalancer:
    """Rebalances gangs.

    Each changed gang gets a task of its own, so that a slow node delays no other gang.
    """

    def __init__(self, grants: GrantWriter) -> None:
        self._grants = grants
        self._gangs: dict[GangId, _RankedGang] = {}
        self._to_reconcile: asyncio.Queue[GangId] = asyncio.Queue()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                name = await self._to_reconcile.get()
                tasks.create_task(self._reconcile_while_dirty(name, self._gangs[name]))

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod in (old, new):
            if pod and pod_option(pod, RANK_WEIGHTS) and (name := gang_of(pod)):
                gone = pod is old or pod.metadata.deletion_timestamp is not None
                self._gangs.setdefault(name, _RankedGang()).update(pod, gone=gone)
                self._enqueue(name)

    def claim_changed(self, users: Sequence[Pod]) -> None:
        """Enqueues the gangs of the pods that use a claim which has a grant and has changed."""
        for pod in users:
            if (name := gang_of(pod)) and name in self._gangs:
                self._gangs[name].asked = True
                self._enqueue(name)

    def compute_for(self, pod: Pod, ranks: Ranks) -> int:
        """Returns a rank's compute. A replacement gets what the lost rank had. Raises `BadInput`."""
        name = gang_of(pod)
        return ((name and self._gangs.get(name)) or _RankedGang()).shares(ranks)[ranks.rank]

    def _enqueue(self, name: GangId) -> None:
        gang = self._gangs[name]
        gang.dirty = True
        if not gang.has_task:
            gang.has_task = True
            self._to_reconcile.put_nowait(name)

    async def _reconcile_while_dirty(self, name: GangId, gang: _RankedGang) -> None:
        while gang.dirty:
            await asyncio.sleep(_DEBOUNCE_SECONDS)
            gang.dirty = False
            try:
                if gang.asked:
                    await self._reconcile(name, gang)
            except ApiError as error:
                log.info("rebalancing %s: %s", name, error)
                await asyncio.sleep(_RETRY_SECONDS)
                gang.dirty = True
            except Exception:  # A bug that one gang provokes must not stop all the others.
                log.exception("could not rebalance %s", name)
        gang.has_task = False
        if not gang.pods:
            del self._gangs[name]

    async def _reconcile(self, name: GangId, gang: _RankedGang) -> None:
        running: dict[int, Pod] = {}
        ranks, pods = None, list(gang.pods.values())
        for pod in pods:
            await asyncio.sleep(0)  # Each may have thousands of weights of its own.
            with suppress(BadInput):  # The pod's own status reports this.
                if (own := read_ranks(pod)) and (ranks := own) and pod.status.phase == "Running":
                    running[own.rank] = pod
        if ranks is None:
            return
        change = Rebalancing(self._grants, dict(sorted(running.items())))
        asked, last = _latest_request(pods), gang.outcome
        outcome = last
        full = next(
            (pod for pod in pods if asked != last.asked and _annotations_are_full(pod, asked, ranks)), None
        )
        try:
            await change.conclude(gang.shares_to_conclude)
            gang.shares(ranks)  # Reports an invalid total.
            weights = read_rebalance(asked).weights if asked else ranks.weights
            if full and asked:
                raise RebalanceRefused(
                    f"the annotations of pod {full.key} leave no room for {REBALANCED}: shorten them"
                )
            await self._set_measuring(change, weights is None and ranks.compute is not None)
            if change.is_busy():  # The node's answer enqueues the gang again.
                return
            if weights is None:
                outcome = replace(await self._apply_measured(gang, change, ranks, last), asked=asked)
            elif asked and asked != last.asked:
                outcome = replace(await self._apply(change, ranks, weights, last), asked=asked)
        except (BadInput, RebalanceRefused) as error:
            outcome = replace(
                last, asked=asked, result="refused", message=f"{name} keeps its shares: {error}"
            )
        outcome = replace(outcome, message=outcome.message[:MAX_MESSAGE_LENGTH])
        if outcome.asked and not full:
            await self._record(pods, outcome, asked)
        if outcome != last:
            self._emit_event(min(pods, key=lambda pod: pod.key), outcome)
            await change.conclude(gang.shares_to_conclude)

    async def _apply(
        self,
        change: Rebalancing,
        ranks: Ranks,
        weights: tuple[float, ...],
        last: RebalanceResult,
        *,
        capped: bool = False,
    ) -> RebalanceResult:
        if len(weights) != (count := len(ranks.weights)):
            raise RebalanceRefused(
                f"{REBALANCE} has {len(weights)} weights for {count} ranks: give one for each"
            )
        if len(change.pods) != count:
            raise RebalanceRefused(f"only {len(change.pods)} of its {count} ranks run: try again when all do")
        compute = None
        if ranks.compute and capped:
            lowest_limit = min(each.status.in_force.limit or ALL_COMPUTE for each in change.slices())
            compute = tuple(split(ranks.compute, weights, max(lowest_limit, -(-ranks.compute // count))))
        elif ranks.compute:
            compute = compute_portions(ranks.compute, weights)
        cpu = cpu_portions(ranks.cpu, weights) if ranks.cpu else None
        caveat = await change.apply(compute, cpu)
        return RebalanceResult(
            "", "applied", f"Rebalanced. {caveat}".strip(), compute, last.cpu if caveat else cpu
        )

    async def _apply_measured(
        self, gang: _RankedGang, change: Rebalancing, ranks: Ranks, last: RebalanceResult
    ) -> RebalanceResult:
        if ranks.compute is None:
            raise RebalanceRefused(
                f"automatic weights follow GPU time, and it has no {TOTAL_COMPUTE}: give weights"
            )
        if last.result != "following":
            last = replace(last, result="following", message="The weights follow each rank's GPU time.")
        statuses = [each.status for each in change.slices()]
        samples = [(use.at / 1000, use.busy / 1000) for each in statuses if (use := each.grant.use)]
        if len(samples) != len(ranks.weights):
            gang.estimator = WeightEstimator()
        elif weights := gang.estimator.observe(samples, [each.in_force.compute for each in statuses]):
            try:
                return replace(
                    await self._apply(change, ranks, tuple(weights), last, capped=True), result=last.result
                )
            except RebalanceRefused as error:
                return replace(last, message=f"The shares cannot follow the load just now: {error}")
        return last

    async def _set_measuring(self, change: Rebalancing, wanted: bool) -> None:
        def amendments() -> list[Amendment]:
            slices = [each for each in change.slices() if each.status.grant.measure != wanted]
            ready = [each for each in slices if not change.is_changing(each)]
            return [Amendment(each, replace(each.status.grant, measure=wanted)) for each in ready]

        await self._grants.amend(amendments)

    async def _record(self, pods: Sequence[Pod], outcome: RebalanceResult, asked: str) -> None:
        """Records the outcome on every pod.

        A new pod is given the request too, so that the request outlasts the pods on which it was made.
        """

        async def annotate(pod: Pod) -> None:
            is_new = asked and REBALANCED not in pod.metadata.annotations and not pod_option(pod, REBALANCE)
            try:
                await self._grants.writer.annotate(
                    pod, {REBALANCED: text} | ({REBALANCE: asked} if is_new else {})
                )
            except ApiError as error:
                if error.status not in (404, 422):  # The pod is gone or full. A retry cannot help.
                    raise

        text = msgspec.json.encode(outcome).decode()
        await each_of([pod for pod in pods if pod.metadata.annotations.get(REBALANCED) != text], annotate)

    def _emit_event(self, first: Pod, outcome: RebalanceResult) -> None:
        if outcome.result == "refused":
            self._grants.events.warn(PODS, first, Reason.REBALANCE_REFUSED, outcome.message)
        else:
            shares = f" GPU shares: {','.join(map(str, outcome.compute))}." if outcome.compute else ""
            self._grants.events.inform(PODS, first, Reason.REBALANCED, outcome.message + shares)


def _annotations_are_full(pod: Pod, asked: str, ranks: Ranks) -> bool:
    """Returns whether the pod may lack room for the outcome. An unrecorded change would repeat for ever."""
    others = pod.metadata.annotations | {REBALANCE: pod_option(pod, REBALANCE) or asked, REBALANCED: ""}
    record = len(msgspec.json.encode(asked)) + 2 * MAX_MESSAGE_LENGTH + _BYTES_PER_RANK * len(ranks.weights)
    return (
        sum(len(key) + len(value.encode()) for key, value in others.items()) + record > _MAX_ANNOTATION_BYTES
    )


def _latest_request(pods: Sequence[Pod]) -> str:
    """Returns the request with the highest number. Of equals it is the rarest, since that one was edited."""
    texts = Counter(filter(None, (pod_option(pod, REBALANCE)[: MAX_WEIGHTS_LENGTH + 1] for pod in pods)))

    def precedence(text: str) -> tuple[float, int, str]:
        try:
            return read_rebalance(text).number, -texts[text], text
        except BadInput:  # An invalid request wins, so that its owner is told.
            return math.inf, 0, text

    by_number = sorted(texts, key=lambda text: (len(end := text.partition("#")[2].strip()), end))
    return max(by_number[-_MAX_REQUESTS:], key=precedence, default="")
