from functools import partial

import pytest

from gpuslice.api.decode import convert
from gpuslice.api.names import EXPECTED_START, GATE, PLACE_IN_LINE
from gpuslice.api.queue import GPUQueue
from gpuslice.api.waiting import WAITING
from gpuslice.cli.queues import branches
from gpuslice.commands.diagnosis.objects import Pod
from gpuslice.commands.queues import in_order, pending_workloads, queue_in_tree
from gpuslice.scheduling.quota.tree import QueueTree


def queues(**specs):
    return {
        name: convert({"metadata": {"name": name}, "spec": spec}, GPUQueue) for name, spec in specs.items()
    }


def gated(name, **labels):
    metadata = {"name": name, "namespace": "n", "labels": {f"gpuslice.dev/{k}": v for k, v in labels.items()}}
    return convert({"metadata": metadata, "spec": {"schedulingGates": [{"name": GATE}]}}, Pod)


def test_the_tree_is_drawn_as_it_is_in_force():
    parents = {"a": "", "b": "a", "c": "b", "d": "a", "e": "d", "x": "y", "y": "x"}
    given = queues(**{name: {"parent": parent} for name, parent in parents.items()})
    rows = list(in_order(QueueTree(given.values()), given))
    assert list(branches(rows)) == ["a", "├─ b", "│  └─ c", "└─ d", "   └─ e", "x", "y"]
    assert [row.name for row in rows if "circle" in row.problem] == ["x", "y"]


def test_a_gang_is_one_workload_and_a_queue_that_cannot_be_seen_is_not_guessed():
    tree = QueueTree(queues(team={"namespaceSelector": {"matchLabels": {"team": "yes"}}}).values())
    pods = [gated("a", gang="g"), gated("b", gang="g"), gated("c")]
    workloads = pending_workloads(pods, partial(queue_in_tree, tree, {"n": {"team": "yes"}}))
    assert [(workload.queue, workload.name, workload.pods) for workload in workloads] == [
        ("team", "g", 2),
        ("team", "c", 1),
    ]
    assert {
        workload.queue for workload in pending_workloads(pods, partial(queue_in_tree, tree, {"n": {}}))
    } == {""}
    assert {workload.queue for workload in pending_workloads(pods, partial(queue_in_tree, tree, {}))} == {
        None
    }


@pytest.mark.parametrize("forged", [{PLACE_IN_LINE: "0"}, {EXPECTED_START: "0999-01-01T00:00:00Z"}])
def test_one_tenants_annotations_do_not_spoil_everyones_list(forged):
    word = {WAITING: '{"version": 1, "pod": "", "reason": "NoFit", "message": "no"}'}
    pods = [convert({"metadata": {"name": str(its), "annotations": word | its}}, Pod) for its in ({}, forged)]
    assert [
        (workload.place_in_line, workload.expected_start)
        for workload in pending_workloads(pods, lambda _: None)
    ] == [(None, None)] * 2
