"""Gangs that lose their head, or that start in stages, in a cluster with no room to spare."""

import pytest

from tests.controller import manifests
from tests.controller.offline import Evicted
from tests.operators import stand_ins as make
from tests.operators.played import Played

SIZE = "gpuslice.dev/gang-size"
ON_ONE_NODE = {"gpuslice.dev/required-topology": "kubernetes.io/hostname"}
PAUSE, GRACE, MIN_RUN_TIME, TIMEOUT = 2, 12, 65, 310
WHOLE = [{"name": "gpu", "resourceClaimTemplateName": "whole"}]


@pytest.fixture(autouse=True)
def nothing_is_raised(caplog):
    yield
    assert [each.message for each in caplog.get_records("call") if each.exc_info] == []


def cluster(nodes="a", **config):
    world = Played(nodes, **config)
    world.create(manifests.template("whole", manifests.request()))
    return world


def sized(pods, size, annotations=None, **spec):
    labels = {SIZE: str(size), "gpuslice.dev/queue": "team"}
    return [make.marked(each, labels, annotations, **{"resourceClaims": WHOLE} | spec) for each in pods]


def single(name, runtime="1h"):
    return manifests.labelled(manifests.pod(name, "whole"), queue="team", runtime=runtime)


def ray(size, workers, annotations=None, **spec):
    made = make.example("raycluster")[1]
    pods = [make.ray_head(made), *(make.ray_replica(made, n)[0] for n in range(workers))]
    return sized(pods, size, annotations, **spec)


def lws(size, annotations=None, group=0):
    made = make.example("leaderworkerset")[1]
    made["spec"]["leaderWorkerTemplate"]["size"] = size
    return sized(make.lws_group(made, group), size, annotations)


class TestLostHead:
    @pytest.mark.parametrize("size", [2, 4], ids=["with its size", "one short"])
    @pytest.mark.parametrize("new_leader", [False, True])
    def test_its_room_is_kept_from_its_own_workers_and_from_others(self, size, new_leader):
        world, (head, *workers) = cluster(), ray(size, 4)
        world.create(head, *workers)
        world.create(single("other"))
        world.remove("ray-head")
        if new_leader:
            world.remove("other", "ray-gpu-worker-3")
            world.fail_over()
            world.create(single("other"), workers[3])
        world.wait(GRACE)
        assert len(world.running()) == 3
        world.create(head)
        assert "ray-head" in world.running()

    @pytest.mark.parametrize("annotations", [None, ON_ONE_NODE], ids=["anywhere", "in a domain"])
    @pytest.mark.parametrize("slices", [False, True])
    def test_one_worker_makes_way_if_its_gpu_has_failed(self, annotations, slices):
        world = cluster()
        world.create(make.example("raycluster")[0])
        claims = [{"name": "gpu", "resourceClaimTemplateName": "raycluster"}] if slices else WHOLE
        head, *workers = ray(3, 3, annotations, resourceClaims=claims)
        world.create(head, *workers)
        world.wait(MIN_RUN_TIME)
        (result,) = world.results("ray-head")
        world.remove("ray-head")
        world.publish("a", int(result["device"][-1]))
        world.create(head)
        world.wait(GRACE)
        assert world.victims == ["ray-gpu-worker-2"]
        world.remove("ray-gpu-worker-2")
        world.create(workers[2])
        assert world.running() == ["ray-gpu-worker-0", "ray-gpu-worker-1", "ray-head"]
        assert (world.wait(TIMEOUT), len(world.victims)) == ([], 1)

    @pytest.mark.parametrize("min_size", [{}, {"gpuslice.dev/gang-min-size": "1"}])
    def test_the_workers_are_evicted_if_it_cannot_come_back_unless_they_have_a_min_size(self, min_size):
        world, (head, *workers) = cluster(), ray(2, 2, min_size)
        world.create(head, *workers)
        world.remove("ray-head")
        world.create(make.marked(head, nodeSelector={"no": "such"}))
        assert len(world.wait(TIMEOUT)) == (0 if min_size else 3)

    @pytest.mark.parametrize(
        ("lost", "succeeded", "evicted"),
        [("master-0", False, 2), ("master-0", True, 0), ("worker-0", False, 0)],
    )
    def test_only_a_head_that_fails_for_good_ends_a_gang_that_has_its_size(self, lost, succeeded, evicted):
        world, made = cluster(), make.example("pytorchjob")[1]
        unranked = dict.fromkeys(("gpuslice.dev/rank-weights", "gpuslice.dev/total-compute"), "")
        world.create(*sized(make.kubeflow_pods(made), 2, unranked))
        world.remove(f"mnist-{lost}", succeeded=succeeded)
        assert len(world.wait(TIMEOUT)) == evicted
        assert list(world.cache.reservations.of(next(iter(world.cache.workloads._gangs.minimums)))) == []


class TestStages:
    def test_the_rest_keep_their_leaders_place_in_the_queue_for_as_long_as_it_takes(self):
        world, (leader, *workers) = cluster(ordering="backfill"), lws(3)
        world.create(*(single(f"old-{n}") for n in range(4)), leader)
        world.wait(GRACE)
        world.create(*(single(f"later-{n}", "9h") for n in range(3)))
        world.remove("old-0")
        assert "serve-0" in world.running()
        world.wait(PAUSE)
        world.create(*workers)
        assert world.wait(2 * TIMEOUT) == []
        world.remove("old-1", "old-2")
        assert world.running() == ["old-3", "serve-0", "serve-0-1", "serve-0-2"]

    def test_a_leader_whose_workers_can_never_start_is_evicted(self):
        world, (leader, *workers) = cluster(), lws(5)
        world.create(leader)
        world.wait(GRACE)
        world.create(*workers)
        assert Evicted("serve-0", "GangTimedOut") in world.wait(TIMEOUT)

    @pytest.mark.parametrize("has_gpu", [False, True])
    def test_a_leader_in_a_domain_that_its_workers_never_fit_starts_again_in_one_that_they_do(self, has_gpu):
        world, (leader, worker) = cluster("abc"), lws(2, ON_ONE_NODE)
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]}
        on_b = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        leader = make.marked(leader, resourceClaims=WHOLE * has_gpu)
        worker = make.marked(worker, affinity={"nodeAffinity": on_b})
        for evicted in (["serve-0", "serve-0-1"], []):
            world.create(leader)
            world.wait(GRACE)
            world.create(worker)
            assert [each.name for each in world.wait(TIMEOUT)] == evicted
            world.remove(*evicted)
        assert world.running() == ["serve-0", "serve-0-1"]
        assert not world.leader.scheduler.handlers.gangs._timeouts._last_rest

    def test_gangs_that_have_lost_a_member_do_not_take_turns_to_time_out(self):
        world, groups = cluster(), [lws(2, group=n) for n in range(2)]
        world.create(*groups[0], *groups[1])
        for _, worker in groups:
            world.remove(worker["metadata"]["name"])
            world.create(make.marked(worker, nodeSelector={"no": "such"}))
        assert len(world.wait(TIMEOUT)) == 4


def test_a_jobsets_leader_stays_in_one_gang_with_a_job_of_more_workers_than_the_size():
    world, jobset = cluster(), make.example("jobset")[1]
    template = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"] | {"metadata": {}}
    jobset["spec"]["replicatedJobs"] = [
        {"name": name, "template": {"spec": {"parallelism": pods, "template": sized([template], 2)[0]}}}
        for name, pods in (("leader", 1), ("workers", 3))
    ]
    world.create(*make.jobset_jobs(jobset))
    world.wait(PAUSE)
    assert len(world.running()) == 4


def test_a_ray_cluster_starts_with_whole_replicas_however_their_hosts_come():
    world, made = cluster(), make.ray_cluster(make.example("rayjob")[1])
    hosts = [
        pod for pair in zip(make.ray_replica(made, 0), make.ray_replica(made, 1), strict=True) for pod in pair
    ]
    world.create(single("other"))
    world.create(*sized([make.ray_head(made), *hosts], 3))
    world.wait(PAUSE)
    assert [name[-3:] for name in world.running() if "worker" in name] == ["0-0", "0-1"]
