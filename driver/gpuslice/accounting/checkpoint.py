"""Defines what a leader stores for the next. This is a stored format: add fields only with defaults."""

from gpuslice.accounting.events import Event
from gpuslice.accounting.ledger import Account
from gpuslice.accounting.pages import Series, Stored


class Accounts(Stored, kw_only=True):
    through: int
    by_series: list[tuple[Series, dict[int, Account]]]


class Journal(Stored, kw_only=True):
    """Holds the events since the checkpoint, so that even a pod which lived for seconds outlasts a leader."""

    at: int
    """When it was written. Whatever it does not mention was still held then."""
    events: list[Event]
