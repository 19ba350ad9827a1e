"""Reads and writes CSV, also as spreadsheets save it, and names the rows that are bad."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from gpuslice.api.errors import BadInput

T = TypeVar("T")

MOST_BYTES = 256 << 20
_HEADER_WITHIN = 50  # lines, to allow for a title above it
_ERRORS_SHOWN = 10
_DELIMITERS = ",;\t"

_PLAIN = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(\1\d{3}){0,9}((?!\1)[.,]\d{1,30})?", re.ASCII
)


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Its methods raise `BadInput`, to which `read_table` adds the file and the line."""

    cells: dict[str, str]
    delimiter: str
    line: int = 0

    def text(self, column: str) -> str:
        """Returns the cell's text, or "" if the file has no such column."""
        return self.cells.get(column, "")

    def name(self, column: str) -> str:
        if not self.text(column):
            raise BadInput(f"{column} is empty: fill it in")
        return self.text(column)

    def number(self, column: str) -> Decimal:
        """Returns the cell as a number that is not negative.

        Digits may be grouped, and the decimal mark may be a comma, where that is not ambiguous.
        """
        text = self.name(column)
        plain, grouped = _PLAIN.fullmatch(text), _GROUPED.fullmatch(text)
        if plain and grouped and self.delimiter != ",":
            raise BadInput(f"{column} is {text}, which could be thousands or a fraction: drop the separator")
        if grouped and not (plain and grouped[1] == "."):
            text = text.replace(grouped[1], "")
        elif not plain:
            raise BadInput(f"{column} is {text[:40]!r}: write a number")
        number = Decimal(text.replace(",", "."))
        if number < 0:
            raise BadInput(f"{column} is {text}: write 0 or more")
        return number

    def whole(self, column: str, most: int) -> int:
        number = self.number(column)
        if number > most or number != int(number):
            raise BadInput(f"{column} is {self.text(column)}: write a whole number from 0 to {most}")
        return int(number)


def read_table(
    path: Path,
    columns: Collection[str],
    read_row: Callable[[Row], T],
    aliases: Mapping[str, str] | None = None,
) -> list[T]:
    """Returns what `read_row` makes of each row. The header must have the `columns`, in any order.

    `aliases` gives another heading for a column, which counts if its own is absent.
    Raises `BadInput`, naming the first few bad rows, so that nothing is worked out from part of a file.
    """
    lines = io.StringIO(_read_text(path), newline="")
    skipped, delimiter, header = _find_header(path, lines, columns, aliases or {})
    items, errors = [], []
    for line, cells in _records(path, lines, delimiter, skipped):
        try:
            if any(cells[len(header) :]):
                raise BadInput(
                    f"it has {len(cells)} cells under {len(header)} headings: quote or remove the rest"
                )
            items.append(read_row(Row(dict(zip(header, cells, strict=False)), delimiter, line)))
        except BadInput as error:
            errors.append(f"{path}, line {line}: {error}")
    if len(errors) > _ERRORS_SHOWN:
        errors[_ERRORS_SHOWN:] = [f"and {len(errors) - _ERRORS_SHOWN} more bad rows"]
    if errors:
        raise BadInput("\n".join(errors))
    if not items:
        raise BadInput(f"{path} has a header but no rows")
    return items


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Writes a table. A cell that a spreadsheet would run as a formula gets a `'` before it."""
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(header)
            writer.writerows(map(_as_text, row) for row in rows)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not _PLAIN.fullmatch(cell) else cell


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path} is over {MOST_BYTES >> 20} MiB: use a part of it")
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte-order mark
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text: save the file as CSV UTF-8") from None


def _find_header(
    path: Path, lines: Iterator[str], columns: Collection[str], aliases: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its delimiter and its headings."""
    missing = list(columns)
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = ["_".join(cell.replace("-", " ").casefold().split()) for cell in cells]
            renamed = {alias: column for column, alias in aliases.items() if column not in header}
            header = [renamed.get(heading, heading) for heading in header]
            lacking = [column for column in columns if column not in header]
            if not lacking:
                for heading in filter(None, header):
                    if header.count(heading) > 1:
                        raise BadInput(f"{path}, line {number}: two columns are headed {heading}: rename one")
                return number, delimiter, header
            missing = min(missing, lacking, key=len)
    raise BadInput(f"{path} has no column {', '.join(missing)}: its header needs {','.join(columns)}")


def _records(
    path: Path, lines: Iterator[str], delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the records that are not blank, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for record in reader:
            if any(cells := [cell.strip(" \t\r\n\xa0\x1a") for cell in record]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}: check its quotes") from None
