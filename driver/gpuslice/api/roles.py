"""Tells from the labels in the table of operators where a pod stands in its gang."""

from enum import IntEnum, auto

from gpuslice.api.meta import Object, pod_option
from gpuslice.api.operators import OPERATORS, number

_HEADS = {"master", "chief", "head", "leader", "driver", "ps", "scheduler"}
_LABELS = tuple(dict.fromkeys(each.labels for each in OPERATORS))
_ROLE_KEYS = tuple(key for each in _LABELS for key in each.role)
_LEADER_KEYS = tuple(each.leader for each in _LABELS if each.leader)
_TEMPLATE_KEYS = tuple(key for each in _LABELS for key in each.template)
_INDEX_KEYS = tuple(dict.fromkeys(key for each in _LABELS for key in each.index))
_INSEPARABLE_KEYS = tuple(each.inseparable for each in _LABELS if each.inseparable)
_INDEXES = tuple(each.index for each in _LABELS if each.index)
_MEETING_INDEXES = tuple(each.index for each in _LABELS if each.index and each.meets_at_index_0)


class Role(IntEnum):
    """Lists what a member can be to its gang. Only a worker can go while the others run on."""

    LAUNCHER = auto()
    """The member starts the others' processes, and may be created only once they are ready."""
    HEAD = auto()
    """The member is a head, a master or a leader, which its operator makes with the others or before them."""
    FIRST = auto()
    """The member has the index 0, where the others usually meet."""
    WORKER = auto()


def role_of(pod: Object) -> Role:
    labels = pod.metadata.labels
    stated = {labels[key].lower() for key in _ROLE_KEYS if key in labels}
    if "launcher" in stated:
        return Role.LAUNCHER
    if stated & _HEADS or any(labels.get(key) == "0" for key in _LEADER_KEYS):
        return Role.HEAD
    return Role.FIRST if _position(pod, _MEETING_INDEXES) == (0, 0) else Role.WORKER


def place_of(pod: Object) -> tuple[Role, str, tuple[int, ...]]:
    """Returns what a pod has in common with its successor, and with no other member if they are numbered."""
    return role_of(pod), template_of(pod), index_of(pod)


def template_of(pod: Object) -> str:
    """Returns the name of the template that the pod was made from, if its operator has several."""
    return next(filter(None, (pod_option(pod, key) for key in _TEMPLATE_KEYS)), "")


def index_of(pod: Object) -> tuple[int, ...]:
    """Returns the numbers that the pod's owners have given it, which sort it among its gang's workers."""
    return tuple(found for key in _INDEX_KEYS if (found := number(pod, key)) is not None)


def numbered_position(pod: Object) -> tuple[int, int] | None:
    """Returns the index of the pod's Job or multi-host replica, or 0, and then its own, if it has one."""
    return _position(pod, _INDEXES)


def replica_name(pod: Object) -> str:
    """Returns a name that the pod shares with those that its operator ends if it loses this one."""
    return next(filter(None, map(pod.metadata.labels.get, _INSEPARABLE_KEYS)), "")


def _position(pod: Object, indexes: tuple[tuple[str, ...], ...]) -> tuple[int, int] | None:
    for keys in indexes:
        if (own := number(pod, keys[-1])) is None:
            continue
        if (outer := number(pod, keys[0]) if keys[1:] else 0) is not None:
            return outer, own
    return None
