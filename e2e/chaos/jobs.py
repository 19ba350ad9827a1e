"""What the chaos run's users want, drawn from a seed, and its manifests."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from e2e.chaos.api import BUDGETS, CLAIMS, DEPLOYMENTS, JOBS, PODS
from e2e.chaos.checker.pods import JOB_LABEL, NEVER_BOUND
from e2e.chaos.checker.shares import Quota
from gpuslice.api import names
from gpuslice.gpu.mock import TAG_VARIABLE
from gpuslice.sandbox import manifests

TENANT = "/var/lib/chaos/tenant"
OWNERS, CAPPED, BORROWERS, GUESTS, WITNESSES = "owners", "capped", "borrowers", "guests", "witnesses"
SLEEPERS, NOTEBOOKS, TRAINERS, FORGETFUL = "sleepers", "notebooks", "trainers", "forgetful"
QUEUES = {
    OWNERS: Quota(4, 4),
    CAPPED: Quota(2.5, 2.5),
    BORROWERS: Quota(0, 6),
    GUESTS: Quota(0, 6),
    WITNESSES: Quota(1, 1),
    SLEEPERS: Quota(0.5, 0.5),
    NOTEBOOKS: Quota(0, 1.5),
    TRAINERS: Quota(0, 6),
    FORGETFUL: Quota(0, 6),
}
"""For two nodes of four GPUs. A team borrows either all that it uses, or nothing."""
_SUSPENDED_BORROWERS = {"action": "suspend", "evictAfter": "12s"}
POLICIES = {
    SLEEPERS: {"idle": {"after": "2s", "action": "suspend"}},
    NOTEBOOKS: {
        "idle": {"after": "2s", "action": "suspend", "oversubscription": 2.5, "turn": "2s"},
        "reclaim": _SUSPENDED_BORROWERS,
    },
    TRAINERS: {"reclaim": _SUSPENDED_BORROWERS},
    FORGETFUL: {"idle": {"after": "3s", "action": "evict"}},
}
RECLAIM = {"minRunTime": 1, "budgetDeadline": 3, "maxGracePeriod": 2}
"""The seconds for which a borrower may delay an owner, in three ways."""
SETTINGS = (
    *(f"controller.reclaim.{name}={seconds}s" for name, seconds in RECLAIM.items()),
    "usage.interval=10s",
)
SIZES = {
    "tiny": (2, 5),
    "small": (4, 15),
    "busy": (3, 45),
    "medium": (10, 25),
    "large": (20, 30),
    "half": (39, 50),
    "whole": (0, 0),
    "light": (2, 25),
}
"""GiB and compute. Some fill a GPU's memory first, and some its time."""
_SLICES = [size for size in SIZES if size not in ("whole", "light")]
_REST = 6
"""Seconds: long enough to be suspended for it."""


class Fate(Enum):
    FINISHES = auto()
    WITHDRAWN = auto()
    """Deleted some time after it was made, whatever has become of it."""
    DELETED = auto()
    FORCED = auto()
    """These two are deleted some time after all of its pods have started."""


@dataclass(frozen=True)
class Job:
    name: str
    team: str
    size: str
    """Empty if it uses no GPU."""
    fate: Fate
    seconds: float
    count: int = 1
    gang: bool = False
    """Without it, several pods share one claim."""
    launcher: bool = False
    greedy: bool = False
    resizes: tuple[str, ...] = ()
    node: str = ""
    pinned: bool = False
    """It is created already bound to `node`, and so cannot be gated."""
    owner: str = ""
    """DEPLOYMENTS or JOBS, if one of those makes its pods. A Job may not fail even once."""
    failure_policy: bool = False
    budget: int | None = None
    """How many of its pods a PodDisruptionBudget lets be unavailable."""
    grace: int = 1
    urgent: bool = False
    """It has a higher priority."""
    heavy: bool = False
    """Each pod requests over half of a node's memory."""
    lacks_volume: bool = False
    """Its last pod has a volume that will never be bound."""
    small_state: bool = False
    """It keeps one GiB on the GPU, so that it is quickly copied, and takes the rest only for moments."""
    rest: float = 0
    """For how many seconds it makes no CUDA call, after each second of work."""
    requests: tuple[str, ...] = ()
    """Its owner asks for these suspensions and resumptions, one after another."""
    protected: bool = False

    @property
    def pod_names(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(self.count)]

    @property
    def shares_a_claim(self) -> bool:
        return self.count > 1 and not (self.gang or self.owner)


def draw(seed: int, pods: int, nodes: list[str]) -> list[Job]:
    """Every kind comes once in each thirty-six, so even a short run has them all."""
    dice = random.Random(f"jobs {seed}")
    jobs: list[Job] = []
    while pods > 0:
        kinds = ["slice"] * 8 + ["resized"] * 3 + ["gang"] * 2 + ["plain"] * 2 + ["whole", "shared", "pinned"]
        kinds += ["server", "batch", "urgent"] * 2 + ["heavy", "stranger"]
        kinds += ["notebook"] * 4 + ["trainer", "asked"] * 2 + ["forgotten", "protected"]
        for kind in dice.sample(kinds, len(kinds)):
            if pods > 0:
                jobs.append(_job(dice, f"{kind}{len(jobs)}", kind, nodes))
                pods -= jobs[-1].count
    return jobs


def witness(node: str, size: str) -> Job:
    """It runs from before the first fault until after the last, and is resized in each burst."""
    name = f"witness-{size or 'plain'}-{node}"
    return Job(name, WITNESSES, size, Fate.DELETED, 0, resizes=("",), node=node)


def sleeper(node: str) -> Job:
    """A witness that rests, and so is suspended and resumed all through the faults."""
    return Job(f"sleeper-{node}", SLEEPERS, "light", Fate.DELETED, 0, node=node, small_state=True, rest=_REST)


def contest(seed: int, number: int) -> list[list[Job]]:
    """Steps in which borrowers fill the cluster and never end, and the owners then need nearly all of it.

    Only evictions and a suspension can start the later steps. Pods without GPUs wait to take any memory that
    is freed, and an urgent gang can never be bound.
    """
    dice = random.Random(f"contest {seed} {number}")

    def job(name: str, team: str, size: str = "whole", **fields: object) -> Job:
        return Job(f"{name}-of-contest{number}", team, size, Fate.DELETED, 0, **fields)

    policies, gang = dice.sample((True, False), 2), dice.random() < 0.5
    return [
        [job("sweep", GUESTS, count=2, owner=JOBS, failure_policy=policies[0], heavy=True)],
        [
            job("ranks", GUESTS, count=2, owner=JOBS, failure_policy=policies[1], gang=True),
            job("server", BORROWERS, count=2, owner=DEPLOYMENTS, budget=0, grace=600),
            job("trainer", TRAINERS, small_state=True),
            job("routine", OWNERS),
        ],
        [
            *(job(f"plain{index}", BORROWERS, "", heavy=True) for index in range(2)),
            job("unbound", OWNERS, count=2, gang=True, urgent=True, lacks_volume=True),
            job("heavy", OWNERS, heavy=True),
        ],
        [
            job("pair", OWNERS, count=2, gang=gang, owner="" if gang else DEPLOYMENTS),
            *(job(f"late{index}", CAPPED) for index in range(2)),
        ],
        [job("urgent", OWNERS, urgent=True)],
    ]


def resize(dice: random.Random, most: int) -> str:
    return f"memory={dice.randint(2, most)}Gi,compute={dice.randint(1, 2 * most)}"


def _job(dice: random.Random, name: str, kind: str, nodes: list[str]) -> Job:
    team = dice.choice((OWNERS, OWNERS, CAPPED, BORROWERS, GUESTS))
    fate = dice.choices(list(Fate), (6, 2, 1, 2))[0]
    size, seconds = dice.choices(_SLICES, (4, 4, 1, 2, 1, 1))[0], dice.uniform(0.3, 3)
    match kind:
        case "plain":
            return Job(name, team, "", fate, seconds)
        case "notebook":
            size, rest = dice.choice(("busy", "large", "half")), dice.choice((_REST, _REST, 0))
            return Job(
                name,
                NOTEBOOKS,
                size,
                fate,
                2 if fate is Fate.FINISHES and rest else 6,
                small_state=True,
                rest=rest,
            )
        case "trainer":
            size, owner = dice.choice(("large", "half", "whole")), dice.choice(("", JOBS))
            return Job(name, TRAINERS, size, Fate.FINISHES, 3 + seconds, owner=owner, small_state=True)
        case "asked":
            requests = dice.choice((("true",), ("hold", "false"), ("true", "hold", "false")))
            options = {"requests": requests, "count": dice.choice((1, 1, 2)), "small_state": True}
            return Job(name, team, dice.choice(_SLICES[3:]), Fate.FINISHES, 3, **options)
        case "forgotten":
            return Job(name, FORGETFUL, size, Fate.DELETED, 8, small_state=True, rest=600)
        case "protected":
            options = {
                "requests": dice.choice(((), ("hold", "false"))),
                "small_state": True,
                "protected": True,
            }
            return Job(
                name, dice.choice((OWNERS, CAPPED)), dice.choice(_SLICES[2:]), fate, seconds, **options
            )
        case "server":
            budget, grace = dice.choice((0, 0, 1)), dice.choice((1, 8))
            options = {"owner": DEPLOYMENTS, "budget": budget, "grace": grace}
            return Job(name, team, dice.choice(_SLICES[3:]), Fate.DELETED, 4 * seconds, 2, **options)
        case "batch":
            options = {"owner": JOBS, "failure_policy": dice.random() < 0.5}
            return Job(name, team, dice.choice(_SLICES[3:]), Fate.FINISHES, 2 * seconds, **options)
        case "urgent":
            return Job(name, team, dice.choice((*_SLICES[3:], "whole")), fate, seconds, urgent=True)
        case "heavy":
            return Job(name, team, size, Fate.DELETED, 2 * seconds, heavy=True)
        case "stranger" if dice.random() < 0.5:
            return Job(name, team, "", Fate.WITHDRAWN, 3 * seconds, heavy=True)
        case "stranger":
            return Job(name, team, "whole", Fate.WITHDRAWN, 3 * seconds, urgent=True, lacks_volume=True)
        case "whole":
            return Job(name, team, "whole", fate, seconds)
        case "shared":
            return Job(name, team, dice.choice(_SLICES[3:]), fate, seconds, count=2)
        case "pinned":
            return Job(name, team, size, fate, seconds, node=dice.choice(nodes), pinned=True)
        case "resized":
            resizes = tuple(resize(dice, 22) for _ in range(dice.randint(1, 3)))
            return Job(name, team, size, fate, seconds + 2, greedy=dice.random() < 0.4, resizes=resizes)
        case "gang":  # As real ranks do, its members wait for each other for ever.
            fate = Fate.DELETED if fate is Fate.FINISHES else fate
            count, launcher = dice.randint(2, 4), dice.random() < 0.3
            return Job(name, team, dice.choice(_SLICES[:4]), fate, seconds, count, True, launcher)
    return Job(name, team, size, fate, seconds, greedy=dice.random() < 0.5)


def queue(namespace: str, quota: Quota, policy: dict) -> dict:
    return {
        "apiVersion": names.CONFIG_API_VERSION,
        "kind": "GPUQueue",
        "metadata": {"name": namespace},
        "spec": {"namespaces": [namespace], **quota._asdict(), **policy},
    }


def template(size: str) -> dict:
    memory, compute = SIZES[size]
    return manifests.template(size, f"{memory}Gi" if memory else "", compute)


def volume_claim() -> dict:
    """With no class and no volume, it stays unbound."""
    storage = {"requests": {"storage": "1Gi"}}
    spec = {"storageClassName": "", "accessModes": ["ReadWriteMany"], "resources": storage}
    return {"metadata": {"name": NEVER_BOUND}, "spec": spec}


def objects(job: Job, urgent: str, heavy: str) -> Iterator[tuple[str, dict]]:
    """What its user creates. `urgent` names a PriorityClass, and `heavy` is a heavy pod's memory."""
    pods = [_pod(job, index) for index in range(job.count)]
    for spec in (each["spec"] for each in pods):
        spec |= {"priorityClassName": urgent} if job.urgent else {}
        spec["containers"][0]["resources"] |= {"requests": {"memory": heavy}} if job.heavy else {}
    if job.shares_a_claim:
        yield CLAIMS, _shared_claim(job)
    if not job.owner:
        yield from ((PODS, each) for each in pods)
        return
    meta = {"name": job.name, "labels": {JOB_LABEL: job.name}}
    selector = {"matchLabels": meta["labels"]}
    labels = pods[0]["metadata"].get("labels", {}) | meta["labels"]
    spec = {"template": {"metadata": {"labels": labels}, "spec": pods[0]["spec"]}}
    if job.budget is not None:
        yield BUDGETS, {"metadata": meta, "spec": {"selector": selector, "maxUnavailable": job.budget}}
    if job.owner == DEPLOYMENTS:
        spec["template"]["spec"]["restartPolicy"] = "Always"
        spec |= {"replicas": job.count, "selector": selector}
    else:
        spec |= {"completions": job.count, "parallelism": job.count, "backoffLimit": 0}
    if job.failure_policy:  # It says nothing about evictions.
        rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
        spec["podFailurePolicy"] = {"rules": [rule]}
    yield job.owner, {"metadata": meta, "spec": spec}


def _shared_claim(job: Job) -> dict:
    made = template(job.size)
    return made | {"kind": "ResourceClaim", "metadata": {"name": job.name}, "spec": made["spec"]["spec"]}


def _pod(job: Job, index: int) -> dict:
    name, seconds = job.pod_names[index], job.seconds if job.fate is Fate.FINISHES else 0
    if not job.size or (job.launcher and index == 0):
        made = manifests.pod(name, [], ["sleep", str(seconds or "infinity")])
    else:
        made = manifests.pod(name, [job.size], [TENANT, *map(str, _arguments(job, seconds))])
        made["spec"]["volumes"] = [{"name": "tenant", "hostPath": {"path": TENANT}}]
        made["spec"]["containers"][0] |= {
            "env": [{"name": TAG_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
            "volumeMounts": [{"name": "tenant", "mountPath": TENANT, "readOnly": True}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
    if job.lacks_volume and index == job.count - 1:
        made["spec"]["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": NEVER_BOUND}})
    if job.shares_a_claim:
        made["spec"]["resourceClaims"] = [{"name": job.size, "resourceClaimName": job.name}]
    if job.gang:
        made["metadata"]["labels"] = {names.GANG: job.name, names.GANG_SIZE: str(job.count)}
    if job.protected:
        made["metadata"]["labels"] = {names.PREEMPTIBLE: "false"}
    if job.pinned:
        made["spec"]["nodeName"] = job.node
    elif job.node:
        made["spec"]["nodeSelector"] = {"kubernetes.io/hostname": job.node}
    made["spec"]["terminationGracePeriodSeconds"] = job.grace
    made["spec"]["hostNetwork"] = True  # A network of its own would double what a pod costs the machine.
    return made


def _arguments(job: Job, seconds: float) -> tuple[int, ...]:
    """It takes all that it was promised, but for a GiB that its context needs part of."""
    gibibytes = SIZES[job.size][0] or 20
    if job.resizes:  # The slice may have shrunk before it starts.
        gibibytes = 2
    elif job.shares_a_claim:
        gibibytes = gibibytes / job.count
    promised = int(gibibytes * 1024) - 1024
    kept = min(promised, 1024) if job.small_state else promised
    return round(seconds * 1000), kept, int(job.greedy), round(job.rest * 1000), promised - kept
