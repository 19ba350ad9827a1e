"""Says which members a running gang can do without.

The answer depends only on the pods and the gang's minimum, so every leader comes to the same one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.meta import pod_option
from gpuslice.api.names import RANK_WEIGHTS
from gpuslice.api.owners import is_rolling_out, revision_of
from gpuslice.api.roles import Role, index_of, replica_name, role_of


class Minimum(NamedTuple):
    """Says how many members a gang needs to keep running."""

    members: int
    includes_launchers: bool
    """Whether launchers, and other members without GPUs, are known to be among those.

    A gang's size may leave a launcher out. To count it all the same would cost the gang a worker it needs.
    """

    def counts(self, pod: Pod, has_gpus: Callable[[Pod], bool]) -> bool:
        if self.includes_launchers or (role := role_of(pod)) is Role.HEAD:
            return True
        return role is not Role.LAUNCHER and has_gpus(pod)

    def less(self, pods: Iterable[Pod]) -> "Minimum":
        """Returns how many it needs besides these pods, which do not run yet."""
        counted = sum(self.counts(pod, lambda each: bool(each.claim_keys)) for pod in pods)
        return self._replace(members=max(self.members - counted, 1))


def minimum_of(size: int, min_size: int | None) -> Minimum:
    """Returns the minimum of a gang with this size and, if it has one, this `gang-min-size`."""
    return Minimum(min_size or size, min_size is not None)


class Surplus:
    """Counts the members that a gang has beyond its minimum.

    In a Deployment's rollout, each revision has the minimum to itself. Otherwise a surge pod would make a
    replica that is still needed look spare.
    """

    def __init__(self, pods: Sequence[Pod], minimum: Minimum, has_gpus: Callable[[Pod], bool]) -> None:
        self._pods, self._minimum, self._has_gpus = pods, minimum, has_gpus
        self._is_rolling_out = is_rolling_out(pods)
        counted = [pod for pod in pods if minimum.counts(pod, has_gpus)]
        self._members, self._bound = self._by_revision(counted), self._by_revision(filter(_is_bound, counted))

    def can_spare(self, pods: Collection[Pod]) -> bool:
        """Returns whether the gang has its minimum without these of its members, and all are workers.

        A member that is not bound may never start, so no bound member is given up on the strength of it.
        """
        return all(map(self._is_worker, pods)) and all(
            has[revision] - going >= self._minimum.members
            for has, leaving in ((self._members, pods), (self._bound, filter(_is_bound, pods)))
            for revision, going in self._by_revision(leaving).items()
        )

    def workers(self) -> list[list[Pod]]:
        """Returns the workers, the first to go first. Those that can only go together are in one list."""
        found = [each for each in _tied_together(self._pods) if all(map(self._is_worker, each))]
        return sorted(found, key=lambda pods: min(map(_seniority, pods)), reverse=True)

    def elastic(self) -> list[list[Pod]]:
        """Returns as many of the first `workers` as can all be spared together."""
        has_any = max(self._members.values(), default=0) > self._minimum.members
        return self.first_spared(self.workers()) if has_any else []

    def first_spared(self, among: Iterable[list[Pod]]) -> list[list[Pod]]:
        """Returns each list of workers that the gang could spare along with those returned before it."""
        left, found = Counter(self._members), []
        for pods in among:
            going = self._by_revision(pods)
            has_enough = all(left[each] - count >= self._minimum.members for each, count in going.items())
            if has_enough and all(map(self._is_worker, pods)):
                left.subtract(going)
                found.append(pods)
        return found

    def _by_revision(self, pods: Iterable[Pod]) -> Counter[str]:
        return Counter(revision_of(pod) if self._is_rolling_out else "" for pod in pods)

    def _is_worker(self, pod: Pod) -> bool:
        """A rank with a weight is none, since the work was divided among all the ranks."""
        return role_of(pod) is Role.WORKER and self._has_gpus(pod) and not pod_option(pod, RANK_WEIGHTS)


def _is_bound(pod: Pod) -> bool:
    return bool(pod.spec.node_name)


def _seniority(pod: Pod) -> tuple[bool, tuple[int, ...], str, int, str]:
    meta = pod.metadata
    return not _is_bound(pod), index_of(pod), meta.creation_timestamp or "", len(meta.name), meta.name


def _tied_together(pods: Sequence[Pod]) -> list[list[Pod]]:
    users: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        for key in _ties(pod):
            users[key].append(pod)
    groups, seen = [], set[str]()
    for first in pods:
        if first.metadata.uid not in seen:
            seen.add(first.metadata.uid)
            groups.append(group := [first])
            for pod in group:  # It grows as it goes.
                for other in (each for key in _ties(pod) for each in users.pop(key, ())):
                    if other.metadata.uid not in seen:
                        seen.add(other.metadata.uid)
                        group.append(other)
    return groups


def _ties(pod: Pod) -> Iterable[str]:
    return filter(None, (*pod.claim_keys, replica_name(pod)))
