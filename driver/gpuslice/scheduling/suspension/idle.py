"""Applies a queue's `idle` policy. Nothing is done to a pod before the time of which it was warned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.api.core import Pod
from gpuslice.api.suspension import Activity, IdleWarning
from gpuslice.api.times import format_instant, parse_instant
from gpuslice.scheduling.quota.policies import IdleRule
from gpuslice.scheduling.suspension.draft import Draft

_NOTICE = 0.25  # of `after`
_NOTICE_IF_REPEATED = 60.0
_WHILE_STARTING = 30.0  # How often a pod is looked at whose containers have yet to start.
_IDLE_AMONG_PEERS, _OF_A_TURN = 5.0, 0.1
_WITH_NO_RULE = 86_400.0  # Idleness is then of no interest, and each change of it would be a write.
_WILL = {
    "warn": "End the pod if it no longer needs its GPU",
    "suspend": "It will be suspended at {} unless it makes one, and its next call will resume it",
    "evict": "The pod will be evicted at {} unless it makes one",
}


@dataclass(frozen=True, slots=True)
class IdleStep:
    """Says what is to be done now about claims that are treated as one."""

    is_idle: bool = False
    """Whether they have been idle for long enough to be warned. If not, any warning is void."""
    warn_of: int | None = None
    """The time of the action, if their pods are to be warned now."""
    is_due: bool = False
    next_time: float = math.inf


def takes_turns(rule: IdleRule) -> bool:
    return rule.action == "suspend" and rule.oversubscription > 1


def watch_idle(rule: IdleRule | None) -> float:
    """Returns after how many seconds without a CUDA call the node is to report a slice as idle."""
    if rule is None:
        return _WITH_NO_RULE
    until_warning = rule.after - _notice(rule)
    if takes_turns(rule):
        return min(until_warning, _IDLE_AMONG_PEERS, rule.turn * _OF_A_TURN)
    return until_warning


def idle_since(activity: Activity | None) -> int | None:
    """Returns since when a running slice has been idle. One that was resumed by hand begins again."""
    if activity is None or activity.suspended or activity.idle_since is None:
        return None
    return max(activity.idle_since, activity.running_since)


def started_at(pods: Sequence[Pod]) -> float:
    """Returns when the last of these pods' containers are known to have started, or infinity if not yet."""
    if any(pod.status.phase == "Pending" for pod in pods):
        return math.inf
    met = (each for pod in pods for each in pod.status.conditions if each.status == "True")
    times = (each.last_transition_time for each in met if each.type in ("Initialized", "ContainersReady"))
    return max(map(parse_instant, filter(None, times)), default=0)


def next_step(
    drafts: Sequence[Draft], rule: IdleRule, now: float, *, has_warned: bool, started: float
) -> IdleStep:
    """Decides on claims that are idle only if all are.

    Unless this leader `has_warned` of it, an action is announced again: the last one's event may be lost.
    The time before their pods `started` counts only towards a suspension, which loses nothing.
    """
    starts = [idle_since(each.activity) for each in drafts]
    if None in starts:
        return IdleStep()
    if (earliest := 0 if rule.action == "suspend" else started) == math.inf:
        return IdleStep(next_time=now + _WHILE_STARTING)
    notice, end = _notice(rule), max([earliest, *filter(None, starts)]) + rule.after
    if now < end - notice:
        return IdleStep(next_time=end - notice)
    due = math.ceil(max(end, now + notice))
    told = [each.grant.warning for each in drafts]
    stands = all(
        one and one == warning_for(each, rule, one.due) for one, each in zip(told, drafts, strict=True)
    )
    promised = max((each.due for each in told if each), default=0)
    if rule.action == "warn":
        return IdleStep(True, None if stands else due)
    if stands and end <= promised <= due:  # Otherwise the rule has changed since.
        if has_warned:
            return IdleStep(True, is_due=now >= promised, next_time=promised if now < promised else math.inf)
        due = max(promised, math.ceil(now + min(notice, _NOTICE_IF_REPEATED)))
    return IdleStep(True, due, next_time=due)


def warning_for(draft: Draft, rule: IdleRule, due: int) -> IdleWarning:
    last_call = draft.activity.idle_since if draft.activity else None
    return IdleWarning(idle_since=last_call or 0, action=rule.action, due=due)


def warning_message(draft: Draft, rule: IdleRule, due: int) -> str:
    since = format_instant(idle_since(draft.activity) or 0)
    facts = (
        f"ResourceClaim {draft.claim.key} has made no CUDA call since {since}, and GPUQueue {rule.queue} "
        f"has an idle.after of {rule.text}"
    )
    return f"{facts}. {_WILL[rule.action].format(format_instant(due))}"


def _notice(rule: IdleRule) -> float:
    return 0 if rule.action == "warn" else rule.after * _NOTICE
