"""Says how long pages are kept, and so which instants a report can begin and end at."""

from gpuslice.accounting.pages import DAY, HOUR, Period

KEPT: dict[Period, int] = {"hour": 8 * DAY, "day": 400 * DAY}
"""How long a page is kept after the end of its day."""

NAMED: dict[Period, int] = {"hour": 2000, "day": 8000}
"""How many workloads a page names."""

DETAILED_FOR = 35 * DAY
NAMED_LATER = 500
"""How many workloads a day names once it is older than `DETAILED_FOR`."""


def floor(instant: int, length: int) -> int:
    return instant - instant % length


def finest(instant: int, now: int) -> int:
    """Returns the length of the shortest period that is still kept for this instant."""
    return HOUR if instant >= floor(now - KEPT["hour"], DAY) else DAY
