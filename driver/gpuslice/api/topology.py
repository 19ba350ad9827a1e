"""Reads what a pod asks of the topology, in gpuslice's terms or in Kueue's.

gpuslice's annotations are about the whole gang. Kueue's are about one pod set, which is the pods of one
template, and about slices of that.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object, Struct, pod_option
from gpuslice.api.names import PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from gpuslice.api.operators import JOB_INDEX, number
from gpuslice.api.roles import numbered_position, template_of
from gpuslice.api.validation import is_label_key

MAX_LEVELS = 16
HOSTNAME = "kubernetes.io/hostname"
"""The narrowest level, which every cluster has."""

SET_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
SET_PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
SET_GROUP = "kueue.x-k8s.io/podset-group-name"
SLICE_REQUIRED = "kueue.x-k8s.io/podset-slice-required-topology"
_UNCONSTRAINED = "kueue.x-k8s.io/podset-unconstrained-topology"
_SLICE_SIZE = "kueue.x-k8s.io/podset-slice-size"
_SLICE_LAYERS = "kueue.x-k8s.io/podset-slice-required-topology-constraints"
TOPOLOGY_KEYS = frozenset(
    (
        *(REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY),
        *(SET_REQUIRED, SET_PREFERRED, _UNCONSTRAINED, SET_GROUP),
        *(SLICE_REQUIRED, _SLICE_SIZE, _SLICE_LAYERS),
    )
)

_ADMITTED_BY_KUEUE = "kueue.x-k8s.io/workload"
_INDEX_OFFSET = "kueue.x-k8s.io/pod-index-offset"
_INDEX_IN_GROUP = "kueue.x-k8s.io/pod-group-pod-index"
_POD_SET_KEYS = "kueue.x-k8s.io/podset", "kueue.x-k8s.io/role-hash"
_MAX_LAYERS = 3
_FALSE, _TRUE = ("", "0", "f", "false"), ("1", "t", "true")


class SliceLayer(Struct, frozen=True, kw_only=True):
    """Requires each run of `size` consecutive pods to be in one domain of a level."""

    topology: Annotated[str, msgspec.Meta(min_length=1)]
    size: Annotated[int, msgspec.Meta(ge=1)] | None
    """None stands for one Job of a JobSet."""


@dataclass(frozen=True, slots=True)
class PodSetTopology:
    """Holds what Kueue's annotations ask. Pods of one gang for which this is equal are one pod set."""

    name: str = ""
    is_group: bool = False
    """Whether the name is that of a group of pod sets, which count as one."""
    required: str = ""
    preferred: str = ""
    layers: tuple[SliceLayer, ...] = ()


@dataclass(frozen=True, slots=True)
class PodTopology:
    """Holds a pod's topology annotations. Each level is named by its node label."""

    required: str = ""
    preferred: str = ""
    pod_set: PodSetTopology | None = None
    unconstrained: bool = False

    @property
    def levels(self) -> tuple[str, ...]:
        """Returns the labels that it names, those for the largest sets of pods first."""
        part = self.pod_set or PodSetTopology()
        named = (
            self.required,
            self.preferred,
            part.required,
            part.preferred,
            *(e.topology for e in part.layers),
        )
        return tuple(dict.fromkeys(filter(None, named)))

    @property
    def is_binding(self) -> bool:
        """Returns whether some level is required, and not only preferred."""
        return bool(self.required or (self.pod_set and (self.pod_set.required or self.pod_set.layers)))


_NO_TOPOLOGY = PodTopology()


def read_levels(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns the admin's list of levels, less any empty label. Raises `BadInput`."""
    levels = tuple(filter(None, labels))
    if bad := next((each for each in levels if not is_label_key(each)), None):
        raise BadInput(
            f"the topology label {bad[:80]!r} cannot be a node label: write one key for each level"
        )
    if len(set(levels)) < len(levels) or len(levels) > MAX_LEVELS or HOSTNAME in levels[:-1]:
        raise BadInput(
            f"the topology labels are {', '.join(levels)[:400]}: list at most {MAX_LEVELS}, each once and "
            f"the widest first, so that {HOSTNAME} can only be last"
        )
    return levels


def has_topology(pod: Object) -> bool:
    """Returns whether the pod has any topology annotation, valid or not."""
    meta = pod.metadata
    return not (TOPOLOGY_KEYS.isdisjoint(meta.annotations) and TOPOLOGY_KEYS.isdisjoint(meta.labels))


def read_topology(pod: Pod) -> PodTopology:
    """Returns what the pod asks, less what Kueue has settled by pinning it. Raises `BadInput`."""
    if not has_topology(pod):
        return _NO_TOPOLOGY
    own = PodTopology(pod_option(pod, REQUIRED_TOPOLOGY), pod_option(pod, PREFERRED_TOPOLOGY))
    if _is_pinned_by_kueue(pod):
        return own
    unconstrained = pod_option(pod, _UNCONSTRAINED)
    if unconstrained.lower() not in (*_FALSE, *_TRUE):
        raise BadInput(f'{_UNCONSTRAINED} is {unconstrained[:80]!r}: write "true" or "false"')
    required, preferred, group = (pod_option(pod, key) for key in (SET_REQUIRED, SET_PREFERRED, SET_GROUP))
    is_free, layers = unconstrained.lower() in _TRUE, _layers(pod)
    if bool(required) + bool(preferred) + is_free > 1:
        raise BadInput(
            f"it has more than one of {SET_REQUIRED}, {SET_PREFERRED} and {_UNCONSTRAINED}: keep one"
        )
    if group and (layers or not (required or preferred)):
        raise BadInput(f"{SET_GROUP} needs {SET_REQUIRED} or {SET_PREFERRED}, and no slices: correct that")
    name = group or _pod_set_name(pod)
    pod_set = PodSetTopology(name, bool(group), required, preferred, layers)
    return replace(own, pod_set=pod_set if required or preferred or layers else None, unconstrained=is_free)


def requires_topology(pod: Pod) -> bool:
    """Returns whether the pod validly requires some level."""
    try:
        return read_topology(pod).is_binding
    except BadInput:
        return False


def topology_key(pod: Pod) -> tuple[object, ...]:
    """Returns all that the pod's topology is read from, which is equal for pods that ask the same."""
    if not has_topology(pod):
        return ()
    keys = (*sorted(TOPOLOGY_KEYS), _INDEX_OFFSET)
    owner = pod.metadata.owner
    values = (pod_option(pod, key) for key in keys)
    place = _pod_set_name(pod), position_of(pod), job_index(pod)
    return *values, *place, _is_pinned_by_kueue(pod), owner and owner.kind


def position_of(pod: Object) -> tuple[int, int] | None:
    """Returns the pod's position as its operator numbers it, or else as Kueue does."""
    in_group = number(pod, _INDEX_IN_GROUP)
    return numbered_position(pod) or (None if in_group is None else (job_index(pod) or 0, in_group))


def job_index(pod: Object) -> int | None:
    return number(pod, JOB_INDEX)


def first_index(pod: Object) -> int | None:
    """Returns the index at which the pod's set begins, if Kueue has noted that."""
    return number(pod, _INDEX_OFFSET)


def _pod_set_name(pod: Object) -> str:
    return next(filter(None, (pod_option(pod, key) for key in _POD_SET_KEYS)), "") or template_of(pod)


def _is_pinned_by_kueue(pod: Pod) -> bool:
    """Returns whether Kueue has chosen the pod's domain, by a Topology of its own that may differ from ours.

    It then selects the node, or else a value of each of its levels.
    """
    selector = pod.spec.node_selector
    if _ADMITTED_BY_KUEUE not in pod.metadata.annotations:
        return False
    levels = [pod_option(pod, key) for key in (SET_REQUIRED, SET_PREFERRED, SLICE_REQUIRED)]
    in_layers = (key for key in selector if f'"{key}"' in pod_option(pod, _SLICE_LAYERS))
    return any(level in selector for level in (HOSTNAME, *levels, *in_layers))


def _layers(pod: Pod) -> tuple[SliceLayer, ...]:
    level, size, listed = (pod_option(pod, key) for key in (SLICE_REQUIRED, _SLICE_SIZE, _SLICE_LAYERS))
    if listed and (level or size):
        raise BadInput(f"{_SLICE_LAYERS} takes the place of {SLICE_REQUIRED} and its size: keep one form")
    if listed:
        return _listed_layers(listed)
    if not (level or size):
        return ()
    if not level or not (size or job_index(pod) is not None):
        raise BadInput(f"{SLICE_REQUIRED} goes with {_SLICE_SIZE}: add what is missing")
    if size and not number(pod, _SLICE_SIZE):
        raise BadInput(f"{_SLICE_SIZE} is {size[:80]!r}: write a whole number, 1 or more")
    return (SliceLayer(topology=level, size=number(pod, _SLICE_SIZE)),)


def _listed_layers(text: str) -> tuple[SliceLayer, ...]:
    form = f'write a JSON list of 1 to {_MAX_LAYERS} layers, such as [{{"topology": "rack", "size": 8}}]'
    try:
        layers = msgspec.json.decode(text, type=tuple[SliceLayer, ...], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{_SLICE_LAYERS} cannot be read ({str(error)[:200]}): {form}") from None
    sizes = [each.size or 0 for each in layers]
    if not (0 < len(sizes) <= _MAX_LAYERS and all(sizes)):
        raise BadInput(f"{_SLICE_LAYERS} has the sizes {sizes[:8]}: {form}")
    if any(outer % inner for outer, inner in pairwise(sizes)):
        raise BadInput(f"{_SLICE_LAYERS} has the sizes {sizes}: make each divide the one before it")
    return layers
