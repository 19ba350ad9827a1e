"""Prints each row as it comes and keeps the JSON file up to date, so that a run cut short loses nothing."""

import textwrap
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.hardware.cases import Row, Verdict
from gpuslice.api.errors import BadInput

_BAD = (Verdict.MISSED, Verdict.FAILED)


class Results:
    def __init__(self, facts: Mapping[str, str], file: Path | None) -> None:
        self._facts = facts
        self._file = file
        self._rows: list[dict[str, Any]] = []
        self._began = time.monotonic()
        self._save(complete=False)
        print(*(f"{name}: {fact}" for name, fact in facts.items()), sep="\n", flush=True)

    def add(self, part: str, row: Row) -> None:
        if not self._rows or self._rows[-1]["part"] != part:
            print(f"\n{part}")
        seconds = time.monotonic() - self._began
        self._rows.append({"part": part, "at": round(seconds, 1), **msgspec.structs.asdict(row)})
        verdict = row.verdict.upper() if row.verdict in _BAD else row.verdict
        text = "; ".join(filter(None, (row.figure, row.baseline, row.target and f"target: {row.target}")))
        print(f"{seconds:4.0f} s  {verdict:<8}  {row.measure}: {text}", flush=True)
        if row.log:
            print(textwrap.indent(row.log, " " * 8), flush=True)
        self._save(complete=False)

    def finish(self) -> int:
        """Returns 1 if a target was missed or a case failed, else 0."""
        self._save(complete=True)
        counts = Counter(row["verdict"] for row in self._rows)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
        print(f"\n{tally}, in {time.monotonic() - self._began:.0f} s", flush=True)
        return int(any(counts[verdict] for verdict in _BAD))

    def _save(self, complete: bool) -> None:
        if self._file:
            text = msgspec.json.encode({**self._facts, "complete": complete, "rows": self._rows})
            try:
                self._file.write_bytes(msgspec.json.format(text) + b"\n")
            except OSError as error:
                raise BadInput(f"cannot write {self._file}: {error.strerror}; name another file") from None
