"""Checks that the slices which queues mean to suspend can be suspended, and that suspended ones come back."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator

from gpuslice.api.resource import ResourceClaim, ResourceSlice
from gpuslice.api.suspension import Obstacle
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import format_age, join_names, pluralize
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.gpu_nodes import about_nodes, our_slices
from gpuslice.commands.doctor.versions import parse_version
from gpuslice.kube.kinds import CLAIMS, QUEUES
from gpuslice.scheduling.cluster.suspension import gpu_results, state_of
from gpuslice.scheduling.quota.tree import QueueTree

_OLDEST_DRIVER = 570
_LONG_WAIT_SECONDS = 900
# The others lie in what a program does, which an admin cannot change.
_FOR_AN_ADMIN = (Obstacle.NODE_MEMORY, Obstacle.FAILED)


async def suspension(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    tree = QueueTree((await reader.list_all(QUEUES)).values())
    claims = (await reader.list_all(CLAIMS)).values()
    for finding in assess_suspension(tree, await our_slices(reader), claims, time.time()):
        yield finding


def assess_suspension(
    tree: QueueTree, slices: Iterable[ResourceSlice], claims: Iterable[ResourceClaim], now: float
) -> Iterator[Finding]:
    queues = [name for name in tree.specs if tree.suspends(name)]
    old = _with_old_drivers(slices) if queues else set()
    by_obstacle, waits, suspended = defaultdict[str, list[ResourceClaim]](list), dict[str, float](), 0
    for claim in claims:
        state = state_of(claim)
        suspended += state.suspension is not None
        if state.waiting_since is not None and now - state.waiting_since > _LONG_WAIT_SECONDS:
            waits[claim.key] = now - state.waiting_since
        if queues and not state.suspension and state.activity and state.activity.obstacle:
            by_obstacle[state.activity.obstacle].append(claim)
    findings = [*_about_drivers(old, by_obstacle.pop(Obstacle.DRIVER, []))]
    for obstacle, found in sorted(by_obstacle.items()):
        findings.append(
            Finding(
                Result.WARNING if obstacle in _FOR_AN_ADMIN else Result.NOTE,
                f"{pluralize(len(found), 'claim')} cannot be suspended ({obstacle}): "
                + join_names([each.key for each in found]),
                "`gpuslice why` gives each pod's cause and fix.",
            )
        )
    if waits:
        findings.append(
            Finding(
                Result.WARNING,
                f"{pluralize(len(waits), 'suspended claim')} cannot resume, for up to "
                f"{format_age(max(waits.values()))} so far: {join_names(waits)}",
                "`gpuslice why` says what each pod waits for.",
            )
        )
    policies = f"{pluralize(len(queues), 'GPUQueue')} may suspend slices"
    count = f"{pluralize(suspended, 'claim')} suspended now"
    yield from findings or [
        Finding(
            Result.OK, f"{policies}, with {count}" if queues or suspended else "no GPUQueue suspends slices"
        )
    ]


def _with_old_drivers(slices: Iterable[ResourceSlice]) -> set[str]:
    versions = (
        (each.spec.node_name, parse_version(attribute.version or ""))
        for each in slices
        for device in each.spec.devices[:1]
        if (attribute := device.attributes.get("driverVersion"))
    )
    return {node for node, version in versions if version and version[0] < _OLDEST_DRIVER}


def _about_drivers(old: set[str], refused: Iterable[ResourceClaim]) -> Iterator[Finding]:
    if old:
        cause = f"NVIDIA's driver is older than {_OLDEST_DRIVER}, so no slice is suspended there"
        yield about_nodes(
            Result.WARNING, cause, "Upgrade the driver. Until then, idle slices keep their room.", old
        )
    by_node = {gpu_results(each)[0].pool: state_of(each).activity for each in refused}
    if failed := {
        node: activity.message for node, activity in by_node.items() if activity and node not in old
    }:
        cause = f"the test of suspension has not passed, so no slice is suspended ({failed[min(failed)]})"
        yield about_nodes(
            Result.WARNING, cause, "Run `gpuslice selftest` there, and read the agent's log.", failed
        )
