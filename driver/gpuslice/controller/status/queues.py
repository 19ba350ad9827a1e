"""Keeps each GPUQueue's status up to date, for `kubectl get gpuqueues`."""

import asyncio
import logging
from collections import Counter
from typing import NoReturn

from msgspec.structs import asdict, replace

from gpuslice.api.meta import Condition
from gpuslice.api.queue import BudgetStatus, GPUQueue, QueueStatus
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError
from gpuslice.kube.events import Recorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import QUEUES
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.quota.standing import Standings
from gpuslice.scheduling.quota.tree import in_gpus
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.reasons import Reason

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1


async def report_queues(
    client: Client, queues: Informer[GPUQueue], usage: UsageTracker, pending: Queue, events: Recorder
) -> NoReturn:
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        if not queues.objects:
            continue
        waiting, own_waiting = Counter[str](), Counter(each.queue for each in pending.pending())
        standings = Standings(usage, own_waiting)
        for name, count in own_waiting.items():
            if own := usage.tree.own.get(name):
                waiting.update(dict.fromkeys((quota.name for quota in own.lineage()), count))
        for name in list(queues.objects):
            await asyncio.sleep(0)
            if (queue := queues.objects.get(name)) is None or queue.spec != usage.tree.specs.get(name):
                continue
            status = _status(queue, usage, waiting[name], standings)
            if status != queue.status:
                try:
                    change = {"status": asdict(status)}  # With a null for a budget that has gone.
                    queues.observe(await client.patch(QUEUES, queue.key, change, subresource="status"))
                    _tell_of_budget(events, queue, status.budget)
                except ApiError as error:
                    log.info("GPUQueue %s: %s", queue.key, error)


def _tell_of_budget(events: Recorder, queue: GPUQueue, budget: BudgetStatus | None) -> None:
    if budget and budget.exhausted != bool(queue.status.budget and queue.status.budget.exhausted):
        hours = f"{budget.spent_gpu_hours:.10g} of its {budget.gpu_hours:.10g} GPU hours"
        spent = f"it has held {hours} for this {budget.period}"
        if budget.exhausted:
            message = f"{spent}, so until {budget.renews} it starts work only within its guarantee"
            events.warn(QUEUES, queue, Reason.BUDGET_SPENT, message)
        else:
            events.inform(QUEUES, queue, Reason.BUDGET_RENEWED, f"{spent}, and may borrow again")


def _status(queue: GPUQueue, usage: UsageTracker, waiting: int, standings: Standings) -> QueueStatus:
    """Returns the queue's status. A parent's figures include its children's."""
    quota, problem = usage.tree.whole[queue.key], usage.tree.problems.get(queue.key)
    valid = Condition(
        type="Valid",
        status="False" if problem else "True",
        reason="Flawed" if problem else "InForce",
        message=f"GPUQueue {queue.key}: {problem}" if problem else "it is in force as written",
    )
    before = next((each for each in queue.status.conditions if each.type == valid.type), Condition())
    since = before.last_transition_time if before.status == valid.status else timestamp()
    use = usage.used[quota]
    return QueueStatus(
        used=in_gpus(sum(use.values())),
        borrowed=in_gpus(quota.borrowed(use)),
        waiting=waiting,
        standing=standings.of(quota),
        budget=standings.budget_of(quota),
        conditions=(replace(valid, last_transition_time=since),),
    )
