"""The pods that have yet to start, and when each is next worth a look."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from gpuslice.api.core import Pod
from gpuslice.controller.gates import is_gated
from gpuslice.controller.handover import Handover
from gpuslice.controller.line import Change, Line

_LONGEST_RETRY = 30.0
# CPU time beyond an ordinary decision's is its namespace's debt. With enough of it the namespace sits out,
# so that costly claims get a quarter of our time at most.
_ORDINARY_SECONDS = 0.02
_MOST_DEBT = 0.25
_SIT_OUT = 3


@dataclass(slots=True)
class Case:
    """What we remember of a pod until it runs. `pod` is always its latest version."""

    pod: Pod
    handover: Handover = field(default_factory=Handover)
    observed: bool = False
    writing: bool = False
    failures: int = 0
    retry_at: float = 0.0


class Docket:
    """Listens to the view. Pods come up by priority, then by age."""

    def __init__(self, on_close: Callable[[Pod], None]) -> None:
        self.line = Line()
        self.now = asyncio.get_running_loop().time
        self._on_close = on_close
        self._cases: dict[str, Case] = {}
        self._arrivals = count()
        self._debts: dict[str, float] = {}
        self._benched: dict[str, float] = {}
        self._news = asyncio.Event()

    def __len__(self) -> int:
        return len(self._cases)

    def is_open(self, case: Case) -> bool:
        return self._cases.get(case.pod.key) is case

    async def next(self) -> Case:
        while True:
            key = self.line.take(self.now())
            if key is None:
                self._news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self.line.next_alarm()):
                        await self._news.wait()
            elif not (case := self._cases[key]).writing:
                namespace = case.pod.metadata.namespace
                until = max(case.retry_at, self._benched.get(namespace, 0.0))
                if until <= self.now():
                    self._benched.pop(namespace, None)
                    return case
                self.line.wake_at(key, until)

    def wake(self, key: str) -> None:
        self.line.wake(key)
        self._news.set()

    def back_off(self, case: Case) -> None:
        case.failures += 1
        case.retry_at = self.now() + min(0.1 * 2.0 ** min(case.failures, 10), _LONGEST_RETRY)
        self.wake(case.pod.key)

    def charge(self, namespace: str, seconds: float) -> None:
        """Notes the CPU time that one decision took."""
        if seconds > _ORDINARY_SECONDS:
            debt = self._debts.pop(namespace, 0.0) + seconds - _ORDINARY_SECONDS
            if debt > _MOST_DEBT:
                self._benched[namespace] = self.now() + debt * _SIT_OUT
            else:
                self._debts[namespace] = debt

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or not _awaits_start(new):
            if old is not None and self._cases.pop(old.key, None) is not None:
                self.line.leave(old.key)
                self._on_close(old)
                self._news.set()  # The next of its shape may be due.
        elif (case := self._cases.get(new.key)) is None:
            self._cases[new.key] = Case(new)
            self.line.enter(
                new.key, (-new.spec.priority, new.metadata.creation_timestamp, next(self._arrivals))
            )
            self._news.set()
        else:
            if case.handover.node or _asks(case.pod) != _asks(new):
                self.wake(new.key)
            case.pod = new

    def claim_changed(self, pod_keys: Iterable[str]) -> None:
        for key in pod_keys:
            self.wake(key)

    def cluster_changed(self, change: Change) -> None:
        self.line.stir(change)
        self._news.set()


def _awaits_start(pod: Pod) -> bool:
    wanted = bool(pod.spec.resource_claims) or is_gated(pod)
    return wanted and pod.status.phase == "Pending" and not pod.metadata.deletion_timestamp


def _asks(pod: Pod) -> tuple[object, ...]:
    return pod.spec, pod.metadata.labels, pod.status.resource_claim_statuses
