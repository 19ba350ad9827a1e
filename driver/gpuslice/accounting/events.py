"""Defines what the ledger is told. Events are stored in the journal: add fields only with defaults."""

from msgspec import Struct

from gpuslice.accounting.pages import Series


class Terms(Struct, frozen=True, array_like=True, gc=False):
    """Says where a slice is, and what it is charged."""

    node: str
    gpus: int
    """Its charge, in billionths of a GPU."""
    device_gpus: int
    """Its device's part of a GPU, in billionths, which is less than all only for MIG."""
    memory: int
    """In MiB."""
    compute: int
    saved: int = 0
    """What it would be charged if it were not suspended. `gpus` is then 0."""


class _Event(Struct, frozen=True, array_like=True, tag=True, gc=False):
    at: int


class Held(_Event, frozen=True):
    """A slice is held on these terms from now on."""

    slice_id: int
    series: Series
    terms: Terms


class Released(_Event, frozen=True):
    slice_id: int


class Waited(_Event, frozen=True):
    """A pod has waited from `since` until now. Telling this again counts nothing twice."""

    pod_uid: str
    series: Series
    since: int


class Evicted(_Event, frozen=True):
    series: Series


Event = Held | Released | Waited | Evicted
