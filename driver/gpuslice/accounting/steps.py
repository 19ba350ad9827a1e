"""Lets a long calculation be paused, so that a daemon's event loop can do other work in between."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[None, None, T]
"""A calculation that yields wherever it may be paused, and returns its result."""
