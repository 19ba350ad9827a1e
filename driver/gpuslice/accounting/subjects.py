"""Names the workload and the labels under which a pod's usage is recorded."""

import re
from collections.abc import Iterable, Sequence

from gpuslice.accounting.pages import OTHER
from gpuslice.api.core import Pod
from gpuslice.api.owners import deployment_of
from gpuslice.api.pod_options import gang_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.times import parse_instant

MAX_LABEL_CHARACTERS = 1024

# What controllers add to tell one pod or revision from the next. Kept, it would give every pod a row.
_GENERATED = re.compile(
    r"(?:^|[-/])(?:hash|index|uid|pod-name|template-generation)$|^(?:batch\.kubernetes\.io/)?job-name$"
    r"|^(?:jobset|leaderworkerset)\.sigs\.k8s\.io/.*-key$"
)
_SCHEDULED = re.compile(r"(.+)-([0-9]{8})")
_SCHEDULED_WITHIN = 30 * 86_400


def workload_of(pod: Pod) -> str:
    """Returns a name such as `deployment/web`, `job/train`, `gang/ranks` or `pod/notebook`."""
    owner, gang = pod.metadata.owner, gang_of(pod)
    if deployment := deployment_of(pod):
        return f"deployment/{deployment.partition('/')[2]}"
    if gang and not (owner and owner.name == gang.name):
        return f"gang/{gang.name[:253]}"
    if owner is None:
        return f"pod/{pod.metadata.name}"
    # A CronJob names each Job for the minute at which it was due.
    if owner.kind == "Job" and (named := _SCHEDULED.fullmatch(owner.name)):
        created = pod.metadata.creation_timestamp
        if created and abs(parse_instant(created) - 60 * int(named[2])) < _SCHEDULED_WITHIN:
            return f"cronjob/{named[1]}"
    return f"{owner.kind.lower()[:63]}/{owner.name[:253]}"


def labels_of(pods: Sequence[Pod]) -> str:
    """Returns the labels that all these pods have. If there are too many, the shortest are kept."""
    common = set(pods[0].metadata.labels.items()).intersection(*(p.metadata.labels.items() for p in pods[1:]))
    return _joined(f"{key}={value}" for key, value in common if not _GENERATED.search(key))


def subject_of(claim: ResourceClaim, users: Sequence[Pod]) -> tuple[str, str]:
    """Returns the workload and the labels of a claim. One that several workloads share is its own."""
    names = set(map(workload_of, users))
    return names.pop() if len(names) == 1 else f"claim/{claim.metadata.name}", labels_of(
        users
    ) if users else ""


def label_in(labels: str, key: str) -> str | None:
    """Returns a label's value: None if there is no such label, and `OTHER` if it may have been left out."""
    _, found, rest = f",{labels}".partition(f",{key}=")
    if found:
        return rest.partition(",")[0]
    return OTHER if labels.endswith(OTHER) else None


def _joined(pairs: Iterable[str]) -> str:
    kept, room = list[str](), MAX_LABEL_CHARACTERS
    for pair in sorted(pairs, key=lambda pair: (len(pair), pair)):
        if (room := room - len(pair) - 1) < 0:
            return ",".join([*sorted(kept), OTHER])
        kept.append(pair)
    return ",".join(sorted(kept))
