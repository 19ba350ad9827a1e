from gpuslice.api.core import Pod, PodStatus
from gpuslice.api.meta import Condition
from gpuslice.controller.handover import Handover


def judged(message, reason="Unschedulable", nominated=""):
    condition = Condition(type="PodScheduled", status="False", reason=reason, message=message)
    return Pod(status=PodStatus(conditions=(condition,), nominated_node_name=nominated))


def handed_over(pod=None):
    handover = Handover()
    handover.begin(pod or Pod(), "node-1", now=100)
    return handover


def test_a_new_refusal_is_believed_after_a_short_grace():
    handover = handed_over()
    assert handover.refused_at(judged("no volume"), now=110) == 112
    assert handover.refused_at(judged("no volume"), now=111) == 112


def test_a_refusal_from_before_the_handover_gives_kube_scheduler_time_to_look_again():
    assert handed_over(judged("old")).refused_at(judged("old"), now=101) == 115


def test_what_is_not_a_refusal():
    assert handed_over().refused_at(Pod(), now=999) is None
    assert handed_over().refused_at(judged("gpuslice: no room"), now=999) is None
    assert handed_over().refused_at(judged("fence", reason="SchedulerError"), now=999) is None
    assert handed_over().refused_at(judged("preempting", nominated="node-1"), now=999) is None


def test_refused_nodes_are_forgiven_after_rests_that_grow_to_a_limit():
    handover, now, rests = Handover(), 0.0, []
    for _ in range(7):
        handover.begin(Pod(), "only", now)
        assert "only (no volume)" in handover.fail(judged("no volume"), now)
        until = handover.forgive_later(now)
        assert handover.nodes_to_avoid(until - 1) == {"only"}
        assert handover.nodes_to_avoid(until) == set()
        rests.append(until - now)
        now = until
    assert rests == [4, 8, 16, 32, 64, 120, 120]


def test_a_pod_refused_everywhere_does_not_tour_a_large_cluster_without_a_pause():
    handover, pauses = Handover(), []
    for number in range(8):
        handover.begin(Pod(), f"node-{number}", now=10)
        handover.fail(Pod(), now=10)
        pauses.append(handover.rests_until > 10)
    assert pauses == [False] * 7 + [True]
