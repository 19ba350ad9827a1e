"""What the API says that claims hold, checked after every change against the GPUs and the queues' limits."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction

from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.pods import Life
from e2e.chaos.checker.shares import (
    Amount,
    Gpu,
    Quota,
    Rest,
    Share,
    asked_by,
    rest_of,
    shares_of,
    spanning,
    total,
)
from e2e.chaos.checker.troubles import Troubles
from e2e.chaos.checker.watch import Event

_ROUNDING = Fraction(1, 1_000_000)


@dataclass(frozen=True)
class Claim:
    uid: str
    name: str
    namespace: str
    shares: tuple[Share, ...]
    pods: tuple[str, ...]
    charge: Fraction
    rest: Rest

    def on(self, gpu: Gpu) -> Amount:
        return total(share.most for share in self.shares if share.gpu == gpu)


def runs(claim: Claim) -> bool:
    """A suspended claim holds no room, and is not charged."""
    return not claim.rest.cause


class Claims:
    def __init__(
        self,
        findings: Findings,
        capacity: dict[Gpu, Amount],
        quotas: Mapping[str, Quota],
        life_of: Callable[[str], Life | None],
        troubles: Troubles,
    ) -> None:
        """`quotas` are by namespace."""
        self._findings, self._capacity, self._quotas, self._life_of = findings, capacity, quotas, life_of
        self._troubles = troubles
        self.allocated: dict[str, Claim] = {}
        self.ever: dict[tuple[str, Gpu], Share] = {}
        """By claim UID and GPU: the least and the most that it has held there."""
        self.claim_of: dict[str, str] = {}
        """By pod name. A pod of the chaos run has one claim at most."""
        self.resized: set[str] = set()
        self.asked: dict[str, Amount] = {}
        """By name, for the claims that are not allocated. What is not asked for is 0."""

    def is_allocated(self, pod: str) -> bool:
        return any(pod in claim.pods for claim in self.allocated.values())

    def lives_of(self, claim: Claim) -> list[Life]:
        return [*filter(None, map(self._life_of, claim.pods))]

    def is_protected(self, claim: Claim) -> bool:
        return any(life.protected for life in self.lives_of(claim))

    def held_on(
        self, gpu: Gpu, without: Collection[str] = (), counts: Callable[[Claim], bool] = runs
    ) -> dict[str, Amount]:
        """By claim, leaving out the namespaces `without`."""
        return {
            claim.name: total(amounts)
            for claim in self.allocated.values()
            if claim.namespace not in without and counts(claim)
            if (amounts := [share.most for share in claim.shares if share.gpu == gpu])
        }

    def used_by(self, namespace: str, counts: Callable[[Claim], bool] = runs) -> tuple[Fraction, list[str]]:
        """GPUs, and by which claims. A pod counts until it has finished or gone; its claim is freed later."""
        charged = [
            claim
            for claim in self.allocated.values()
            if claim.namespace == namespace
            and counts(claim)
            and any(not (life.ended or life.gone) for life in self.lives_of(claim))
        ]
        return sum((claim.charge for claim in charged), Fraction()), [claim.name for claim in charged]

    def see(self, event: Event) -> None:
        meta, status = event.object["metadata"], event.object.get("status", {})
        shares = () if event.deleted else tuple(shares_of(event.object, self._capacity))
        pods = tuple(each["name"] for each in status.get("reservedFor", ()))
        charge = sum((share.charge(self._capacity[share.gpu]) for share in shares), Fraction())
        claim = Claim(
            meta["uid"], meta["name"], meta["namespace"], shares, pods, charge, rest_of(event.object)
        )
        if before := self.allocated.pop(claim.uid, None):
            self._check_none_robbed(before, claim, event.at)
        self.asked.pop(claim.name, None)
        if not shares:
            if not event.deleted:
                self.asked[claim.name] = asked_by(event.object)
            return
        self.allocated[claim.uid] = claim
        self.claim_of |= dict.fromkeys(pods, claim.uid)
        for share in shares:
            old = self.ever.get((claim.uid, share.gpu), share)
            self.ever[claim.uid, share.gpu] = spanning(
                share.gpu, old.least, old.most, share.least, share.most
            )
            if old.least != old.most and share.least == share.most:
                self.resized.add(claim.uid)
        if self._was_given_more(before, claim, event.at):
            for share in shares:
                self._check_room(share.gpu, event)
            self._check_quota(claim.namespace, event)

    def unsettled(self) -> dict[str, str]:
        """By claim: what must not last, once all is still."""
        found = {}
        for claim in self.allocated.values():
            if all(life.gone for life in self.lives_of(claim)):
                found[claim.name] = f"it still holds {claim.shares[0].gpu}, and no pod uses it"
            elif any(share.least != share.most for share in claim.shares):
                found[claim.name] = "its node never answered its resize, so it is charged for old and new"
        return found

    def check_at_rest(self, now: float) -> None:
        for name, message in self.unsettled().items():
            self._findings.add(Kind.LEAK, name, message, now)

    def _was_given_more(self, before: Claim | None, after: Claim, at: float) -> bool:
        """A node that hears nothing from the controller may resume a slice, whatever the API has lent."""
        if before is None or not runs(after):
            return runs(after)
        if runs(before):
            return any(after.on(each.gpu).exceeds(before.on(each.gpu)) for each in after.shares)
        return not (after.rest.asked and self._troubles.between(at, at))

    def _check_none_robbed(self, before: Claim, after: Claim, at: float) -> None:
        if {share.gpu for share in before.shares} - {share.gpu for share in after.shares}:
            for life in self.lives_of(before):
                if life.started and not life.over:
                    message = f"its allocation was taken away while {life.name} ran"
                    self._findings.add(Kind.OVERBOOKED_IN_API, before.name, message, at, before.pods)

    def _check_room(self, gpu: Gpu, event: Event) -> None:
        held, capacity = self.held_on(gpu), self._capacity[gpu]
        if (sold := total(held.values())).exceeds(capacity):
            message = f"at revision {event.revision} claims hold {sold} of {capacity}"
            self._findings.add(Kind.OVERBOOKED_IN_API, str(gpu), message, event.at, held)

    def _check_quota(self, namespace: str, event: Event) -> None:
        used, names = self.used_by(namespace)
        if namespace in self._quotas and used > (limit := self._quotas[namespace].limit) + _ROUNDING:
            message = f"at revision {event.revision} it uses {float(used):.3f} GPUs of {limit}"
            self._findings.add(Kind.OVER_QUOTA, namespace, message, event.at, names)
