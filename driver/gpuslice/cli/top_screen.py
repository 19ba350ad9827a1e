"""Runs `gpuslice top` on the whole terminal, and redraws it as the cluster changes and keys are pressed."""

import asyncio
import logging
import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuslice.cli.terminal import coloured
from gpuslice.commands.top.bars import FAINT
from gpuslice.commands.top.cluster_watch import ClusterWatch
from gpuslice.commands.top.layout import Layout, Line, in_display_order, with_own_totals
from gpuslice.commands.top.viewport import KEYS, Viewport
from gpuslice.kube.waiting import at_most

# A broken watch logs a warning more often than this.
_WARNING_SECONDS = 12


class _RecentWarning(logging.Handler):
    """Keeps the informers' latest warning for the footer, since logging it would garble the screen."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._last, self._until = "", 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._last, self._until = record.getMessage(), time.monotonic() + _WARNING_SECONDS

    def current(self) -> list[str]:
        return [f"this may be out of date: {self._last[:300]}"] if time.monotonic() < self._until else []


async def watch(cluster: ClusterWatch, layout: Layout, interval: float, safe: Callable[[str], str]) -> None:
    """Shows the live view until `q` is pressed. All text passes through `safe`."""
    console = Console(no_color=not coloured())
    viewport, warning, changed = Viewport(layout.detail), _RecentWarning(), asyncio.Event()
    logging.getLogger().addHandler(warning)

    def press(typed: str) -> None:
        viewport.press(typed)
        changed.set()

    async def measure() -> NoReturn:
        while True:
            await cluster.measure(viewport.in_view)
            changed.set()
            await asyncio.sleep(interval)

    live = Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False)
    with _keyboard(press), live:
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(cluster.follow()), tasks.create_task(measure())]
            while not viewport.closed:
                changed.clear()
                now = replace(layout, columns=console.width, detail=viewport.detail)
                lines = _frame(cluster, now, viewport, console.height, warning.current())
                texts = (
                    Text.assemble(
                        *((safe(text), style) for text, style in line), no_wrap=True, overflow="crop"
                    )
                    for line in lines
                )
                live.update(Group(*texts), refresh=True)
                await at_most(2 * interval, changed)
            for task in background:
                task.cancel()


def _frame(
    cluster: ClusterWatch, layout: Layout, viewport: Viewport, height: int, notes: list[str]
) -> list[Line]:
    nodes = in_display_order([with_own_totals(node) for node in cluster.nodes()])
    heading, footer = layout.heading(nodes, cluster.namespace), layout.footer([*cluster.missing(), *notes])
    room = max(height - len(heading) - len(footer) - 1, 1)
    body = viewport.lines(nodes, layout.body, room)
    first, last = viewport.position + 1, viewport.position + len(viewport.in_view)
    where = f"   nodes {first}-{last} of {len(nodes)}" if len(viewport.in_view) < len(nodes) else ""
    blank: list[Line] = [[]] * (room - len(body))
    return [*heading, *body, *blank, *footer, [(KEYS + where, FAINT)]]


@contextmanager
def _keyboard(press: Callable[[str], None]) -> Iterator[None]:
    """Passes keys to `press` at once and without echo.

    SIGTERM counts as `q`, so that the terminal is restored.
    """
    loop, keys = asyncio.get_running_loop(), sys.stdin.fileno()
    before = termios.tcgetattr(keys)

    def read() -> None:
        try:
            press(os.read(keys, 1024).decode(errors="ignore") or "q")
        except OSError:
            press("q")

    def resume() -> None:
        tty.setcbreak(keys)
        press("")

    resume()
    loop.add_reader(keys, read)
    loop.add_signal_handler(signal.SIGTERM, press, "q")
    loop.add_signal_handler(signal.SIGWINCH, press, "")
    loop.add_signal_handler(signal.SIGCONT, resume)
    try:
        yield
    finally:
        loop.remove_reader(keys)
        loop.remove_signal_handler(signal.SIGCONT)
        with suppress(termios.error):
            termios.tcsetattr(keys, termios.TCSADRAIN, before)
