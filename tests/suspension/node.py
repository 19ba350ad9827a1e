"""Plays kube-scheduler, kubelet and the plugin of one node. It can be late, refuse, and resume by itself."""

import math
from collections import Counter
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from gpuslice.api.grant import APPLIED, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import Activity, Cause
from gpuslice.api.times import format_instant
from gpuslice.kube import kinds
from gpuslice.scheduling.resize import slices_of

_SELF_RESUME_SECONDS, _IF_TOLD_TO_WAIT_FOR_ROOM = 10, 60


@dataclass
class Program:
    name: str
    quarters: int
    busy: bool = False
    obstacle: str = ""
    refuses: str = ""
    """The reason with which its node refuses to suspend it."""
    started: bool = False
    suspended: Cause | None = None
    last_call: float = 0
    running_since: float = 0
    waiting_since: float | None = None
    ends_at: float = math.inf
    waits: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    """How long it had run before each suspension."""
    seen: tuple = (0, 0.0)
    """The generation that its node is working on, and when it is done."""
    could_resume: tuple = ("", math.inf)
    """Its claim's version, and since when that has stood with its room free and a call waiting."""

    @property
    def key(self):
        return f"{self.name.split('-')[0]}/{self.name}"

    def call(self, now, busy):
        self.busy = busy
        if not self.suspended:
            self.last_call = now
        elif self.waiting_since is None:
            self.waiting_since = now

    def rest(self, now):
        if self.busy and not self.suspended:
            self.last_call = now
        self.busy = False

    def resume(self, now):
        if self.waiting_since is not None:
            self.waits.append(now - self.waiting_since)
            self.last_call = now
        self.suspended, self.waiting_since, self.running_since = None, None, now


class Node:
    """Fails the test if it is asked to start or resume a slice in room that is taken."""

    def __init__(self, rig):
        self._rig, self.is_down, self.resumes_by_itself, self.self_resumes = rig, False, False, 0
        self.delay = lambda: 0
        """How long it takes over each grant."""
        self.refuses_resume = lambda: False

    def step(self):
        """Returns whether anything changed."""
        changed = [self._step(each) for each in list(self._rig.programs.values())]
        return any(changed)

    def next_time(self):
        now, times = self._rig.now, [math.inf]
        for each in self._rig.programs.values():
            slices = slices_of(self._rig.claim(each.name))
            watch = (slices and slices[0].status.grant.watch_idle) or math.inf
            times += [each.ends_at, each.seen[1], math.inf if each.busy else each.last_call + watch]
            times.append((each.waiting_since or math.inf) + _SELF_RESUME_SECONDS)
            times.append(each.could_resume[1] + _IF_TOLD_TO_WAIT_FOR_ROOM)
        return min(each for each in times if each > now)

    def _step(self, program):
        rig, now = self._rig, self._rig.now
        if now >= program.ends_at:
            rig.end(program.name)
            return True
        slices = slices_of(claim := rig.claim(program.name))
        if not program.started:
            return self._start(program, slices)
        if self.is_down:
            return False
        changes = [(each.result, each.status) for each in slices]
        if any(each.status.pending for each in slices):
            if program.seen[0] != (generation := sum(each.status.grant.generation for each in slices)):
                program.seen = generation, now + self.delay()
            if now < program.seen[1]:
                return False
            status, reason = self._apply(program, slices)
            answer = Condition(type=APPLIED, status=status, reason=reason, message="the node says so")
            changes = [
                (result, each.with_condition(replace(answer, observed_generation=each.grant.generation)))
                for result, each in changes
            ]
        elif self._may_resume_by_itself(program, slices):
            self.self_resumes += 1
            program.resume(now)
        changes = [(result, self._with_activity(program, each)) for result, each in changes]
        if changes == [(each.result, each.status) for each in slices]:
            return False
        statuses = msgspec.to_builtins(device_statuses(claim, changes))
        rig.api.change(kinds.CLAIMS, program.key, {"status": {"devices": statuses}})
        return True

    def _start(self, program, slices):
        rig = self._rig
        if rig.api.read(kinds.PODS, program.key).spec.scheduling_gates or not slices:
            return False
        if not self._fits(program, slices):
            assert self.self_resumes, f"{program.name} was placed in room that is taken"
            return False
        program.started, program.last_call, program.running_since = True, rig.now, rig.now
        status = {"phase": "Running", "startTime": format_instant(rig.now)}
        rig.api.change(kinds.PODS, program.key, {"spec": {"nodeName": "a"}, "status": status})
        return True

    def _apply(self, program, slices):
        grant, now = slices[0].status.grant, self._rig.now
        wanted = grant.suspension
        assert all(each.status.grant.suspension == wanted for each in slices), "a claim goes as one"
        assert bool(grant.suspension_before) == bool(program.suspended) or self.self_resumes
        if grant.figures != grant.before:
            assert wanted == grant.suspension_before, "one generation changes one thing"
            return "True", "Resized"
        if wanted is None:
            if program.suspended:
                fits = self._fits(program, slices)
                assert fits or self.self_resumes, f"{program.name} was resumed in room that is taken"
                if not fits or self.refuses_resume():
                    return "False", "NoRoom"
                program.resume(now)
            return "True", "Resumed"
        if not program.suspended:
            if program.obstacle or program.refuses:
                return "False", program.obstacle or program.refuses
            if wanted.cause is Cause.IDLE and self._activity(program, grant).idle_since is None:
                return "False", "NotIdle"
            program.runs.append(now - program.running_since)
            program.waiting_since = now if program.busy else None
        elif program.refuses:
            return "False", program.refuses
        program.suspended = wanted.cause
        return "True", "Suspended"

    def _may_resume_by_itself(self, program, slices):
        now, said = self._rig.now, slices[0].status.wake_delay
        if not (
            self.resumes_by_itself
            and program.waiting_since is not None
            and program.suspended.keeps_right
            and program.suspended is not Cause.HELD
            and (said is None or said.reason == "WaitingForRoom")
            and self._fits(program, slices)
        ):
            program.could_resume = "", math.inf
            return False
        if program.could_resume[0] != (version := slices[0].claim.metadata.resource_version):
            program.could_resume = version, now
        if said:
            return now >= program.could_resume[1] + _IF_TOLD_TO_WAIT_FOR_ROOM
        return now >= program.waiting_since + _SELF_RESUME_SECONDS

    def _fits(self, program, slices):
        used = Counter()
        for each in self._rig.programs.values():
            if each is program or (each.started and not each.suspended):
                for one in slices_of(self._rig.claim(each.name)):
                    used[one.device] += one.status.in_force.compute
        return all(used[each.device] <= 100 for each in slices)

    def _with_activity(self, program, status):
        if status.grant.watch_idle is None:
            assert not program.suspended, f"no one would hear that {program.name} waits"
            return status
        return replace(status, grant=replace(status.grant, activity=self._activity(program, status.grant)))

    def _activity(self, program, grant):
        is_idle = not program.busy and self._rig.now >= program.last_call + (grant.watch_idle or math.inf)
        return Activity(
            generation=grant.generation,
            suspended=bool(program.suspended),
            running_since=int(program.running_since),
            idle_since=int(program.last_call) if is_idle and program.waiting_since is None else None,
            waiting_since=program.waiting_since,
            host_memory=program.quarters * 19 << 30,
            obstacle=program.obstacle,
            message=program.obstacle and "avoid that",
        )
