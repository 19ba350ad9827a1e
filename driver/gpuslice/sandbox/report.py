"""Prints the sandbox's progress on standard error, so that standard output can be passed to `eval`."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpuslice.sandbox.state import State, default_directory

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _console.print(text)


@contextmanager
def step(what: str) -> Iterator[None]:
    """Shows a spinner on a terminal while the block runs, or logs one line when it starts."""
    started = time.monotonic()
    if not _console.is_terminal:
        note(f"{what} ...")
    with _console.status(Text(what)) if _console.is_terminal else nullcontext():
        yield
    if _console.is_terminal:
        _console.print(f"{what} ({time.monotonic() - started:.0f} s)", style="dim")


def exports(state: State) -> str:
    kubeconfig, programs = (
        shlex.quote(str(path)) for path in (state.cluster.kubeconfig, state.cluster.programs)
    )
    return f'export KUBECONFIG={kubeconfig}\nexport PATH={programs}:"$PATH"'


def down_command(state: State) -> str:
    """Returns the command that removes this sandbox, as it must be typed here."""
    where = [] if state.directory == default_directory().resolve() else ["--state-dir", str(state.directory)]
    return _as_typed("sandbox", "down", *where)


def ui_command(state: State) -> str:
    return _as_typed("ui", "--kubeconfig", str(state.cluster.kubeconfig))


def _as_typed(*words: str) -> str:
    """Returns a command line for gpuslice, which may be in a virtual environment that is not active."""
    script = Path(sys.executable).with_name("gpuslice")
    sudo = ["sudo"] if "SUDO_UID" in os.environ and os.geteuid() == 0 else []
    plain = not script.exists() or (not sudo and shutil.which("gpuslice") == str(script))
    return shlex.join([*sudo, "gpuslice" if plain else str(script), *words])
