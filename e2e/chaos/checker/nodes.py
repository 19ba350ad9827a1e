"""What the nodes have booked, and what really ran on each GPU, checked against the GPU and the API."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from e2e.chaos.checker.claims import Claims
from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.pods import Life
from e2e.chaos.checker.shares import Amount, Gpu, capacities, total

_A_BREAK = 0.3
"""Seconds. A busy tenant runs kernels more often, and no slice is suspended and resumed so fast."""


@dataclass(frozen=True, order=True)
class Booking:
    claim: str
    """Its UID."""
    gpu: Gpu
    amount: Amount


@dataclass(frozen=True)
class NodeRecords:
    """A node's files at one moment."""

    node: str
    checkpoint: frozenset[Booking]
    agent: frozenset[Booking]
    files: frozenset[str]
    """The paths of its CDI specs, and of the agent's sockets and records. Each has a claim's UID in it."""
    suspended: frozenset[tuple[str, str]] = frozenset()
    """Who calls which claim suspended: "checkpoint" or "agent", and its UID."""


@dataclass(frozen=True)
class Use:
    """From the mock GPU's own record: a stretch in which a pod was on a GPU, and the most memory it held."""

    pod: str
    gpu: Gpu
    first: float
    last: float
    memory: int


class Nodes:
    def __init__(self, findings: Findings, capacity: dict[Gpu, Amount], claims: Claims) -> None:
        self._findings, self._capacity, self._claims = findings, capacity, claims
        self.uses: dict[tuple[str, Gpu], Use] = {}
        self.longest_gap: dict[str, float] = defaultdict(float)
        """By pod: the longest that the record showed nothing of it, between two uses."""
        self._stretches: dict[str, list[Use]] = defaultdict(list)

    def see_records(self, records: NodeRecords, at: float) -> None:
        for keeper, bookings in (("checkpoint", records.checkpoint), ("agent", records.agent)):
            for gpu in {each.gpu for each in bookings}:
                here = [
                    each
                    for each in bookings
                    if each.gpu == gpu and (keeper, each.claim) not in records.suspended
                ]
                if (booked := total(each.amount for each in here)).exceeds(self._capacity[gpu]):
                    message = f"the {keeper} has booked {booked} of {self._capacity[gpu]}"
                    self._findings.add(
                        Kind.OVERBOOKED_ON_NODE, str(gpu), message, at, (b.claim for b in here)
                    )

    def see_use(self, use: Use) -> None:
        old = self.uses.get((use.pod, use.gpu), use)
        self.longest_gap[use.pod] = max(self.longest_gap[use.pod], use.first - old.last)
        self.uses[use.pod, use.gpu] = Use(
            use.pod, use.gpu, min(old.first, use.first), max(old.last, use.last), max(old.memory, use.memory)
        )
        stretches = self._stretches[use.pod]
        if stretches and stretches[-1].gpu == use.gpu and use.first - stretches[-1].last < _A_BREAK:
            use = replace(use, first=stretches.pop().first)
        stretches.append(use)

    def longest_break(self, life: Life, since: float, until: float) -> float:
        """The longest that a pod on its node ran no kernel, among the breaks that touch this time."""
        stretches = [each for each in self._stretches[life.name] if each.first < until]
        starts = (life.bound or life.created, *(each.last for each in stretches))
        ends = (*(each.first for each in stretches), until)
        return max(end - start for start, end in zip(starts, ends, strict=True) if end >= since)

    def check_calls(self, lives: Mapping[str, Life], patience: float, now: float) -> None:
        """No tenant rests for long, and no fault lasts long, so a long break is a call that waits."""
        for life in (lives[pod] for pod, _ in self.uses if pod in lives):
            end = life.doomed or life.ended or now
            first = min(self._stretches[life.name][0].first + _A_BREAK, end)
            if (seconds := self.longest_break(life, first, end)) > patience:
                self._findings.add(Kind.STUCK_CALL, life.name, f"it ran no kernel for {seconds:.0f} s", end)

    def differences(self, records: NodeRecords) -> dict[str, str]:
        """By claim or file: how the node's records differ from the API's. At rest, they must not."""
        shares = [(claim.uid, share) for claim in self._claims.allocated.values() for share in claim.shares]
        due = {Booking(uid, share.gpu, share.most) for uid, share in shares if share.gpu.node == records.node}
        found = {
            file: f"{records.node} keeps it, though no such claim is allocated there"
            for file in records.files
            if not any(each.claim in file for each in due)
        }
        for keeper, bookings in (("checkpoint", records.checkpoint), ("agent", records.agent)):
            for each in sorted(due ^ bookings):
                verb = "lacks" if each in due else "has"
                found[each.claim] = f"unlike the API, the {keeper} {verb} {each.amount} of {each.gpu}"
        return found

    def check_at_rest(self, records: NodeRecords, at: float) -> None:
        for subject, message in self.differences(records).items():
            self._findings.add(Kind.LEAK, subject, message, at)

    def out_of_service(self, slices: list[dict]) -> list[Gpu]:
        offered = capacities(slices)
        return [gpu for gpu, capacity in self._capacity.items() if offered.get(gpu) != capacity]

    def check_in_service(self, slices: list[dict], at: float) -> None:
        for gpu in self.out_of_service(slices):
            self._findings.add(Kind.LEAK, str(gpu), "it is well, and is not offered as it was at first", at)

    def has_run(self, pod: str, since: float) -> bool:
        return any(use.pod == pod and use.last >= since for use in self.uses.values())

    def check_alive(self, pod: str, since: float, now: float) -> None:
        if not self.has_run(pod, since):
            self._findings.add(Kind.KILLED, pod, f"it has run no kernel for {now - since:.0f} s", now)

    def finish(self, may_have_left: Callable[[str], bool]) -> None:
        """Needs all of the API's events, to know what each pod was given.

        A pod that `may_have_left` its GPU to others counts as there only while it ran kernels.
        """
        rightful = defaultdict(list)
        for use in self.uses.values():
            share = self._claims.ever.get((self._claims.claim_of.get(use.pod, ""), use.gpu))
            if share is None:
                message = f"it ran on {use.gpu}, which it was never given"
                self._findings.add(Kind.OVERBOOKED_ON_NODE, use.pod, message, use.first)
                continue
            rightful[use.gpu] += self._stretches[use.pod] if may_have_left(use.pod) else [use]
            if use.memory > share.most.memory:
                message = f"it held {use.memory >> 20}Mi of {use.gpu}, and was never given over {share.most}"
                self._findings.add(Kind.OVERBOOKED_ON_NODE, use.pod, message, use.first)
        for gpu, uses in rightful.items():
            self._check_overlaps(gpu, uses)

    def _check_overlaps(self, gpu: Gpu, uses: Iterable[Use]) -> None:
        """A claim that was resized counts for the least that it ever had."""
        running: list[Use] = []
        for use in sorted(uses, key=lambda each: each.first):
            running = [use, *(each for each in running if each.last > use.first)]
            claims = {self._claims.claim_of[each.pod] for each in running}
            promised = total(self._claims.ever[claim, gpu].least for claim in claims)
            if promised.exceeds(self._capacity[gpu]):
                message = f"pods that were promised {promised} of {self._capacity[gpu]} ran on it at once"
                self._findings.add(
                    Kind.OVERBOOKED_ON_NODE, str(gpu), message, use.first, (u.pod for u in running)
                )
