"""Finds the pods that an object owns, however many objects lie between, by following owner references.

Labels would not do: each operator has its own, and two Deployments' selectors may overlap. A reference
leads only upwards, so the search starts from the namespace's pods.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Metadata, Object
from gpuslice.cel.errors import closest
from gpuslice.commands.diagnosis.objects import PODS, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden, if_allowed
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.targets.arguments import Target
from gpuslice.commands.targets.discovery import ServedKind, ServedKinds
from gpuslice.commands.targets.owner import Owner
from gpuslice.kube.errors import Unavailable

KUEUE = "kueue.x-k8s.io"
_BUILT_IN = ("", "apps", "batch")
# What lies between one of Kubernetes' own kinds and its pods.
_THROUGH = {"Deployment": ("apps", "ReplicaSet"), "CronJob": ("batch", "Job")}
# What an operator may have made that has no pod yet, besides the kinds of its own group.
_OPERATORS_MAKE = (("apps", "Deployment"), ("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("batch", "Job"))


@dataclass(frozen=True)
class Owned:
    """An object, with all that it owns."""

    root: Owner
    between: Sequence[Owner]
    """The objects other than pods that it owns, the nearest first."""
    pods: Sequence[Pod]
    notes: Sequence[str] = ()
    """What could not be read, so that something may be missing."""

    @property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not (pod.finished or pod.metadata.deletion_timestamp)]


async def find_owned(reader: ClusterReader, kinds: ServedKinds, namespace: str, target: Target) -> Owned:
    """Looks in every namespace if `namespace` is empty. Raises `BadInput` if there is no such object."""
    served = kinds.named(target.kind)
    if not served.namespaced:
        raise BadInput(
            f"a {served.kind.name} is in no namespace: name a pod, or what owns pods, such as job/NAME"
        )
    root = await _root(reader, served, namespace, target.name)
    namespace = root.metadata.namespace
    pods = list((await reader.list_all(PODS, namespace)).values())
    owners, unread = await _possible_owners(reader, kinds, served, namespace, pods)
    everything: list[Object] = [*owners, *pods]
    if not root.metadata.uid:  # The user may not read it, but what it owns gives its uid away.
        references = (each for item in everything for each in item.metadata.owner_references)
        uid = next(
            (each.uid for each in references if (each.kind, each.name) == (root.kind, target.name)), ""
        )
        if not uid:
            raise Forbidden(
                f"you may not get {served.kind.plural} in namespace {namespace}, and no pod that you can see "
                f"belongs to {root}: check the name, and -n"
            )
        root = replace(root, metadata=replace(root.metadata, uid=uid))
    below = _descendants(root, everything)
    unread -= {served.kind.plural}
    return Owned(
        root,
        [each for each in below if isinstance(each, Owner)],
        sorted((each for each in below if isinstance(each, Pod)), key=lambda pod: pod.key),
        [f"pods may be missing, because {join_names(unread)} could not be listed"] if unread else [],
    )


async def _root(reader: ClusterReader, served: ServedKind, namespace: str, name: str) -> Owner:
    kind = served.kind
    if not namespace:
        found = list((await reader.list_all(kind, fields=f"metadata.name={name}")).values())
        if len(found) > 1:
            places = join_names([each.metadata.namespace for each in found])
            raise BadInput(
                f"there is a {kind.name} {name} in each of {places}: choose one with -n, in place of -A"
            )
        if not found:
            raise BadInput(f"there is no {kind.name} {name} in any namespace: check the name")
        return _typed(found[0], served)
    try:
        root = await reader.get(kind, name, namespace)
    except Forbidden:
        root = Owner(metadata=Metadata(name=name, namespace=namespace))
    if root is None:
        others = await if_allowed(reader.list_all(kind, namespace)) or {}
        near = closest(name, (each.metadata.name for each in others.values()))
        fix = f"did you mean {near}?" if near else "check the name, and -n"
        raise BadInput(f"there is no {kind.name} {name} in namespace {namespace}: {fix}")
    return _typed(root, served)


async def _possible_owners(
    reader: ClusterReader, kinds: ServedKinds, root: ServedKind, namespace: str, pods: Sequence[Pod]
) -> tuple[list[Owner], set[str]]:
    """Returns the objects that the root may own, and the kinds that own something but could not be listed."""
    is_operator = root.group not in _BUILT_IN
    wanted = {(KUEUE, "Workload"), _THROUGH.get(root.kind.name), *(_OPERATORS_MAKE if is_operator else ())}
    owners: list[Owner] = []
    listed: dict[ServedKind, bool] = {}
    while True:
        everything: list[Object] = [*pods, *owners]
        referred = {each.kind for item in everything for each in item.metadata.owner_references}
        due = [
            each
            for each in kinds.namespaced
            if each not in listed
            and each.kind.name not in ("Pod", "Secret")
            and (
                (each.group, each.kind.name) in wanted
                or (is_operator and (each.group == root.group or each.kind.name in referred))
            )
        ]
        if not due:
            read = {each.kind.name for each, allowed in listed.items() if allowed}
            return owners, {each.kind.plural for each in listed if each.kind.name in referred - read}
        for each in due:
            try:
                found = await reader.list_all(each.kind, namespace)
            except (Forbidden, Unavailable):  # Another operator's conversion webhook may be down.
                listed[each] = False
            else:
                listed[each] = True
                owners += (_typed(item, each) for item in found.values())


def _descendants(root: Owner, everything: Sequence[Object]) -> list[Object]:
    """Counts every reference, and not only the controller's, which a pod loses when it is being evicted."""
    children: defaultdict[str, list[Object]] = defaultdict(list)
    for item in everything:
        for reference in item.metadata.owner_references:
            children[reference.uid].append(item)
    found: dict[str, Object] = {root.metadata.uid: root}
    level: list[Object] = [root]
    while level:
        below = {child.metadata.uid: child for each in level for child in children[each.metadata.uid]}
        level = [child for uid, child in below.items() if uid not in found]
        found |= below
    return [item for uid, item in found.items() if uid != root.metadata.uid]


def _typed(item: Owner, served: ServedKind) -> Owner:
    """Fills in the kind, which the items of a list lack."""
    return replace(item, api_version=served.kind.api_version, kind=served.kind.name)
