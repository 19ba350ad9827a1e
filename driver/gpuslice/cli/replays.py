"""Holds the options and output that `simulate pack` and `simulate queue` share, as both replay traces."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from gpuslice.api.errors import BadInput

if TYPE_CHECKING:
    from rich.progress import Progress


def csv_input(about: str) -> Any:
    return typer.Option(metavar="CSV", help=about, show_default="synthetic")


def policy_option(policies: Sequence[str], default: str) -> Any:
    about = f"The policy to simulate: {', '.join(policies)}. Repeat it, or give all, to compare policies."
    return typer.Option(metavar="NAME", help=about, show_default=default)


def read_policies(options: list[str], policies: Sequence[str]) -> list[str]:
    names = [name.strip() for option in options for name in option.split(",")]
    for name in names:
        if name not in (*policies, "all"):
            raise BadInput(f"there is no policy {name!r}: choose from {', '.join(policies)}, or all")
    return list(policies if "all" in names else dict.fromkeys(names))


def check_outputs(outputs: Iterable[Path | None], inputs: Sequence[Path | None]) -> None:
    written = set()
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise BadInput(f"cannot write {path}: name a file in a folder that exists")
        if path.is_file() and any(each and each.exists() and path.samefile(each) for each in inputs):
            raise BadInput(f"{path} is an input, and would be overwritten: name another file")
        if path.absolute() in written:
            raise BadInput(f"{path} is named for two outputs: give each a file")
        written.add(path.absolute())


def progress_bar() -> "Progress":
    """Returns a progress bar. In a log, where it cannot move, it is printed once, when its run ends."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=console.is_terminal)


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a table in which each row is a policy's name, and then a cell for each heading."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table("Policy", *(Column(heading, justify="right") for heading in headings), box=None)
    for row in rows:
        table.add_row(*("-" if cell is None else Text(str(cell)) for cell in row))
    Console().print(table)
