"""Asks `scheduling` where a pod goes, and says what could change a refusal."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.controller.line import Change
from gpuslice.controller.needs import Needs
from gpuslice.scheduling.cluster import Cluster
from gpuslice.scheduling.outcomes import Fault, Invalid, NoFit, Placed, Shortage
from gpuslice.scheduling.place import place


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


def what_could_help(pod: Pod, outcome: NoFit | Invalid) -> Change:
    if isinstance(outcome, Invalid):
        # With other devices free, the search may be shorter.
        return (
            Change.CATALOGUE | Change.DEVICE_FREED if outcome.reason is Fault.TOO_HARD else Change.CATALOGUE
        )
    changes = Change.CATALOGUE | Change.DEVICE_FREED
    if any(rejection.reason not in _DEVICE_REASONS for rejection in outcome.reasons):
        changes |= Change.POD_LEFT
        if pod.spec.affinity.pod_affinity.required or pod.spec.topology_spread_constraints:
            changes |= Change.POD_CAME
    return changes


_DEVICE_REASONS = frozenset(Shortage)


def shape_of(pod: Pod, needs: Needs) -> Hashable:
    """Equal for pods that must get the same answer, such as the replicas of a Deployment."""
    claims, spec = needs.ours + needs.theirs, pod.spec
    if any(claim.status.allocation for claim in claims) or any(volume.ephemeral for volume in spec.volumes):
        return pod.metadata.uid
    volumes = tuple(volume for volume in spec.volumes if volume.persistent_volume_claim)
    return msgspec.json.encode(
        (
            pod.metadata.namespace,
            pod.metadata.labels,  # Other pods' anti-affinity may select them.
            replace(spec, volumes=volumes, resource_claims=(), scheduling_gates=()),
            [(claim.spec, claim.unknown_fields) for claim in claims],
        ),
        order="deterministic",
    )
