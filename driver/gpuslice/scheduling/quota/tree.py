"""Arranges the GPUQueues as a tree of quotas, and finds the queues that a namespace may use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, TypeVar

from gpuslice.api.errors import BadInput
from gpuslice.api.names import QUEUE
from gpuslice.api.queue import Budget, GPUQueue, QueueSpec, is_model
from gpuslice.api.times import parse_duration
from gpuslice.scheduling.cluster.labels import Requirements, requirements, selects
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.policies import IdleRule, ReclaimRule, read_idle, read_reclaim
from gpuslice.scheduling.workload import Usage

UNQUEUED = ""
"""The queue of namespaces that no GPUQueue selects. It has no guarantee and no limit."""

MAX_DEPTH = 16

Rule = TypeVar("Rule", IdleRule, ReclaimRule)


class RunLimit(NamedTuple):
    """Holds a `maxRunTime`, with the queue that states it."""

    seconds: float
    text: str
    queue: str


@dataclass(eq=False, slots=True)
class Quota:
    """Holds one queue's guarantee and limits. A workload is charged to a leaf, and to all above it."""

    name: str
    weight: int = 1
    general: int = 0
    """The part of the guarantee that is for any model."""
    by_model: dict[str, int] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    """The limit on each model. The limit of the empty name is on all models together."""
    min_run_time: float | None = None
    parent: "Quota | None" = None
    budget: Budget | None = None

    # These are set by `Past.apply_to`.
    past: int = 0
    """The decayed average of what it has borrowed."""
    is_passed_over: bool = False
    """Whether it, or a queue below it, has waited so long that its past no longer holds it back."""
    spent_until: float | None = None
    """If its budget is spent, when that is renewed."""

    @property
    def guarantee(self) -> int:
        return self.general + sum(self.by_model.values())

    def lineage(self) -> Iterator["Quota"]:
        """Yields this quota, its parent, and so on."""
        quota: Quota | None = self
        while quota:
            yield quota
            quota = quota.parent

    def min_run_time_or(self, default: float) -> float:
        """Returns the minimum run time that this quota or the nearest above it states, if any does."""
        return next((each.min_run_time for each in self.lineage() if each.min_run_time is not None), default)

    def borrowed(self, usage: Usage) -> int:
        """Returns how much of this usage the guarantee does not cover."""
        left, beyond = dict(self.by_model), 0
        for product, amount in usage.items():
            model = next((model for model in left if is_model(model, product)), None)
            if model is not None:
                covered = min(left[model], amount)
                left[model] -= covered
                amount -= covered
            beyond += amount
        return max(0, beyond - self.general)


class QueueTree:
    """Holds all quotas. A queue whose parent cannot be followed is put at the top, so that it still works."""

    def __init__(self, queues: Iterable[GPUQueue] = ()) -> None:
        self.specs = {queue.metadata.name: queue.spec for queue in sorted(queues, key=lambda q: q.key)}
        self.problems: dict[str, str] = {}
        self.whole = {name: _quota(name, spec) for name, spec in self.specs.items()}
        """The quota of each queue together with all below it."""
        self.own = {UNQUEUED: Quota(UNQUEUED), **self.whole}
        """The quota of each queue's own workloads. For a parent, that is what its children leave over."""

        children: defaultdict[str, list[Quota]] = defaultdict(list)
        for name, spec in self.specs.items():
            if spec.parent and self._reaches_the_top(name):
                self.whole[name].parent = self.whole[spec.parent]
                children[spec.parent].append(self.whole[name])
        for name in sorted(children, key=lambda name: -len(list(self.whole[name].lineage()))):
            self.own[name] = self._share_out(self.whole[name], children[name])
        self.has_guarantees = any(quota.guarantee for quota in self.whole.values())
        self.max_run_times = {name: limit for name in self.specs if (limit := self._max_run_time(name))}
        self.idle: dict[str, IdleRule] = self._inherited(
            "idle", lambda name, spec: read_idle(name, spec.idle) if spec.idle else None
        )
        self._reclaim: dict[str, ReclaimRule] = self._inherited(
            "reclaim", lambda _, spec: read_reclaim(spec.reclaim) if spec.reclaim else None
        )

        self._naming: defaultdict[str, list[str]] = defaultdict(list)
        # Selectors by a label that they require, so that a namespace is not tested against every queue.
        self._selecting: defaultdict[tuple[str, str] | None, list[tuple[Requirements, str]]]
        self._selecting = defaultdict(list)
        for name, spec in self.specs.items():
            for namespace in spec.namespaces:
                self._naming[namespace].append(name)
            if (selector := requirements(spec.namespace_selector)) is not None:
                for label in _required_labels(selector):
                    self._selecting[label].append((selector, name))

    def queues_for(self, namespace: str, labels: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the queues that a namespace may use, its default first. One that selects all comes last."""
        candidates = (each for label in (None, *labels.items()) for each in self._selecting.get(label, ()))
        selected = sorted((not selector, name) for selector, name in candidates if selects(selector, labels))
        return tuple(dict.fromkeys((*self._naming.get(namespace, ()), *(name for _, name in selected))))

    def choose(self, namespace: str, allowed: Sequence[str], requested: str) -> str:
        """Returns the requested queue, or else the default. Raises `BadInput` if it is not allowed."""
        if not self.specs:
            return UNQUEUED
        if not requested or requested in allowed:
            return requested or next(iter(allowed), UNQUEUED)
        cause = f"is not for namespace {namespace}" if requested in self.specs else "does not exist"
        fix = f"name one of {', '.join(allowed[:10])}, or leave it out" if allowed else "leave it out"
        raise BadInput(f"{QUEUE} names GPUQueue {requested[:80]!r}, which {cause}: {fix}, or ask an admin")

    def queue_of(self, namespace: str, labels: Mapping[str, str], requested: str = "") -> str:
        """Returns a pod's queue. Raises `BadInput` if its namespace may not use the one that it requests."""
        return self.choose(namespace, self.queues_for(namespace, labels), requested)

    def reclaim_of(self, queue: str) -> ReclaimRule:
        return self._reclaim.get(queue) or ReclaimRule()

    def suspends(self, queue: str) -> bool:
        """Returns whether either of the queue's policies suspends its slices."""
        idle = self.idle.get(queue)
        return (idle is not None and idle.action == "suspend") or self.reclaim_of(queue).suspends

    def watches(self, queue: str) -> bool:
        """Returns whether the queue's policies need to know what its slices do."""
        return queue in self.idle or self.reclaim_of(queue).suspends

    def oversubscription(self, queue: str) -> float:
        return idle.oversubscription if (idle := self.idle.get(queue)) else 1

    def policies_changed_since(self, old: "QueueTree") -> set[str]:
        changed = (*self.idle.items() ^ old.idle.items(), *self._reclaim.items() ^ old._reclaim.items())
        return {queue for queue, _ in changed}

    def _inherited(self, field: str, read: Callable[[str, QueueSpec], Rule | None]) -> dict[str, Rule]:
        """Returns each queue's rule. One that cannot be read does nothing, nor does its parent's apply."""
        stated: dict[str, Rule | None] = {}
        for name, spec in self.specs.items():
            try:
                if rule := read(name, spec):
                    stated[name] = rule
            except BadInput as error:
                stated[name] = None
                self.problems.setdefault(name, f"its {field} policy is not in force, because of {error}")
        nearest = (
            (name, next((stated[each.name] for each in quota.lineage() if each.name in stated), None))
            for name, quota in (self.whole.items() if stated else ())
        )
        return {name: rule for name, rule in nearest if rule}

    def _max_run_time(self, name: str) -> RunLimit | None:
        for quota in self.whole[name].lineage():
            if text := self.specs[quota.name].max_run_time:
                return None if text == "never" else RunLimit(parse_duration(text), text, quota.name)
        return None

    def _reaches_the_top(self, name: str) -> bool:
        parent = self.specs[name].parent
        if parent not in self.specs:
            self.problems[name] = f"its parent {parent} does not exist: create it, or name another"
            return False
        for _ in range(MAX_DEPTH):
            if parent not in self.specs:
                return True
            parent = self.specs[parent].parent
        self.problems[name] = (
            f"its parents go round in a circle, or over {MAX_DEPTH} deep: change one of them"
        )
        return False

    def _share_out(self, parent: Quota, children: list[Quota]) -> Quota:
        """Raises a parent's guarantee to at least its children's, and returns the quota of its own work."""
        stated = parent.guarantee
        general = sum(child.general for child in children)
        by_model = sum((Counter(child.by_model) for child in children if child.by_model), Counter[str]())
        own_models = Counter(parent.by_model) - by_model
        parent.by_model = dict(by_model + own_models)
        parent.general = max(general, stated - sum(parent.by_model.values()))
        if 0 < stated < parent.guarantee:
            self.problems[parent.name] = (
                f"its children's guarantees come to {in_gpus(parent.guarantee):g} GPUs, which count instead "
                f"of its own {in_gpus(stated):g}: raise it, or lower theirs"
            )
        return Quota(parent.name, general=parent.general - general, by_model=dict(own_models), parent=parent)


def in_gpus(amount: int) -> float:
    return round(amount / UNIT, 3)


def _required_labels(selector: Requirements) -> Iterable[tuple[str, str] | None]:
    """Returns labels of which every selected namespace has one, or just None if there are no such labels."""
    required = next((each for each in selector if each.operator == "In"), None)
    return [(required.key, value) for value in required.values] if required else [None]


def _quota(name: str, spec: QueueSpec) -> Quota:
    by_model = {model.name: _amount(model.guarantee) for model in spec.models if model.guarantee}
    limits = {"": spec.limit} | {model.name: model.limit for model in spec.models}
    return Quota(
        name,
        weight=spec.weight,
        general=max(0, _amount(spec.guarantee) - sum(by_model.values())),
        by_model=by_model,
        limits={model: _amount(limit) for model, limit in limits.items() if limit is not None},
        min_run_time=parse_duration(spec.min_run_time) if spec.min_run_time else None,
        budget=spec.budget,
    )


def _amount(gpus: float) -> int:
    return int(Decimal(str(gpus)) * UNIT)
