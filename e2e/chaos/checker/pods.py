"""Each pod's life: that it starts and ends in time, that nothing kills it, and that its gang starts whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.shares import DRIVER
from e2e.chaos.checker.watch import Event

MOST_PASSED = 400
"""Ten times as many pods as the long run has at once."""
JOB_LABEL = "chaos.gpuslice.dev/job"
"""Names the Deployment or Job that a pod is made for."""
NEVER_BOUND = "never-bound"
"""The name of the PersistentVolumeClaim for which there will be no volume."""
_EXIT_CODES = {3: Kind.STATE_LOST, 4: Kind.OUT_OF_MEMORY}
"""Of tenant.c."""
_TOGETHER = 1
"""Seconds, within which the members of a gang that goes whole are evicted."""


@dataclass(eq=False)
class Life:
    """When each thing was first seen of a pod."""

    name: str
    namespace: str
    created: float
    has_claim: bool
    born_gated: bool
    gang: str
    gang_size: int
    gang_minimum: int
    job: str
    owner: str
    """Its owner's kind, if it has one."""
    priority: int
    heavy: bool
    """It requests memory, and a pod of the run that does so requests over half of a node's."""
    lacks_volume: bool
    pinned: bool
    """It was created with a node."""
    protected: bool
    claim: str = ""
    node: str = ""
    without_room: float = 0
    """For how long, in all, it could not have started."""
    released: float | None = None
    bound: float | None = None
    started: float | None = None
    ended: float | None = None
    doomed: float | None = None
    """It was deleted or evicted."""
    gone: float | None = None
    evicted: bool = False
    """Someone other than its user removed it before it had ended."""
    stranded: bool = False
    """Kubelet cannot end it, through no fault of gpuslice."""
    start_failed: bool = False
    false_starts: int = 0
    """Containers that were made for it and never ran."""

    @property
    def over(self) -> bool:
        return bool(self.ended or self.doomed)

    @property
    def placed(self) -> float:
        """When it was given its room, or else infinity."""
        return (self.started if self.pinned else self.bound) or math.inf


def is_stranded(pod: dict) -> bool:
    """Whether the pod was deleted on its node before its claim had been made from the template.

    No claim is made for a deleted pod, and kubelet 1.34 then fails for ever to unprepare it. Only a pod that
    was created with its node can get there, since any other is bound after its claims are allocated.
    """
    meta, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    templated = {
        each["name"] for each in spec.get("resourceClaims", ()) if "resourceClaimTemplateName" in each
    }
    made = {each["name"] for each in status.get("resourceClaimStatuses", ())}
    waits_for_kubelet = "deletionTimestamp" in meta and spec.get("nodeName") and not meta.get("finalizers")
    return bool(waits_for_kubelet and templated - made)


def was_spare(member: Life, lives: Mapping[str, Life]) -> bool:
    """Its gang had its minimum just after it was evicted."""
    after = (member.doomed or math.inf) + _TOGETHER
    peers = (each for each in lives.values() if each.gang == member.gang and each.placed <= after - _TOGETHER)
    return (
        bool(member.gang) and sum((each.doomed or math.inf) > after for each in peers) >= member.gang_minimum
    )


class Pods:
    def __init__(self, findings: Findings, patience: float, is_allocated: Callable[[str], bool]) -> None:
        self._findings, self._patience = findings, patience
        self._is_allocated = is_allocated
        self._dismissed: dict[str, float] = {}
        self._gangs: dict[str, list[Life]] = defaultdict(list)
        self._failed_jobs: dict[str, tuple[str, float]] = {}
        self.lives: dict[str, Life] = {}

    def dismiss(self, names: Iterable[str], at: float) -> None:
        """Their user is about to delete these pods, or the Deployments and Jobs of these names."""
        for name in names:
            self._dismissed.setdefault(name, at)

    def see(self, event: Event) -> None:
        pod, at = event.object, event.at
        life = self.lives.get(pod["metadata"]["name"]) or self._meet(pod, at)
        status = pod.get("status", {})
        if not life.released and not _is_gated(pod):
            if life.born_gated and life in self._gangs.get(life.gang, ()):
                self._check_release(life, at)
            life.released = at
        for each in (*pod["spec"].get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())):
            life.claim = each.get("resourceClaimName", life.claim)
        life.node = pod["spec"].get("nodeName", "")
        life.bound = life.bound or (at if life.node else None)
        if not life.doomed and (event.deleted or "deletionTimestamp" in pod["metadata"]):
            life.doomed = at
            life.evicted = not life.ended and at < self._dismissed.get(life.job or life.name, math.inf)
        if not life.doomed:
            self._check_containers(life, status, at)
        if status.get("phase") in ("Succeeded", "Failed"):
            life.ended = life.ended or at
        life.stranded = life.pinned and is_stranded(pod) and (life.stranded or not event.deleted)
        life.gone = at if event.deleted else None

    def see_job(self, event: Event) -> None:
        for each in event.object.get("status", {}).get("conditions", ()):
            if each["type"] in ("FailureTarget", "Failed") and each["status"] == "True":
                self._failed_jobs.setdefault(event.object["metadata"]["name"], (each["reason"], event.at))

    def finish(self, now: float) -> None:
        """By now every pod should have gone."""
        started = [life for life in self.lives.values() if life.started]
        for life in self.lives.values():
            served = life.started or life.ended or life.doomed or now
            waited = served - life.created - life.without_room
            lingered = (life.gone or now) - (life.doomed or now)
            passed = sum(life.created < each.created and each.started < served for each in started)
            if passed > MOST_PASSED:
                message = f"{passed} pods that came later started before it"
                self._findings.add(Kind.STARVED, life.name, message, served)
            if waited > self._patience:
                self._stuck(life, f"it waited {waited:.0f} s to start, while there was room for it", served)
            elif life.stranded:
                continue
            elif lingered > self._patience:
                self._stuck(life, f"it was still there {lingered:.0f} s after it was deleted", now)
            elif not life.gone:
                self._stuck(life, "it was still there at the end", now)
        for name, members in self._gangs.items():
            for message, at in self._halves(members, now):
                self._findings.add(Kind.HALF_GANG, name, message, at, (each.name for each in members))
        for name, (reason, at) in self._failed_jobs.items():
            pods = [life for life in self.lives.values() if life.job == name]
            if at < self._dismissed.get(name, math.inf) and not any(life.start_failed for life in pods):
                message = f"it ended in {reason}, after {sum(life.evicted for life in pods)} evictions"
                self._findings.add(Kind.JOB_FAILED, name, message, at)

    def _meet(self, pod: dict, at: float) -> Life:
        meta, spec = pod["metadata"], pod["spec"]
        volumes = [each.get("persistentVolumeClaim", {}).get("claimName") for each in spec.get("volumes", ())]
        labels = meta.get("labels", {})
        life = self.lives[meta["name"]] = Life(
            name=meta["name"],
            namespace=meta["namespace"],
            created=at,
            has_claim=bool(pod["spec"].get("resourceClaims")),
            born_gated=_is_gated(pod),
            gang=labels.get(f"{DRIVER}/gang", ""),
            gang_size=int(labels.get(f"{DRIVER}/gang-size", 0)),
            gang_minimum=int(labels.get(f"{DRIVER}/gang-min-size") or labels.get(f"{DRIVER}/gang-size", 0)),
            job=labels.get(JOB_LABEL, ""),
            owner=next((each["kind"] for each in meta.get("ownerReferences", ())), ""),
            priority=spec.get("priority", 0),
            heavy=any("memory" in e.get("resources", {}).get("requests", {}) for e in spec["containers"]),
            lacks_volume=NEVER_BOUND in volumes,
            pinned=bool(spec.get("nodeName")),
            protected=(meta.get("annotations", {}) | labels).get(f"{DRIVER}/preemptible") == "false",
        )
        if life.gang:
            if len(self._gangs[life.gang]) < life.gang_size:  # Any more replace members that were evicted.
                self._gangs[life.gang].append(life)
        elif life.born_gated and not life.has_claim:
            self._findings.add(Kind.BYSTANDER, life.name, "it uses no GPU, and was gated", at)
        return life

    def _check_containers(self, life: Life, status: dict, at: float) -> None:
        for container in status.get("containerStatuses", ()):
            end, last = container["state"].get("terminated", {}), container.get("lastState", {})
            if _was_cut_short(end):
                life.start_failed = True  # Only a Deployment's container is then started again.
                return
            if not life.started and ("waiting" in last or _was_cut_short(last.get("terminated", {}))):
                # Kubelet died between making the container and starting it, and has made another.
                life.start_failed, life.false_starts = True, container["restartCount"]
            if end or "running" in container["state"]:
                life.started = life.started or at
            failure = end or last.get("terminated", {})
            if kind := _EXIT_CODES.get(failure.get("exitCode")):
                self._findings.add(kind, life.name, failure.get("message", "").strip(), at)
                return
            if container.get("restartCount", 0) > life.false_starts:
                self._harm(life, f"its container was restarted after {container.get('lastState')}", at)
            elif end.get("exitCode"):
                self._harm(
                    life, f"it ended with {end['exitCode']}: {end.get('message', end.get('reason'))}", at
                )
        if status.get("phase") == "Failed":
            self._harm(life, f"it failed: {status.get('reason')}: {status.get('message')}", at)

    def _check_release(self, life: Life, at: float) -> None:
        """Before the first gate comes off, all members exist and have their GPUs."""
        members = self._gangs[life.gang]
        if any(each.doomed or (each.born_gated and each.released) for each in members):
            return
        lacking = [
            each.name
            for each in members
            if each.has_claim and not each.bound and not self._is_allocated(each.name)
        ]
        if lacking or len(members) < life.gang_size:
            message = (
                f"the gate of {life.name} came off when {len(members)} of {life.gang_size} members existed, "
                f"and {len(lacking)} of those had no allocation"
            )
            self._findings.add(Kind.HALF_GANG, life.gang, message, at, (each.name for each in members))

    def _halves(self, members: list[Life], now: float) -> Iterator[tuple[str, float]]:
        """Ways in which it was neither all there nor all away, for half as long as a pod may wait."""
        if any(each.lacks_volume for each in members) and any(each.bound for each in members):
            yield "a member was bound, though another's volume never can be", min(e.placed for e in members)
        holders = [each for each in members if each.has_claim]
        if binds := [each.bound for each in holders if each.bound]:
            dissolved = min((each.doomed for each in members if each.doomed), default=now)
            lag = max(each.bound or dissolved for each in members) - min(binds)
            if lag > self._patience / 2:
                yield f"some members were bound for {lag:.0f} s while others were not", min(binds)
        evicted = (each for each in members if each.evicted and not was_spare(each, self.lives))
        if evictions := [each.doomed for each in evicted if each.doomed]:
            lag = max((each.doomed or now for each in members if each.bound), default=0) - min(evictions)
            if lag > self._patience / 2:
                yield f"some members ran on for {lag:.0f} s after another was evicted", min(evictions)

    def _harm(self, life: Life, message: str, at: float) -> None:
        self._findings.add(Kind.KILLED if life.has_claim else Kind.BYSTANDER, life.name, message, at)

    def _stuck(self, life: Life, message: str, at: float) -> None:
        self._findings.add(Kind.STUCK, life.name, message, at)


def _was_cut_short(end: dict) -> bool:
    """Whether kubelet died while it started the container."""
    return end.get("reason") == "StartError" and "context canceled" in end.get("message", "")


def _is_gated(pod: dict) -> bool:
    return any(gate["name"].startswith(DRIVER) for gate in pod["spec"].get("schedulingGates", ()))
