"""Each operator's pods, in its order and with its labels, through the real cycle."""

import pytest

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Metadata
from gpuslice.api.pod_options import GangId, gang_of, has_gang_options, read_pod_options
from gpuslice.api.policy import QuotaStatus, ResourceQuota
from gpuslice.api.ranks import read_ranks
from tests.controller import manifests
from tests.controller.offline import Evicted
from tests.operators import stand_ins as make
from tests.operators.played import Played

SIZE, WEIGHTS = "gpuslice.dev/gang-size", "gpuslice.dev/rank-weights"
PAUSE, GRACE, TIMEOUT = 2, 12, 310


@pytest.fixture
def world(caplog):
    yield Played()
    assert [each.message for each in caplog.get_records("call") if each.exc_info] == []


def load(world, name, *, whole=False):
    template, *objects = make.example(name)
    world.create(manifests.template(name, manifests.request()) if whole else template)
    return objects[0] if len(objects) == 1 else objects


def names(pods):
    return sorted(pod["metadata"]["name"] for each in pods for pod in make.pods_of(each))


def starts_only_with_the_last(world, pods):
    for pod in pods:
        assert (world.running(), world.allocated()) == ([], [])
        world.create(pod)
        world.wait(PAUSE)
    assert world.gangs() == [names(pods)]


def under_kueue(world, pod, marks):
    """Kueue gates a pod as it is made, marks it afterwards, and then lets it go."""
    name = pod["metadata"]["name"]
    world.create(make.marked(pod, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]))
    world.edit(name, {"metadata": marks})
    world.edit(name, {"spec": {"schedulingGates": world.stored["pods"][name]["spec"]["schedulingGates"][1:]}})


def job_template(jobset, part=0):
    return jobset["spec"]["replicatedJobs"][part]["template"]["spec"]["template"]


def jobset_of(world, metadata, *parts):
    """Returns a JobSet with one replicatedJob for each of `parts`, which are its name, replicas and pods."""
    jobset = load(world, "jobset")
    template = job_template(jobset) | {"metadata": metadata}
    jobset["spec"]["replicatedJobs"] = [
        {"name": name, "replicas": jobs, "template": {"spec": {"parallelism": pods, "template": template}}}
        for name, jobs, pods in parts
    ]
    return jobset


class TestStatefulSet:
    def test_a_parallel_one_is_a_gang(self, world):
        starts_only_with_the_last(world, make.pods_of(load(world, "statefulset")))

    def test_an_ordered_one_is_told_that_its_gang_can_never_start(self, world):
        world.create(make.pods_of(load(world, "statefulset"))[0])
        world.wait(GRACE)
        assert "Under OrderedReady, the default, it makes each pod only once" in world.told("shards-0")

    @pytest.mark.parametrize("fast", [True, False])
    def test_under_kueue_each_pod_starts_as_it_comes(self, world, fast):
        for pod in make.pods_of(load(world, "kueue-statefulset")):
            under_kueue(world, pod, make.kueue_marks("statefulset-replicas-1a2b3", 2, fast=fast))
            assert pod["metadata"]["name"] in world.running()
        assert world.gangs() == [["replicas-0"], ["replicas-1"]]

    def test_under_kueue_a_stated_size_still_makes_a_gang(self, world):
        for pod in make.pods_of(load(world, "statefulset")):
            assert not world.running()
            under_kueue(world, pod, make.kueue_marks("statefulset-shards-1a2b3", 2, fast=True))
        assert world.gangs() == [["shards-0", "shards-1"]]


class TestLeaderWorkerSet:
    def test_each_group_is_a_gang_and_the_leaders_are_not(self, world):
        lws = load(world, "leaderworkerset")
        (first, worker), (second, other) = (make.lws_group(lws, group) for group in range(2))
        world.create(first, second)
        assert "gang team/serve-1 lacks 1 of its 2 members" in world.told("serve-1")
        assert not world.allocated()
        world.create(worker, other)
        assert world.gangs() == [["serve-0", "serve-0-1"], ["serve-1", "serve-1-1"]]

    def test_every_groups_leader_is_rank_0(self, world):
        ranked = {WEIGHTS: "1,3", "gpuslice.dev/total-compute": "40"}
        world.create(
            *(make.marked(p, None, ranked) for p in make.lws_group(load(world, "leaderworkerset"), 1))
        )
        assert world.shares() == [10, 30]

    @pytest.mark.parametrize("kueue", [False, True])
    def test_a_leader_that_must_be_ready_first_starts_alone_and_its_workers_together(self, world, kueue):
        lws = load(world, "leaderworkerset")
        lws["spec"]["leaderWorkerTemplate"]["size"] = 3
        lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]["metadata"] = (
            {} if kueue else {"labels": {SIZE: "3"}}
        )
        pods, seen = make.lws_group(lws, 0), []
        for pod in pods:
            under_kueue(world, pod, make.kueue_marks("serve-0-1a2b3", 3)) if kueue else world.create(pod)
            seen.append(len(world.running()))
            world.wait(GRACE)
            seen.append(len(world.running()))
        assert seen == [0, 1, 1, 1, 3, 3]
        assert world.gangs() == [names(pods)]

    def test_a_leader_with_no_gpu_that_must_be_ready_first_starts_too(self, world):
        leader, _ = make.lws_group(load(world, "leaderworkerset"), 0)
        world.create(make.marked(leader, resourceClaims=[]))
        world.wait(GRACE)
        assert world.running() == ["serve-0"]

    def test_under_exclusive_topology_the_leader_starts_at_once(self, world):
        lws = load(world, "leaderworkerset")
        lws["metadata"]["annotations"] = {f"{make.LWS}exclusive-topology": "rack"}
        leader, worker = make.lws_group(lws, 0)
        world.create(leader)
        assert world.running() == ["serve-0"]
        world.create(worker)
        assert world.gangs() == [["serve-0", "serve-0-1"]]

    def test_a_leader_takes_no_gpu_if_a_resource_quota_keeps_its_workers_away(self, world):
        full = QuotaStatus(hard={"pods": "1"}, used={"pods": "1"})
        world._put(
            "resource_quotas", ResourceQuota(metadata=Metadata(name="few", namespace="team"), status=full)
        )
        world.create(make.lws_group(load(world, "leaderworkerset"), 0)[0])
        world.wait(GRACE)
        assert "ResourceQuota few" in world.told("serve-0")
        assert not world.allocated()

    def test_of_groups_whose_leaders_hold_all_the_gpus_only_one_is_ended_and_another_starts(self, world):
        lws = load(world, "leaderworkerset", whole=True)
        groups = [make.lws_group(lws, group) for group in range(4)]
        world.create(*(leader for leader, _ in groups))
        world.wait(GRACE)
        world.create(*(worker for _, worker in groups))
        ended = [each.name for each in world.wait(TIMEOUT)]
        assert len(ended) == 2
        world.remove(*ended)
        assert sorted(map(len, world.gangs())) == [1, 1, 2]

    @pytest.mark.parametrize("revision", ["r1", "r2"], ids=["recreated", "rolled-out"])
    def test_a_new_leader_does_not_join_the_last_ones_workers(self, world, revision):
        lws = load(world, "leaderworkerset")
        world.create(*make.lws_group(lws, 0))
        world.wait(60)
        world.remove("serve-0")
        leader, worker = make.lws_group(lws, 0, revision)
        world.create(leader)
        world.wait(PAUSE)
        assert world.running() == ["serve-0-1"]
        world.remove("serve-0-1")
        assert not world.running()
        world.create(worker)
        assert world.gangs() == [["serve-0", "serve-0-1"]]

    def test_a_size_beyond_groups_of_one_makes_a_gang_of_the_leaders(self, world):
        lws = load(world, "leaderworkerset")
        lws["spec"]["leaderWorkerTemplate"]["size"] = 1
        starts_only_with_the_last(world, [*make.lws_group(lws, 0), *make.lws_group(lws, 1)])


class TestJobSet:
    def test_its_jobs_are_one_gang_with_ranks_that_run_through_them(self, world):
        first, second = map(make.pods_of, make.jobset_jobs(load(world, "jobset")))
        starts_only_with_the_last(world, [first[0], second[0], first[1], second[1]])
        assert world.shares() == [5, 10, 15, 20]

    def test_jobs_of_one_pod_have_ranks_of_their_own(self, world):
        ranked = {"annotations": {WEIGHTS: "1,3", "gpuslice.dev/total-compute": "40"}}
        starts_only_with_the_last(world, make.jobset_jobs(jobset_of(world, ranked, ("w", 2, 1))))
        assert world.shares() == [10, 30]

    def test_two_templates_that_both_count_from_0_are_refused_until_one_has_a_first_rank(self, world):
        ranked = {"annotations": {WEIGHTS: "1,2,3", "gpuslice.dev/total-compute": "60"}}
        world.create(*make.jobset_jobs(jobset_of(world, ranked, ("lead", 1, 1), ("rest", 1, 2))))
        assert "are both rank 0: set gpuslice.dev/first-rank" in world.told("mesh-lead-0-0")
        assert not world.allocated()
        for name in ("mesh-rest-0-1", "mesh-rest-0-0"):
            world.edit(name, {"metadata": {"annotations": {"gpuslice.dev/first-rank": "1"}}})
        assert world.shares() == [10, 20, 30]

    @pytest.mark.parametrize("again", ["restarted", "recreated"])
    def test_a_new_run_does_not_mix_with_the_last(self, world, again):
        jobset = load(world, "jobset")
        world.create(*make.jobset_jobs(jobset))
        world.wait(PAUSE)
        world.remove("mesh-workers-0-0", "mesh-workers-0-1")
        jobset["metadata"] |= {"uid": "another"} if again == "recreated" else {}
        first, second = make.jobset_jobs(jobset, attempt=int(again == "restarted"))
        world.create(first)
        assert "lacks 2 of its 4 members" in world.told("mesh-workers-0-0")
        world.remove("mesh-workers-1-0", "mesh-workers-1-1")
        world.create(second)
        world.wait(PAUSE)
        assert world.gangs() == [names([first, second])]

    def test_a_size_that_one_job_fills_makes_a_gang_of_each_job(self, world):
        ranked = {"annotations": {WEIGHTS: "1,3", "gpuslice.dev/total-compute": "40"}}
        first, second = map(make.pods_of, make.jobset_jobs(jobset_of(world, ranked, ("w", 2, 2))))
        world.create(first[0], second[0])
        world.create(first[1])
        world.wait(PAUSE)
        assert world.gangs() == [names(first)]
        world.create(second[1])
        assert (world.gangs(), world.shares()) == ([names(first), names(second)], [10, 30, 10, 30])
        world.remove("mesh-w-1-0")
        world.create(second[0])
        assert world.gangs() == [names(first), names(second)]

    def test_the_scope_workload_keeps_such_jobs_in_one_gang(self, world):
        whole = {"labels": {SIZE: "2", "gpuslice.dev/gang-scope": "workload"}}
        world.create(*make.jobset_jobs(jobset_of(world, whole, ("w", 2, 2))))
        assert {gang_of(pod).name for pod in world.informers.pods.objects.values()} == {"mesh"}
        assert len(world.running()) == 4

    def test_jobs_that_ran_as_gangs_of_their_own_before_an_upgrade_stay_so(self, world):
        jobs = make.jobset_jobs(jobset_of(world, {"labels": {SIZE: "2"}}, ("w", 2, 2)))
        world.create(*jobs)
        world.refuses_annotations = True
        for name in world.running():
            world.edit(name, {"metadata": {"annotations": {"gpuslice.dev/gang-scope": None}}})
        world.fail_over()
        world.refuses_annotations = False
        assert world.wait(TIMEOUT) == []
        assert world.gangs() == [names([each]) for each in jobs]

    @pytest.mark.parametrize("status", ["Ready", "Complete"])
    def test_jobs_that_later_ones_depend_on_start_first(self, world, status):
        first, second = make.jobset_jobs(jobset_of(world, {"labels": {SIZE: "4"}}, ("a", 1, 2), ("b", 1, 2)))
        world.create(first)
        assert "dependsOn" in world.told("mesh-a-0-0")
        world.wait(GRACE)
        assert world.running() == names([first])
        if status == "Complete":
            world.remove(*names([first]), succeeded=True)
        one, two = make.pods_of(second)
        world.create(one)
        world.wait(GRACE)
        assert "mesh-b-0-0" not in world.running()
        world.create(two)
        world.wait(PAUSE)
        assert set(names([second])) <= set(world.running())

    def test_under_exclusive_topology_each_jobs_first_pod_starts_at_once(self, world):
        jobset = load(world, "jobset")
        jobset["metadata"]["annotations"] = {f"alpha.{make.JOBSET}exclusive-topology": "rack"}
        first, second = map(make.pods_of, make.jobset_jobs(jobset))
        for pod, count in zip([first[0], second[0], first[1], second[1]], [1, 2, 2, 4], strict=True):
            world.create(pod)
            assert len(world.running()) == count

    def test_a_train_jobs_nodes_are_a_gang_after_its_initializer(self, world):
        initializer, nodes = make.jobset_jobs(make.trainer_jobset(*load(world, "trainjob")))
        world.create(initializer)
        world.remove(*world.running(), succeeded=True)
        starts_only_with_the_last(world, make.pods_of(nodes))


class TestRay:
    def test_the_head_and_the_least_workers_are_a_gang_which_scales_up_and_down(self, world):
        cluster = load(world, "raycluster")
        starts_only_with_the_last(
            world, [make.ray_head(cluster), *(make.ray_replica(cluster, n)[0] for n in (0, 1))]
        )
        world.create(*make.ray_replica(cluster, 2))
        assert len(world.running()) == 4
        world.remove("ray-gpu-worker-2", "ray-gpu-worker-1")
        assert world.wait(2 * TIMEOUT) == []

    def test_a_head_whose_autoscaler_makes_the_workers_starts_first(self, world):
        cluster = load(world, "raycluster")
        world.create(make.ray_head(cluster))
        world.wait(GRACE)
        assert world.running() == ["ray-head"]
        world.create(*make.ray_replica(cluster, 0))
        assert "no worker that the autoscaler adds" in world.told("ray-gpu-worker-0")

    def test_each_multi_host_replica_is_a_gang_ranked_by_host(self, world):
        cluster, ranked = (
            make.ray_cluster(load(world, "rayjob")),
            {WEIGHTS: "1,3", "gpuslice.dev/total-compute": "40"},
        )
        first, second = ([make.marked(p, None, ranked) for p in make.ray_replica(cluster, n)] for n in (0, 1))
        world.create(make.ray_head(cluster), *first, second[0])
        world.wait(GRACE)
        assert world.gangs() == [names(first), ["sweep-x7k2p-head"]]
        world.create(second[1])
        assert (world.gangs()[:2], world.shares()) == ([names(first), names(second)], [10, 30, 10, 30])

    def test_a_size_that_the_head_states_too_counts_the_whole_cluster(self, world):
        cluster = make.ray_cluster(load(world, "rayjob"))
        world.create(make.marked(make.ray_head(cluster), {SIZE: "2"}), *make.ray_replica(cluster, 0))
        world.wait(PAUSE)
        assert len(world.running()) == 3


class TestKubeflow:
    @pytest.mark.parametrize(
        ("example", "shares"),
        [("pytorchjob", [15, 10, 5]), ("pytorchjob-no-master", [5, 15]), ("tfjob", [10, 10])],
    )
    def test_all_replicas_are_one_gang(self, world, example, shares):
        starts_only_with_the_last(world, make.kubeflow_pods(load(world, example)))
        assert world.shares() == shares

    def test_an_xgboost_jobs_workers_follow_its_master(self):
        made = make.example("pytorchjob")[1] | {"kind": "XGBoostJob"}
        assert [read_ranks(convert(pod, Pod)).rank for pod in make.kubeflow_pods(made)] == [0, 1, 2]

    def test_a_job_made_again_under_its_name_does_not_join_the_last(self, world):
        made = load(world, "pytorchjob")
        world.create(*make.kubeflow_pods(made))
        world.remove("mnist-master-0")
        made["metadata"]["uid"] = "another"
        world.create(make.kubeflow_pods(made)[0])
        assert "lacks 2 of its 3 members" in world.told("mnist-master-0")

    def test_a_loss_that_the_first_release_saved_under_the_jobs_name_is_still_known(self, world):
        world.create(*make.kubeflow_pods(load(world, "pytorchjob")))
        world.remove("mnist-worker-1")
        gangs = world.leader.scheduler.handlers.gangs
        saved = [(GangId("team", "mnist"), *rest) for _, *rest in gangs.kept_rooms()]
        gangs.kept_rooms = lambda: saved
        world.fail_over()
        assert world.wait(TIMEOUT) == [
            Evicted(f"mnist-{each}-0", "GangLostMember") for each in ("master", "worker")
        ]

    def test_an_mpi_jobs_workers_wait_for_its_launcher(self, world):
        starts_only_with_the_last(world, make.mpi_objects(load(world, "mpijob")))

    def test_workers_start_first_if_only_a_launcher_that_waits_for_them_is_missing(self, world):
        first, second, launcher = make.mpi_objects(load(world, "mpijob"))
        for made, count in ((first, 0), (second, 2), (launcher, 3)):
            world.create(made)
            world.wait(GRACE)
            assert len(world.running()) == count


class TestOptingOut:
    def test_a_group_that_is_no_gang_starts_pod_by_pod_once_it_says_so(self, world):
        world.create(manifests.template("gpu", manifests.request()))
        world.create(manifests.labelled(manifests.pod("p", "gpu"), **make.kueue_marks("group", 2)))
        assert 'label them gpuslice.dev/gang="false"' in world.told("p")
        world.edit("p", {"metadata": {"labels": {"gpuslice.dev/gang": "false"}}})
        assert world.running() == ["p"]

    def test_it_overrides_a_size(self):
        pod = convert(manifests.labelled(manifests.pod("p"), gang="false", gang_size=2), Pod)
        assert (has_gang_options(pod), read_pod_options(pod).gang_size) == (False, None)

    def test_a_running_member_that_opts_out_is_no_loss_to_the_rest(self, world):
        world.create(*make.kubeflow_pods(load(world, "tfjob")))
        world.edit("wide-worker-1", {"metadata": {"labels": {"gpuslice.dev/gang": "false"}}})
        assert world.wait(TIMEOUT) == []


def test_a_bad_scope_or_first_rank_is_named_with_its_fix():
    pod = manifests.labelled(manifests.pod("p"), gang_scope="job", first_rank=-1, rank_weights=1, total_cpu=1)
    with pytest.raises(BadInput, match='write "workload" or "replica"'):
        read_pod_options(convert(manifests.labelled(pod, gang_scope="job"), Pod))
    with pytest.raises(BadInput, match="first-rank is '-1': write a whole number"):
        read_ranks(convert(pod, Pod))
