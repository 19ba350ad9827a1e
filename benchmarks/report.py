"""Prints each figure beside its baseline and target, and gives the exit status."""

import os
import platform
from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass
class Report:
    title: str
    _rows: list[tuple[str, str, str, str, bool | None]] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def add(
        self, measure: str, figure: str, baseline: str = "", target: str = "", met: bool | None = None
    ) -> None:
        """`met` is None for a figure that is only reported."""
        self._rows.append((measure, figure, baseline, target, met))

    def note(self, text: str) -> None:
        """A line under the table: the method, or what was left out."""
        self._notes.append(text)

    def finish(self) -> int:
        """Prints the table. Returns 1 if a target was missed, else 0."""
        machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
        table = Table("Measure", "gpuslice", "Baseline", "Target", "", title=f"{self.title} ({machine})")
        for *cells, met in self._rows:
            verdict = Text("") if met is None else Text("met", "green") if met else Text("MISSED", "bold red")
            table.add_row(*map(Text, cells), verdict)
        console = Console()
        if not console.is_terminal:
            console.width = 160
        console.print(table, *map(Text, self._notes), sep="\n")
        return int(any(met is not None and not met for *_, met in self._rows))
