"""Gathers the pods that have one and the same answer, so that it is told once. No I/O."""

import re
from collections.abc import Iterable

from gpuslice.commands.why.answer import Answer

_NUMBER = re.compile("[0-9]+")


def group_alike(answers: Iterable[Answer]) -> list[list[Answer]]:
    """Returns the groups with a problem first, and otherwise in the order given.

    Answers are alike if they differ only in numbers, and in the names of their own pod, claims and node.
    """
    groups: dict[object, list[Answer]] = {}
    general: dict[str, str] = {}
    for answer in answers:
        text = told = "\n".join((answer.summary, answer.message, answer.fix, *answer.notes))
        if answer.pod:
            # A claim is named after its pod, which Kubernetes shortens to make room for a random ending.
            text = re.sub(rf"(?<![\w.-]){re.escape(answer.pod[:40])}[\w.-]*", "", text)
        # All the members of a gang are told the same, which may name one of them.
        text = general.setdefault(told, _NUMBER.sub("", text.replace(answer.node, "")))
        sizes = tuple((each.memory, each.compute, each.limit) for each in answer.devices)
        key = answer.namespace, answer.owner, bool(answer.pod), answer.state, answer.reason, text, sizes
        groups.setdefault(key, []).append(answer)
    return sorted(groups.values(), key=lambda group: (bool(group[0].pod), group[0].ok))
