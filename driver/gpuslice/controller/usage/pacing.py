"""Runs the accounting's long calculations without holding up the scheduler, the webhook or the Lease."""

import asyncio
import time
from typing import TypeVar

from gpuslice.accounting.pages import Page, pack
from gpuslice.accounting.steps import Steps
from gpuslice.accounting.thinning import smaller, with_fewer_workloads

T = TypeVar("T")

_TURN_SECONDS = 0.002
_ROWS_WORTH_A_THREAD = 200


async def in_turns(steps: Steps[T]) -> T:
    """Returns the calculation's result, and lets other tasks run every few milliseconds until then."""
    pause_at = time.perf_counter() + _TURN_SECONDS
    try:
        while True:
            next(steps)
            if time.perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _TURN_SECONDS
    except StopIteration as done:
        result: T = done.value
        return result


async def packed(page: Page, named: int, max_bytes: int) -> tuple[Page, str]:
    """Returns the page with no more than this many workloads named, thinned until it fits, and its text."""
    if len(page.series) > named:
        page = page.with_rows(await in_turns(with_fewer_workloads(page.rows(), named)))
    while True:
        await asyncio.sleep(0)
        text = await asyncio.to_thread(pack, page) if len(page.series) > _ROWS_WORTH_A_THREAD else pack(page)
        if len(text) <= max_bytes or len(page.series) <= 1:
            return page, text
        page = page.with_rows(await in_turns(smaller(page.rows())))
