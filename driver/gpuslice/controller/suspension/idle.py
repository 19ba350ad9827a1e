"""Warns the pods of idle slices, and then suspends or evicts them, as their queues say."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause, Obstacle
from gpuslice.controller.informers import Work
from gpuslice.controller.node_health import NodeHealth
from gpuslice.controller.resize.grants import GrantWriter
from gpuslice.controller.suspension.claims import WatchedClaims
from gpuslice.controller.suspension.evictions import SliceEvictions
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.quota.policies import IdleRule
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.suspension.draft import Draft
from gpuslice.scheduling.suspension.idle import IdleStep, next_step, started_at, warning_for, warning_message
from gpuslice.scheduling.suspension.requests import NO_HOST_MEMORY, cannot_suspend
from gpuslice.scheduling.workload import AdmittedWorkload

_RETRY_SECONDS = 30
_PAUSE_FOR_EACH_CLAIM = 0.002


@dataclass(frozen=True)
class IdleReviewer:
    """Reviews one workload at a time, since a gang is evicted only when all its members are idle."""

    grants: GrantWriter
    claims: WatchedClaims
    evictions: SliceEvictions
    health: NodeHealth
    clock: Clock

    def enqueue(self, claim: ResourceClaim) -> None:
        """Has the claim's workload reviewed. A large one waits for more of its claims to change."""
        admitted = self.grants.cache.workloads
        if own := admitted.of_claim(claim):
            whole = admitted.whole(admitted.by_key[own.elastic_in or own.key])
            pause = _PAUSE_FOR_EACH_CLAIM * (len(whole.running.claims) - 1)
            self._again(whole.key, self.clock.now() + pause)

    def review(self, key: str) -> None:
        cache = self.grants.cache
        self.grants.inbox.work.forget(Work.IDLE, key)
        if (workload := cache.workloads.by_key.get(key)) is None or workload.gone_by is not None:
            return
        whole, running = cache.workloads.whole(workload), list[tuple[Draft | None, IdleRule | None]]()
        for claim in whole.running.claims:
            own, state = cache.workloads.of_claim(claim), cache.slices.state(claim.key)
            is_at_rest = state.suspension is not None and state.waiting_since is None
            if own and claim.metadata.uid in own.charged.claims and not is_at_rest:
                running.append((self.claims.read(claim.key), cache.usage.tree.idle.get(own.charged.queue)))
        evicting = [rule for _, rule in running if rule and rule.action == "evict"]
        if evicting and len(evicting) == len(running):
            if all(draft for draft, _ in running):  # Or else the end of a write has it reviewed.
                drafts = [draft for draft, _ in running if draft]
                self._review(whole, drafts, max(evicting, key=lambda rule: rule.after))
            return
        nodes = set[str]()  # Their memory is counted only once the cache has been refreshed.
        for draft, rule in running:
            if draft and (node := draft.slices[0].result.pool) in nodes:
                self._again(key, self.clock.now())
            elif draft and rule and rule.action != "evict":
                self._review(whole, [draft], rule)
                if cache.slices.state(draft.claim.key).suspending and cache.is_assumed(draft.claim):
                    nodes.add(node)
            elif draft:
                self.claims.write(draft.having(warning=None))

    def _review(self, workload: AdmittedWorkload, drafts: Sequence[Draft], rule: IdleRule) -> None:
        now, notes = self.clock.now(), [self.claims.notes[each.claim.key] for each in drafts]
        pairs = zip(drafts, notes, strict=True)
        has_warned = all(own.told.get(Reason.IDLE) == each.grant.warning for each, own in pairs)
        started = started_at(
            [pod for each in drafts for pod in self.grants.informers.users(each.claim) if pod.spec.node_name]
        )
        step = next_step(drafts, rule, now, has_warned=has_warned, started=started)
        if any(self.health.lacks_plugin(each.slices[0].result.pool) for each in drafts):
            step = IdleStep(next_time=now + _RETRY_SECONDS)  # What it last reported may be long untrue.
        self._again(workload.key, step.next_time)
        if not step.is_idle:
            for each in drafts:
                self.claims.write(each.having(warning=None))
        elif rule.action == "suspend" and not self._can_suspend(workload, drafts[0]):
            return
        elif step.warn_of is not None:
            for each in drafts:
                self._warn(each, rule, step.warn_of)
        elif step.is_due and rule.action == "suspend":
            message = f"suspended, since it was idle for {rule.text}. Its next CUDA call resumes it"
            self.claims.write(drafts[0].suspended(Cause.IDLE, message, now))
            self.claims.idle_actions[rule.action] += 1
        elif step.is_due:
            self._evict(workload, rule)

    def _warn(self, draft: Draft, rule: IdleRule, due: int) -> None:
        warning = warning_for(draft, rule, due)
        self.claims.tell(draft.claim, Reason.IDLE, warning_message(draft, rule, due), about=warning)
        self.claims.write(draft.having(warning=warning))
        self.claims.idle_actions["warn"] += draft.grant.warning != warning

    def _can_suspend(self, workload: AdmittedWorkload, draft: Draft) -> bool:
        """Returns whether an idle claim may be suspended now. The pods are told of an obstacle once."""
        activity, now = draft.activity, self.clock.now()
        if activity is None or not draft.is_settled:
            return False
        obstacle, message = activity.obstacle, activity.message
        if obstacle in ("", Obstacle.FAILED):
            if (retry_at := self.claims.notes[draft.claim.key].suspend_at) > now:
                self._again(workload.key, retry_at)
                return False
            if self.grants.cache.slices.has_host_memory_for([draft.claim]):
                return True
            obstacle, message = Obstacle.NODE_MEMORY, NO_HOST_MEMORY
            self._again(workload.key, now + _RETRY_SECONDS)
        text = f"ResourceClaim {draft.claim.key} is idle, but {cannot_suspend(obstacle, message)}"
        self.claims.tell(draft.claim, Reason.SUSPEND_REFUSED, text, about=obstacle)
        self.claims.write(draft.having(warning=None))
        return False

    def _evict(self, workload: AdmittedWorkload, rule: IdleRule) -> None:
        """Never overrides a disruption budget, since no one is known to wait for the room."""
        self._again(workload.key, self.clock.now() + _RETRY_SECONDS)
        message = f"evicted: its GPUs were idle, and GPUQueue {rule.queue} has an idle.after of {rule.text}"
        status = Status(Reason.IDLE_EVICTED, message)
        self.claims.idle_actions[rule.action] += self.evictions.evict(
            [workload], status, workload.charged.queue
        )

    def _again(self, key: str, when: float) -> None:
        self.grants.inbox.work.add_at(when, Work.IDLE, key)
