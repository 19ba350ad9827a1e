"""Who gets the room of a suspended slice, and what that slice is to everything else."""

import math
from fractions import Fraction

import pytest
from msgspec.structs import replace

from gpuslice.api.receipt import receipt_of
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.quota.policies import IdleRule, ReclaimRule
from gpuslice.scheduling.quota.tree import QueueTree
from gpuslice.scheduling.reasons import Reason
from tests.admission.elastic import ElasticWorld
from tests.admission.moving import MovingWorld
from tests.admission.replicas import submit_replica
from tests.admission.suspending import IDLE, PROTECTED, SUSPENDS, SuspendingWorld
from tests.admission.world import machine, queue

GI = 1 << 30


def lab_and(*queues, gpus=1, cpu="64", lab=None, **config):
    own = queue("lab", **({"idle": IDLE, "guarantee": gpus} | (lab or {})))
    return SuspendingWorld([machine("a", gpus, cpu=cpu)], own, *queues, **config)


def test_policies_are_inherited_whole_from_the_nearest_queue_that_has_one():
    turns = {"after": "1h30m", "action": "suspend", "oversubscription": 2}
    tree = QueueTree(
        [
            queue("org", idle=turns, reclaim=SUSPENDS),
            queue("lab", parent="org"),
            queue("web", parent="org", idle={"after": "5m"}, reclaim={"evictAfter": "10m"}),
            queue("other"),
        ]
    )
    assert tree.idle["lab"] == IdleRule(5400, "1h30m", "suspend", 2, 300, "org")
    assert tree.idle["web"] == IdleRule(300, "5m", "warn", 1, 300, "web")
    assert [tree.reclaim_of(each) for each in ("lab", "web", "other")] == [
        ReclaimRule(True, 3600),
        ReclaimRule(False, 600),
        ReclaimRule(False, 3600),
    ]
    assert not tree.watches("other") and not tree.problems


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"idle": {"after": "soon"}}, "idle.after: 'soon' is not a duration"),
        ({"idle": IDLE | {"turn": "0s"}}, "idle.turn is 0s: give a longer time"),
        ({"idle": IDLE | {"oversubscription": 0.5}}, "idle.oversubscription is 0.5: give 1 to 16"),
        ({"reclaim": SUSPENDS | {"evictAfter": "0m"}}, "reclaim.evictAfter is 0m"),
    ],
)
def test_a_policy_with_a_bad_value_is_reported_and_neither_it_nor_the_parents_applies(policy, cause):
    parent = queue("org", **{field: IDLE if field == "idle" else SUSPENDS for field in policy})
    tree = QueueTree([parent, queue("lab", parent="org", **policy)])
    assert cause in tree.problems["lab"]
    assert tree.watches("org") and not tree.watches("lab")


def test_only_a_queue_with_a_policy_has_its_whole_gpus_run_under_the_shim():
    world = lab_and(queue("batch", reclaim=SUSPENDS), queue("plain"), gpus=3)
    for name in ("lab-1", "batch-1", "plain-1"):
        world.submit(name)
    shims = {name: receipt_of(job.placed[0][2][0]).shim for name, job in world.jobs.items()}
    assert shims == {"lab-1": True, "batch-1": True, "plain-1": False}


@pytest.mark.parametrize("size", [0.6, 1])
def test_a_suspended_slice_lends_its_room_and_is_not_charged_until_it_resumes(size):
    world = lab_and(queue("batch"))
    world.submit("lab-1", size)
    world.submit("batch-1", size)
    assert world.running() == {"lab-1"}
    world.suspend("lab-1")
    assert world.resident() == {"batch-1"} and world.charged() == {"batch": Fraction(str(size))}
    assert (world.role("lab-1"), world.role("batch-1")) == (Role.OWNER, Role.BORROWER)
    assert not world.cluster.overcommitted()
    world.end("batch-1")
    world.resume("lab-1")
    assert world.charged() == {"lab": Fraction(str(size))}


def test_room_is_not_free_until_the_node_has_answered():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world._grant(*world._keys("lab-1"), Cause.IDLE)
    world.submit("batch-1")
    assert world.running() == {"lab-1"} and world.charged() == {"lab": 1}
    world.answer(refusal="NotIdle")
    assert world.running() == {"lab-1"}


def test_a_slice_that_its_node_resumes_beside_a_borrower_shows_as_overbooked():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world.suspend("lab-1")
    world.submit("batch-1")
    world.report("lab-1", suspended=False)
    assert [len(each) for each in world.cluster.overcommitted()] == [2]


def test_suspension_frees_quota_for_the_queues_other_work():
    world = lab_and(gpus=2, lab={"limit": 1, "guarantee": 1})
    world.fill("lab", 2)
    assert world.why("lab-1").reason is Reason.OVER_QUOTA
    world.suspend("lab-0")
    assert world.resident() == {"lab-1"} and world.gpu_of("lab-1") != world.gpu_of("lab-0")


def test_firm_room_comes_first_though_the_policy_would_pack():
    world = lab_and(queue("batch"), gpus=2)
    world.submit("lab-1", 0.6)
    world.suspend("lab-1")
    world.submit("batch-1", 0.6)
    world.submit("batch-2", 0.6)
    assert [world.role(each) for each in ("batch-1", "batch-2")] == [Role.OWNER, Role.BORROWER]


def test_protected_work_gets_no_lent_room_and_is_told_so():
    world = lab_and(queue("web", guarantee=1))
    world.submit("lab-1", 0.6)
    world.suspend("lab-1")
    world.submit("web-1", 0.6, labels=PROTECTED)
    assert world.why("web-1").reason is Reason.ONLY_LENT_ROOM
    assert list(world.estimates().values()) == [(1, None)]
    world.end("lab-1")
    assert world.running() == {"web-1"}


def test_protected_work_that_lacks_cpu_as_well_is_not_told_that_lent_room_would_do():
    world = lab_and(queue("web", guarantee=1), cpu="8")
    world.submit("lab-1", cpu=6)
    world.suspend("lab-1")
    world.submit("web-1", cpu=6, labels=PROTECTED)
    assert world.why("web-1").reason is Reason.NO_FIT


def test_suspended_protected_work_still_fills_the_guarantee():
    world = lab_and(queue("web", guarantee=1), gpus=2, lab={"guarantee": 1})
    world.submit("lab-1", labels=PROTECTED)
    world.suspend("lab-1")
    world.submit("lab-2", labels=PROTECTED)
    assert world.why("lab-2").reason is Reason.OVER_QUOTA and not world.charged()
    world.submit("lab-3")
    world.submit("web-1", labels=PROTECTED)
    assert world.evicted == ["lab-3"]


def test_work_within_its_guarantee_reclaims_firm_room_before_it_takes_lent_room():
    world = lab_and(queue("web", guarantee=1), queue("batch"), gpus=2, lab={"guarantee": 1})
    world.submit("lab-1")
    world.submit("batch-1")
    world.suspend("lab-1")
    world.submit("web-1")
    assert world.victims_go(and_come_back=True) == ["batch-1"]
    assert (world.role("web-1"), world.role("batch-1")) == (Role.OWNER, Role.BORROWER)


def test_a_gang_takes_lent_room_if_there_is_nothing_firmer():
    world = lab_and(queue("batch"), gpus=3)
    world.fill("lab", 2)
    world.suspend("lab-0", "lab-1")
    world.submit("batch-1", pods=3)
    assert world.resident() == {"batch-1"}


def test_lent_room_is_found_on_the_one_node_that_suits_among_many():
    machines = [machine(f"n{number}", 8, cpu="1") for number in range(9)] + [machine("z", 1)]
    world = SuspendingWorld(machines, queue("lab", idle=IDLE), queue("batch"))
    world.fill("lab", 73, run=False)
    world.run()
    (last,) = (name for name in world.running() if world.gpu_of(name)[1] == "z")
    world.suspend(*world.running() - {last})
    world.submit("batch-1", cpu=8)
    world.suspend(last)
    assert world.resident() == {"batch-1"}


def test_a_higher_priority_preempts_a_borrower_in_lent_room():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world.suspend("lab-1")
    world.submit("batch-1")
    world.submit("batch-2", priority=5)
    assert world.victims_go() == ["batch-1"]
    assert world.resident() == {"batch-2"} and world.suspended() == {"lab-1": Cause.IDLE}


def test_the_room_of_a_slice_that_waits_to_resume_is_not_lent_again():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world.suspend("lab-1")
    world.fill("batch", 2)
    world.call("lab-1")
    world.end("batch-0")
    assert not world.resident()


def test_a_slice_that_waits_to_resume_has_its_quota_before_new_work_of_no_higher_priority():
    world = lab_and(gpus=2, lab={"limit": 1, "guarantee": 1})
    world.submit("lab-1")
    world.suspend("lab-1", busy=True)
    world.submit("lab-2")
    assert "wait to resume go first" in world.why("lab-2").message
    world.submit("lab-3", priority=5)
    assert world.resident() == {"lab-3"}


def test_a_held_slice_lends_its_room_though_a_call_waits():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world.suspend("lab-1", cause=Cause.HELD, busy=True)
    world.submit("batch-1")
    assert world.resident() == {"batch-1"}


def test_a_borrower_becomes_an_owner_when_the_slice_whose_room_it_has_ends():
    world = lab_and(queue("batch"))
    world.submit("lab-1")
    world.suspend("lab-1")
    world.submit("batch-1")
    world.fail_over()
    assert world.role("batch-1") is Role.BORROWER
    world.end("lab-1")
    assert world.role("batch-1") is Role.OWNER


def test_the_state_of_a_suspended_slice_takes_its_nodes_memory_until_it_resumes():
    world = lab_and(queue("batch"), gpus=2)
    world.submit("lab-1")
    world.report("lab-1", host_memory=60 * GI)
    world.suspend("lab-1")
    world.submit("batch-1", containers=[{"name": "main", "resources": {"requests": {"memory": "500Gi"}}}])
    assert "too little memory" in world.why("batch-1").message
    world.resume("lab-1")
    assert world.resident() == {"lab-1", "batch-1"}


@pytest.mark.parametrize(("limit", "fits"), [("500Gi", True), ("501Gi", False), (None, False)])
def test_a_pod_that_requests_its_memory_limit_needs_no_more_of_its_node_to_be_suspended(limit, fits):
    world = lab_and(queue("batch"), gpus=2)
    resources = {"requests": {"memory": "500Gi"}, "limits": limit and {"memory": limit}}
    world.submit("lab-1", containers=[{"name": "main", "resources": resources}])
    world.report("lab-1", host_memory=60 * GI)
    (claim,) = world.cache.workloads.claims_on("a")
    assert world.cache.slices.has_host_memory_for([claim]) == fits
    world.suspend("lab-1")
    world.submit("batch-1", containers=[{"name": "main", "resources": {"requests": {"memory": "1Gi"}}}])
    assert ("batch-1" in world.resident()) == fits


def test_a_large_job_reserves_lent_room_together_with_what_running_work_will_leave():
    world = lab_and(queue("batch"))
    world.submit("lab-1", 0.5)
    world.suspend("lab-1")
    world.submit("batch-1", 0.5, activeDeadlineSeconds=600)
    world.submit("batch-2", 1)
    world.submit("batch-3", 0.5)
    assert world.why("batch-3").reason is Reason.BEHIND_OTHERS
    world.end("batch-1")
    assert world.resident() == {"batch-2"}


def test_a_suspended_slice_is_not_expected_to_end_and_that_time_is_no_part_of_its_run():
    world, learnt = lab_and(), []
    world.predictor.learn = lambda workload, ran, completed: learnt.append(round(ran, -2))
    world.submit("lab-1")
    key = world.jobs["lab-1"].key
    world.wait(600)
    world.suspend("lab-1")
    world.wait(86_400)
    assert world.queue._run_times.end_of(key) == math.inf
    world.resume("lab-1")
    world.wait(300)
    assert world.queue._run_times.end_of(key) < math.inf
    world.end("lab-1")
    assert learnt == [900]


def test_a_gpu_that_is_in_no_resource_slice_keeps_its_owners():
    world = lab_and()
    world.submit("lab-1", 0.5)
    world.suspend("lab-1")
    world.cluster.remove_slice("a-gpuslice.dev")
    world.add_machines()
    assert not world.cluster.devices.entries and world.role("lab-1") is Role.OWNER


def test_a_claim_that_is_made_again_under_its_name_does_not_inherit_the_suspension():
    world = lab_and()
    world.submit("lab-1")
    world.suspend("lab-1")
    (old,) = world.jobs["lab-1"].placed[0][2]
    new = replace(old, metadata=replace(old.metadata, uid="new"), status=replace(old.status, devices=()))
    world.cache.set_claim(new)
    world.cache.remove_claim(old)
    world.run()
    assert not world.cache.slices.suspended and not world.cluster.suspended and world.charged() == {"lab": 1}


def test_a_slice_that_waits_on_a_dead_node_keeps_no_quota():
    world = lab_and(gpus=2, lab={"limit": 1})
    world.submit("lab-1")
    world.suspend("lab-1", busy=True)
    world.cache.workloads.set_stranded({world.jobs["lab-1"].placed[0][0].metadata.uid})
    world.run()
    world.submit("lab-2")
    assert world.resident() == {"lab-2"}


def test_notebooks_stay_together_with_those_that_are_suspended():
    teams = queue("research", guarantee=2), queue("lab", guarantee=1, idle=IDLE)
    world = SuspendingWorld([machine("a", 3)], *teams, placement="spread")
    for number in range(3):
        world.submit(f"lab-{number}", 0.2)
        world.suspend(f"lab-{number}")
    assert len(set(map(world.gpu_of, world.running()))) == 1


def test_a_rollout_of_protected_replicas_goes_on_though_the_old_one_is_suspended():
    world = lab_and(gpus=2, lab={"guarantee": 1})
    submit_replica(world, "lab-old", 1, revision="a", labels=PROTECTED)
    world.suspend("lab-old")
    submit_replica(world, "lab-new", 1, revision="b", labels=PROTECTED)
    assert world.resident() == {"lab-new"}


class Moving(SuspendingWorld, MovingWorld):
    pass


def test_a_suspended_replica_is_not_moved_and_none_is_moved_into_its_room():
    world = Moving([machine(name, 1) for name in "ab"], queue("lab", idle=IDLE), queue("web", guarantee=1))
    world.replica("lab-api", 0.7, on="a", labels={"movable": "true"})
    world.replica("web-api", 0.4, on="b", labels={"movable": "true"})
    world.suspend("lab-api.0")
    assert [each.node for each in world.cache.movable.by_key.values()] == ["b"]
    world.submit("lab-train", nodeSelector={"kubernetes.io/hostname": "b"})
    assert not world.moved and world.why("lab-train").reason is Reason.NO_FIT


class Elastic(SuspendingWorld, ElasticWorld):
    pass


def test_a_gang_with_a_suspended_member_is_charged_for_the_rest_and_still_shrinks():
    world = Elastic([machine("a", 4)], queue("red", idle=IDLE), queue("blue", guarantee=4))
    world.gang("red-g", 2, 4)
    world.suspend("red-g3")
    assert world.charged() == {"red": 3}
    world.submit("blue-1", 2)
    assert world.victims_go() == ["red-g2"] and world.suspended() == {"red-g3": Cause.RECLAIMED}
