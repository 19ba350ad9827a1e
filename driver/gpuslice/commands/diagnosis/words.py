"""Formats counts, lists and ages for messages."""

from collections.abc import Collection

_NAMED = 5
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def join_names(names: Collection[str]) -> str:
    first = sorted(names)[:_NAMED]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")


def format_duration(seconds: float) -> str:
    """Formats a setting in full, as in 1h30m."""
    parts = []
    for unit, size in _UNITS:
        count, seconds = divmod(seconds, size)
        parts.append(f"{count:.0f}{unit}" * bool(count))
    return "".join(parts) + f"{seconds:g}s" * bool(seconds or not any(parts))


def format_age(seconds: float) -> str:
    """Formats a duration as kubectl formats an age."""
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{max(int(seconds), 0)}s"
