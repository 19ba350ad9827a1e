"""The three ways in which an expression goes wrong. `selector` turns each into a `SelectorError`."""

import difflib
from collections.abc import Iterable


class Rejected(Exception):
    """It does not compile. `at` is the offset of the cause in the expression."""

    def __init__(self, message: str, at: int) -> None:
        super().__init__(message)
        self.at = at


class Failure(Exception):
    """CEL's error value, which `&&`, `||`, `all` and `exists` drop when another operand decides."""


class TooCostly(Exception):
    """The budget of steps has run out. Nothing in the expression can absorb this."""


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is most likely a slip for."""
    by_lower = {name.lower(): name for name in sorted(known)}
    word = word[:100].lower()
    near = difflib.get_close_matches(word, by_lower, n=1, cutoff=0.7)
    near = near or [
        name for name in by_lower if len(word) > 3 and len(name) > 3 and (word in name or name in word)
    ]
    return by_lower[near[0]] if near else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if no known one is near."""
    near = closest(word, known)
    return f": did you mean {near}?" if near else ""
