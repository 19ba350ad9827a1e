"""Adds to the rows of `advise` their sizes in the command's words. No I/O."""

import msgspec

from gpuslice.commands.advise.facts import Facts
from gpuslice.commands.advise.judging import advise
from gpuslice.commands.advise.rows import Advice

ROWS_LISTED = 50


class ShownAdvice(Advice, frozen=True, kw_only=True):
    has: str
    should_have: str


class Recommendations(msgspec.Struct, frozen=True, rename="camel"):
    rows: list[ShownAdvice]
    all_rows: int
    freed_gpus: float
    notes: list[str]


def recommendations_of(facts: Facts, workload: str) -> Recommendations:
    """Returns the advice for one workload of the facts' namespace or, if that is empty, for all."""
    report = advise(facts, only=[(facts.namespace, workload)] if workload else None)
    rows = [
        ShownAdvice(**msgspec.structs.asdict(row), has=str(row.size), should_have=str(row.advised or ""))
        for row in report.rows[:ROWS_LISTED]
    ]
    return Recommendations(rows, len(report.rows), report.freed_gpus, report.notes)
