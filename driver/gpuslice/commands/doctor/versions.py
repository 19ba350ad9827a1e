"""Parses versions, and lists the bugs of Kubernetes that affect gpuslice. No I/O."""

import re
from dataclasses import dataclass

from gpuslice.commands.doctor.finding import Result

Version = tuple[int, int, int]

OLDEST: Version = (1, 34, 0)
NEWEST_KNOWN = (1, 37)
# The version of NVIDIA's container toolkit that deploy/Dockerfile takes by default.
TOOLKIT: Version = (1, 20, 1)


def parse_version(text: str) -> Version | None:
    """Finds the version in text such as `v1.34.3-gke.100` or `containerd://2.0.1`."""
    found = re.search(r"([0-9]{1,6})\.([0-9]{1,6})(?:\.([0-9]{1,6}))?", text)
    return found and (int(found[1]), int(found[2]), int(found[3] or 0))


@dataclass(frozen=True, slots=True)
class Bug:
    program: str
    affected: tuple[tuple[Version, Version], ...]
    """The ranges of versions, each from the first that has the bug to the first that does not."""
    symptom: str
    fix: str
    with_controller: Result
    without_controller: Result
    mitigation: str = ""
    """Why the bug does no harm while the controller runs."""

    def is_in(self, version: Version) -> bool:
        return any(first <= version < fixed for first, fixed in self.affected)


_ALL_OF_34 = (((1, 34, 0), (1, 35, 0)),)
_PULLS = "https://github.com/kubernetes/kubernetes/pull"

COUNT_CRASH = Bug(
    "kube-scheduler",
    _ALL_OF_34,
    "crashes on a request for several slices with one count",
    "Upgrade to 1.35.",
    Result.NOTE,
    Result.NOTE,
    "the admission policy gpuslice-count refuses such claims",
)
BUGS = (
    COUNT_CRASH,
    Bug(
        "kube-scheduler",
        _ALL_OF_34,
        "fills only the first GPU of each node",
        "Keep controller.enabled=true until you run 1.35.",
        Result.NOTE,
        Result.FAILED,
        "the controller allocates in its place",
    ),
    Bug(
        "kube-scheduler",
        (((1, 34, 0), (1, 34, 4)), ((1, 35, 0), (1, 35, 1))),
        f"can allocate a device twice when pods come quickly ({_PULLS}/136269)",
        "Upgrade to 1.34.4 or 1.35.1. Until then a node refuses the second claim.",
        Result.NOTE,
        Result.WARNING,
        "the controller allocates in its place",
    ),
    Bug(
        "kubelet",
        (((1, 34, 0), (1, 34, 2)),),
        f"can deadlock once its connection to a DRA plugin has been idle for 30 minutes ({_PULLS}/133926)",
        "Upgrade to 1.34.2. Until then, restart kubelet on a node whose GPU pods hang with no event.",
        Result.WARNING,
        Result.WARNING,
    ),
)
