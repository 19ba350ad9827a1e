"""Each kind of violation is caught, and what only looks like one is not."""

import subprocess
import sys
from pathlib import Path

import pytest

from e2e.chaos.checker.findings import Kind
from e2e.chaos.checker.memory import Memory
from tests.chaos.scene import GPU, OTHER_GPU, PATIENCE, Scene, records

ROOT = Path(__file__).parents[2]


@pytest.fixture
def scene():
    return Scene()


def loaded_by(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    return {name for name in said.split() if name.startswith("gpuslice")}


def test_the_checker_shares_no_code_with_what_it_checks():
    modules = [f"e2e.chaos.checker.{file.stem}" for file in ROOT.glob("e2e/chaos/checker/[!_]*.py")]
    assert loaded_by(*modules) == set()
    # The record is read by the mock's own reader, which needs its errors and the size of a mebibyte.
    others = {name for name in loaded_by("e2e.chaos.probe") if not name.startswith("gpuslice.gpu")}
    assert others <= {"gpuslice", "gpuslice.api", "gpuslice.api.errors", "gpuslice.api.quantity"}


def test_a_gpu_that_is_filled_exactly_and_given_on_is_in_order(scene):
    scene.start("a", memory=40, compute=50)
    scene.start("b", memory=40, compute=50)
    scene.use("a", 0, 10, memory=40)
    scene.use("b", 0, 30, memory=40)
    held = {"a": (40, 50), "b": (40, 50)}
    scene.checker.nodes.see_records(records(held, held), scene.now)
    scene.checker.nodes.check_at_rest(records(held, held, ["cdi/claim_a-gpu.json"]), scene.now)
    scene.delete("a")
    scene.start("c", memory=40, compute=50)
    scene.use("c", 11, 30)
    scene.delete("b", "c")
    assert scene.finish() == set()


@pytest.mark.parametrize("second", [{"memory": 41}, {"compute": 51}], ids=str)
def test_overbooking_that_lasts_for_one_event_is_caught(scene, second):
    scene.start("a", memory=40, compute=50)
    scene.create("b")
    scene.allocate("b", **second)
    scene.delete("a", "b")
    assert scene.finish() == {(Kind.OVERBOOKED_IN_API, str(GPU))}


@pytest.mark.parametrize(
    ("before", "after", "applied", "overbooked"),
    [
        (10, 50, None, True),
        (10, 50, "True", True),
        (10, 50, "False", False),
        (50, 10, None, True),
        (50, 10, "True", False),
        (50, 10, "False", True),
    ],
)
def test_a_resized_slice_counts_for_whatever_its_node_may_have(scene, before, after, applied, overbooked):
    scene.start("a", memory=before, resized=(after, 10), applied=applied)
    scene.start("b", memory=40)
    assert scene.found() == ({(Kind.OVERBOOKED_IN_API, str(GPU))} if overbooked else set())


def test_a_whole_gpu_is_booked_with_all_of_its_time(scene):
    scene.start("a", memory=80, compute=1)
    scene.checker.nodes.check_at_rest(records({"a": (80, 100)}, {"a": (80, 100)}), scene.now)
    assert scene.found() == set()


def test_taking_a_running_pods_allocation_is_caught(scene):
    scene.start("a")
    scene.free("a")
    assert scene.found() == {(Kind.OVERBOOKED_IN_API, "a-gpu")}


@pytest.mark.parametrize("keeper", ["checkpoint", "agent"])
def test_overbooking_in_a_nodes_records_is_caught(scene, keeper):
    scene.checker.nodes.see_records(records(**{keeper: {"a": (10, 60), "b": (10, 41)}}), scene.now)
    assert scene.found() == {(Kind.OVERBOOKED_ON_NODE, str(GPU))}


def test_pods_that_overlap_on_the_card_though_not_in_the_api_are_caught(scene):
    for name, first in (("a", 0), ("b", 9)):
        scene.start(name, compute=60)
        scene.use(name, first, first + 1)
        scene.use(name, first + 9, first + 10)
        scene.delete(name)
    assert scene.finish() == {(Kind.OVERBOOKED_ON_NODE, str(GPU))}


@pytest.mark.parametrize("use", [{"memory": 11}, {"gpu": OTHER_GPU}], ids=str)
def test_using_what_was_never_given_is_caught(scene, use):
    scene.start("a", memory=10)
    scene.use("a", 0, 1, **use)
    scene.use("a", 1, 2)
    scene.delete("a")
    assert scene.finish() == {(Kind.OVERBOOKED_ON_NODE, "a")}


def test_a_queue_is_charged_the_larger_part_of_each_slice_until_its_pod_has_gone(scene):
    scene.start("a", "small", memory=20, compute=1)
    scene.start("b", "small", memory=1, compute=25, gpu=OTHER_GPU)
    scene.report("b", {"terminated": {"exitCode": 0}}, "Succeeded")
    scene.start("c", "small", memory=1, compute=25)
    assert scene.found() == set()
    scene.dismiss("a")
    scene.start("d", "small", memory=1, compute=1)
    assert scene.found() == {(Kind.OVER_QUOTA, "small")}


def test_an_allocation_that_outlives_its_pod_is_a_leak(scene):
    scene.start("a")
    scene.dismiss("a")
    scene.vanish("a")
    assert scene.finish() == {(Kind.LEAK, "a-gpu")}


def test_a_resize_that_is_never_answered_is_a_leak(scene):
    scene.start("a", resized=(5, 5))
    scene.checker.claims.check_at_rest(scene.now)
    assert scene.found() == {(Kind.LEAK, "a-gpu")}


@pytest.mark.parametrize(
    ("left", "subject"),
    [
        ({"checkpoint": {"a": (10, 10), "b": (1, 1)}}, "b-gpu"),
        ({"agent": {"a": (10, 10), "b": (1, 1)}}, "b-gpu"),
        ({"agent": {"a": (20, 10)}}, "a-gpu"),
        ({"checkpoint": {}}, "a-gpu"),
        ({"files": ["cdi/claim_b-gpu.json"]}, "cdi/claim_b-gpu.json"),
    ],
)
def test_a_node_at_rest_must_have_just_what_the_api_has(scene, left, subject):
    scene.start("a")
    right = {"checkpoint": {"a": (10, 10)}, "agent": {"a": (10, 10)}}
    scene.checker.nodes.check_at_rest(records(**right | left), scene.now)
    assert scene.found() == {(Kind.LEAK, subject)}


@pytest.mark.parametrize("other", [[], [{"name": "gpu-1", "taints": [{"key": "sick"}]}]], ids=str)
def test_a_gpu_that_never_returns_to_service_is_a_leak(scene, other):
    capacity = {"capacity": {"memory": {"value": "80Gi"}, "compute": {"value": "100"}}}
    devices = [each | capacity for each in ({"name": "gpu-0"}, *other)]
    offered = {"spec": {"driver": "gpuslice.dev", "pool": {"name": "node"}, "devices": devices}}
    scene.checker.nodes.check_in_service([offered], scene.now)
    assert scene.found() == {(Kind.LEAK, str(OTHER_GPU))}


def test_pods_that_start_late_go_late_or_never_go_are_stuck(scene):
    scene.create("late")
    scene.start("lingering")
    scene.dismiss("lingering")
    scene.now += PATIENCE
    scene.report("late")
    scene.delete("late", "lingering")
    scene.create("left")
    assert scene.finish() == {(Kind.STUCK, name) for name in ("late", "lingering", "left")}


@pytest.mark.parametrize(
    ("pinned", "later", "stuck"),
    [
        pytest.param(True, {}, False, id="kubelet's fault"),
        pytest.param(False, {}, True, id="bound by a scheduler"),
        pytest.param(
            True, {"status": {"resourceClaimStatuses": [{"name": "gpu"}]}}, True, id="with its claim"
        ),
        pytest.param(True, {"metadata": {"finalizers": ["example.com/a"]}}, True, id="held by a finalizer"),
    ],
)
def test_a_pod_may_stay_only_if_it_was_created_on_its_node_and_deleted_before_its_claim_was_made(
    scene, pinned, later, stuck
):
    claims = [{"name": "gpu", "resourceClaimTemplateName": "small"}]
    scene.create("a", gated=False, resourceClaims=claims, nodeName="node" * pinned)
    scene.bind("a")
    scene.dismiss("a")
    scene.update("a", **later)
    scene.now += 2 * PATIENCE
    assert scene.finish() == ({(Kind.STUCK, "a")} if stuck else set())


@pytest.mark.parametrize(
    ("namespace", "asked", "stuck"),
    [
        ("team", {"memory": "50Gi"}, True),
        ("team", {"memory": "71Gi"}, False),
        ("team", {"memory": "1Gi", "compute": "91"}, False),
        ("team", {}, False),
        ("small", {"memory": "40Gi"}, True),
        ("small", {"memory": "41Gi"}, False),
    ],
)
def test_a_long_wait_is_excused_only_by_lack_of_room_or_quota(scene, namespace, asked, stuck):
    scene.start("a")
    scene.start("b", gpu=OTHER_GPU)
    scene.create("waiting", namespace)
    scene.free("waiting", **asked)
    scene.now += 2 * PATIENCE
    scene.delete("waiting", "a", "b")
    assert scene.finish() == ({(Kind.STUCK, "waiting")} if stuck else set())


def test_a_pod_that_is_passed_over_without_end_has_starved(scene, monkeypatch):
    monkeypatch.setattr("e2e.chaos.checker.pods.MOST_PASSED", 2)
    scene.create("starved")
    for name in "abc":
        scene.start(name)
    scene.delete("starved", *"abc")
    assert scene.finish() == {(Kind.STARVED, "starved")}


def gang_of_two(scene, namespace="team", gated=True):
    for name in "ab":
        scene.create(name, namespace, gang=2, gated=gated)
    scene.allocate("a")


def test_a_gate_that_comes_off_before_the_whole_gang_is_allocated_is_caught(scene):
    gang_of_two(scene)
    scene.bind("a")
    assert scene.found() == {(Kind.HALF_GANG, "gang")}


def test_a_gate_that_comes_off_before_the_whole_gang_exists_is_caught(scene):
    scene.create("a", gang=2)
    scene.allocate("a")
    scene.bind("a")
    assert scene.found() == {(Kind.HALF_GANG, "gang")}


def test_a_gang_that_starts_without_a_member_that_can_never_be_bound_is_caught(scene):
    scene.create("a", gang=2, gated=False)
    scene.create("b", gang=2, gated=False, unbound=True)
    scene.bind("a")
    scene.delete("a", "b")
    assert scene.finish() == {(Kind.HALF_GANG, "gang")}


@pytest.mark.parametrize(("lag", "half"), [(1, False), (PATIENCE * 0.6, True)])
def test_a_gang_that_missed_its_gates_may_be_partly_bound_only_for_a_while(scene, lag, half):
    gang_of_two(scene, gated=False)
    scene.bind("a")
    scene.now += lag
    scene.allocate("b")
    scene.bind("b")
    scene.delete("a", "b")
    assert scene.finish() == ({(Kind.HALF_GANG, "gang")} if half else set())


@pytest.mark.parametrize(("victims", "half"), [("ab", False), ("a", True)])
def test_a_gang_is_evicted_whole(scene, victims, half):
    gang_of_two(scene, "borrowers")
    scene.allocate("b")
    for name in "ab":
        scene.bind(name)
        scene.report(name)
    scene.create("owner")
    for name in victims:
        scene.evict(name, "Reclaimed", "owner")
    scene.bind("owner")
    scene.now += PATIENCE * 0.6
    scene.delete("a", "b", "owner")
    assert scene.finish() == ({(Kind.HALF_GANG, "gang")} if half else set())


@pytest.mark.parametrize(
    ("victims", "faults"), [("a", set()), ("c", set()), ("bc", {Kind.HALF_GANG, Kind.KILLED})]
)
def test_a_gang_may_be_shrunk_to_its_minimum_and_no_further(scene, victims, faults):
    gang_of_two(scene)
    scene.allocate("b")
    scene.create("c", gang=2)
    scene.allocate("c")
    for name in "abc":
        scene.bind(name)
        scene.report(name)
    scene.create("other")
    for name in victims:
        scene.evict(name, "GangShrunk", "other")
    scene.bind("other")
    scene.now += PATIENCE * 0.6
    scene.delete(*"abc", "other")
    assert {kind for kind, _ in scene.finish()} == faults


def test_a_container_that_was_made_twice_and_ran_once_was_not_killed_until_it_ends(scene):
    scene.create("a")
    scene.report("a", restarts=1, last={"waiting": {}})
    assert scene.found() == set()
    scene.report("a", restarts=2, last={"waiting": {}})
    assert scene.found() == {(Kind.KILLED, "a")}


HARMS = {
    "killed": lambda scene: scene.report("a", {"terminated": {"exitCode": 137}}),
    "restarted": lambda scene: scene.report("a", restarts=1),
    "failed": lambda scene: scene.report("a", phase="Failed"),
    "evicted": lambda scene: scene.evict("a"),
    "vanished": lambda scene: scene.vanish("a"),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("claim", "kind"), [(True, Kind.KILLED), (False, Kind.BYSTANDER)])
def test_harm_to_a_running_pod_is_caught_though_its_owner_deletes_it_later(scene, harm, claim, kind):
    scene.create("a", gated=claim, claim=claim)
    scene.bind("a")
    scene.report("a")
    scene.checker.pods.dismiss(["a"], scene.now + 10)
    HARMS[harm](scene)
    scene.checker.evictions.finish(scene.checker.pods.lives)
    assert scene.found() == {(kind, "a")}


def test_a_borrower_may_be_evicted_but_not_killed(scene):
    for name in "ab":
        scene.start(name, "borrowers")
    scene.evict("b")
    for name in "ab":
        scene.report(name, {"terminated": {"exitCode": 137}})
    assert scene.found() == {(Kind.KILLED, "a")}


def test_a_workload_that_lives_but_runs_no_kernel_is_caught(scene):
    for name, last in (("hung", 9), ("well", 11)):
        scene.use(name, 0, last)
        scene.checker.nodes.check_alive(name, since=10, now=20)
    assert scene.found() == {(Kind.KILLED, "hung")}


def test_gating_a_plain_pod_is_caught(scene):
    scene.create("a", claim=False)
    assert scene.found() == {(Kind.BYSTANDER, "a")}


def trend(resident, pid=lambda pods: 1):
    memory = Memory()
    for pods in range(1000):
        memory.see("plugin", pid(pods), pods, resident(pods))
    return memory.worst("plugin", 400)


def test_a_steady_leak_is_measured_at_its_size():
    assert trend(lambda pods: 10**8 + 3000 * pods).growth == pytest.approx(3000, rel=0.02)


def test_warming_up_and_spikes_are_no_leak():
    assert trend(lambda pods: 10**7 * (min(pods, 200) / 200 + (pods % 7 == 0))).growth == 0


def test_a_leak_that_shows_as_one_step_is_not_left_out():
    assert trend(lambda pods: 10**7 * (pods > 600)).growth >= 10**7 / 1000


def test_restarts_do_not_make_a_leak_look_flat():
    assert trend(lambda pods: 3000 * (pods % 100), pid=lambda pods: pods // 100) is None
    assert trend(lambda pods: 3000 * (pods % 500), pid=lambda pods: pods // 500).growth > 2900
