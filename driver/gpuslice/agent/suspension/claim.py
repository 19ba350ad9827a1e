"""Describes the slices that are suspended and resumed together, and stores how far that has got."""

import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuslice.agent.control import Phase
from gpuslice.agent.processes import Process
from gpuslice.agent.store import Store

log = logging.getLogger(__name__)

FORMAT = 1


class Image(Struct, frozen=True):
    """Names a process that may be locked or checkpointed."""

    process: Process
    memory: dict[str, int]  # What it held, by slice.

    @property
    def size(self) -> int:
        return sum(self.memory.values())


class Intent(Struct, frozen=True, kw_only=True):
    """Is stored before each step. It says what may have been done, and the driver says what was."""

    format: int = FORMAT
    boot: str = ""  # Pids and times mean nothing in another.
    ids: tuple[str, ...]
    phase: Phase  # If running, only processes that may yet have to be unlocked are left.
    since: float = 0
    held: bool = False  # By hand, in a standalone agent.
    images: tuple[Image, ...] = ()
    copied: bool = False  # Whether any process may be checkpointed.


@dataclass(eq=False)
class Claim:
    """Holds the slices of one claim or command, from the start of a suspension until they run again."""

    key: str  # The name of its file.
    intent: Intent
    if_idle_for: float = 0
    asked_at: float | None = None  # When a standalone agent was asked to resume it.
    message: str = ""  # What its resume is waiting for.
    busy: bool = False  # Whether a task is working on it.
    in_flight: dict[Process, int] = field(default_factory=dict)  # The host memory that it is about to take.

    @property
    def phase(self) -> Phase:
        return self.intent.phase

    def size_in(self, slice_id: str) -> int:
        return sum(image.memory.get(slice_id, 0) for image in self.intent.images)


def save(store: Store, key: str, intent: Intent) -> None:
    """Stores an intent, or deletes one that has nothing left to say. Raises `OSError`."""
    over = not intent.ids or (intent.phase is Phase.RUNNING and not intent.images)
    stamped = msgspec.structs.replace(intent, boot=boot())
    store.save_suspension(key, None if over else msgspec.json.encode(stamped))


def load(store: Store) -> Iterator[Claim]:
    """Yields the claims that an earlier agent left. One whose file cannot be read is resumed."""
    for key, content in store.suspensions():
        try:
            intent = msgspec.json.decode(content, type=Intent)
            if intent.format > FORMAT:
                raise ValueError(f"it has format {intent.format}")
        except (ValueError, msgspec.DecodeError) as error:
            log.error("the record of slice %s's suspension cannot be used, so it is resumed: %s", key, error)
            images = tuple(Image(process, {key: held}) for process, held in store.held_memory(key).held)
            intent = Intent(boot=boot(), ids=(key,), phase=Phase.RESUMING, images=images, copied=True)
        if intent.boot != boot():
            intent = Intent(ids=intent.ids, phase=intent.phase, since=time.monotonic(), held=intent.held)
        yield Claim(key, msgspec.structs.replace(intent, ids=tuple(filter(store.has, intent.ids))))


@functools.cache
def boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
