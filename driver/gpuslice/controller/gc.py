"""Frees what Kubernetes would leave allocated for ever, and undoes any excess that two leaders made."""

import logging
from functools import partial

from gpuslice.api.allocations import holds_ours, reserved_pods
from gpuslice.api.core import Pod
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.stuck_pods import was_deleted_before_its_claim
from gpuslice.controller.binder import Binder, WriteFinished
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.informers import Informers
from gpuslice.scheduling.cache.cache import Cache

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 3


class GarbageCollector:
    """Looks for claims that should not be allocated, each time that `collect` is called."""

    def __init__(self, informers: Informers, cache: Cache, binder: Binder, evictor: Evictor) -> None:
        self._informers, self._cache, self._binder, self._evictor = informers, cache, binder, evictor
        self._suspects: set[str] = set()

    def collect(self) -> None:
        # Our watches lag, so an excess may be a claim that is already freed. A real one is there twice.
        excess = self._excess()
        for claim in self._orphans() + [claim for claim in excess if claim.metadata.uid in self._suspects]:
            self._free(claim)
        self._suspects = {claim.metadata.uid for claim in excess}

    def _orphans(self) -> list[ResourceClaim]:
        """Returns the claims that no pod can use. Kubernetes frees one only as its last reservation goes."""
        claims, leaving = self._informers.claims.objects, self._cache.workloads.terminating.values()
        keys = {claim.key for each in leaving if not each.running.pods for claim in each.running.claims}
        found = (claims[key] for key in self._informers.unreserved | keys if key in claims)
        return [claim for claim in found if self._is_ours(claim) and self._is_orphan(claim)]

    def _is_orphan(self, claim: ResourceClaim) -> bool:
        """Returns whether no pod can use it. A PodGroup's reservation would outlast its pods."""
        stuck = {pod.metadata.uid for pod in self._informers.users(claim)}
        return not self._users(claim) and all(each.uid in stuck for each in reserved_pods(claim, ()))

    def _users(self, claim: ResourceClaim) -> list[Pod]:
        return [pod for pod in self._informers.users(claim) if not was_deleted_before_its_claim(pod)]

    def _excess(self) -> list[ResourceClaim]:
        """Returns from each overcommitted device the claim that is cheapest to lose, if its pods wait."""
        groups = self._cache.cluster.overcommitted()
        if not groups:
            return []
        by_uid = {claim.metadata.uid: claim for claim in self._informers.claims.objects.values()}
        victims = {}
        for group in groups:
            claims = [by_uid[uid] for uid in group if uid in by_uid]
            if candidates := [claim for claim in claims if self._may_lose(claim)]:
                victim = max(
                    candidates, key=lambda c: (not self._is_bound(c), int(c.metadata.resource_version))
                )
                victims[victim.key] = victim
        return list(victims.values())

    def _is_ours(self, claim: ResourceClaim) -> bool:
        return holds_ours(claim, self._cache.config.drivers)

    def _may_lose(self, claim: ResourceClaim) -> bool:
        return self._is_ours(claim) and all(
            pod.status.phase == "Pending" for pod in self._informers.users(claim)
        )

    def _is_bound(self, claim: ResourceClaim) -> bool:
        return any(pod.spec.node_name for pod in self._users(claim))

    def _free(self, claim: ResourceClaim) -> None:
        if not self._is_bound(claim):
            log.info("deallocating ResourceClaim %s", claim.key)
            self._binder.deallocate((), [claim])
            return
        # The node may have prepared it already, so the allocation cannot be changed under the pod.
        message = f"evicted before it started: the device of ResourceClaim {claim.key} is overbooked"
        for pod in self._informers.users(claim):
            if pod.spec.node_name and not pod.metadata.deletion_timestamp:
                self._binder.start(WriteFinished(), partial(self._evictor.evict_unstarted, pod, message))
