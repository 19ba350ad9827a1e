"""Moves a probe's GPU state to the host and back: by the driver's calls alone, or by suspending its slice."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.agent.suspension.round_trip import OLDEST_DRIVER
from gpuslice.api.quantity import GIB
from gpuslice.api.suspension import Obstacle
from gpuslice.commands.selftest.child import PATIENCE, Child, ProbeFailed
from gpuslice.commands.selftest.probe import Result
from gpuslice.commands.selftest.rig import Job, Rig, started
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.usage import memory_of

CALLER = Job("checkpoint_probe", ("caller",))
SPARE = 3 * GIB  # What a slice needs besides its probe's state: the context, the libraries and the checks.
_NOT_SUPPORTED = 801
_LOCK_TIMEOUT_MS = 10_000
_CHECKPOINTED_FOR = 0.2  # Seconds for which the probe's call is left waiting before the restore begins.
_STUCK_AFTER = 10  # Seconds after which a call that has not begun to resume its slice never will.
_POLL_SECONDS = 0.05


class Unavailable(ProbeFailed):
    """This machine cannot make the round trip, and nothing is wrong with gpuslice."""


class BareTrip(Struct, frozen=True, kw_only=True):
    """Says what the driver's calls did. Times are in seconds and sizes in bytes."""

    out: float  # Lock and Checkpoint.
    back: float  # Restore and Unlock.
    freed: int  # On the card, by NVML, as soon as Checkpoint had returned.
    retaken: int  # By the restore.
    image: int  # The growth of the target's resident memory while it was checkpointed.
    image_peak: int
    image_left: int  # That growth after the restore.
    blocked: bool  # Whether a call of the checkpointed target waited for the restore.
    intact: bool


class Wake(Struct, frozen=True, kw_only=True):
    waited: float  # The seconds that the first call took.
    freed: int  # The bytes that NVML showed to be free while the slice was suspended, and not afterwards.
    stuck: bool  # The call waited and did not resume the slice, so we did.
    intact: bool


def old_driver(gpu: Gpu) -> str | None:
    """Returns why this GPU's driver has no checkpoints, if it is too old."""
    if int(gpu.driver_version.partition(".")[0]) >= OLDEST_DRIVER:
        return None
    return f"it needs driver {OLDEST_DRIVER} or later, and this is {gpu.driver_version}"


def driver_state(size: int, fill: int) -> Job:
    return Job("checkpoint_probe", ("state", size, fill), memory=size + SPARE)


def torch_state(size: int, device: str = "cuda") -> Job:
    return Job("torch_probe", ("state", size, device), memory=size + SPARE)


def call(caller: Child, step: str, target: Child, timeout_ms: int = 0) -> Result:
    caller.go(step, target.process.pid, timeout_ms)
    return caller.expect("result")


def by_driver(bare: Rig, job: Job) -> BareTrip:
    """Makes the round trip from a second process, as the agent does, with no shim in the target."""
    with started((bare, CALLER), (bare, job)) as (caller, target):

        def take(step: str, timeout_ms: int = 0) -> float:
            result = call(caller, step, target, timeout_ms)
            if result["code"]:
                raise (Unavailable if result["code"] == _NOT_SUPPORTED else ProbeFailed)(result["error"])
            return float(result["seconds"])

        before, resident = _free(bare.gpu), _resident(target)
        out = take("Lock", _LOCK_TIMEOUT_MS) + take("Checkpoint")
        meanwhile, image = _free(bare.gpu), _resident(target) - resident
        target.go()
        time.sleep(_CHECKPOINTED_FOR)
        back = take("Restore")
        retaken = meanwhile - _free(bare.gpu)
        back += take("Unlock")
        result = target.expect("result")
        left, peak = _resident(target) - resident, _resident(target, "VmHWM") - resident
    return BareTrip(
        out=out,
        back=back,
        freed=meanwhile - before,
        retaken=retaken,
        image=image,
        image_peak=max(image, peak),
        image_left=left,
        blocked=result["waited"] > _CHECKPOINTED_FOR / 2,
        intact=result["intact"],
    )


@contextmanager
def suspendable(ours: Rig, job: Job) -> Iterator[Child]:
    """Starts the job as the agent's only slice, which is suspended whenever it has been idle for a second."""
    with started((ours, replace(job, suspend_after="1s"))) as (probe,):
        yield probe


def slice_of(ours: Rig, probe: Child) -> control.SliceUse:
    assert ours.agent_dir
    if slices := asyncio.run(control.status(ours.agent_dir)).slices:
        return slices[-1]
    raise probe.exit_error()


def await_suspension(ours: Rig, probe: Child) -> None:
    deadline = min(time.monotonic() + PATIENCE, ours.deadline)
    while (activity := slice_of(ours, probe).activity).phase is not control.Phase.SUSPENDED:
        if activity.obstacle and not activity.pending:
            no_room = activity.obstacle in (Obstacle.POD_MEMORY, Obstacle.NODE_MEMORY)
            raise (Unavailable if no_room else ProbeFailed)(f"it was not suspended: {activity.message}")
        if time.monotonic() > deadline:
            raise ProbeFailed(f"it is still {activity.phase}, after {activity.idle_for:.0f} idle seconds")
        time.sleep(_POLL_SECONDS)


def wake(ours: Rig, probe: Child, first: str = "") -> Wake:
    """Waits until the probe's slice is suspended, and has the probe make a call and check its state."""
    await_suspension(ours, probe)
    meanwhile, began, stuck = _free(ours.gpu), time.monotonic(), False

    def resume_if_stuck() -> None:
        nonlocal stuck
        if stuck or time.monotonic() < began + _STUCK_AFTER:
            return
        use = slice_of(ours, probe)
        if use.activity.phase is control.Phase.SUSPENDED and use.activity.waiting_for is None:
            assert ours.agent_dir
            asyncio.run(control.resume(ours.agent_dir, (use.slice.id,)))
            stuck = True

    probe.go(first)
    result = probe.expect("result", meanwhile=resume_if_stuck)
    freed = meanwhile - _free(ours.gpu)
    return Wake(waited=result["waited"], freed=freed, stuck=stuck, intact=result["intact"])


def _free(gpu: Gpu) -> int:
    """Reads the whole card's figure, since NVML's pids are not ours inside a container."""
    return memory_of(gpu.uuid).free


def _resident(child: Child, field: str = "VmRSS") -> int:
    """Returns 0 for a field that the kernel does not show, as a sandbox's may not."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{child.process.pid}/status").read_text())
    return int(found[1]) << 10 if found else 0
