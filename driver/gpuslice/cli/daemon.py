"""Runs a long-lived command, which logs to standard error and stops cleanly on SIGTERM or Ctrl-C."""

import asyncio
import gc
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.cli import logs
from gpuslice.cli.daemon_options import Format, Level

log = logging.getLogger(__name__)

_COLLECT_SECONDS = 45


def run_daemon(
    work: Coroutine[Any, Any, None], log_format: Format = Format.TEXT, log_level: Level = Level.INFO
) -> None:
    """Runs `work` until it ends or a signal cancels it.

    A `GpusliceError` is raised unwrapped, however deep in task groups it arose.
    """
    logs.start(log_format, log_level)
    try:
        _run(work)
    except Exception as error:
        if log_format != Format.JSON:
            raise
        # The fatal error must be JSON too, or a log collector would drop the line that matters most.
        log.error("stopped: %s", error, exc_info=not isinstance(error, GpusliceError))
        raise SystemExit(2 if isinstance(error, BadInput) else 1) from None


async def collecting_garbage(work: Coroutine[Any, Any, None], seconds: float = _COLLECT_SECONDS) -> None:
    """Runs a small daemon's `work`, and frees its reference cycles every so many seconds.

    Python times a full collection by the growth in objects, so a steady process would keep them for hours.
    """

    def collect() -> None:
        gc.collect()
        loop.call_later(seconds, collect)

    gc.freeze()  # What the imports made never goes, and without it a collection is short.
    loop = asyncio.get_running_loop()
    loop.call_later(seconds, collect)
    await work


def _run(work: Coroutine[Any, Any, None]) -> None:
    async def supervise() -> None:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(supervise())
    except ExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, GpusliceError):
            raise error from None
        raise
