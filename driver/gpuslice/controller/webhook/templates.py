"""Creates a ResourceClaimTemplate for each request that converted pods name, and deletes unused ones.

Only the leader does so. A tenant gets no more out of this than a bounded number of templates, built from a
checked `GpuRequest`. Unless an admin has opted its namespace in, they are only those for slice annotations.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from gpuslice.api.chart import CONTROLLER
from gpuslice.api.core import Namespace, Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.names import CONVERT, CONVERTED
from gpuslice.api.resource import ResourceClaimTemplate
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound
from gpuslice.kube.events import Recorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import NAMESPACES, PODS, TEMPLATES
from gpuslice.manifests.conversion.gpu_request import GpuRequest, template
from gpuslice.manifests.conversion.record import OWNER, read_enlarged, read_record
from gpuslice.manifests.slices import is_slice_of
from gpuslice.scheduling.reasons import Reason

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TemplateLimits:
    max_templates: int = 256
    """The most templates that one namespace may have."""
    unused_ttl: float = 600
    """The seconds for which an unused template stays, so that the next pod like it need not wait."""
    retry: float = 5


@dataclass
class _NamespaceTemplates:
    """Holds the templates that one namespace needs and has. Each mapping is keyed by a template's name."""

    requests: dict[str, GpuRequest] = field(default_factory=dict)
    users: dict[str, dict[str, Pod]] = field(default_factory=dict)
    created: dict[str, ResourceClaimTemplate] = field(default_factory=dict)
    unused_since: dict[str, float] = field(default_factory=dict)
    retry_at: float = 0
    timer: asyncio.TimerHandle | None = None


class TemplateReconciler:
    """Keeps each namespace's templates in step with its converted pods.

    `existing` has every template by key, so that one which a tenant made under a name of ours is left alone.
    """

    def __init__(
        self,
        client: Client,
        existing: Mapping[str, ResourceClaimTemplate],
        limits: TemplateLimits | None = None,
    ) -> None:
        self._client, self._existing, self._limits = client, existing, limits or TemplateLimits()
        self._events = Recorder(client, CONTROLLER)
        self._pods = Informer(client, PODS, self._on_pod, labels=CONVERTED)
        self._templates = Informer(client, TEMPLATES, self._on_template, labels=f"{CONVERTED}=true")
        self._namespaces = Informer(client, NAMESPACES, self._on_namespace, labels=f"{CONVERT}=true")
        self._states: dict[str, _NamespaceTemplates] = {}
        self._names_by_pod: dict[str, list[str]] = {}
        self._due: dict[str, None] = {}
        self._has_work = asyncio.Event()

    async def run(self) -> NoReturn:
        informers = (self._pods, self._templates, self._namespaces)
        async with asyncio.TaskGroup() as tasks:
            for each in (*informers, self._events):
                tasks.create_task(each.run())
            for each in informers:
                await each.synced.wait()
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                while self._due:
                    del self._due[namespace := next(iter(self._due))]
                    await self._reconcile(namespace)
                    await asyncio.sleep(0)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        namespace, requests = pod.metadata.namespace, {}
        if new and not new.finished:
            try:
                requests = read_record(new)
                for note in read_enlarged(new) if not (old or new.spec.node_name) else ():
                    self._events.warn(PODS, new, Reason.ENLARGED, f"pod {new.key}: {note}")
            except BadInput as error:
                if not new.status.resource_claim_statuses:
                    self._warn(new, str(error))
        if list(requests) == self._names_by_pod.get(pod.key, []):
            return
        state = self._states.setdefault(namespace, _NamespaceTemplates())
        for name in self._names_by_pod.pop(pod.key, ()):
            del state.users[name][pod.key]
            if not state.users[name]:
                del state.users[name], state.requests[name]
        for name, request in requests.items():
            self._names_by_pod.setdefault(pod.key, []).append(name)
            state.requests[name] = request
            state.users.setdefault(name, {})[pod.key] = pod
        self._enqueue(namespace)

    def _on_template(self, old: ResourceClaimTemplate | None, new: ResourceClaimTemplate | None) -> None:
        either = new or old
        assert either
        name, namespace = either.metadata.name, either.metadata.namespace
        if name.startswith(f"{OWNER}-"):
            state = self._states.setdefault(namespace, _NamespaceTemplates())
            state.created.pop(name, None)
            state.created |= {name: new} if new else {}
            self._enqueue(namespace)

    def _on_namespace(self, _: Namespace | None, new: Namespace | None) -> None:
        if new:
            self._enqueue(new.key)

    def _enqueue(self, namespace: str) -> None:
        self._due[namespace] = None
        self._has_work.set()

    async def _reconcile(self, namespace: str) -> None:
        """Makes one write at most, so that namespaces take turns."""
        state, loop = self._states.get(namespace), asyncio.get_running_loop()
        if state is None or loop.time() < state.retry_at:
            return
        now = loop.time()
        # A template that a finalizer keeps still counts towards the limit, but is not deleted again.
        live = (name for name, each in state.created.items() if not each.metadata.deletion_timestamp)
        state.unused_since = {
            name: state.unused_since.get(name, now) for name in live if name not in state.requests
        }
        try:
            wait = await self._step(namespace, state, now)
        except ApiError as error:
            log.warning("the templates of converted pods: %s", error)
            wait = self._limits.retry
            state.retry_at = loop.time() + wait / 2
        if state.timer:
            state.timer.cancel()
        if not state.requests and not state.created:
            del self._states[namespace]
        elif wait is not None:
            state.timer = loop.call_later(wait, self._enqueue, namespace)

    async def _step(self, namespace: str, state: _NamespaceTemplates, now: float) -> float | None:
        """Creates or deletes one template, and returns how soon there may be more to do unprompted."""
        missing = self._next_missing(namespace, state)
        oldest = min(state.unused_since, key=state.unused_since.__getitem__, default=None)
        left = state.unused_since[oldest] + self._limits.unused_ttl - now if oldest else None
        full = len(state.created) >= self._limits.max_templates
        if oldest and left is not None and (left <= 0 or (missing and full)):
            await self._delete(state.created[oldest])
            return self._limits.retry  # The watch usually reports the deletion sooner.
        if missing:
            pod = next(reversed(state.users[missing].values()))
            if full:
                fix = "ask for fewer different sizes, or wait for pods to end"
                self._warn(pod, f"its namespace's pods use {self._limits.max_templates} templates: {fix}")
            else:
                # The request goes to the back, so that one that is always refused delays no other.
                state.requests[missing] = state.requests.pop(missing)
                await self._create(missing, state.requests[missing], pod)
                return 0
        # `existing` may lag behind a deletion, and nothing tells us when it has caught up.
        return self._limits.retry if state.requests.keys() - state.created.keys() else left

    def _next_missing(self, namespace: str, state: _NamespaceTemplates) -> str | None:
        """Returns a template that is needed and may be made. The first that may not is warned of."""
        opted_in, warned = namespace in self._namespaces.objects, False
        for name, request in state.requests.items():
            if name in state.created or f"{namespace}/{name}" in self._existing:
                continue
            users = state.users[name].values()
            if opted_in or any(is_slice_of(pod, name, request) for pod in users):
                return name
            if not warned:
                cause = f"namespace {namespace} has not opted in: have it labelled {CONVERT}=true"
                self._warn(next(reversed(users)), cause)
                warned = True
        return None

    async def _create(self, name: str, request: GpuRequest, pod: Pod) -> None:
        body = template({"name": name, "labels": {CONVERTED: "true"}}, request)
        try:
            self._templates.observe(await self._client.create(TEMPLATES, body, pod.metadata.namespace))
        except ApiError as error:
            if not isinstance(error, Conflict):
                self._warn(pod, str(error))
            raise

    async def _delete(self, unused: ResourceClaimTemplate) -> None:
        meta = unused.metadata
        with suppress(NotFound):
            await self._client.delete(TEMPLATES, meta.name, meta.namespace, uid=meta.uid)

    def _warn(self, pod: Pod, cause: str) -> None:
        self._events.warn(PODS, pod, Reason.TEMPLATE_NOT_MADE, f"pod {pod.key} gets no claim yet: {cause}")
