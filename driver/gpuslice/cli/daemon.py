"""Runs a long-lived command: logs to standard error, and stops in good order on SIGTERM or Ctrl-C."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from gpuslice.api.errors import GpusliceError


def run_daemon(work: Coroutine[Any, Any, None]) -> None:
    """A signal cancels `work`. One of our errors, however deep in task groups, comes out bare."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")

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
