"""Defines the rows of `gpuslice advise`. They are also its public JSON: add keys, but change none."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from gpuslice.api.quantity import format_quantity
from gpuslice.api.resizing import Resize
from gpuslice.api.resource import ResourceClaim

Action = Literal["shrink", "grow", "resize", "release", "check"]


class Size(Struct, frozen=True, rename="camel"):
    memory_bytes: int
    compute: int
    limit: int | None = None
    whole: bool = False

    def __str__(self) -> str:
        what = "whole GPU" if self.whole else f"{format_quantity(self.memory_bytes)}, {self.compute}%"
        return f"{what}, limit {self.limit}%" if self.limit else what


class Advice(Struct, frozen=True, kw_only=True, rename="camel"):
    """Advises on those slices of a workload that have one size, on one model of GPU."""

    namespace: str
    workload: str
    model: str
    slices: int
    """How many are running."""
    action: Action
    size: Size
    advised: Size | None
    peak_memory_bytes: int
    peak_compute: int
    mean_compute: float
    memory_refusals: int
    freed_gpus: float
    """What quota would charge less for the running slices. It is negative if they need more."""
    measured_seconds: int
    reasons: list[str]
    steps: list[str]
    resizable: bool


class Change(NamedTuple):
    """What `--apply` asks for, to follow one row."""

    claims: Sequence[ResourceClaim]
    wanted: Resize


class Report(Struct, frozen=True):
    rows: list[Advice]
    """The running workloads come first, and among them those that would free most."""
    notes: list[str]
    changes: Mapping[int, Change] = field(default_factory=dict)
    """By the index of each row that is `resizable`."""

    @property
    def freed_gpus(self) -> float:
        return round(sum(each.freed_gpus for each in self.rows), 4)
