"""Reads from a slice's grant whether it is suspended, for `top`, `why` and the web page. No I/O."""

from typing import Literal

import msgspec

from gpuslice.api.grant import GrantStatus
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import Activity, IdleWarning
from gpuslice.api.times import format_instant


class SuspensionState(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """This is part of the commands' JSON, which is public: add keys, but change none."""

    phase: Literal["suspending", "suspended", "resuming"]
    """Only a slice that is `suspended` leaves its room to others, and costs its queue nothing."""
    cause: str
    since: str
    keeps_room: bool
    """Whether it may take its room back, or else must wait until that is free."""
    waiting_since: str | None
    """Since when a CUDA call has waited for it to resume."""
    host_memory: int


def suspension_state(status: GrantStatus | None) -> SuspensionState | None:
    """Returns None for a slice that runs, and is to go on running."""
    if status is None:
        return None
    grant, activity = status.grant, status.grant.activity or Activity()
    phase: Literal["suspending", "suspended", "resuming"]
    if suspension := status.suspended:
        phase = "suspended"
    elif status.pending and (suspension := grant.suspension):
        phase = "suspending"
    elif status.pending and (suspension := grant.suspension_before):
        phase = "resuming"
    else:
        return None
    return SuspensionState(
        phase=phase,
        cause=str(suspension.cause),
        since=_instant(suspension.since),
        keeps_room=suspension.cause.keeps_right,
        waiting_since=None if activity.waiting_since is None else _instant(activity.waiting_since),
        host_memory=activity.host_memory,
    )


def is_suspended(state: SuspensionState | None) -> bool:
    return state is not None and state.phase == "suspended"


def is_in_lent_room(status: GrantStatus | None) -> bool:
    return status is not None and status.grant.borrows and not status.suspended


def obstacle_of(status: GrantStatus | None) -> str:
    return status.grant.activity.obstacle if status and status.grant.activity else ""


def refusal_to_resume(status: GrantStatus) -> Condition | None:
    answer = status.answer
    return answer if answer and answer.status != "True" and not status.grant.suspension else None


def current_warning(status: GrantStatus) -> IdleWarning | None:
    """Returns what the pod has been told will happen to its idle slice, unless it has made a call since."""
    warning, activity = status.grant.warning, status.grant.activity
    return warning if warning and activity and warning.idle_since == activity.idle_since else None


def _instant(seconds: float) -> str:
    """A node with a wrong clock must not spoil the whole report."""
    return format_instant(min(max(seconds, 0), 1 << 37))
