"""Reads a GPUQueue's `idle` and `reclaim` policies, each of which the queues below it inherit whole."""

from typing import Literal, NamedTuple

from gpuslice.api.errors import BadInput
from gpuslice.api.queue import IdlePolicy, ReclaimPolicy
from gpuslice.api.times import parse_duration

_TURN, _EVICT_AFTER = "5m", "1h"
_MAX_OVERSUBSCRIPTION = 16


class IdleRule(NamedTuple):
    """Holds an `idle` policy in seconds, with the queue that states it."""

    after: float
    text: str
    """`after`, as it was written."""
    action: Literal["warn", "suspend", "evict"]
    oversubscription: float
    """The ratio, which is 1 unless the action is to suspend."""
    turn: float
    queue: str


class ReclaimRule(NamedTuple):
    """Holds a `reclaim` policy in seconds."""

    suspends: bool = False
    evict_after: float = parse_duration(_EVICT_AFTER)


def read_idle(queue: str, policy: IdlePolicy) -> IdleRule:
    """Returns the queue's own rule. Raises `BadInput`."""
    after, turn = _seconds("idle.after", policy.after), _seconds("idle.turn", policy.turn or _TURN)
    if not 1 <= policy.oversubscription <= _MAX_OVERSUBSCRIPTION:
        raise BadInput(
            f"idle.oversubscription is {policy.oversubscription:g}: give 1 to {_MAX_OVERSUBSCRIPTION}"
        )
    ratio = policy.oversubscription if policy.action == "suspend" else 1
    return IdleRule(after, policy.after, policy.action, ratio, turn, queue)


def read_reclaim(policy: ReclaimPolicy) -> ReclaimRule:
    """Returns the queue's own rule. Raises `BadInput`."""
    evict_after = _seconds("reclaim.evictAfter", policy.evict_after or _EVICT_AFTER)
    return ReclaimRule(policy.action == "suspend", evict_after)


def _seconds(field: str, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{field}: {error}") from None
    if not seconds:
        raise BadInput(f"{field} is {text}: give a longer time")
    return seconds
