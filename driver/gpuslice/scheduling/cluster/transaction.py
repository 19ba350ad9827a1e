"""Tries changes on the cluster's cache and rolls them all back, so that a decision changes nothing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from gpuslice.api.core import Pod
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.devices import DeviceShare
from gpuslice.scheduling.cluster.nodes import PodInfo


@dataclass(slots=True, eq=False)
class RunningWorkload:
    """Holds the pods and claims of a running workload, all of which leave together.

    Two are equal only if they are the same object.
    """

    key: str
    pods: tuple[tuple[Pod, str], ...]
    """The pods, each with the name of its node."""
    claims: tuple[ResourceClaim, ...]
    """The allocated claims, as the cache has them. A claim is in one workload only."""
    gpus: float


class Transaction:
    """Changes the cache until its `with` block ends. A nested transaction must end first."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        # What the cache held before the transaction, by uid, for whatever it has changed.
        self.pods: dict[str, PodInfo | None] = {}
        self.claims: dict[str, tuple[DeviceShare, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rollback(list(self.pods), list(self.claims))

    def swap_pod(self, uid: str, info: PodInfo | None) -> None:
        self.pods.setdefault(uid, self.cluster.nodes.pod(uid))
        self.cluster.nodes.swap_pod(uid, info)

    def set_shares(self, changes: Mapping[str, tuple[DeviceShare, ...]]) -> None:
        for uid in changes:
            self.claims.setdefault(uid, self.cluster.devices.claim_shares(uid))
        self.cluster.devices.set_shares(changes)

    def clear(self, pods: Iterable[str], claims: Iterable[str]) -> None:
        """Removes these pods and frees these claims, by uid."""
        for uid in pods:
            self.swap_pod(uid, None)
        self.set_shares(dict.fromkeys(claims, ()))

    def rollback(self, pods: Iterable[str], claims: Iterable[str]) -> None:
        """Undoes the changes to these pods and claims, by uid."""
        for uid in pods:
            if uid in self.pods:
                self.cluster.nodes.swap_pod(uid, self.pods.pop(uid))
        self.cluster.devices.set_shares({uid: self.claims.pop(uid) for uid in claims if uid in self.claims})

    def remove(self, workloads: Iterable[RunningWorkload]) -> None:
        self.clear(*uids_of(workloads))

    def restore(self, workloads: Iterable[RunningWorkload]) -> None:
        self.rollback(*uids_of(workloads))


@contextmanager
def lending(cluster: Cluster, claims: Iterable[ResourceClaim] | None = None) -> Iterator[None]:
    """Makes the GPU room of these claims free within its block. None is all that is lent just now."""
    lent = (uid for uid, state in cluster.suspended.items() if state.is_lent)
    uids = list(lent if claims is None else (claim.metadata.uid for claim in claims))
    if not uids:
        yield
        return
    with Transaction(cluster) as transaction:
        shares = cluster.devices.claim_shares
        transaction.set_shares({uid: tuple(e for e in shares(uid) if e[0][0] != DRIVER) for uid in uids})
        yield


def uids_of(workloads: Iterable[RunningWorkload]) -> tuple[list[str], list[str]]:
    """Returns the uids of the workloads' pods, and the uids of their claims."""
    pods, claims = [], []
    for each in workloads:
        pods += [pod.metadata.uid for pod, _ in each.pods]
        claims += [claim.metadata.uid for claim in each.claims]
    return pods, claims
