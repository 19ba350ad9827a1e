"""How `job/x` and the like are read, and what `why` says of an owner whose pods do not tell all."""

import pytest

from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.commands.diagnosis.objects import Event, Pod
from gpuslice.commands.targets.arguments import read_targets
from gpuslice.commands.targets.owner import Owner
from gpuslice.commands.targets.ownership import Owned
from gpuslice.commands.why.alike import group_alike
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.no_pods import explain_owner

GROUPS = {"Job": "batch", "CronJob": "batch", "RayCluster": "ray.io", "Workload": "kueue.x-k8s.io"}
KUEUED = {"kueue.x-k8s.io/queue-name": "lab"}


def at(minute):
    return f"2030-01-01T00:{minute:02}:00Z"


def owner(kind, name="x", *conditions, of=None, made=0, labels=None, status=None, **spec):
    metadata = {"name": name, "uid": f"{kind}/{name}", "creationTimestamp": at(made), "labels": labels or {}}
    metadata["ownerReferences"] = [{"uid": of}] if of else []
    listed = [dict(zip(("type", "status", "reason", "message"), each, strict=False)) for each in conditions]
    parts = {"metadata": metadata, "spec": spec, "status": {"conditions": listed} | (status or {})}
    return convert({"apiVersion": f"{GROUPS.get(kind, 'apps')}/v1", "kind": kind} | parts, Owner)


def pod(of, made=1):
    return convert(
        {"metadata": {"name": "p", "creationTimestamp": at(made), "ownerReferences": [{"uid": of}]}}, Pod
    )


def refused(of, reason="FailedCreate", message="exceeded quota: small"):
    return convert(
        {"involvedObject": {"uid": of}, "reason": reason, "message": message, "lastTimestamp": at(5)}, Event
    )


QUOTA = ("ReplicaFailure", "True", "FailedCreate", "exceeded quota: small")
# For each: the owner, what it owns, the warnings, the reason, and words of the answer.
CASES = {
    "a Job that runs": (owner("Job", parallelism=1), [pod("Job/x")], [], None, ""),
    "suspended": (owner("Job", suspend=True), [], [], "Suspended", "set spec.suspend to false"),
    "suspended as Kubeflow does it": (
        owner("PyTorchJob", runPolicy={"suspend": True}),
        [],
        [],
        "Suspended",
        "spec.runPolicy.suspend",
    ),
    "paused": (
        owner("Deployment", replicas=1, paused=True),
        [],
        [],
        "Suspended",
        "rollout resume deployment/x",
    ),
    "Kueue has not seen it": (
        owner("Job", suspend=True, labels=KUEUED),
        [],
        [],
        "HeldByKueue",
        "LocalQueue lab",
    ),
    "Kueue has no quota": (
        owner("Job", suspend=True),
        [owner("Workload", "w", ("QuotaReserved", "False", "Pending", "2 more needed"))],
        [],
        "HeldByKueue",
        "2 more needed",
    ),
    "Kueue waits for a check": (
        owner("Job", suspend=True),
        [
            owner(
                "Workload",
                "w",
                ("QuotaReserved", "True"),
                status={"admissionChecks": [{"name": "nodes", "state": "Pending"}]},
            )
        ],
        [],
        "HeldByKueue",
        "admission check nodes is Pending",
    ),
    "a quota leaves a Job short": (
        owner("Job", parallelism=2),
        [pod("Job/x", made=9)],
        [refused("Job/x")],
        "FailedCreate",
        "cannot create more pods",
    ),
    "the quota has since been raised": (
        owner("Job", parallelism=1),
        [pod("Job/x")],
        [refused("Job/x")],
        None,
        "",
    ),
    "only one completion is left": (
        owner("Job", parallelism=4, completions=4, status={"succeeded": 3}),
        [pod("Job/x")],
        [refused("Job/x")],
        None,
        "",
    ),
    "a ReplicaSet's condition outlasts its events": (
        owner("Deployment", "x", QUOTA, replicas=2),
        [owner("ReplicaSet", "x-1", QUOTA)],
        [],
        "FailedCreate",
        "its ReplicaSet x-1 cannot create its pods",
    ),
    "a webhook is down": (
        owner("StatefulSet", replicas=1),
        [],
        [refused("StatefulSet/x", message="failed calling webhook w")],
        "FailedCreate",
        "That webhook does not answer",
    ),
    "an operator is refused": (
        owner("RayCluster"),
        [pod("RayCluster/x")],
        [refused("RayCluster/x", "FailedToCreateWorkerPod")],
        "FailedCreate",
        "small",
    ),
    "an operator has since made its pod": (
        owner("RayCluster"),
        [pod("RayCluster/x", made=9)],
        [refused("RayCluster/x", "FailedToCreateWorkerPod")],
        None,
        "",
    ),
    "past its deadline": (
        owner("Job", "x", ("Failed", "True", "DeadlineExceeded", "too long")),
        [],
        [],
        "Failed",
        "DeadlineExceeded",
    ),
    "finished, though once refused": (
        owner("Job", "x", ("Complete", "True"), parallelism=1),
        [],
        [refused("Job/x")],
        "Succeeded",
        "",
    ),
    "scaled to zero": (owner("Deployment", replicas=0), [], [], "ScaledToZero", ""),
    "a CronJob whose last run but one failed": (
        owner("CronJob", schedule="@daily"),
        [owner("Job", "a", ("Failed", "True")), owner("Job", "b", ("Complete", "True"), made=1)],
        [],
        "NotDue",
        "@daily",
    ),
    "a CronJob whose last run failed": (
        owner("CronJob"),
        [owner("Job", "b", ("Failed", "True"))],
        [],
        "Failed",
        "its latest Job b has failed",
    ),
    "a suspended CronJob whose Job still runs": (
        owner("CronJob", suspend=True),
        [owner("Job", "b"), pod("Job/b")],
        [],
        None,
        "",
    ),
    "a suspended CronJob": (owner("CronJob", suspend=True), [], [], "Suspended", "cronjob/x"),
    "fields of other types": (
        owner("RayCluster", replicas=False, runPolicy=3, status={"conditions": ["Failed", {"type": 1}]}),
        [],
        [],
        "NoPods",
        "controller",
    ),
}


@pytest.mark.parametrize(("root", "owns", "warnings", "reason", "words"), CASES.values(), ids=CASES)
def test_an_owner_says_what_its_pods_cannot(root, owns, warnings, reason, words):
    between, pods = ([each for each in owns if isinstance(each, kind)] for kind in (Owner, Pod))
    answer = explain_owner(Owned(root, between, pods), warnings)
    assert (answer and answer.reason) == reason
    if answer:
        assert words in f"{answer.summary} {answer.message} {answer.fix}"
        assert answer.ok == (reason in ("Succeeded", "ScaledToZero", "NotDue"))


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        ("web", [("", "web")]),
        ("Deployment.apps/web job/a.b job/a.b", [("deployment.apps", "web"), ("job", "a.b")]),
        ("job a b", [("job", "a"), ("job", "b")]),
    ],
)
def test_kubectls_forms_are_read(words, targets):
    assert read_targets(words.split()) == targets


@pytest.mark.parametrize("words", ["job/", "/x", "job/a/b", "job job/x", "job a,b=c", "../x", "Web", "x?y z"])
def test_what_names_no_object_is_refused(words):
    with pytest.raises(BadInput, match="KIND/NAME"):
        read_targets(words.split())


def test_pods_share_an_answer_unless_more_than_their_names_and_numbers_differ():
    def answer(name, message, node="", ok=False):
        return Answer(
            pod=name, node=node, state=State.WAITING, ok=ok, reason="R", summary=node, message=message
        )

    answers = [
        answer("a-z", "", "east", ok=True),
        answer("a-y", "", "west", ok=True),
        answer("a-x", "claim ns/a-x-gpu-bcd: 3 too full"),
        answer("a-w", "claim ns/a-w-gpu-fgh: 12 too full"),
        answer("a-v", "claim ns/a-v-gpu-jkl: 3 too small"),
    ]
    assert [[each.pod for each in group] for group in group_alike(answers)] == [
        ["a-x", "a-w"],
        ["a-v"],
        ["a-z", "a-y"],
    ]
