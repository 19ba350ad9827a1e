"""What `why`, `queues` and `doctor` say of idle and suspended slices."""

import pytest
from msgspec.structs import replace

from gpuslice.api.suspension import IdleWarning
from gpuslice.api.usage import NamespaceUsage, QueueSummary
from gpuslice.commands.diagnosis.objects import Pod
from gpuslice.commands.doctor.suspension import assess_suspension
from gpuslice.commands.queues import describe_idle, describe_reclaim, in_order, with_suspended
from gpuslice.commands.why.explain import explain
from gpuslice.commands.why.facts import PodFacts
from gpuslice.commands.why.suspension import pods_with_waiting_calls
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox.hollow import as_discovered
from gpuslice.scheduling.quota.tree import QueueTree
from tests.diagnosis.objects import SUSPENDED_AT, event, grant_status, suspended, with_grant
from tests.diagnosis.test_queues import queues
from tests.diagnosis.test_why import RUNNING, pod
from tests.top.test_map import claim

NOW = SUSPENDED_AT + 600
WARNED = {"warning": IdleWarning(idle_since=NOW - 1500, action="suspend", due=NOW + 300)}


def why(status, subject: Pod | None = None, **facts):
    held = with_grant(claim("n/c", 20, 10), status)
    subject = subject or pod({"nodeName": "n"}, RUNNING)
    return explain(PodFacts(subject, NOW, claims={held.key: held}, **facts))


@pytest.mark.parametrize(
    ("status", "reason", "ok", "words"),
    [
        (suspended(), "SliceSuspended", True, "suspended for 10m, because it made no CUDA call"),
        (suspended(host_memory=3 << 30), "SliceSuspended", True, "in 3Gi of the pod's memory"),
        (suspended("Reclaimed"), "SliceSuspended", True, "only once its room is free"),
        (suspended("Held"), "SliceSuspended", True, "`gpuslice resume p -n n`"),
        (
            suspended("Held", waiting_since=NOW - 9, said="Held"),
            "SliceSuspended",
            False,
            "a CUDA call has waited 9s",
        ),
        (suspended(waiting_since=NOW, said="OverQuota"), "ResumeWaiting", False, "why OverQuota"),
        (
            suspended("Displaced", waiting_since=NOW, said="WaitingForRoom"),
            "ResumeWaiting",
            False,
            "evictAfter",
        ),
        (suspended(waiting_since=NOW - 50), "ResumeWaiting", False, "has not answered"),
        (grant_status(grant={"borrows": True}), "Running", True, "in the room of a suspended slice"),
        (grant_status("Idle"), "Suspending", True, "is being suspended"),
        (
            grant_status(before="Idle", suspended=True, waiting_since=NOW - 1),
            "Resuming",
            True,
            "bringing its slice back",
        ),
        (
            grant_status(before="Idle", suspended=True, waiting_since=NOW - 99),
            "Resuming",
            False,
            "really free",
        ),
        (
            grant_status(obstacle="MIG", message="use a slice"),
            "Running",
            True,
            "cannot be suspended (MIG): use a slice",
        ),
        (grant_status("Idle", answer="NodeTrouble"), "Running", True, "did not suspend it (NodeTrouble)"),
        (
            grant_status(grant=WARNED, idle_since=NOW - 1500),
            "Running",
            True,
            "25m. Unless it makes one, it is suspended in 5m",
        ),
        (grant_status(grant=WARNED, idle_since=NOW - 1500, obstacle="MIG"), "Running", True, "keeps its GPU"),
    ],
)
def test_each_state_of_a_slice_is_explained(status, reason, ok, words):
    found = why(status)
    told = " ".join((found.summary, found.message, found.fix, *found.notes))
    assert (found.state, found.reason, found.ok) == ("running", reason, ok)
    assert words in told and "resize" not in told


@pytest.mark.parametrize("status", [grant_status(grant=WARNED), grant_status("Idle", answer="NotIdle")])
def test_a_slice_that_has_made_a_call_since_is_not_called_idle(status):
    assert why(status) == why(grant_status())


def test_with_no_name_why_finds_the_pods_whose_calls_wait():
    statuses = {"n/runs": grant_status(), "n/idle": suspended(), "m/waits": suspended(waiting_since=NOW)}
    claims = [with_grant(claim(key, 20, 10, pods=2), status) for key, status in statuses.items()]
    assert pods_with_waiting_calls([*claims, claim("n/new", 20, 10)]) == [("m", "waits")]


def test_a_refusal_that_only_the_controller_knows_is_told_while_the_slice_is_idle():
    events = [event("SuspendRefused", "the node is short of memory")]
    assert "the node is short of memory" in why(grant_status(idle_since=NOW - 60), events=events).notes
    assert why(grant_status(), events=events) == why(grant_status())


def test_a_failing_container_comes_before_the_suspension():
    failing = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    found = why(suspended(), pod({"nodeName": "n"}, RUNNING | failing))
    assert found.reason == "ContainerFailing" and "suspended for 10m" in found.notes[0]


@pytest.mark.parametrize(
    ("reason", "words"),
    [("EvictedIdle", "idle.after"), ("Displaced", "preemptible"), ("SuspendedTooLong", "reclaim.evictAfter")],
)
def test_each_new_eviction_has_its_fix(reason, words):
    found = why(grant_status(), pod({"nodeName": "n"}, {"phase": "Failed"}), events=[event(reason, "gone")])
    assert found.reason == reason and words in found.fix


def test_a_queue_shows_the_policies_that_it_inherits_and_a_parent_counts_what_is_suspended_below_it():
    idle = {"after": "90m", "action": "suspend", "oversubscription": 2.5}
    given = queues(
        top={"idle": idle}, a={"parent": "top", "reclaim": {"action": "suspend"}}, b={"parent": "top"}, c={}
    )
    usage = NamespaceUsage(queues=(QueueSummary(name="a", suspended=2), QueueSummary(name="b", suspended=1)))
    rows = with_suspended(list(in_order(QueueTree(given.values()), given)), [usage])
    in_words = "suspend after 1h30m, 2.5x oversubscribed, turns of 5m"
    assert [(e.name, e.suspended, describe_idle(e.policies), describe_reclaim(e.policies)) for e in rows] == [
        ("c", 0, "", "evict"),
        ("top", 3, in_words, "evict"),
        ("a", 2, in_words, "suspend, and evict after 1h"),
        ("b", 1, in_words, "evict"),
    ]


def doctor(*statuses, action="suspend", driver="580.1.0"):
    tree = QueueTree(queues(q={"idle": {"after": "1h", "action": action}}).values())
    offered = resource_slice("n", [replace(next(as_discovered("1xL4", "n")), driver_version=driver)])
    claims = [with_grant(claim(f"n/c{number}", 20, 10), each) for number, each in enumerate(statuses)]
    return [f"{each.result}: {each.message}" for each in assess_suspension(tree, [offered], claims, NOW)]


def test_doctor_names_the_nodes_whose_driver_cannot_suspend_but_only_if_a_queue_wants_that():
    refused = grant_status(obstacle="DriverUnsupported", message="the data differed")
    assert doctor(refused, action="warn", driver="565.1.0") == ["ok: no GPUQueue suspends slices"]
    (old,), (failed,) = doctor(refused, driver="565.1.0"), doctor(refused, refused)
    assert old.startswith("warning: on n: NVIDIA's driver is older than 570")
    assert failed.startswith("warning: on n: ") and "the data differed" in failed


def test_doctor_counts_obstacles_and_long_waits_but_not_a_call_that_is_held_on_purpose():
    managed, long_ago = grant_status(obstacle="ManagedMemory"), NOW - 3000
    assert doctor(managed, managed, suspended(waiting_since=long_ago), suspended(waiting_since=NOW - 5)) == [
        "note: 2 claims cannot be suspended (ManagedMemory): n/c0, n/c1",
        "warning: 1 suspended claim cannot resume, for up to 50m so far: n/c2",
    ]
    assert doctor(suspended("Held", waiting_since=long_ago)) == [
        "ok: 1 GPUQueue may suspend slices, with 1 claim suspended now"
    ]
