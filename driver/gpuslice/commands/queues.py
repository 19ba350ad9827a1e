"""Reports the tree of queues and their pending workloads, for `gpuslice queues`.

The structs are also the command's JSON, which is public: add keys, but change none.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.gates import is_gated
from gpuslice.api.meta import pod_option
from gpuslice.api.names import QUEUE
from gpuslice.api.pod_options import gang_of
from gpuslice.api.queue import BudgetStatus, GPUQueue, Standing, TurnReason
from gpuslice.api.usage import NamespaceUsage, Policies, QueueSummary
from gpuslice.cel.errors import suggestion
from gpuslice.commands.diagnosis.controller_state import ControllerState, find_controller_state
from gpuslice.commands.diagnosis.objects import PODS, Pod
from gpuslice.commands.diagnosis.own_usage import queue_among, read_usages
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden, if_allowed
from gpuslice.commands.diagnosis.waiting_status import waiting_status_of
from gpuslice.commands.diagnosis.words import format_duration
from gpuslice.kube.kinds import NAMESPACES, QUEUES
from gpuslice.kube.usage_kinds import USAGES
from gpuslice.scheduling.quota.in_force import policies_of
from gpuslice.scheduling.quota.tree import QueueTree, in_gpus
from gpuslice.scheduling.reasons import Reason

_NO_QUEUES = "you may list neither gpuqueues nor gpuusages"
_MAY_RUN = (ControllerState.UP, ControllerState.UNKNOWN)
_WHY: dict[str, str] = {
    TurnReason.BELOW_GUARANTEE: "it is below its guarantee",
    TurnReason.PASSED_OVER: "it has been passed over for long enough",
    TurnReason.LEAST_USE: "of those that wait, it borrowed least for its weight",
    TurnReason.BEHIND: "others have borrowed less, or are owed GPUs",
    TurnReason.OVER_BUDGET: "the budget is spent",
    TurnReason.AT_LIMIT: "the limit is reached",
    TurnReason.NOTHING_WAITS: "nothing waits",
}


class Model(msgspec.Struct, frozen=True):
    name: str
    guarantee: float
    limit: float | None


class Queue(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A queue's settings as they are in force.

    Its use, `waiting`, `standing` and `budget` come from the controller, and include the queues below.
    """

    name: str
    parent: str
    depth: int
    guarantee: float
    limit: float | None
    weight: int
    models: tuple[Model, ...]
    used: float | None
    borrowed: float | None
    waiting: int | None
    problem: str
    standing: Standing | None = None
    budget: BudgetStatus | None = None
    max_run_time: str = ""
    policies: Policies | None = None
    suspended: int | None = None
    """How many claims are suspended, or None if the user may not list every namespace's GPUUsage."""


class Workload(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A pending pod, or the pending members of a gang."""

    queue: str | None
    """The queue's name: empty if no queue selects the namespace, and None if the user cannot see which."""
    namespace: str
    name: str
    gang: bool
    pods: int = 1
    reason: str
    place_in_line: int | None
    expected_start: str | None
    created: str


class Unqueued(msgspec.Struct, frozen=True):
    """The work of the namespaces that no GPUQueue selects, which has no guarantee and no limit."""

    used: float
    waiting: int
    namespaces: tuple[str, ...]


class Report(msgspec.Struct, frozen=True, rename="camel"):
    queues: list[Queue] | None
    """The queues, each before its children, or None if the user may see none."""
    waiting: list[Workload]
    notes: list[str]
    unqueued: Unqueued | None = None
    """None if one queue was asked for, or the user may not see it."""
    own_only: bool = False
    """Whether the figures are only those of the namespace's own queues."""


async def report(reader: ClusterReader, namespace: str, top: str = "") -> Report:
    """Reports the queue `top` and those below it, or all queues if `top` is empty.

    The workloads are those of `namespace`, or of all namespaces if it is empty. A user who may not list
    GPUQueues gets those of that namespace alone.
    """
    notes, pods = [], {}
    queues = await if_allowed(reader.list_all(QUEUES))
    usages = None if queues is None else await if_allowed(read_usages(reader, ""))
    own_only = queues is None
    if own_only and namespace:
        usages = await if_allowed(read_usages(reader, namespace))
    if own_only and usages is None:
        if top:
            raise Forbidden(f"{_NO_QUEUES}: give -n and a namespace of your own, or name no queue")
        notes.append(f"{_NO_QUEUES}, so the queues are not shown: ask an admin for the role `view`")
    try:
        pods = await reader.list_all(PODS, namespace, fields="status.phase=Pending")
    except Forbidden as denied:
        if own_only and usages is None:
            raise Forbidden(f"{denied}, nor gpuqueues: give -n and a namespace of your own") from None
        notes.append(f"{denied}, so pending workloads are not shown: give -n and a namespace of your own")

    if queues is not None:
        tree = QueueTree(queues.values())
        _check_name(top, queues, "")
        rows: list[Queue] | None = list(in_order(tree, queues, top))
        if usages and rows:
            rows = with_suspended(rows, usages.values())
        queue_of = partial(queue_in_tree, tree, await _labels(reader, namespace))
    else:
        own = (usages or {}).get(namespace, NamespaceUsage())
        rows = None if usages is None else [_own_row(each) for each in own.queues if each.name]
        _check_name(top, [row.name for row in rows or ()], f" for namespace {namespace}")
        rows = rows and [row for row in rows if top in ("", row.name)]
        queue_of = partial(_own_queue, own)
    is_published = USAGES not in reader.not_served
    unqueued = _unqueued(usages) if usages is not None and is_published and not top else None
    if unqueued is None and queues is not None and not top:
        cause = "you may not list gpuusages" if is_published else "the chart is older, or has no controller"
        notes.append(f"{cause}, so work in no queue is not counted")
    if await find_controller_state(reader, namespace or "default") not in _MAY_RUN:
        notes.append("the controller is not running, so these figures may be old: run `gpuslice doctor`")
    shown = {row.name for row in rows or ()}
    workloads = [
        each for each in pending_workloads(pods.values(), queue_of) if not top or each.queue in shown
    ]
    return Report(rows, workloads, notes, unqueued, own_only)


def why_its_turn(row: Queue) -> str:
    """Says why the queue has its turn, or has none. A later controller's reason is given as it is."""
    return _WHY.get(row.standing.reason, row.standing.reason) if row.standing else ""


def in_order(tree: QueueTree, queues: Mapping[str, GPUQueue], top: str = "") -> Iterator[Queue]:
    below: defaultdict[str, list[str]] = defaultdict(list)
    for name, account in tree.whole.items():
        below[account.parent.name if account.parent else ""].append(name)

    def walk(name: str, depth: int) -> Iterator[Queue]:
        account, spec, status = tree.whole[name], queues[name].spec, queues[name].status
        yield Queue(
            name=name,
            parent=account.parent.name if account.parent else "",
            depth=depth,
            guarantee=in_gpus(account.guarantee),
            limit=spec.limit,
            weight=spec.weight,
            models=tuple(Model(each.name, each.guarantee, each.limit) for each in spec.models),
            used=status.used,
            borrowed=status.borrowed,
            waiting=status.waiting,
            problem=tree.problems.get(name, ""),
            standing=status.standing,
            budget=status.budget,
            max_run_time=limit.text if (limit := tree.max_run_times.get(name)) else "",
            policies=policies_of(tree, name),
        )
        for child in below[name]:
            yield from walk(child, depth + 1)

    for name in [top] if top else below[""]:
        yield from walk(name, 0)


def with_suspended(rows: Sequence[Queue], usages: Iterable[NamespaceUsage]) -> list[Queue]:
    """Adds the controller's counts. A parent that no namespace may use has none, and gets its children's."""
    published = {queue.name: queue.suspended for usage in usages for queue in usage.queues}
    below, counted = Counter[str](), []
    for row in reversed(rows):
        counted.append(replace(row, suspended=published.get(row.name, below[row.name])))
        below[row.parent] += counted[-1].suspended or 0
    return counted[::-1]


def describe_idle(policies: Policies | None) -> str:
    if policies is None or policies.idle_after_seconds is None:
        return ""
    text = f"{policies.idle_action} after {format_duration(policies.idle_after_seconds)}"
    if policies.turn_seconds is None:
        return text
    turn = format_duration(policies.turn_seconds)
    return f"{text}, {policies.oversubscription:g}x oversubscribed, turns of {turn}"


def describe_reclaim(policies: Policies | None) -> str:
    if policies is None or policies.evict_after_seconds is None:
        return "evict"
    return f"suspend, and evict after {format_duration(policies.evict_after_seconds)}"


def pending_workloads(pods: Iterable[Pod], queue_of: Callable[[Pod], str | None]) -> list[Workload]:
    """Returns the workloads that wait, ordered by queue and then by their place in it."""
    workloads: dict[object, Workload] = {}
    for pod in pods:
        status, meta, gang = waiting_status_of(pod), pod.metadata, gang_of(pod)
        if meta.deletion_timestamp or not (status or is_gated(pod)):
            continue
        default_reason = "HeldByAnotherGate" if len(pod.spec.scheduling_gates) > 1 else "Undecided"
        workload = Workload(
            queue=queue_of(pod),
            namespace=meta.namespace,
            name=gang.name if gang else meta.name,
            gang=gang is not None,
            reason=str(status.exact_reason) if status else default_reason,
            place_in_line=status.place if status else None,
            expected_start=status.start if status else None,
            created=meta.creation_timestamp or "",
        )
        if other := workloads.get(gang or pod.key):
            # A member with a problem of its own says more than the members that wait for it.
            first = workload if other.reason in (Reason.GANG_INCOMPLETE, "Undecided") and status else other
            workload = replace(first, pods=other.pods + 1, created=min(workload.created, other.created))
        workloads[gang or pod.key] = workload
    return sorted(
        workloads.values(),
        key=lambda each: (each.queue or "", not each.place_in_line, each.place_in_line, each.created),
    )


def _check_name(top: str, known: Collection[str], where: str) -> None:
    if top and top not in known:
        fix = suggestion(top, known) or ": name none, to see all"
        raise BadInput(f"there is no GPUQueue {top[:80]}{where}{fix}")


def _own_row(queue: QueueSummary) -> Queue:
    return Queue(
        name=queue.name,
        parent=queue.parent,
        depth=0,
        guarantee=queue.guarantee,
        limit=queue.limit,
        weight=queue.weight,
        models=tuple(Model(each.name, each.guarantee, each.limit) for each in queue.models),
        used=queue.used,
        borrowed=queue.borrowed,
        waiting=queue.waiting,
        problem=queue.problem,
        standing=queue.standing,
        budget=queue.budget,
        max_run_time=queue.max_run_time,
        policies=queue.policies,
        suspended=queue.suspended,
    )


def _unqueued(usages: Mapping[str, NamespaceUsage]) -> Unqueued:
    found = {
        namespace: queue
        for namespace, usage in sorted(usages.items())
        for queue in usage.queues
        if not queue.name and (queue.used or queue.waiting)
    }
    used = round(sum(each.used for each in found.values()), 3)
    return Unqueued(used, sum(each.waiting for each in found.values()), tuple(found))


def _own_queue(usage: NamespaceUsage, pod: Pod) -> str | None:
    queue = queue_among(usage, pod_option(pod, QUEUE))
    return queue.name if queue else None


def queue_in_tree(tree: QueueTree, visible: Mapping[str, Mapping[str, str]], pod: Pod) -> str | None:
    """Returns the pod's queue. `visible` has the labels of each namespace that the user can see."""
    labels = visible.get(pod.metadata.namespace)
    namespace, asked, specs = pod.metadata.namespace, pod_option(pod, QUEUE), tree.specs.values()
    is_listed = any(namespace in spec.namespaces for spec in specs)
    if labels is None and not (is_listed and not asked) and any(spec.namespace_selector for spec in specs):
        return asked or None
    try:
        return tree.queue_of(namespace, labels or {}, asked)
    except BadInput:
        return None


async def _labels(reader: ClusterReader, namespace: str) -> dict[str, Mapping[str, str]]:
    if namespace:
        found = await if_allowed(reader.get(NAMESPACES, namespace))
        return {namespace: found.metadata.labels} if found else {}
    return {
        key: each.metadata.labels
        for key, each in (await if_allowed(reader.list_all(NAMESPACES)) or {}).items()
    }
