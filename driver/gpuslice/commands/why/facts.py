"""Gathers the facts that bear on a pod. What the user may not see is None, and the answer does without it."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.api.core import PodClaim
from gpuslice.api.names import DRIVER
from gpuslice.api.ownership import Owner, owner_of_claim
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuslice.api.usage import NamespaceUsage
from gpuslice.commands.check.inventory import Inventory
from gpuslice.commands.diagnosis.controller_state import ControllerState, find_controller_state
from gpuslice.commands.diagnosis.objects import EVENTS, NODES, Event, Pod
from gpuslice.commands.diagnosis.outages import Outage, outages_of, plugin_pods
from gpuslice.commands.diagnosis.own_usage import read_usages
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.diagnosis.stuck_pods import StuckPod, find_stuck_pods
from gpuslice.commands.diagnosis.waiting_status import waiting_status_of
from gpuslice.kube.kinds import CLAIMS, CLASSES, SLICES, TEMPLATES
from gpuslice.manifests.mistakes import KnownAttributes


@dataclass(frozen=True)
class PodFacts:
    """Everything that is known about one pod. The mappings are by object key."""

    pod: Pod
    now: float
    events: Sequence[Event] = ()
    """The pod's events, the latest last."""
    claims: Mapping[str, ResourceClaim] | None = None
    templates: Mapping[str, ResourceClaimTemplate] | None = None
    classes: Mapping[str, DeviceClass] | None = None
    slices: Mapping[str, ResourceSlice] | None = None
    """The ResourceSlices, which may be only those of the pod's node once it has one."""
    node_labels: Mapping[str, set[str]] = field(default_factory=dict)
    """The values that each key has on any node."""
    outages: Sequence[Outage] = ()
    controller: ControllerState = ControllerState.UNKNOWN
    known_attributes: KnownAttributes = field(default_factory=KnownAttributes)
    inventory: Inventory | None = None
    """The whole cluster, to try placement on when the controller has given no current reason."""
    stuck_pods: Sequence[StuckPod] = ()
    usage: NamespaceUsage | None = None

    def claim_name(self, entry: PodClaim) -> str | None:
        """Returns the claim's name: None until Kubernetes has created it, and empty if none is needed."""
        made = (each for each in self.pod.status.resource_claim_statuses if each.name == entry.name)
        return entry.resource_claim_name or next((each.resource_claim_name for each in made), None)

    def key(self, name: str) -> str:
        return f"{self.pod.metadata.namespace}/{name}"

    @property
    def own_claims(self) -> list[ResourceClaim]:
        claims = self.claims or {}
        return [claims[key] for key in sorted(self.pod.claim_keys) if key in claims]

    @property
    def is_allocated(self) -> bool:
        """Returns whether the user can see an allocation in every claim of the pod."""
        names = [self.claim_name(entry) for entry in self.pod.spec.resource_claims]
        claims = [(self.claims or {}).get(self.key(name or "")) for name in names if name != ""]
        return all(claim and claim.status.allocation for claim in claims)

    def is_foreign(self, claim: ResourceClaim) -> bool:
        """Returns whether the claim is known to be for other drivers only."""
        if allocation := claim.status.allocation:
            return all(result.driver != DRIVER for result in allocation.devices.results)
        return owner_of_claim(claim.spec, (self.classes or {}).get, [DRIVER]) is Owner.SOMEONE_ELSE

    def last_event(self, *reasons: str) -> Event | None:
        return next((each for each in reversed(self.events) if each.reason in reasons), None)


class FactCollector:
    """Collects facts for the pods of one namespace or of all, and reads what they share only once."""

    def __init__(self, reader: ClusterReader, namespace: str, name: str = "") -> None:
        self._reader, self._namespace, self._name = reader, namespace, name
        self._events: dict[str, list[Event]] | None = None
        self._controller: ControllerState | None = None
        self._inventory, self._known_attributes = Inventory(), KnownAttributes()
        self._outages: list[Outage] = []
        self._stuck: list[StuckPod] | None = None
        self._usages: dict[str, NamespaceUsage] | None = None
        self._node_labels: dict[str, set[str]] = {}
        self._has_slices = self._has_claims = False

    async def events(self) -> dict[str, list[Event]]:
        """Returns the events by pod uid, the latest last."""
        if self._events is None:
            fields = "involvedObject.kind=Pod" + f",involvedObject.name={self._name}" * bool(self._name)
            found = await if_allowed(self._reader.list_all(EVENTS, self._namespace, fields=fields)) or {}
            self._events = defaultdict(list)
            for event in sorted(found.values(), key=lambda each: each.order):
                self._events[event.involved_object.uid].append(event)
        return self._events

    async def collect(self, pod: Pod) -> PodFacts:
        reader, node = self._reader, pod.spec.node_name
        events = (await self.events()).get(pod.metadata.uid, [])
        if pod.finished or not (pod.spec.resource_claims or pod.spec.scheduling_gates):
            return PodFacts(pod, time.time(), events)
        pending = pod.status.phase == "Pending"
        if pending and self._controller is None:
            self._controller = await find_controller_state(reader, pod.metadata.namespace)
        only = node if self._name else ""  # For many pods, one unfiltered list serves them all.
        slices = await if_allowed(reader.list_all(SLICES, fields=only and f"spec.nodeName={only}"))
        nodes = await if_allowed(reader.list_all(NODES, fields=only and f"metadata.name={only}"))
        classes = await if_allowed(reader.list_all(CLASSES))
        if slices is not None and not self._has_slices:
            self._has_slices = True
            for item in (*slices.values(), *(nodes or {}).values(), *(classes or {}).values()):
                self._inventory.add(item)
            for key, value in (
                pair for each in (nodes or {}).values() for pair in each.metadata.labels.items()
            ):
                self._node_labels.setdefault(key, set()).add(value)
            self._known_attributes = KnownAttributes(self._inventory.devices().values())
            self._outages = list(outages_of(slices.values(), await if_allowed(plugin_pods(reader))))
        unexplained = (
            pending
            and not node
            and (self._controller is not ControllerState.UP or waiting_status_of(pod) is None)
        )
        can_try_placement = unexplained and None not in (slices, nodes, classes) and await self._add_claims()
        if self._stuck is None and (pod.metadata.deletion_timestamp or waiting_status_of(pod)):
            self._stuck = await if_allowed(find_stuck_pods(reader, self._namespace, time.time())) or []
        if self._usages is None:
            self._usages = await if_allowed(read_usages(reader, self._namespace)) or {}
        return PodFacts(
            pod,
            time.time(),
            events,
            claims=await if_allowed(reader.list_all(CLAIMS, self._namespace)),
            templates=await if_allowed(reader.list_all(TEMPLATES, self._namespace)),
            classes=classes,
            slices=slices,
            node_labels=self._node_labels,
            outages=self._outages,
            controller=self._controller or ControllerState.UNKNOWN,
            known_attributes=self._known_attributes,
            inventory=self._inventory if can_try_placement else None,
            stuck_pods=self._stuck or (),
            usage=self._usages.get(pod.metadata.namespace),
        )

    async def _add_claims(self) -> bool:
        if not self._has_claims and (claims := await if_allowed(self._reader.list_all(CLAIMS))) is not None:
            self._has_claims = True
            for claim in claims.values():
                self._inventory.add(claim)
        return self._has_claims
