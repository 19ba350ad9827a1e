"""Explains why a Job, a Deployment or the like has no pods, or fewer than it should. No I/O."""

import re
from collections.abc import Sequence

from gpuslice.commands.diagnosis.objects import Event
from gpuslice.commands.targets.owner import Owner
from gpuslice.commands.targets.ownership import KUEUE, Owned
from gpuslice.commands.why.answer import Answer, State

_LOCAL_QUEUE = f"{KUEUE}/queue-name"
_SUSPEND = ("spec.suspend", "spec.runPolicy.suspend")
_COUNTS = ("spec.replicas", "spec.parallelism", "status.desiredNumberScheduled")
# Kubernetes says FailedCreate, Kubeflow FailedCreatePod, and KubeRay FailedToCreateWorkerPod.
_FAILED_CREATE = re.compile("Failed(To)?Create|CreationFailed")
_FIXES = (
    ("quota", "Free that ResourceQuota or have it raised, or give the pods what it requires."),
    ("failed calling webhook", "That webhook does not answer: ask an admin to run `gpuslice doctor`."),
    ("", "Correct the pod template, or ask an admin about the policy that the message names."),
)


def explain_owner(owned: Owned, warnings: Sequence[Event]) -> Answer | None:
    """Returns what the pods alone do not tell, if anything. `warnings` has the latest last."""
    root, runs = owned.root, bool(owned.live_pods)
    if root.metadata.deletion_timestamp:
        return Answer(state=State.ENDING, ok=True, reason="Terminating", summary="it has been deleted")
    if ended := _ended(root, "it"):
        return ended
    active = [each for each in (root, *owned.between) if not _ended(each, "")]
    if root.kind == "CronJob":  # Its own suspension holds back only the next Job.
        active.remove(root)
    return (
        next(filter(None, (_suspended(each, owned) for each in active)), None)
        or next(filter(None, (_cannot_create(each, owned, warnings) for each in active[::-1])), None)
        or (None if runs else _without_pods(owned, warnings))
    )


def latest_job(owned: Owned) -> Owner | None:
    jobs = (each for each in owned.between if each.kind == "Job")
    return max(jobs, key=lambda job: (job.metadata.creation_timestamp, job.metadata.name), default=None)


def _subject(owner: Owner, owned: Owned) -> str:
    return "it" if owner is owned.root else f"its {owner}"


def _ended(owner: Owner, subject: str) -> Answer | None:
    if failed := owner.condition("Failed", "FailureTarget"):
        return Answer(
            state=State.ENDED,
            reason="Failed",
            summary=f"{subject} has failed",
            message=": ".join(filter(None, (failed.reason, failed.message))),
            fix=f"See `kubectl describe {owner.reference}`, and create it again.",
        )
    if owner.condition("Complete", "Completed", "Succeeded", "SuccessCriteriaMet", "Finished"):
        return Answer(state=State.ENDED, ok=True, reason="Succeeded", summary=f"{subject} has finished")
    return None


def _suspended(owner: Owner, owned: Owned) -> Answer | None:
    if not (field := next((each for each in _SUSPEND if owner.field(each) is True), None)):
        return None
    subject = _subject(owner, owned)
    held = [
        each for each in owned.between if each.api_version.startswith(f"{KUEUE}/") and not _ended(each, "")
    ]
    if not (held or _LOCAL_QUEUE in owner.metadata.labels):
        fix = f"To start it, set {field} to false with `kubectl edit {owner.reference}`."
        return Answer(state=State.WAITING, reason="Suspended", summary=f"{subject} is suspended", fix=fix)
    if held and held[0].field("spec.active") is False:
        fix = f"Its {held[0]} has been deactivated: set its spec.active to true."
    elif held:
        fix = (
            f"Kueue starts it on admission: see `kubectl describe workload.{KUEUE}/{held[0].metadata.name}`."
        )
    else:
        fix = f"Check that Kueue runs, and has a LocalQueue {owner.metadata.labels[_LOCAL_QUEUE]} here."
    return Answer(
        state=State.WAITING,
        reason="HeldByKueue",
        summary=f"{subject} is suspended until Kueue admits it",
        message=_kueues_cause(held[0]) if held else "",
        fix=fix,
    )


def _kueues_cause(workload: Owner) -> str:
    conditions = (workload.condition("Evicted"), workload.condition("QuotaReserved", status="False"))
    causes = [each.message for each in conditions if each and each.message]
    checks = workload.field("status.admissionChecks")
    for check in checks if isinstance(checks, list) and workload.condition("QuotaReserved") else ():
        if isinstance(check, dict) and check.get("state") != "Ready":
            causes.append(f"admission check {check.get('name')} is {check.get('state')}")
    return "; ".join(dict.fromkeys(causes))


def _cannot_create(owner: Owner, owned: Owned, warnings: Sequence[Event]) -> Answer | None:
    if owner.kind == "ReplicaSet" or owner.condition("ReplicaFailure"):  # That outlasts events.
        failure = owner.condition("ReplicaFailure")
        message = failure.message if failure and _FAILED_CREATE.search(failure.reason) else ""
    else:
        message = _unresolved_failure(owner, owned, warnings)
    if not message:
        return None
    return Answer(
        state=State.WAITING,
        reason="FailedCreate",
        summary=f"{_subject(owner, owned)} cannot create {'more' if owned.live_pods else 'its'} pods",
        message=message,
        fix=next(fix for words, fix in _FIXES if words in message) + " It is tried again by itself.",
    )


def _unresolved_failure(owner: Owner, owned: Owned, warnings: Sequence[Event]) -> str:
    """Returns the latest failure to create something, unless the owner has since got what it wanted."""
    uid = owner.metadata.uid
    failures = [e for e in warnings if e.involved_object.uid == uid and _FAILED_CREATE.search(e.reason)]
    if not failures:
        return ""
    made = [
        each
        for each in (*owned.pods, *owned.between)
        if any(reference.uid == uid for reference in each.metadata.owner_references)
    ]
    if (wanted := _pods_wanted(owner)) is None:
        lasts = all((each.metadata.creation_timestamp or "") <= failures[-1].order[0] for each in made)
    else:
        lasts = len({each.key for each in made} & {pod.key for pod in owned.live_pods}) < wanted
    return failures[-1].message if lasts else ""


def _pods_wanted(owner: Owner) -> int | None:
    """Returns how many pods of its own the owner should have now, if it is of a kind that we know."""
    if not owner.api_version.startswith(("apps/", "batch/")):
        return None
    wanted = next((number for path in _COUNTS if (number := owner.number(path)) is not None), None)
    if wanted is not None and (completions := owner.number("spec.completions")) is not None:
        return min(wanted, completions - (owner.number("status.succeeded") or 0))
    return wanted


def _without_pods(owned: Owned, warnings: Sequence[Event]) -> Answer:
    root = owned.root
    if root.kind == "CronJob" and (between_runs := _between_runs(owned, warnings)):
        return between_runs
    if 0 in (root.number("spec.replicas"), root.number("spec.parallelism")):
        return Answer(state=State.ENDED, ok=True, reason="ScaledToZero", summary="it is scaled to zero")
    if root.field("spec.paused") is True:
        fix = f"Run `kubectl rollout resume {root.reference}`."
        return Answer(state=State.WAITING, reason="Suspended", summary="it is paused", fix=fix)
    uids = {each.metadata.uid for each in (root, *owned.between)}
    said = [f"{each.reason}: {each.message}" for each in warnings if each.involved_object.uid in uids]
    unmet = [
        f"{each.type}: {each.message}"
        for each in root.conditions()
        if each.status == "False" and each.message
    ]
    return Answer(
        state=State.WAITING,
        reason="NoPods",
        summary="it has no pod that runs or waits",
        message=next(reversed([*unmet, *said]), ""),
        fix=f"Run this again in a moment. If it lasts, see `kubectl describe {root.reference}`, and check "
        "that the controller of its kind runs.",
    )


def _between_runs(owned: Owned, warnings: Sequence[Event]) -> Answer | None:
    """Explains a CronJob, unless its latest Job has yet to end."""
    root, job = owned.root, latest_job(owned)
    ended = _ended(job, f"its latest {job}") if job else None
    if job and not ended:
        return None
    if problem := _suspended(root, owned) or _cannot_create(root, owned, warnings):
        return problem
    if ended and not ended.ok:
        return ended
    return Answer(
        state=State.WAITING,
        ok=True,
        reason="NotDue",
        summary=f"its next Job is not due yet, by the schedule {root.field('spec.schedule')}",
        notes=(ended.summary,) if ended else (),
    )
