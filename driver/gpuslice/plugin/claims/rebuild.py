"""Finds the claims in use on a node that has no usable checkpoint. Starting empty would overbook its GPUs."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.resource import ResourceClaim
from gpuslice.kube.client import Client
from gpuslice.kube.errors import NotFound
from gpuslice.kube.kinds import CLAIMS
from gpuslice.plugin.claims import capacity, config
from gpuslice.plugin.claims.prepared import (
    PreparedClaim,
    PreparedDevice,
    claim_names,
    claim_uid,
    our_results,
    phase_of,
)
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.errors import NotYet

log = logging.getLogger(__name__)


async def find_live_claims(
    client: Client,
    node: ThisNode,
    pods: Iterable[Pod],
    with_specs: Collection[str],
    slices: Collection[control.SliceUse],
) -> dict[str, PreparedClaim]:
    """Returns by UID the claims that must have been prepared, and changes nothing.

    It goes by the node's pods, the UIDs of the claims that have CDI specs, and the agent's slices.
    """
    running, others = set[tuple[str, str]](), set[tuple[str, str]]()
    for pod in pods:
        if not pod.finished:
            names = {(pod.metadata.namespace, name) for name in claim_names(pod)}
            started = pod.status.phase == "Running" and not pod.metadata.deletion_timestamp
            (running if started else others).update(names)

    # A spec shows that a claim was prepared. A reboot wipes the specs, but leaves the pods Running.
    found: dict[str, PreparedClaim] = {}
    for namespace, name in sorted(running | others):
        with suppress(NotFound):
            claim = await client.get(CLAIMS, name, namespace)
            was_prepared = claim.metadata.uid in with_specs or (namespace, name) in running
            if was_prepared and (prepared := _as_prepared(claim, found.values(), node, slices, with_specs)):
                found[prepared.uid] = prepared
    return {claim.uid: claim for claim in _still_in_use(slices)} | found


def _as_prepared(
    claim: ResourceClaim,
    others: Iterable[PreparedClaim],
    node: ThisNode,
    slices: Iterable[control.SliceUse],
    with_specs: Collection[str],
) -> PreparedClaim | None:
    if not our_results(claim):
        return None
    uses = [use for use in slices if claim_uid(use.slice.id) == claim.metadata.uid]
    try:
        config.require_on_node(claim, node.name)
        prepared = config.in_force(claim, node.offers)
        if uses and prepared.uid in with_specs:  # There has been no reboot, so the agent knows best.
            prepared = _as_at_agent(prepared, uses)
        capacity.require_room(prepared, others, node.offers)
    except (BadInput, NotYet) as error:
        log.warning("claim %s is left out of the rebuilt checkpoint: %s", claim.key, error)
        return None
    # The agent may have applied a grant that has not been answered yet.
    at_agent = {use.slice.id: _device(use.slice) for use in uses} if claim.status.devices else {}
    for device in prepared.devices:
        prepared = prepared.with_device(config.larger(device, at_agent.get(device.id, device)))
    return prepared


def _as_at_agent(prepared: PreparedClaim, uses: Collection[control.SliceUse]) -> PreparedClaim:
    for use in uses:
        # An earlier release runs a whole GPU bare whatever its receipt says, and it cannot gain the shim.
        if not use.slice.shim and (device := prepared.device(use.slice.id)):
            prepared = prepared.with_device(replace(device, kind="whole"))
    return replace(prepared, phase=phase_of(use.activity.phase for use in uses))


def _still_in_use(slices: Iterable[control.SliceUse]) -> Iterator[PreparedClaim]:
    """Yields a nameless claim for slices that have processes, as a force-deleted pod's may still have."""
    by_claim: dict[str, list[control.SliceUse]] = {}
    for use in slices:
        by_claim.setdefault(claim_uid(use.slice.id), []).append(use)
    for uid, uses in by_claim.items():
        if any(use.pids for use in uses):
            devices = tuple(_device(use.slice) for use in uses)
            yield _as_at_agent(PreparedClaim(uid=uid, namespace="", name="", devices=devices), uses)


def _device(held: control.Slice) -> PreparedDevice:
    return PreparedDevice(
        id=held.id,
        kind="slice" if held.shim else "whole",
        request="",
        name="",
        uuid=held.gpu,
        memory=held.memory,
        compute=held.compute,
        limit=held.limit,
    )
