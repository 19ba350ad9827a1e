"""Works out which workloads a placement needs gone, and which it must never count on leaving."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.cluster.transaction import RunningWorkload, Transaction, uids_of
from gpuslice.scheduling.gang.attempt import PlacementAttempt, picked_shares
from gpuslice.scheduling.gang.groups import GangInfo, GangRequest


def own_uids(request: GangRequest) -> set[str]:
    """Returns the uids of the gang's own pods and claims, but for those that may make way."""
    pods, claims = uids_of([each for each in request.scheduled if each.key not in request.displaceable])
    pods += [each.pod.metadata.uid for each in request.members]
    return {*pods, *claims, *(claim.metadata.uid for each in request.members for claim in each.claims)}


def other_workloads(request: GangRequest, workloads: Iterable[RunningWorkload]) -> list[RunningWorkload]:
    """Returns the workloads that have none of the gang's pods or claims."""
    own, found = own_uids(request), []
    for each in workloads:
        for pod, _ in each.pods:
            if pod.metadata.uid in own:
                break
        else:
            if not any(claim.metadata.uid in own for claim in each.claims):
                found.append(each)
    return found


def candidate_lists(gang: GangInfo, workloads: Sequence[RunningWorkload]) -> list[Sequence[RunningWorkload]]:
    """Returns the lists of workloads to try removing, in turn.

    If a member has an affinity to some of them, the first list leaves those out.
    """
    pods = (member.pod for group in gang.groups for member in group.units[0].members)
    if not (with_affinity := [pod for pod in pods if pod.spec.affinity.pod_affinity.required]):
        return [workloads]
    has_affinity_to = gang.cluster.nodes.has_affinity_to
    rest = [
        each
        for each in workloads
        if not any(has_affinity_to(own, pod) for pod, _ in each.pods for own in with_affinity)
    ]
    return [rest, workloads] if len(rest) < len(workloads) else [workloads]


def reprieve(
    attempt: PlacementAttempt, transaction: Transaction, gone: Sequence[RunningWorkload]
) -> list[RunningWorkload]:
    """Restores every removed workload that fits beside the placement, and returns those that do not.

    Earlier workloads are tried first. The transaction is left with just the returned ones removed.
    """
    needed = list(gone)
    while True:
        headroom = _Headroom(attempt, transaction)
        harmless = [each for each in needed if headroom.admits(each)]
        with Transaction(transaction.cluster) as applied:
            if recheck := attempt.gang.inter_pod or bool(headroom.counters):
                for placement in attempt.placed:
                    placement.apply(applied)
            back = set(_restore(attempt, headroom, transaction, harmless, recheck=recheck))
        needed = [each for each in needed if each not in back]
        if len(back) == len(harmless) or not back:
            return needed


def _restore(
    attempt: PlacementAttempt,
    headroom: "_Headroom",
    transaction: Transaction,
    workloads: list[RunningWorkload],
    *,
    recheck: bool,
) -> list[RunningWorkload]:
    """Restores and returns the workloads that break no constraint that sums cannot show.

    It goes by halves, as few workloads ever break one.
    """
    transaction.restore(workloads)
    if not workloads or not recheck or _still_fits(attempt, headroom):
        return workloads
    transaction.remove(workloads)
    halves = (workloads[: len(workloads) // 2], workloads[len(workloads) // 2 :]) if workloads[1:] else ()
    return [each for half in halves for each in _restore(attempt, headroom, transaction, half, recheck=True)]


def _still_fits(attempt: PlacementAttempt, headroom: "_Headroom") -> bool:
    cluster = attempt.gang.cluster
    if any(cluster.devices.counters_left[pool][counter] < 0 for pool, counter in headroom.counters):
        return False
    placed = attempt.placed if attempt.gang.inter_pod else ()
    return all(cluster.nodes.fit(placement.member.pod).mask[placement.row] for placement in placed)


class _Headroom:
    """Tracks what a placement leaves of each resource and device that it uses."""

    def __init__(self, attempt: PlacementAttempt, transaction: Transaction) -> None:
        self._transaction = transaction
        self._left: dict[tuple[int | DeviceId, str], int] = {}
        self._whole: dict[DeviceId, bool] = {}
        self.counters = {
            (e.pool, c) for placement in attempt.placed for _, e in placement.given for c, _ in e.counters
        }
        left, devices = self._left, transaction.cluster.devices
        free = {name: transaction.cluster.nodes.free(name) for name in attempt.gang.resources}
        for placement in attempt.placed:
            requests = {} if placement.member.pod.spec.node_name else placement.member.pod_info.requests
            for name, amount in requests.items():
                left[placement.row, name] = (
                    left.get((placement.row, name), int(free[name][placement.row])) - amount
                )
            for device, amounts in picked_shares(placement.given):
                entry = devices.entry(device)
                assert entry is not None
                self._whole[device] = amounts is None
                for name, number in amounts or ():
                    left[device, name] = left.get((device, name), entry.free[name]) - number
        for placement in attempt.placed:  # A pod with a nodeName needs no room, but takes it from others.
            pod = placement.member.pod
            if pod.spec.node_name and not transaction.cluster.nodes.pod(pod.metadata.uid):
                for name, amount in placement.member.pod_info.requests.items():
                    if (placement.row, name) in left:
                        left[placement.row, name] -= amount

    def admits(self, workload: RunningWorkload) -> bool:
        """Returns whether enough is left for the workload, and if so subtracts it."""
        taken: Counter[tuple[int | DeviceId, str]] = Counter()
        for claim in workload.claims:
            for device, amounts in self._transaction.claims.get(claim.metadata.uid, ()):
                if device in self._whole and (amounts is None or self._whole[device]):
                    return False
                for name, number in amounts or ():
                    taken[device, name] += number
        for pod, _ in workload.pods:
            if info := self._transaction.pods.get(pod.metadata.uid):
                for name, amount in info.requests.items():
                    taken[info.placed.row, name] += amount
        if any(number > self._left.get(key, number) for key, number in taken.items()):
            return False
        for key in taken.keys() & self._left.keys():
            self._left[key] -= taken[key]
        return True
