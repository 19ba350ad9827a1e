"""Lets the plugin and `gpuslice run` call the agent: one JSON line each way on a socket in its directory.

Only the agent's own user can open that socket, and no container is given it. Both sides ignore fields they
do not know, so an old and a new release can talk during an upgrade.
"""

import asyncio
import enum
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from gpuslice.api.errors import GpusliceError

VERSION = 1
SOCKET = "control.sock"
LONGEST_LINE = 16 << 20
_PATIENCE = 10.0

# An id becomes a directory's name, on the node and in containers.
SliceId = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,199}\Z")]
Bytes = Annotated[int, Meta(ge=1, lt=1 << 60)]
Percent = Annotated[int, Meta(ge=1, le=100)]


def how_to_start(state_dir: Path) -> str:
    """Returns the fix for a standalone agent that does not answer."""
    return f"start one with `gpuslice agent --standalone --state-dir {state_dir}`"


class AgentUnavailable(GpusliceError):
    """No agent answered. It may be restarting, so the call is worth repeating."""


class AgentRefused(GpusliceError):
    """The agent answered, and said no."""


class Slice(Struct, frozen=True, kw_only=True):
    id: SliceId
    gpu: str  # Its UUID, as NVML spells it.
    memory: Bytes
    compute: Percent
    limit: Percent | None = None
    # False for a whole GPU that runs bare. The agent then only notes that the GPU's processes have a claim.
    shim: bool = True


class Mount(Struct, frozen=True):
    """Describes a read-only bind mount. The mounts of several slices can be given to one container."""

    host: str
    container: str


class Phase(enum.StrEnum):
    RUNNING = "running"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"  # In this phase alone, the slice holds nothing on its GPU.
    RESUMING = "resuming"


class SliceActivity(Struct, frozen=True, kw_only=True):
    """Says whether a slice is idle or suspended. Times are seconds before the reply."""

    phase: Phase = Phase.RUNNING
    in_phase_for: float = 0
    idle_for: float = 0  # Since its last CUDA call or GPU work, or since it was added or resumed.
    waiting_for: float | None = None  # Since a CUDA call began to wait for it to resume.
    host_memory: int = 0  # The bytes of host memory that hold its GPU state, or about as many as would.
    obstacle: str = ""  # An `api.suspension.Obstacle`, if it cannot be suspended.
    message: str = ""  # That obstacle, or what a resume is waiting for, in words with the fix.
    # The driver's round trip is under way, so `obstacle` will change within seconds. Do not pass it on yet.
    pending: bool = False


class SliceUse(Struct, frozen=True, kw_only=True):
    slice: Slice
    memory: int  # Bytes in use, contexts included.
    peak_memory: int = 0  # The most that was in use at any instant of the last 10 to 20 seconds.
    refusals: int = 0  # Since the agent started, the refusals of memory from which a process did not recover.
    wanted_memory: int = 0  # The size that would have avoided the last of them.
    busy_ns: int  # GPU time since the agent started, less what is known to have gone on collectives.
    charged_ns: int = 0  # The same, with the collectives.
    ungated: int = 0  # The percent of the GPU's time that it is using through something other than CUDA.
    video: int = 0  # Its percent of the video encoders' or decoders' time, whichever is more.
    pids: tuple[int, ...]  # Live processes that use the slice, as the agent's pid namespace numbers them.
    activity: SliceActivity = SliceActivity()


class Violation(enum.StrEnum):
    BYPASSED = "bypassed"  # A process of a slice uses the GPU without the shim.
    EXCESS = "excess"  # A slice's processes hold more memory than the slice has.
    UNCLAIMED = "unclaimed"  # A process that belongs to no slice uses the GPU.
    # A slice uses more than its guarantee outside CUDA. The plugin tells this from `SliceUse.ungated`.
    UNGATED = "ungated"


class Finding(Struct, frozen=True, kw_only=True):
    """Describes use that NVML shows and the ledger does not allow.

    It was seen in two audits running, and lasts while it is true.
    """

    violation: Violation = field(name="breach")
    gpu: str
    slice_id: str | None  # None if unclaimed.
    pids: tuple[int, ...]
    memory: int  # What those processes hold.
    message: str


class Status(Struct, frozen=True, kw_only=True):
    slices: tuple[SliceUse, ...] = ()
    findings: tuple[Finding, ...] = ()
    uptime: float = 0  # The seconds for which this agent has been counting GPU time.
    changes: int = 0  # Differs whenever a slice's phase or obstacle has changed, or a call has begun to wait.


class Lease(Struct, frozen=True, kw_only=True):
    """Holds slices that last as long as the process that asked, and what a command needs to use them."""

    slices: tuple[Slice, ...]
    preload: tuple[str, ...]
    environment: dict[str, str]
    notice: str = ""  # What the user should know before the command starts.


class Call(Struct, frozen=True, kw_only=True, tag_field="call"):
    version: int = VERSION


class Add(Call, frozen=True, tag="add"):
    slice: Slice
    suspended: bool = False


class Remove(Call, frozen=True, tag="remove"):
    id: SliceId


class Report(Call, frozen=True, tag="report"):
    unless_changes: int | None = None  # The reply waits, for a few seconds at most, while `changes` is this.
    watched: tuple[tuple[SliceId, ...], ...] | None = None


class Suspend(Call, frozen=True, tag="suspend"):
    ids: tuple[SliceId, ...]
    if_idle_for: float = 0
    hold: bool = False


class Resume(Call, frozen=True, tag="resume"):
    ids: tuple[SliceId, ...]


class Find(Call, frozen=True, tag="find"):
    pid: int


class Admit(Call, frozen=True, tag="admit"):
    memory: Bytes | None
    compute: Percent
    limit: Percent | None
    gpus: tuple[str, ...] = ()  # Indices or UUIDs. If empty, the agent picks one GPU.
    suspend_after: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # Seconds.
    borrow: bool = True  # Whether it may be given the room of a suspended command.
    preemptible: bool = False  # Whether it may be ended, if it has to give that back and cannot be suspended.


class Reply(Struct, frozen=True, kw_only=True, omit_defaults=True):
    error: str | None = None
    mounts: tuple[Mount, ...] = ()
    status: Status | None = None
    lease: Lease | None = None
    ids: tuple[str, ...] = ()


async def add_slice(state_dir: Path, wanted: Slice, suspended: bool = False) -> tuple[Mount, ...]:
    """Holds `wanted` to its size from now on, across restarts, and returns what its containers must mount.

    It is idempotent, and puts back any file that has gone missing. Whether the GPU has room is the caller's
    question. Adding a known id with another size changes the live slice, but never its GPU, and never to less
    memory than is in use. With `suspended`, a slice that is new to the agent starts suspended.
    """
    return (await _call(state_dir, Add(slice=wanted, suspended=suspended))).mounts


async def remove_slice(state_dir: Path, slice_id: str) -> None:
    """Forgets the slice and deletes its files. An unknown id is no error."""
    await _call(state_dir, Remove(id=slice_id))


async def status(state_dir: Path) -> Status:
    """Returns every slice with its use, and the last audit's findings. It is cheap enough to poll."""
    return (await _call(state_dir, Report())).status or Status()


async def next_status(
    state_dir: Path, changes: int | None, watched: tuple[tuple[str, ...], ...] | None = None
) -> Status:
    """Returns the status as soon as its `changes` differs from this, or else after a few seconds.

    `watched` has the slices of each claim that may be suspended, in place of those given before. Only they
    are examined for obstacles, and the first of them starts the driver's round trip.
    """
    return (await _call(state_dir, Report(unless_changes=changes, watched=watched))).status or Status()


async def suspend(
    state_dir: Path, slice_ids: tuple[str, ...], if_idle_for: float = 0, hold: bool = False
) -> None:
    """Begins to suspend one claim's slices, all or none, or raises `AgentRefused`. It is idempotent.

    They are `SUSPENDING` when it returns, and then `SUSPENDED`, or `RUNNING` again with an obstacle. With
    `if_idle_for`, they are also left running if they have made a call within so many seconds. With `hold`,
    a standalone agent does not resume them for a CUDA call. No other agent ever does.
    """
    await _call(state_dir, Suspend(ids=slice_ids, if_idle_for=if_idle_for, hold=hold))


async def resume(state_dir: Path, slice_ids: tuple[str, ...]) -> None:
    """Begins to resume one claim's slices, for which the caller has reserved the room. It is idempotent.

    They are `RESUMING` until the GPU is seen to have that room free and their state is back, however long
    that takes, and then `RUNNING`. A standalone agent finds the room itself, as it does for a CUDA call, and
    until then they are `SUSPENDED` with a `waiting_for`.
    """
    await _call(state_dir, Resume(ids=slice_ids))


async def slices_of(state_dir: Path, pid: int) -> tuple[str, ...]:
    """Returns the slices that a standalone agent gave to this command or its ancestor, or raises."""
    return (await _call(state_dir, Find(pid=pid))).ids


async def admit(state_dir: Path, wanted: Admit) -> Lease:
    """Asks a standalone agent for slices that last until this process has ended."""
    lease = (await _call(state_dir, wanted)).lease
    assert lease is not None
    return lease


@contextmanager
def socket_address(directory: Path, name: str) -> Iterator[str]:
    """Yields an address for a socket in `directory`, whose path may be beyond an address's 107 bytes."""
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


@asynccontextmanager
async def _connect(state_dir: Path) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    with socket_address(state_dir, SOCKET) as address:
        reader, writer = await asyncio.open_unix_connection(address, limit=LONGEST_LINE)
    try:
        yield reader, writer
    finally:
        writer.close()


async def _call(state_dir: Path, call: Call) -> Reply:
    try:
        async with asyncio.timeout(_PATIENCE), _connect(state_dir) as (reader, writer):
            writer.write(msgspec.json.encode(call) + b"\n")
            reply = msgspec.json.decode(await reader.readuntil(), type=Reply)
    except PermissionError:
        raise AgentRefused(f"the agent in {state_dir} belongs to another user: run as that user") from None
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "no reply"
        raise AgentUnavailable(f"no agent answers in {state_dir} ({cause})") from None
    if reply.error is not None:
        raise AgentRefused(reply.error)
    return reply
