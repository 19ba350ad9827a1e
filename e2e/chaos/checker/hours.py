"""The checker's own account of the GPU time that claims have held, to compare with `gpuslice usage`."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fractions import Fraction

from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.shares import Amount, Gpu, rest_of, shares_of
from e2e.chaos.checker.watch import Event

TOLERANCE = 0.01


class Hours:
    """Counts the time in which claims were charged or, with `saved`, in which they were suspended."""

    def __init__(
        self,
        findings: Findings,
        capacity: dict[Gpu, Amount],
        namespaces: Collection[str],
        saved: bool = False,
    ) -> None:
        self._saved, self._others = saved, 0.0
        self._findings, self._capacity, self._namespaces = findings, capacity, namespaces
        self.held: dict[str, float] = defaultdict(float)
        """GPU seconds by namespace, of the charges that have ended."""
        self.reported: dict[str, float] = {}
        self._charges: dict[str, tuple[Fraction, float, bool]] = {}

    def see(self, event: Event) -> None:
        """Takes a claim's event, whose time must be when it happened."""
        uid, namespace, at = event.object["metadata"]["uid"], event.object["metadata"]["namespace"], event.at
        shares = () if event.deleted else shares_of(event.object, self._capacity)
        charge = sum((share.charge(self._capacity[share.gpu]) for share in shares), Fraction())
        before, since, counted = self._charges.pop(uid, (Fraction(), at, True))
        if namespace in self._namespaces:
            if counted:
                self.held[namespace] += float(before) * (at - since)
            elif self._saved:
                self._others += float(before) * (at - since)
            if charge:
                self._charges[uid] = charge, at, bool(rest_of(event.object).cause) == self._saved

    def compare(self, reported: Mapping[str, float], now: float, tolerance: float = TOLERANCE) -> None:
        """For when no claim is left. No namespace's error may make up for another's."""
        self.reported = {name: reported.get(name, 0) for name in self._namespaces}
        if self.error > tolerance:
            pairs = (f"{name} {self.reported[name]:.1f} for {self.held[name]:.1f}" for name in self.reported)
            which = "saved" if self._saved else "held"
            message = f"its {which} GPU seconds are {self.error:.1%} out: {', '.join(pairs)}"
            self._findings.add(Kind.MISCOUNTED, "gpuslice usage" + ", saved" * self._saved, message, now)

    @property
    def error(self) -> float:
        """The sum of the namespaces' errors, as a part of all that was held.

        Saved time is what is left of allocated time, so its error is a part of that.
        """
        errors = (abs(seconds - self.held[name]) for name, seconds in self.reported.items())
        return sum(errors) / (sum(self.held.values()) + self._others or 1)
