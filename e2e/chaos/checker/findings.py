"""What the checker can find wrong."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    OVERBOOKED_IN_API = "overbooked in the API"
    OVERBOOKED_ON_NODE = "overbooked on a node"
    OVER_QUOTA = "over quota"
    LEAK = "leak"
    STUCK = "stuck pod"
    STARVED = "starved pod"
    HALF_GANG = "half gang"
    KILLED = "running workload killed"
    BYSTANDER = "plain pod disturbed"
    IN_VAIN = "eviction that bought no start"
    GUARANTEE_UNMET = "guarantee unmet past its deadline"
    JOB_FAILED = "Job failed by an eviction"
    MISCOUNTED = "GPU hours miscounted"
    STATE_LOST = "GPU state lost or corrupted"
    OUT_OF_MEMORY = "out of memory within a slice"
    STUCK_CALL = "stuck CUDA call"
    NOT_FREED = "suspended slice that holds GPU memory"
    PROTECTED_BORROWER = "protected work in lent room"


@dataclass(frozen=True)
class Violation:
    kind: Kind
    subject: str
    message: str
    at: float
    """By the monotonic clock, as are all of the checker's times."""
    involved: tuple[str, ...]
    """Pods and claims whose history explains it."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.subject}: {self.message}"


class Findings:
    """Keeps the first violation of each kind by each subject, since one that lasts is seen many times."""

    def __init__(
        self, announce: Callable[[Violation], object] = lambda _: None, kinds: Collection[Kind] = tuple(Kind)
    ) -> None:
        self._announce, self._kinds = announce, kinds
        self._first: dict[tuple[Kind, str], Violation] = {}

    def add(self, kind: Kind, subject: str, message: str, at: float, involved: Iterable[str] = ()) -> None:
        if kind in self._kinds and (kind, subject) not in self._first:
            self._first[kind, subject] = Violation(kind, subject, message, at, (*involved,) or (subject,))
            self._announce(self._first[kind, subject])

    @property
    def violations(self) -> list[Violation]:
        return list(self._first.values())
