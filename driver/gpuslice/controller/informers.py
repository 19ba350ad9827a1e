"""Watches the cluster, and turns each change into an event for the one task that changes the cache."""

import asyncio
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from gpuslice.api.core import Pod, SucceededPod
from gpuslice.api.meta import Object
from gpuslice.api.pod_options import GangId
from gpuslice.api.policy import PodGroup
from gpuslice.api.resource import DeviceTaintRule, ResourceClaim
from gpuslice.kube import kinds
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.informer import Informer
from gpuslice.kube.job_tracking import ReleasedPods
from gpuslice.kube.workqueue import DelayingQueue

T = TypeVar("T", bound=Object)
R = TypeVar("R")

log = logging.getLogger(__name__)

SUCCEEDED_PODS = kinds.Kind("v1", "Pod", "pods", SucceededPod)


class ObjectChanged(NamedTuple):
    """Describes a watched change. `old` is None for a new object, and `new` for one that has gone."""

    kind: kinds.Kind[Any]
    old: Any
    new: Any


class Work(Enum):
    """Lists what the scheduler's task may have to do before it decides, the most urgent first."""

    WAKE = auto()
    POD = auto()
    GANG_MEMBER = auto()
    GANG = auto()
    CALL = auto()
    SUSPENSION = auto()
    RETRY_WAKES = auto()
    IDLE = auto()
    RESIZE = auto()
    RETRY_RESIZES = auto()
    COLLECT_GARBAGE = auto()
    CYCLE = auto()
    REPORT = auto()


class Inbox:
    """Holds all that awaits the scheduler's task. Other tasks may only `post` and `call`."""

    def __init__(self) -> None:
        self.events: deque[object] = deque()
        self.work = DelayingQueue(Work)
        self.wake_up = asyncio.Event()

    def post(self, event: object) -> None:
        self.events.append(event)
        self.wake_up.set()

    async def call(self, function: Callable[[], R]) -> R:
        """Runs a function on the scheduler's task, once the cache shows all events posted before."""
        result: asyncio.Future[R] = asyncio.get_running_loop().create_future()

        def run() -> None:
            if not result.cancelled():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)

        self.work.add(Work.CALL, run)
        self.wake_up.set()
        return await result


class Informers:
    """Holds the latest version of each object. The cache shows the same once all events are handled."""

    def __init__(self, client: Client, inbox: Inbox) -> None:
        self._client, self._inbox = client, inbox
        self._all: list[Informer[Any]] = []
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # The keys of pods, by a claim's key.
        self.unreserved: set[str] = set()
        """The keys of the claims that are allocated, and reserved for no one."""
        self.pods_without_claims: Counter[str] = Counter()
        """By the key of Kubernetes' own PodGroup, its pods that kube-scheduler counts and we never hold."""
        self.released = ReleasedPods()
        self.taint_rules: Mapping[str, DeviceTaintRule] = {}
        self.queues = self._watch(kinds.QUEUES, optional=True)
        self.resource_quotas = self._watch(kinds.RESOURCE_QUOTAS)
        self.pod_groups = {
            api: [self._watch(kind, optional=True) for kind in versions]
            for api, versions in kinds.POD_GROUPS.items()
        }
        self._watch(SUCCEEDED_PODS, fields="status.phase=Succeeded")
        self.pods = self._watch(kinds.PODS, fields="status.phase!=Succeeded,status.phase!=Failed")
        self.claims = self._watch(kinds.CLAIMS)
        self.templates = self._watch(kinds.TEMPLATES)
        self.classes = self._watch(kinds.CLASSES)
        self.slices = self._watch(kinds.SLICES)
        self.nodes = self._watch(kinds.NODES)
        self.namespaces = self._watch(kinds.NAMESPACES)
        for kind in (kinds.BUDGETS, *kinds.STORAGE):
            self._watch(kind)

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Starts the watches, and returns once everything has been listed. Nothing may be decided before."""
        if kind := await self._served(kinds.TAINT_RULES):
            self.taint_rules = self._watch(kind).objects
        for informer in self._all:
            tasks.create_task(informer.run())
        for informer in self._all:
            await informer.synced.wait()

    def users(self, claim: ResourceClaim) -> list[Pod]:
        """Returns the live pods that name this claim."""
        return [self.pods.objects[key] for key in self._users.get(claim.key, ())]

    def pod_group(self, gang: GangId) -> PodGroup | None:
        key = f"{gang.namespace}/{gang.name}"
        return next(
            filter(None, (each.objects.get(key) for each in self.pod_groups.get(gang.dialect, ()))), None
        )

    def latest(self, pod: Pod) -> Pod | None:
        """Returns the pod as it is now, unless it has gone."""
        found = self.pods.objects.get(pod.key)
        return found if found and found.metadata.uid == pod.metadata.uid else None

    def _watch(self, kind: kinds.Kind[T], *, fields: str = "", optional: bool = False) -> Informer[T]:
        def changed(old: Any, new: Any) -> None:
            self._inbox.post(ObjectChanged(kind, old, new))
            if kind is kinds.PODS:
                self._index_pod(old, new)
                self.released.update(old, new)
            elif kind is kinds.CLAIMS:
                self.unreserved.discard((new or old).key)
                if new and new.status.allocation and not new.status.reserved_for:
                    self.unreserved.add(new.key)

        self._all.append(informer := Informer(self._client, kind, changed, fields=fields, optional=optional))
        return informer

    def _index_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            for key in pod.claim_keys:
                (self._users[key].add if pod is new else self._users[key].discard)(pod.key)
                if not self._users[key]:
                    del self._users[key]
            name = pod.spec.scheduling_group.pod_group_name
            if name and not (pod.spec.resource_claims or pod.metadata.deletion_timestamp):
                group = f"{pod.metadata.namespace}/{name}"
                self.pods_without_claims[group] += 1 if pod is new else -1
                if not self.pods_without_claims[group]:
                    del self.pods_without_claims[group]

    async def _served(self, versions: Iterable[kinds.Kind[T]]) -> kinds.Kind[T] | None:
        for kind in versions:
            while True:
                try:
                    await self._client.list(kind)
                    return kind
                except NotFound:
                    break
                except ApiError as error:
                    log.warning("looking for %s: %s", kind.plural, error)
                    await asyncio.sleep(1)
        return None
