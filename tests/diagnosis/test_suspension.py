"""What `why`, `queues` and `doctor` say of idle and suspended slices."""

import pytest

from gpuslice.api.suspension import IdleWarning
from gpuslice.commands.diagnosis.objects import Pod
from gpuslice.commands.why.explain import explain
from gpuslice.commands.why.facts import PodFacts
from tests.diagnosis.objects import SUSPENDED_AT, event, grant_status, suspended, with_grant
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
        (suspended("Reclaimed"), "SliceSuspended", True, "resumes once its room is free"),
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
