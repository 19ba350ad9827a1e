"""Builds the parts of a leader, and runs them for one term."""

import asyncio
import logging
from collections.abc import Collection
from typing import NoReturn

from gpuslice.accounting.sightings import Sighting
from gpuslice.api.chart import CONTROLLER
from gpuslice.api.core import Pod
from gpuslice.controller.binder import Binder
from gpuslice.controller.event_handlers import EventHandlers
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.evictor.run_limits import RunLimits
from gpuslice.controller.failures.checks import HardwareChecks
from gpuslice.controller.failures.failed_gpus import FailedGpus
from gpuslice.controller.gangs import GangTracker
from gpuslice.controller.gc import GarbageCollector
from gpuslice.controller.informers import Inbox, Informers, Work
from gpuslice.controller.node_health import NodeHealth
from gpuslice.controller.pod_sync import PodSyncer
from gpuslice.controller.pods import PendingPods
from gpuslice.controller.reporter import StatusReporter
from gpuslice.controller.resize.grants import GrantWriter
from gpuslice.controller.resize.rebalance import Rebalancer
from gpuslice.controller.resize.resize import Resizer
from gpuslice.controller.resource_quotas.status import report_resource_quotas
from gpuslice.controller.scheduler import Scheduler
from gpuslice.controller.state.notes import StateStore
from gpuslice.controller.state.recovery import assume_pods_in_flight, relearn_demand
from gpuslice.controller.status.job_deadlines import warn_of_job_deadlines
from gpuslice.controller.status.nominations import Nominator
from gpuslice.controller.status.pods import PodStatusWriter
from gpuslice.controller.status.queues import report_queues
from gpuslice.controller.suspension.suspender import Suspender
from gpuslice.controller.throttle import Guard
from gpuslice.controller.usage.accountant import Accountant, UsageConfig
from gpuslice.controller.usage.feed import RecordedEvictions, UsageFeed
from gpuslice.controller.writes import Writer
from gpuslice.kube.client import Client
from gpuslice.kube.clock import Clock
from gpuslice.kube.events import Recorder
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.queue.queue import Queue

log = logging.getLogger(__name__)


class Leader:
    """Holds all that exists only during one term. Each part uses only those made before it."""

    def __init__(
        self,
        client: Client,
        term: str,
        namespace: str,
        config: SchedulerConfig,
        predictor: Predictor,
        clock: Clock,
        usage: UsageConfig = UsageConfig(),  # noqa: B008
        seen: Collection[Sighting] = (),
    ) -> None:
        self._client, self.clock, self._tasks = client, clock, asyncio.TaskGroup()
        self.cache = cache = Cache(config)
        self.queue = queue = Queue(config.ordering, predictor, small=config.small_job_gpus)
        self.inbox = inbox = Inbox()
        self.informers = informers = Informers(client, inbox)
        self.events = events = Recorder(client, CONTROLLER)
        self.health = NodeHealth(cache.cluster.nodes, namespace, clock)

        writer = Writer(client, informers, term)
        self.statuses = PodStatusWriter(client, informers, events, clock)
        self.pods = pods = PendingPods(informers, cache, queue, inbox.work, self.statuses, clock)
        self.guard = guard = Guard(pods, clock)
        self._nominator = nominator = Nominator(client, informers, cache, queue)
        self.binder = binder = Binder(
            writer, informers, cache, pods, nominator, inbox, events, self._tasks, clock
        )
        feed = UsageFeed(cache, pods, self.statuses, clock)
        self.accountant = Accountant(client, namespace, informers, cache, queue, feed, usage, seen)
        self.evictions = RecordedEvictions(cache, feed)
        evictor = Evictor(client, informers, inbox, events, self._tasks, nominator, self.evictions)
        self.run_limits = RunLimits(client, informers, inbox, cache, evictor, events, self.evictions, clock)
        grants = GrantWriter(writer, informers, cache, queue, inbox, binder, events, pods.resource_quotas)
        self.resizer, self._rebalancer = Resizer(grants, clock), Rebalancer(grants)
        self.suspender = suspender = Suspender(grants, evictor, self.health, clock)

        syncer = PodSyncer(
            informers, cache, pods, binder, evictor, self.health, self._rebalancer, events, clock
        )
        gangs = GangTracker(informers, cache, pods, binder, evictor, syncer, inbox.work, clock)
        garbage = GarbageCollector(informers, cache, binder, evictor)
        failed_gpus = FailedGpus(informers, cache, self.health, evictor, events)
        self.hardware = HardwareChecks(inbox, informers, cache, failed_gpus, clock)
        self._handlers = handlers = EventHandlers(
            inbox,
            informers,
            cache,
            queue,
            pods,
            self.health,
            guard,
            binder,
            nominator,
            self.resizer,
            self._rebalancer,
            suspender,
            syncer,
            gangs,
            garbage,
            clock,
            feed.follow,
        )
        reporter = StatusReporter(cache, queue, pods, syncer, guard, inbox.work, clock)
        self.scheduler = Scheduler(
            cache, queue, inbox, handlers, guard, binder, evictor, self.resizer, suspender, reporter, clock
        )
        self._notes = StateStore(client, namespace, cache, queue, gangs)

    async def run(self) -> NoReturn:
        """Lists the cluster and then schedules. Only the task that runs this changes the cache."""
        async with self._tasks as tasks:
            await self.informers.start(tasks)
            await self._recover()
            for work in (self._notes.run, self.events.run, self.statuses.run, self._rebalance):
                tasks.create_task(work())
            tasks.create_task(self.scheduler.evictor.run())
            tasks.create_task(warn_of_job_deadlines(self._client, self._waiting, self.events, self.clock))
            tasks.create_task(
                report_queues(self._client, self.informers.queues, self.cache.usage, self.queue, self.events)
            )
            tasks.create_task(
                report_resource_quotas(
                    self._client, self.informers.resource_quotas, self.pods.resource_quotas
                )
            )
            tasks.create_task(self._nominator.run())
            self.inbox.work.add(Work.COLLECT_GARBAGE)
            tasks.create_task(self.hardware.run())
            tasks.create_task(self.accountant.run())
            tasks.create_task(self.accountant.past_use.run(self.inbox))
            tasks.create_task(self.run_limits.run())
            nodes, pending = len(self.informers.nodes.objects), len(self.pods.states)
            log.info("allocating on %d nodes; %d pods wait", nodes, pending)
            await self.scheduler.run()

    async def _recover(self) -> None:
        await self._notes.load()
        await self.accountant.load_past()
        await self._handlers.apply_events()
        await relearn_demand(self.informers, self.cache, self.clock)
        await self._handlers.apply_events()
        assume_pods_in_flight(self.informers, self.cache)
        await self._handlers.sync()
        self._notes.restore()
        self._nominator.recover()
        self._handlers.publish()

    def _waiting(self) -> list[Pod]:
        return [state.pod for state in self.pods.states.values() if state.reported]

    async def _rebalance(self) -> NoReturn:
        await self.scheduler.caught_up.wait()  # Growth is checked against reservations.
        await self._rebalancer.run()
