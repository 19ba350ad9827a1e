"""Asks `scheduling` where a pod goes, and says what could change a refusal."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Container, Pod, Resources
from gpuslice.controller.line import Change
from gpuslice.controller.needs import Needs
from gpuslice.scheduling.cluster import Cluster
from gpuslice.scheduling.nodes import NodeReason
from gpuslice.scheduling.outcomes import Fault, Invalid, NoFit, Placed
from gpuslice.scheduling.place import place

_CLASS_AS_RESOURCE = "deviceclass.resource.kubernetes.io/"
# The refusals that another pod's coming or going can end. A volume may be another's, ReadWriteOncePod.
_WANT_OF_ROOM = {
    reason.name
    for reason in (
        NodeReason.INSUFFICIENT,
        NodeReason.TOO_MANY_PODS,
        NodeReason.PORT_TAKEN,
        NodeReason.VOLUME_UNUSABLE,
    )
}
_WANT_OF_COMPANY = {NodeReason.AFFINITY.name, NodeReason.SPREAD.name}
_NEIGHBOURS = _WANT_OF_COMPANY | {NodeReason.ANTI_AFFINITY.name, NodeReason.UNWELCOME.name}


@dataclass(frozen=True, slots=True)
class Settings:
    policy: str
    drivers: frozenset[str]
    """Ours, and the others that the chart lists."""


def choose(
    cluster: Cluster, pod: Pod, needs: Needs, settings: Settings, avoid: Collection[str]
) -> Placed | NoFit | Invalid:
    """A node for the pod, with allocations for those of its claims that are ours and have none.

    Other drivers' claims are kube-scheduler's to allocate, but the node must have room for them too. So
    they are tried along with ours, and then left out. If we cannot judge them, kube-scheduler will.
    """
    pod = _without_dra_resources(cluster, pod)
    settled = tuple(claim for claim in needs.theirs if claim.status.allocation)
    if len(settled) < len(needs.theirs):
        trial = place(
            cluster, pod, needs.ours + needs.theirs, policy=settings.policy, drivers=None, avoid=avoid
        )
        if isinstance(trial, NoFit):
            return trial
        if isinstance(trial, Placed):
            uids = {claim.metadata.uid for claim in needs.ours}
            ours = {uid: allocation for uid, allocation in trial.allocations.items() if uid in uids}
            if all(r.driver in settings.drivers for each in ours.values() for r in each.devices.results):
                return replace(trial, allocations=ours)
    return place(
        cluster, pod, needs.ours + settled, policy=settings.policy, drivers=settings.drivers, avoid=avoid
    )


def _without_dra_resources(cluster: Cluster, pod: Pod) -> Pod:
    """Drops requests for extended resources that no node lists and that kube-scheduler meets from a class."""
    named = {each.spec.extended_resource_name for each in cluster.classes.values()}
    backed = {
        name
        for container in pod.spec.containers + pod.spec.init_containers
        for name in container.resources.requests
        if (name in named or name.startswith(_CLASS_AS_RESOURCE)) and not cluster.nodes.total(name).any()
    }
    if not backed:
        return pod

    def without(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple(
            replace(
                each,
                resources=Resources(
                    requests={n: q for n, q in each.resources.requests.items() if n not in backed}
                ),
            )
            for each in containers
        )

    spec = pod.spec
    return replace(
        pod,
        spec=replace(
            spec, containers=without(spec.containers), init_containers=without(spec.init_containers)
        ),
    )


def what_could_help(outcome: NoFit | Invalid) -> Change:
    if isinstance(outcome, Invalid):
        # With other devices free, the search may be shorter.
        return (
            Change.CATALOGUE | Change.DEVICE_FREED if outcome.reason is Fault.TOO_HARD else Change.CATALOGUE
        )
    changes, reasons = Change.CATALOGUE | Change.DEVICE_FREED, _reasons(outcome)
    if reasons & (_WANT_OF_ROOM | _NEIGHBOURS):
        changes |= Change.POD_LEFT
    if reasons & _WANT_OF_COMPANY:
        changes |= Change.POD_CAME
    return changes


def shape_of(pod: Pod, needs: Needs, outcome: NoFit | Invalid) -> Hashable:
    """Equal for pods that cannot fit while this one is refused as it is, such as the many pods of a sweep.

    Names, namespace and labels count only if the refusal turns on them.
    """
    claims, spec = needs.ours + needs.theirs, pod.spec
    if any(claim.status.allocation for claim in claims) or any(volume.ephemeral for volume in spec.volumes):
        return pod.metadata.uid
    volumes = tuple(volume for volume in spec.volumes if volume.persistent_volume_claim)
    personal = volumes or _reasons(outcome) & _NEIGHBOURS
    containers = tuple(replace(container, name="") for container in spec.containers)
    return msgspec.json.encode(
        (
            (pod.metadata.namespace, pod.metadata.labels) if personal else None,
            replace(spec, containers=containers, volumes=volumes, resource_claims=(), scheduling_gates=()),
            [(claim.spec, claim.unknown_fields) for claim in claims],
        ),
        order="deterministic",
    )


def _reasons(outcome: NoFit | Invalid) -> set[str]:
    return {rejection.reason for rejection in outcome.reasons} if isinstance(outcome, NoFit) else set()
