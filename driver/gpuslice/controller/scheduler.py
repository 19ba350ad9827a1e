"""Runs the scheduling cycle on the leader.

One task decides, and counts each decision in the cache at once. All writing is done in the background.
"""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import NoReturn

from gpuslice.controller.binder import Binder
from gpuslice.controller.event_handlers import EventHandlers
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.informers import Inbox, Work
from gpuslice.controller.mover import move_as_asked
from gpuslice.controller.reporter import StatusReporter
from gpuslice.controller.resize.resize import Resizer
from gpuslice.controller.suspension.suspender import Suspender
from gpuslice.controller.throttle import Guard
from gpuslice.kube.clock import Clock
from gpuslice.kube.waiting import at_most
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import Admit, Decision, Preempt, Reserve, Wait
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import INTERNAL_ERROR, Reason, Status
from gpuslice.scheduling.schedule import schedule
from gpuslice.scheduling.workload import Bypass, Workload

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.02  # after each cycle, however much else there is to do
_MIN_IDLE_SECONDS = 0.05  # between cycles, if nothing has changed
_AFTER_A_BUG = 1.0
_QUEUED_AGAIN = Wait(
    Status(Reason.BEHIND_OTHERS, "it no longer replaces a lost member, so it waits its turn.")
)


@dataclass(eq=False)
class Scheduler:
    """Decides on pending workloads whenever something has changed that could let one start."""

    cache: Cache
    queue: Queue
    inbox: Inbox
    handlers: EventHandlers
    guard: Guard
    binder: Binder
    evictor: Evictor
    resizer: Resizer
    suspender: Suspender
    reporter: StatusReporter
    clock: Clock
    caught_up: asyncio.Event = field(default_factory=asyncio.Event)
    """Set after the first whole cycle. Until then, no reservation is known."""

    async def cycle(self) -> None:
        cache, queue, clock = self.cache, self.queue, self.clock
        # 1. Apply watch events and finished writes, and wake the suspended slices that have a right to.
        await self.handlers.sync()
        if cache.moves.asked and queue.has_completed_a_cycle:
            self._move_as_asked()
        self._begin_cycle()

        # 2. Take workloads by fair share, then by priority, then by the ordering policy.
        while workload := queue.pop(cache.usage.next_queue):
            attempt = queue.attempt(workload, clock.now(), throttled=self._is_throttled(workload))
            attempt.all_reservations = queue.reservations
            decision: Decision = Wait(INTERNAL_ERROR)  # If there is a bug, it fails only this workload.
            with self.guard.deciding(workload.pods, "place", attempt.searches):
                # 3. Decide. This changes nothing.
                decision = _QUEUED_AGAIN if self._queue_again(workload) else schedule(cache, attempt)

                # 4. Count it in the cache now, and write it in the background.
                match decision:
                    case Admit(placements):
                        cache.assume(workload, placements)
                        self.binder.bind(workload, placements)
                    case Preempt():
                        cache.nominate(workload, decision, attempt.now)
                        self.evictor.preempt(workload, decision)
                        self.suspender.suspend_victims(decision)
                    case Wait() | Reserve() if decision.loses_nomination:
                        cache.drop_nomination(workload, decision.status)
                cache.refresh(attempt.now, new_key=workload.key)

            # 5. Dequeue it, or remember why it waits, what it has reserved, and what could help.
            self.handlers.publish()
            queue.record(attempt, decision, clock.now())
            await self.handlers.sync()
            if queue.should_restart():
                return

        # 6. Give the room that is left back to borrowers that were suspended.
        self.suspender.resume_borrowers()

        # 7. Tell those who wait why, within a time limit.
        self._end_cycle()
        await self._report()

    async def run(self) -> NoReturn:
        while True:
            await self.run_until_idle()
            self.inbox.wake_up.clear()
            await at_most(self.inbox.work.next_time() - self.clock.now(), self.inbox.wake_up)

    async def run_until_idle(self) -> None:
        """Returns when there is nothing to do until an event comes, or a timer ends."""
        while True:
            await self.handlers.sync()
            if self.queue.due or self.cache.moves.take_news() or not self.caught_up.is_set():
                try:
                    await self.cycle()
                except Exception:  # Were we to exit, the next leader might well meet the same.
                    log.exception("could not go through the queue")
                    self.caught_up.set()
                    self.inbox.work.add_at(self.clock.now() + _AFTER_A_BUG, Work.CYCLE)
            elif await self._report() and not self.queue.due:
                return

    def pulse(self) -> float:
        """Wakes the scheduler, and returns when it was last at work."""
        self.inbox.wake_up.set()
        return self.handlers.last_yield

    def _move_as_asked(self) -> None:
        move_as_asked(self.cache, self.queue, self.evictor, self.handlers.syncer.events, self.clock.now())
        self.handlers.publish()

    def _begin_cycle(self) -> None:
        self.inbox.work.forget(Work.CYCLE)
        for workload in self.queue.take_unpriced():
            if (priced := self.cache.describe_again(workload)).least_usage is not None:
                self.queue.add(priced)
        for workload in self.queue.take_outdated():
            self.queue.add(self.cache.describe_again(workload))
        self.queue.begin_cycle(self.clock.now(), self.cache.reservations.nominated())

    def _end_cycle(self) -> None:
        now = self.clock.now()
        due = min(self.queue.next_cycle(now), self.cache.moves.next_time(self.cache.movable.paused_until))
        self.inbox.work.add_at(max(due, now + _MIN_IDLE_SECONDS), Work.CYCLE)
        self.caught_up.set()
        self.reporter.is_outdated = True
        if self.resizer.waiting:  # A reservation may have gone.
            self.resizer.room_changed()

    def _is_throttled(self, workload: Workload) -> bool:
        if until := self.guard.throttled_until(workload.pods):
            self.inbox.work.add_at(until, Work.CYCLE)
        return until is not None

    def _queue_again(self, workload: Workload) -> bool:
        """Sends a replacement to its place in the queue, if others have had the GPUs that were its due."""
        if workload.bypass is Bypass.REPLACEMENT:
            lapsed = not self.cache.replacements.is_replacement(
                workload, sum((workload.least_usage or {}).values())
            )
        else:
            lapsed = workload.bypass is Bypass.MOVED and not self.cache.moves.places_for(workload)
        if lapsed:
            self.queue.add(self.cache.describe_again(workload))
        return lapsed

    async def _report(self) -> bool:
        """Reports on pending workloads for a moment, and returns whether that is all there is to do now."""
        until = self.clock.now() + _REPORT_SECONDS
        while self.queue and self.reporter.report_next():
            await self.handlers.sync()
            if self.clock.now() > until:
                return False
        return True
