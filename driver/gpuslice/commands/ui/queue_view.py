"""Adds to the report of `queues` the words in which `why` says why each workload waits."""

from collections import Counter

import msgspec

from gpuslice.accounting.subjects import workload_of
from gpuslice.api.pod_options import gang_of
from gpuslice.commands.diagnosis.objects import PODS, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.diagnosis.waiting_status import waiting_status_of
from gpuslice.commands.queues import (
    Queue,
    Unqueued,
    Workload,
    describe_idle,
    describe_reclaim,
    report,
    why_its_turn,
)
from gpuslice.commands.why.messages import waiting_answer

LISTED_IN_A_QUEUE, LISTED_IN_ALL = 100, 500


class ShownQueue(Queue, frozen=True, kw_only=True):
    why_its_turn: str
    when_idle: str
    when_reclaimed: str


class Pending(Workload, frozen=True, kw_only=True):
    workload: str
    """The name of its page, such as job/train."""
    summary: str
    message: str


class Queues(msgspec.Struct, frozen=True, kw_only=True):
    queues: list[ShownQueue] | None
    unqueued: Unqueued | None
    waiting: list[Pending]
    """The first workloads of each queue."""
    pending: int | None
    """None if the user may not list pods."""
    notes: list[str]


async def read(reader: ClusterReader, namespace: str, top: str) -> Queues:
    found = await report(reader, namespace, top)
    # The reader has this list from the report.
    pods = await if_allowed(reader.list_all(PODS, namespace, fields="status.phase=Pending"))
    members: dict[tuple[str, str, bool], list[Pod]] = {}
    for pod in (pods or {}).values():
        gang, meta = gang_of(pod), pod.metadata
        members.setdefault((meta.namespace, gang.name if gang else meta.name, bool(gang)), []).append(pod)
    listed, counts = list[Pending](), Counter[str | None]()
    for each in found.waiting:
        counts[each.queue] += 1
        if counts[each.queue] <= LISTED_IN_A_QUEUE and len(listed) < LISTED_IN_ALL:
            listed.append(_explained(each, members[each.namespace, each.name, each.gang]))
    return Queues(
        queues=None if found.queues is None else list(map(_in_words, found.queues)),
        unqueued=found.unqueued,
        waiting=listed,
        pending=None if pods is None else len(found.waiting),
        notes=found.notes,
    )


def _in_words(row: Queue) -> ShownQueue:
    return ShownQueue(
        **msgspec.structs.asdict(row),
        why_its_turn=why_its_turn(row),
        when_idle=describe_idle(row.policies),
        when_reclaimed=describe_reclaim(row.policies),
    )


def _explained(workload: Workload, pods: list[Pod]) -> Pending:
    statuses = filter(None, map(waiting_status_of, pods))
    status = next((each for each in statuses if each.exact_reason == workload.reason), None)
    return Pending(
        **msgspec.structs.asdict(workload),
        workload=workload_of(pods[0]) if workload.gang else f"pod/{workload.name}",
        summary=waiting_answer(workload.reason, "").summary if status else "",
        message=status.message if status else "",
    )
