"""The leader's cycle: take the next pod in line, decide, book it in memory, and write in the background.

Each pod is judged afresh from what the cluster shows, so a crash or a failed write needs no undo log: what
it left behind is just another state to start from.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from gpuslice.api.core import Pod
from gpuslice.api.resource import Allocation, ResourceClaim
from gpuslice.controller.choice import Settings, choose, shape_of, what_could_help
from gpuslice.controller.docket import Case, Docket
from gpuslice.controller.explain import Explainer
from gpuslice.controller.gates import is_gated, is_held_by_others
from gpuslice.controller.line import Change
from gpuslice.controller.needs import Needs, is_reserved, needs_of, serves, spare_claims
from gpuslice.controller.reasons import Reason, Why
from gpuslice.controller.recovery import recover
from gpuslice.controller.sweep import Sweeper
from gpuslice.controller.view import View
from gpuslice.controller.writes import Writer, is_old_news
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.outcomes import Invalid, NoFit, Placed

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 32
_BUG = Why(Reason.BUG, "the gpuslice controller failed on this pod: see its log")


class Allocator:
    def __init__(self, client: Client, term: str, settings: Settings) -> None:
        self._settings = settings
        self.docket = Docket(on_close=lambda pod: self._explainer.forget(pod))
        self.view = View(client, self.docket)
        self._writer = Writer(client, self.view, term)
        self._events = Recorder(client, "gpuslice-controller")
        self._explainer: Explainer = Explainer(client, self.view.pods, self._events)
        self._slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks as tasks:
            await self.view.start(tasks)
            await recover(self.view, self._settings.drivers)
            tasks.create_task(self._events.run())
            tasks.create_task(self._explainer.run())
            tasks.create_task(Sweeper(self.view, self._writer, self._events, self._settings.drivers).run())
            log.info("allocating on %d nodes; %d pods wait", len(self.view.nodes.objects), len(self.docket))
            await self._cycle()

    async def _cycle(self) -> NoReturn:
        while True:
            async with self._slots:  # Decide only when the answer can be written at once.
                case = await self.docket.next()
            started = time.thread_time()
            try:
                self.consider(case)
            except Exception:  # A bug that one pod provokes must not stop all the others.
                log.exception("could not decide on pod %s", case.pod.key)
                self._retry(case, _BUG)
            self.docket.charge(case.pod.metadata.namespace, time.thread_time() - started)
            await asyncio.sleep(0)

    def consider(self, case: Case) -> None:
        pod = case.pod

        # 1. Whose claims are they?
        needs = needs_of(pod, self.view, self._settings.drivers)
        if not isinstance(needs, Needs):
            self._wait_for_claims(case, needs)
            return
        if not needs.ours:
            self._let_go(case)
            return

        # 2. A pod that someone else holds back holds no GPU, and a claim gets one decision at a time.
        if is_held_by_others(pod) or any(map(self.view.is_promised, needs.ours)):
            return

        # 3. Is an earlier decision still good? If not, undo it first.
        if self._stands(case, needs) or self._retreats(case, needs):
            return

        # 4. Where does it go?
        outcome = self._choose(case, needs)
        if not isinstance(outcome, Placed):
            self._wait_for_room(case, needs, outcome)
            return

        # 5. Book it now, so that the next decision counts it, and write it in the background.
        self.view.assume(pod, outcome.node)
        promises = [(c, a) for c in needs.ours if (a := outcome.allocations.get(c.metadata.uid))]
        for claim, allocation in promises:
            self.view.promise(claim, allocation)
        self._explainer.forget(pod)
        self._write(case, partial(self._commit, case, outcome, promises))

    def _wait_for_claims(self, case: Case, why: Why | None) -> None:
        pod = case.pod
        self.view.withdraw(pod)
        case.handover.node = None
        if why is None:
            return
        # Of a pod that kube-scheduler has, and that may be none of ours, it can say what is missing itself.
        if is_gated(pod) or pod.spec.node_name or why.reason == Reason.MIXED_DRIVERS:
            self._explainer.explain(pod, why)
        self.docket.line.park(pod.key, pod.metadata.uid, why.reason, Change.CATALOGUE)

    def _let_go(self, case: Case) -> None:
        pod = case.pod
        self._explainer.forget(pod)
        if is_gated(pod):
            self._write(case, partial(self._writer.lift_gate, pod))
        else:  # An unallocated claim becomes ours if its class does.
            self.docket.line.park(pod.key, pod.metadata.uid, "", Change.CATALOGUE)

    def _stands(self, case: Case, needs: Needs) -> bool:
        """Whether the pod has its devices where it is bound, or where kube-scheduler may yet bind it."""
        pod = case.pod
        node = pod.spec.node_name or case.handover.node
        if not node or not all(serves(claim, node) for claim in needs.ours):
            return False
        if pod.spec.node_name:
            self._explainer.forget(pod)
            return True
        refused_at = case.handover.refused_at(pod, self.docket.now())
        if refused_at is None or not spare_claims(pod, needs, self.view, once_bound=True):
            return True
        self.docket.line.wake_at(pod.key, refused_at)
        return refused_at > self.docket.now()

    def _retreats(self, case: Case, needs: Needs) -> bool:
        """Gives up on a node that kube-scheduler refused. True until the pod may be placed again."""
        pod, handover, now = case.pod, case.handover, self.docket.now()
        if pod.spec.node_name:
            # It may have been an earlier leader that placed it elsewhere.
            handover.begun |= any(
                is_reserved(c, pod) and not serves(c, pod.spec.node_name) for c in needs.ours
            )
            return False
        if handover.node:
            self.view.withdraw(pod)
            self._events.warn(PODS, pod, Reason.TAKEN_BACK, f"{handover.fail(pod, now)}: trying elsewhere")
            if spare := spare_claims(pod, needs, self.view, once_bound=True):
                self._write(case, partial(self._writer.take_back, *spare))
                return True
        if handover.rests_until > now:
            self.docket.line.wake_at(pod.key, handover.rests_until)
        return handover.rests_until > now

    def _choose(self, case: Case, needs: Needs) -> Placed | NoFit | Invalid:
        pod, cluster = case.pod, self.view.cluster
        if not case.observed:
            case.observed = True
            cluster.observe(pod, needs.ours)
        avoid = () if pod.spec.node_name else case.handover.nodes_to_avoid(self.docket.now())
        return choose(cluster, pod, needs, self._settings, avoid)

    def _wait_for_room(self, case: Case, needs: Needs, outcome: NoFit | Invalid) -> None:
        """A waiting pod holds nothing, if we can help it."""
        pod, handover = case.pod, case.handover
        self.view.withdraw(pod)
        why = Why(Reason.NO_FIT if isinstance(outcome, NoFit) else outcome.reason, outcome.message)
        if spare := spare_claims(pod, needs, self.view, once_bound=False):
            self._write(case, partial(self._writer.take_back, *spare, despite=pod))
        elif pod.spec.node_name and handover.begun:
            self._write(case, partial(self._evict, pod, why))
        elif handover.avoid:
            self._explainer.explain(pod, Why(why.reason, f"{why.message} Last time, {handover.complaint}"))
            self.docket.line.park(pod.key, pod.metadata.uid, why.reason, what_could_help(outcome))
            self.docket.line.wake_at(pod.key, handover.forgive_later(self.docket.now()))
        else:
            self._explainer.explain(pod, why)
            self.docket.line.park(
                pod.key, shape_of(pod, needs, outcome), why.reason, what_could_help(outcome)
            )

    def _write(self, case: Case, work: Callable[[], Awaitable[None]]) -> None:
        async def write() -> None:
            try:
                async with self._slots:
                    await work()
                case.failures = 0
            except ApiError as error:
                log.info("pod %s: %s", case.pod.key, error)
                self._retry(case, None if is_old_news(error) else Why(Reason.WRITE_REFUSED, str(error)))
            except Exception:
                log.exception("could not write the decision on pod %s", case.pod.key)
                self._retry(case, _BUG)
            case.writing = False
            self.docket.wake(case.pod.key)

        case.writing = True
        self._tasks.create_task(write())

    def _retry(self, case: Case, why: Why | None) -> None:
        self.docket.back_off(case)
        if why is not None and self.docket.is_open(case):
            self._explainer.explain(case.pod, why)

    async def _commit(
        self, case: Case, placed: Placed, promises: list[tuple[ResourceClaim, Allocation]]
    ) -> None:
        """All of the pod's allocations, and only then its gate; or, if one is refused, none."""
        pod, written = case.pod, []
        try:
            try:
                for claim, allocation in promises:
                    written.append(await self._writer.allocate(claim, allocation, pod))
            finally:
                for claim, _ in promises:
                    self.view.settle(claim)
            if is_gated(pod):
                await self._writer.lift_gate(pod)
        except ApiError as error:
            # If only the gate is in doubt, it may be off and the bind on its way: trying again is enough.
            if len(written) < len(promises) or not isinstance(error, Unavailable):
                self.view.withdraw(pod)
                with suppress(ApiError):  # What is left is found when the pod is next considered.
                    await self._writer.take_back(*written, despite=pod)
            raise
        if not pod.spec.node_name:
            case.handover.begin(pod, placed.node, self.docket.now())
        log.info("pod %s goes to %s", pod.key, placed.node)
        for warning in placed.warnings:
            self._events.warn(PODS, pod, warning.reason, warning.message)

    async def _evict(self, pod: Pod, why: Why) -> None:
        await self._writer.evict(pod)
        message = f"evicted: it was bound to {pod.spec.node_name}, away from its allocation. {why.message}"
        self._events.warn(PODS, pod, Reason.EVICTED, message)
