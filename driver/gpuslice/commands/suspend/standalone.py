"""Has a standalone agent suspend or resume the slices of one `gpuslice run`, and waits for the result."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpuslice.agent import control
from gpuslice.agent.control import AgentUnavailable, Phase, SliceUse
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.suspension import Action
from gpuslice.commands.resize.progress import Progress, State
from gpuslice.commands.suspend.claims import BUSY

_RETRY_SECONDS = 0.2


def read_pid(words: Sequence[str]) -> int:
    if len(words) != 1 or not re.fullmatch("[1-9][0-9]{0,8}", words[0]):
        raise BadInput(
            "with --state-dir, give one process id: that of `gpuslice run`, or of a process under it"
        )
    return int(words[0])


async def ask_agent(
    state_dir: Path, pid: int, action: Action, timeout: float | None, on_wait: Callable[[Progress], None]
) -> Progress:
    """Returns the outcome or, with no `timeout`, returns at once. The wait outlasts the agent's restart."""
    try:
        ids = await control.slices_of(state_dir, pid)
    except AgentUnavailable as error:
        raise GpusliceError(f"{error}: {control.how_to_start(state_dir)}") from None
    if action is Action.RESUME:
        await control.resume(state_dir, ids)
    else:
        await control.suspend(state_dir, ids, hold=action is Action.HOLD)
    if timeout is None:
        return Progress(State.REQUESTED)
    progress, changes = Progress(State.WAITING, "Unanswered", "the agent has not answered"), None
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while progress.state is State.WAITING:
                on_wait(progress)
                try:
                    status = await control.next_status(state_dir, changes)
                except AgentUnavailable:
                    changes = None
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    own = [each for each in status.slices if each.slice.id in ids]
                    progress, changes = progress_of(own, action), status.changes
    return progress


def progress_of(slices: Sequence[SliceUse], action: Action) -> Progress:
    if not slices:
        return Progress(State.REFUSED, "Ended", "the command has ended")
    activities = [each.activity for each in slices]
    phases = {each.phase for each in activities}
    if action is Action.RESUME:
        if phases == {Phase.RUNNING}:
            progress = Progress(State.APPLIED)
        elif message := next((each.message for each in activities if each.message), ""):
            progress = Progress(State.WAITING, "WaitingForRoom", message)
        else:
            progress = Progress(State.WAITING, "Granted", "the agent has not finished resuming it")
    elif Phase.SUSPENDING in phases:
        progress = Progress(State.WAITING, "Granted", "the agent has not finished suspending it")
    elif phases == {Phase.SUSPENDED}:
        wakes = action is Action.SUSPEND and any(each.waiting_for is not None for each in activities)
        progress = BUSY if wakes else Progress(State.APPLIED)
    elif stopped := next((each for each in activities if each.obstacle), None):
        progress = Progress(State.REFUSED, stopped.obstacle, stopped.message)
    else:
        progress = (
            BUSY
            if action is Action.SUSPEND
            else Progress(State.REFUSED, "Replaced", "someone has resumed it since")
        )
    return replace(progress, details={"suspended": phases == {Phase.SUSPENDED}})
