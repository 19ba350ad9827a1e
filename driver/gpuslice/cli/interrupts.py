"""Runs a command's coroutine so that Ctrl-C ends it quietly.

asyncio cancels from within its signal handler, which may be halfway through a callback. That callback then
prints a traceback.
"""

import signal
import threading
from collections.abc import Awaitable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


def run_async(work: Awaitable[T]) -> T:
    import asyncio

    async def guarded() -> T:
        handler, loop = signal.getsignal(signal.SIGINT), asyncio.get_running_loop()
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return await work

        def defer(number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGINT, handler)  # More presses must get through to a loop that is stuck.
            loop.call_soon_threadsafe(handler, number, frame)

        signal.signal(signal.SIGINT, defer)
        try:
            return await work
        finally:
            signal.signal(signal.SIGINT, handler)

    async def keep_result() -> None:
        results.append(await guarded())

    # As it ends, `asyncio.run` takes the repr of its task's result, which costs seconds for a large one.
    results: list[T] = []
    asyncio.run(keep_result())
    return results[0]
