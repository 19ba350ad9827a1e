"""`suspend` and `resume` against objects in memory. e2e/ runs them against a cluster."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.api.names import SUSPEND
from gpuslice.api.resource import ResourceClaim
from gpuslice.kube.kinds import CLAIMS
from tests.diagnosis.objects import grant_status, suspended, with_grant
from tests.resize import test_commands as of_resize

cluster, gpuslice = of_resize.cluster, of_resize.gpuslice


def answers(cluster, *statuses, to_this_request=True):
    def step(status):
        stored = cluster.objects[CLAIMS, "team", "gpu"]
        if to_this_request:
            asked = cluster.annotations(CLAIMS, "gpu")[SUSPEND]
            status = replace(status, grant=replace(status.grant, suspend_asked=asked))
        claim = with_grant(msgspec.convert(stored, ResourceClaim), status)
        stored["status"]["devices"] = json.loads(msgspec.json.encode(claim.status.devices))

    cluster.steps += [lambda each=each: step(each) for each in statuses]


def test_each_request_has_a_new_number_even_if_the_annotation_was_removed(gpuslice, cluster):
    answers(cluster, suspended("Requested"))
    cluster.conflicts = 1
    assert gpuslice("suspend trainer") == (0, "claim team/gpu is suspended, until its next CUDA call\n", "")
    cluster.annotations(CLAIMS, "gpu").clear()
    for line, text in (("suspend gpu --hold", "hold #2"), ("resume pod/trainer", "false #3")):
        assert gpuslice(f"{line} --no-wait").status == 0
        assert cluster.annotations(CLAIMS, "gpu") == {SUSPEND: text}


@pytest.mark.parametrize(
    ("line", "last", "result", "reason"),
    [
        ("suspend", suspended("Requested"), "applied", ""),
        ("suspend", suspended("Reclaimed", waiting_since=1, said="WaitingForRoom"), "applied", ""),
        ("suspend --hold", suspended("Held", waiting_since=1, said="Held"), "applied", ""),
        ("suspend", suspended("Requested", waiting_since=1), "refused", "Busy"),
        ("suspend", grant_status(before="Requested", suspended=True), "refused", "Busy"),
        ("suspend", grant_status(before="Requested", answer="Resumed"), "refused", "Busy"),
        ("suspend", grant_status(said="Refused", obstacle="ManagedMemory"), "refused", "ManagedMemory"),
        ("suspend --hold", grant_status("Held", answer="PodMemoryLimit"), "refused", "PodMemoryLimit"),
        ("suspend --timeout 0.1", grant_status(said="WaitingForNode"), "timeout", "WaitingForNode"),
        ("suspend --timeout 0.1", grant_status("Requested"), "timeout", "Granted"),
        ("resume", grant_status(before="Held", answer="Resumed"), "applied", ""),
        ("resume", grant_status(said="Granted"), "applied", ""),
        ("resume --timeout 0.1", suspended(said="OverQuota"), "timeout", "OverQuota"),
        ("resume --timeout 0.1", grant_status(before="Held", suspended=True), "timeout", "Granted"),
        ("resume --timeout 0.1", suspended(said="Granted"), "timeout", "Unanswered"),
    ],
)
def test_each_outcome_has_its_status_and_json(gpuslice, cluster, line, last, result, reason):
    answers(cluster, last)
    ran = gpuslice(f"{line} trainer --json")
    told = json.loads(ran.out)
    assert (ran.status, told["result"], told["reason"]) == (int(result != "applied"), result, reason)
    assert told["suspended"] == last.grant.activity.suspended


def test_an_answer_to_an_earlier_request_is_not_taken_for_this_one(gpuslice, cluster):
    answers(cluster, suspended("Idle"), to_this_request=False)
    ran = gpuslice("suspend gpu --hold --timeout 0.1")
    assert ran.status == 1 and "has not answered" in ran.err


def test_a_busy_slice_is_told_of_hold_and_a_wait_is_explained(gpuslice, cluster):
    answers(cluster, suspended("Requested", waiting_since=1))
    assert "add --hold" in gpuslice("suspend gpu").err
    answers(cluster, suspended(said="WaitingForRoom"), grant_status(before="Idle", answer="Resumed"))
    waits = "gpuslice: claim team/gpu waits (WaitingForRoom): why WaitingForRoom\n"
    assert gpuslice("resume gpu") == (0, "claim team/gpu is running\n", waits)


def test_a_step_that_every_suspension_takes_is_not_reported_as_a_wait(gpuslice, cluster):
    answers(cluster, grant_status(said="WaitingForNode"), suspended("Requested"))
    assert gpuslice("suspend gpu") == (0, "claim team/gpu is suspended, until its next CUDA call\n", "")


def test_the_wait_ends_with_the_pod(gpuslice, cluster):
    cluster.steps = [cluster.objects[CLAIMS, "team", "gpu"]["status"].clear]
    ran = gpuslice("suspend gpu")
    assert ran.status == 1 and "its pod has ended" in ran.err


def test_all_of_a_pods_gpu_claims_are_asked_but_none_that_is_pending(gpuslice, cluster):
    for name in ("twin", "late"):
        cluster.claim(name)
    cluster.claim("nic", driver="nic.example.com")
    cluster.objects[CLAIMS, "team", "late"]["status"].clear()
    cluster.pod("pair", "gpu", "twin", "nic")
    ran = gpuslice("suspend pod/pair claim/late --no-wait")
    assert ran.status == 0 and "each of 2 claims" in ran.out and "no GPU yet: team/late" in ran.err
    assert [name for kind, _, name in cluster.objects if SUSPEND in cluster.annotations(kind, name)] == [
        "gpu",
        "twin",
    ]


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("suspend", 2, "give either"),
        ("resume gpu -l a=b", 2, "give either"),
        ("suspend rank-0", 2, "holds no GPU from"),
        ("suspend node/a", 2, "name a pod"),
        ("suspend gpu --timeout soon", 2, "not a duration"),
        ("suspend pending", 1, "holds no GPU now"),
        ("suspend --state-dir . gpu", 2, "one process id"),
        ("resume --state-dir . 1", 1, "start one with `gpuslice agent --standalone"),
        ("resume --state-dir . -n team 1", 2, "needs no cluster"),
    ],
)
def test_what_cannot_be_asked_is_named_and_changes_nothing(gpuslice, cluster, line, status, said):
    cluster.claim("late")
    cluster.objects[CLAIMS, "team", "late"]["status"].clear()
    cluster.pod("pending", "late")
    ran = gpuslice(line)
    assert ran.status == status and said in ran.err
    assert not any(SUSPEND in cluster.annotations(kind, name) for kind, _, name in cluster.objects)
