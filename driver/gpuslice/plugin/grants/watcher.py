"""Runs a watcher for each prepared claim, and passes the agent's news on to them."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from gpuslice.agent import control
from gpuslice.agent.control import AgentRefused, AgentUnavailable, Phase
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.suspension import Cause
from gpuslice.backoff import Backoff
from gpuslice.kube.kinds import PODS
from gpuslice.plugin.claims.prepared import PreparedClaim, claim_names
from gpuslice.plugin.errors import GrantRefused
from gpuslice.plugin.grants.claim import ClaimWatcher
from gpuslice.plugin.grants.context import UNATTENDED, Context
from gpuslice.plugin.grants.suspension import reading_of

log = logging.getLogger(__name__)

_RETRY = Backoff(0.05, 0.5)
_POLL_SECONDS = 0.1
_API_SECONDS = 3
_WITHOUT_RIGHT = {each for each in Cause if not each.keeps_right}


class GrantWatcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By its devices' ids, which change when a claim is allocated anew.
        self._watchers: dict[tuple[str, ...], tuple[ClaimWatcher, asyncio.Task[None]]] = {}

    async def run(self) -> NoReturn:
        state, watchers = self._context.state, self._watchers
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_agent())
            while True:
                state.changed.clear()
                wanted = {
                    tuple(h.id for h in c.devices): c for c in state.claims.values() if c.name and c.devices
                }
                for ids in watchers.keys() - wanted.keys():
                    watcher, task = watchers.pop(ids)
                    task.cancel()
                    watcher.close()
                for watcher, _ in watchers.values():
                    watcher.notice()
                for ids in wanted.keys() - watchers.keys():
                    watcher = ClaimWatcher(self._context, wanted[ids])
                    watchers[ids] = watcher, tasks.create_task(watcher.run())
                await state.changed.wait()

    @property
    def all_run(self) -> bool:
        return all(each.phase is Phase.RUNNING for each in self._context.state.claims.values())

    def stop_suspending(self) -> None:
        self._context.stopping = True

    async def resume_all(self, seconds: float) -> None:
        """Resumes every claim that has room, within `seconds`, and warns the pods of the others by name.

        It is for a node that gpuslice is leaving, while `run` still runs. Nothing could resume them later.
        """
        context, claims = self._context, self._context.state.claims
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while await self._resume_what_fits():
                    await asyncio.sleep(_POLL_SECONDS)
        stranded = {each.key for each in claims.values() if each.name and each.phase is not Phase.RUNNING}
        for key in sorted(stranded):
            context.node.warn(
                NodeEvent.LEFT_SUSPENDED, f"claim {key} could not be resumed before gpuslice left"
            )
        for pod in context.pods.values():
            if not stranded.isdisjoint(f"{pod.metadata.namespace}/{name}" for name in claim_names(pod)):
                message = (
                    f"gpuslice has left node {context.node.name}, and could not resume this pod first. Its "
                    "state is kept, and its CUDA calls wait until gpuslice is back on the node"
                )
                context.node.events.warn(PODS, pod, NodeEvent.LEFT_SUSPENDED, message)
        with suppress(TimeoutError):
            async with asyncio.timeout(_API_SECONDS):
                await context.node.events.flush()
                while not all(watcher.is_truthful for watcher, _ in self._watchers.values()):
                    await asyncio.sleep(_POLL_SECONDS)

    async def _resume_what_fits(self) -> bool:
        """Returns whether any claim is still on its way. Those that keep a right to their room go first."""
        state = self._context.state

        def rank(claim: PreparedClaim) -> tuple[bool, int]:
            return claim.cause in _WITHOUT_RIGHT, claim.running_since

        for claim in sorted(
            (each for each in state.claims.values() if each.name and each.suspended), key=rank
        ):
            with suppress(GrantRefused, AgentUnavailable, AgentRefused):
                await state.resume(claim.uid)
                self._context.resumes.results.labels(UNATTENDED).inc()
        moving = (Phase.SUSPENDING, Phase.RESUMING)
        return any(each.name and each.phase in moving for each in state.claims.values())

    async def _follow_agent(self) -> NoReturn:
        """Keeps one call open to the agent, which answers it as soon as there is news of any slice."""
        changes: int | None = None
        clock, failures = asyncio.get_running_loop().time, 0
        while True:
            asked_at, reading, watched = clock(), None, set(self._context.watched)
            try:
                status = await control.next_status(self._context.agent, changes, tuple(sorted(watched)))
            except (AgentUnavailable, AgentRefused):  # The reconciler logs these.
                changes, failures = None, failures + 1
                pause = _RETRY.delay(failures)
            else:
                # An agent from before suspension answers at once, with no news.
                pause = asked_at + _RETRY.maximum - clock() if status.changes == changes else 0
                changes, failures, reading = status.changes, 0, reading_of(status)
            for watcher, _ in self._watchers.values():
                watcher.notice(reading, watched)
            await asyncio.sleep(pause)
