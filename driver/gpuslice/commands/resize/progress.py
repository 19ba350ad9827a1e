"""Waits for objects to show the answer to a request."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeVar

from gpuslice.api.meta import Object
from gpuslice.kube.client import Client
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import Kind

T = TypeVar("T", bound=Object)


class State(StrEnum):
    REQUESTED = "requested"
    WAITING = "waiting"
    APPLIED = "applied"
    FOLLOWING = "following"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class Progress:
    state: State
    reason: str = ""
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """The current sizes or shares, by their keys in the command's JSON."""


UNANSWERED = Progress(State.WAITING, "Unanswered", "the gpuslice controller has not answered")
DELETED = Progress(State.REFUSED, "Deleted", "the claim has been deleted")


async def wait_for_result(
    client: Client,
    kind: Kind[T],
    namespace: str,
    read_progress: Callable[[Collection[T]], Progress],
    timeout: float,
    on_wait: Callable[[Progress], None],
    *,
    fields: str = "",
) -> Progress:
    """Returns the first progress that is not WAITING or, after `timeout` seconds, the last.

    An outage of the API server does not end the wait.
    """
    changed, progress = asyncio.Event(), UNANSWERED
    watch = Informer(client, kind, lambda old, new: changed.set(), namespace=namespace, fields=fields)
    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(watch.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await watch.synced.wait()
                while (progress := read_progress(watch.objects.values())).state is State.WAITING:
                    changed.clear()
                    on_wait(progress)
                    await changed.wait()
        watching.cancel()
    return progress
