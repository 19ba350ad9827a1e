"""Writes a report as CSV, in which a spreadsheet takes every name as text."""

import csv
import io
import re
from collections.abc import Iterable

from msgspec import structs

from gpuslice.api.text import printable
from gpuslice.commands.usage.report import Row

_MONTH = (
    "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|ust|tember|ober|ember|e|y|t)?"
)
# What would become a formula, a truth value, a number or a date. Label values such as 007 and 1e5 do.
_NOT_TEXT = re.compile(
    rf"\s*[-=+@'].*|true|false|(?=.*[0-9])(?:[^a-z]|{_MONTH}|(?<=[0-9])(?:[etz]|[ap]m))*+", re.IGNORECASE
)


def as_csv(rows: Iterable[Row]) -> str:
    """Returns the rows under their JSON keys. An unknown figure is an empty cell."""
    out = io.StringIO()
    out.write(",".join(each.encode_name for each in structs.fields(Row)) + "\n")
    names = csv.writer(out, quoting=csv.QUOTE_ALL, lineterminator=",")
    for row in rows:
        name, *figures = structs.astuple(row)
        names.writerow([f"'{printable(name)}" if _NOT_TEXT.fullmatch(printable(name)) else printable(name)])
        out.write(",".join(map(_number, figures)) + "\n")
    return out.getvalue()


def _number(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.7f}".rstrip("0").rstrip(".")
