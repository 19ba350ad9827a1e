"""Drafts the next grants of one claim, whose slices are suspended and resumed together."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import msgspec

from gpuslice.api.grant import SUSPENSION_GRANTED, Grant, GrantStatus
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Activity, Cause, Suspension, SuspensionReason
from gpuslice.scheduling.resize import Slice, slices_of


class Statement(NamedTuple):
    """Holds what the controller says in the condition `SuspensionGranted`."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Draft:
    """Holds a claim's slices as the API shows them, and the grants that are to replace theirs."""

    slices: tuple[Slice, ...]
    grants: tuple[Grant, ...]
    statement: Statement | None = None

    @classmethod
    def of(cls, claim: ResourceClaim) -> Self | None:
        """Returns a draft that changes nothing, or None if the claim holds no GPU of ours."""
        slices = tuple(slices_of(claim))
        return cls(slices, tuple(each.status.grant for each in slices)) if slices else None

    @property
    def claim(self) -> ResourceClaim:
        return self.slices[0].claim

    @property
    def status(self) -> GrantStatus:
        return self.slices[0].status

    @property
    def grant(self) -> Grant:
        return self.grants[0]

    @property
    def activity(self) -> Activity | None:
        return self.status.grant.activity

    @property
    def suspension(self) -> Suspension | None:
        return self.status.suspended

    @property
    def said(self) -> Statement:
        """Returns what the condition says so far."""
        condition = self.status.condition(SUSPENSION_GRANTED)
        return Statement(condition.reason, condition.message) if condition else Statement("", "")

    @property
    def is_settled(self) -> bool:
        """Returns whether a new generation may be written: no answer is awaited, and no resize is open."""
        statuses = (each.status for each in self.slices)
        return not self.is_new_generation and not any(
            each.pending or each.grant.provisional or each.grant.joint for each in statuses
        )

    @property
    def is_new_generation(self) -> bool:
        return self.grant.generation != self.status.grant.generation

    @property
    def is_change(self) -> bool:
        pairs = zip(self.slices, self.grants, strict=True)
        return self.statement is not None or any(each.status.grant != grant for each, grant in pairs)

    @property
    def was_resumed_by_node(self) -> bool:
        """Returns whether the slice runs although the last grant that its node applied has it suspended."""
        granted = self.status.suspension_in_force
        return granted is not None and self.activity is not None and not self.activity.suspended

    def having(self, **fields: Any) -> Self:
        return replace(self, grants=tuple(msgspec.structs.replace(each, **fields) for each in self.grants))

    def saying(self, reason: SuspensionReason, message: str) -> Self:
        return replace(self, statement=Statement(reason, message))

    def suspended(self, cause: Cause, message: str, now: float) -> Self:
        """Returns a generation that suspends the slice, or changes the cause. See `is_settled`."""
        return self._next(Suspension(cause=cause, since=int(now)), message, now)

    def resumed(self, message: str, now: float) -> Self:
        """Returns a generation in which the slice runs. See `is_settled`."""
        return self._next(None, message, now).having(resume_asked_at=None)

    def _next(self, suspension: Suspension | None, message: str, now: float) -> Self:
        grants = tuple(
            msgspec.structs.replace(
                grant,
                generation=grant.generation + 1,
                figures=each.status.in_force,
                before=each.status.in_force,
                suspension=suspension,
                suspension_before=each.status.suspended,
                warning=None,
            )
            for each, grant in zip(self.slices, self.grants, strict=True)
        )
        draft = replace(self, grants=grants).saying(SuspensionReason.GRANTED, message)
        had_no_right = self.suspension is not None and not self.suspension.cause.keeps_right
        # Or else its age would make it the owner of room that it only borrows.
        return draft.having(owned_since=now) if had_no_right else draft
