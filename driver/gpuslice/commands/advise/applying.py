"""Resizes running slices as a report advises, by the requests of `gpuslice resize`."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from gpuslice.api.errors import GpusliceError
from gpuslice.commands.advise.rows import Report
from gpuslice.commands.resize.progress import Progress, State
from gpuslice.commands.resize.requests import Request, request_all, wait_for_all
from gpuslice.kube.client import Client


async def apply(
    client: Client, report: Report, timeout: float, on_wait: Callable[[Request], None]
) -> dict[int, list[Request]]:
    """Returns the outcome for each claim, by its row's index. One that fails does not stop the others.

    Those that free most are asked for first, since the others may need their room. A node never shrinks a
    slice below what is in use by then.
    """
    by_row, by_namespace = defaultdict[int, list[Request]](list), defaultdict[str, list[Request]](list)
    for index, change in report.changes.items():
        for claim in change.claims:
            try:
                (request,) = await request_all(client, [claim], change.wanted)
                by_namespace[claim.metadata.namespace].append(request)
            except GpusliceError as error:
                request = Request(
                    claim, str(change.wanted), [], Progress(State.REFUSED, "Failed", str(error))
                )
            by_row[index].append(request)
    async with asyncio.TaskGroup() as tasks:
        for requests in by_namespace.values():
            tasks.create_task(wait_for_all(client, requests, timeout, on_wait))
    return dict(by_row)
