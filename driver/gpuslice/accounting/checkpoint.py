"""Defines what a leader stores besides pages. This is a stored format: add fields only with defaults."""

from msgspec import field

from gpuslice.accounting.events import Event
from gpuslice.accounting.ledger import Account
from gpuslice.accounting.pages import Series, Stored
from gpuslice.api.usage import Price


class Checkpoint(Stored, kw_only=True):
    """Says how far the ledger has counted. It is written last, and so makes its other parts count."""

    through: int
    accounts: list[str] = field(default_factory=list)
    """The names of the records that hold the ledger's accounts as they were at `through`."""
    prices: tuple[Price, ...] = ()


class Accounts(Stored, kw_only=True):
    through: int
    by_series: list[tuple[Series, dict[int, Account]]]


class Journal(Stored, kw_only=True):
    """Holds the events since the checkpoint, so that even a pod which lived for seconds outlasts a leader."""

    at: int
    """When it was written. Whatever it does not mention was still held then."""
    events: list[Event]
