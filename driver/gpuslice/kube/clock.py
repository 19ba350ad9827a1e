"""The time, as Kubernetes spells it."""

from datetime import UTC, datetime


def timestamp() -> str:
    """To the microsecond, which a Lease demands and every other field accepts."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
