"""A world whose claims have grants. A test plays the node, and the part of the controller that wakes."""

from msgspec.structs import replace

from gpuslice.api.grant import APPLIED, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import Activity, Cause, Suspension
from gpuslice.api.times import format_instant
from gpuslice.scheduling.cluster.suspension import state_of
from gpuslice.scheduling.resize import slices_of
from tests.admission.world import World

IDLE = {"after": "30m", "action": "suspend"}
SUSPENDS = {"action": "suspend"}
PROTECTED = {"preemptible": "false"}


class SuspendingWorld(World):
    """It writes the grants that decisions ask for. The node answers only when it is told to."""

    def __init__(self, *args, **config):
        self.writes_grants = True
        super().__init__(*args, **config)

    def submit(self, name, *args, **options):
        self.now += 1  # A pod's start is recorded in whole seconds.
        super().submit(name, *args, **options)

    def run(self):
        super().run()
        while self.writes_grants and (due := [k for k in self.cache.slices.asked if not self._is_pending(k)]):
            self._grant(due[0], self.cache.slices.asked[due[0]].cause)
            assert due[0] not in self.cache.slices.asked
            super().run()

    def bind(self, workload, placements):
        super().bind(workload, placements)
        placed = self._by_key[workload.key].placed
        for index, (pod, host, claims) in enumerate(placed):
            pod = replace(pod, status=replace(pod.status, start_time=format_instant(self.now)))
            placed[index] = pod, host, claims
            self.cache.workloads.set_pod(pod, host)

    # What the node says.

    def report(self, *names, idle=False, **activity):
        """Without this, a slice cannot be suspended."""
        for key in self._keys(*names):
            since = int(self.now) if idle else None
            self._see(key, idle_since=since, **activity)
        self.wait(1)

    def call(self, *names):
        for key in self._keys(*names):
            self._see(key, idle_since=None, waiting_since=self.now)
        self.wait(1)

    def answer(self, *names, refusal="", busy=False):
        """Answers the pending grants of these jobs, or of all. One that is `busy` waits to resume at once.

        A change of the cause alone is never refused.
        """
        for key in filter(self._is_pending, self._keys(*(names or self.running()))):
            self._answer(key, "" if state_of(self._claim(key)).suspension else refusal, busy)
        self.wait(1)

    # What the rest of the controller does, with the node's answer.

    def suspend(self, *names, cause=Cause.IDLE, busy=False, run=True):
        for key in self._keys(*names):
            self._grant(key, cause)
            self._answer(key, "", busy)
        if run:
            self.wait(1)

    def resume(self, *names, run=True):
        for key in self._keys(*names):
            self._grant(key, None)
            self._answer(key, "", False)
        if run:
            self.wait(1)

    # What can be seen, from the claims alone.

    def states(self, name):
        return [state_of(self._claim(key)) for key in self._keys(name)]

    def suspended(self):
        return {n: s.suspension.cause for n in self.running() for s in self.states(n) if s.suspension}

    def suspending(self):
        return {n: s.suspending.cause for n in self.running() for s in self.states(n) if s.suspending}

    def resident(self):
        return {name for name in self.running() if not all(each.suspension for each in self.states(name))}

    def gpu_of(self, name):
        (result,) = self.jobs[name].results
        return result.driver, result.pool, result.device

    def role(self, name):
        (key,) = self._keys(name)
        self._catch_up()
        return next(e.role for e in self.cache.slices.gpu(self.gpu_of(name)).slices if e.claim.key == key)

    def _keys(self, *names):
        return [claim.key for name in sorted(names) for _, _, own in self.jobs[name].placed for claim in own]

    def _place_of(self, key):
        lists = (claims for job in self.jobs.values() for _, _, claims in job.placed)
        return next((own, index) for own in lists for index, each in enumerate(own) if each.key == key)

    def _claim(self, key):
        claims, index = self._place_of(key)
        return claims[index]

    def _is_pending(self, key):
        return any(each.status.pending for each in slices_of(self._claim(key)))

    def _change(self, key, change):
        claims, index = self._place_of(key)
        old = claims[index]
        statuses = device_statuses(old, [(each.result, change(each.status)) for each in slices_of(old)])
        claims[index] = replace(old, status=replace(old.status, devices=tuple(statuses)))
        self.cache.set_claim(claims[index])

    def _see(self, key, **fields):
        def seen(status):
            activity = status.grant.activity or Activity(running_since=int(self.now))
            return replace(status, grant=replace(status.grant, activity=replace(activity, **fields)))

        self._change(key, seen)

    def _grant(self, key, cause):
        def granted(status):
            old, before = status.grant, status.suspended
            begins_again = cause is None and before and not before.cause.keeps_right
            grant = replace(
                old,
                generation=old.generation + 1,
                suspension=cause and Suspension(cause=cause, since=int(self.now)),
                suspension_before=before,
                owned_since=self.now if begins_again else old.owned_since,
            )
            return replace(status, grant=grant)

        self._change(key, granted)

    def _answer(self, key, refusal, busy):
        def answered(status):
            grant, activity = status.grant, status.grant.activity or Activity()
            if not refusal and grant.suspension is None:
                activity = Activity(running_since=int(self.now), host_memory=activity.host_memory)
            elif not (refusal or activity.suspended):
                activity = replace(activity, suspended=True, waiting_since=self.now if busy else None)
            answer = Condition(
                type=APPLIED,
                status=str(not refusal),
                reason=refusal or "Suspended",
                observed_generation=grant.generation,
            )
            return replace(status, grant=replace(grant, activity=activity)).with_condition(answer)

        self._change(key, answered)
