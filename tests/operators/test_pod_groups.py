"""Kubernetes' own PodGroup, from objects in the shape of its API's types."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.queue import GPUQueue
from gpuslice.controller import cleanup
from gpuslice.kube.errors import Conflict
from tests.controller import manifests
from tests.operators import stand_ins as make
from tests.operators.played import Played

SHARED = {"name": "shared", "resourceClaimTemplateName": "shared"}


@pytest.fixture
def world(caplog):
    world = Played()
    world.create(manifests.template("gpu", manifests.request()))
    world.create(manifests.template("shared", manifests.request(count=4)))
    yield world
    assert [each.message for each in caplog.get_records("call") if each.exc_info] == []


def group(name, least=None, version="v1beta1", **spec):
    policy = {"gang": {"minCount": least}} if least else {"basic": {}}
    spec |= {"podGroupTemplateRef": None, "schedulingPolicy": policy}
    kind = {"apiVersion": f"scheduling.k8s.io/{version}", "kind": "PodGroup"}
    return kind | {"metadata": {"name": name}, "spec": spec, "status": {}}


def members(name, *indices, claim="gpu"):
    return [
        manifests.pod(f"{name}-{n}", *filter(None, [claim]), schedulingGroup={"podGroupName": name})
        for n in indices
    ]


@pytest.mark.parametrize("version", ["v1alpha2", "v1beta1"])
def test_the_example_is_a_gang_of_its_min_count(world, version):
    template, pair, job = make.example("podgroup")
    first, second = make.pods_of(job)
    world.create(template, pair | {"apiVersion": f"scheduling.k8s.io/{version}"}, first)
    assert "gang team/pair lacks 1 of its 2 members" in world.told("pair-0")
    assert not world.allocated()
    world.create(second)
    assert world.gangs() == [["pair-0", "pair-1"]]


def test_two_groups_never_get_part_of_the_gpus_each(world):
    world.create(group("x", 3), group("y", 3))
    for index in range(3):
        world.create(*members("x", index), *members("y", index))
    assert world.allocated() == ["x-0.gpu", "x-1.gpu", "x-2.gpu"]


def test_pods_wait_for_their_group_to_be_made(world):
    world.create(group("other", 1), *members("x", 0, 1))
    world.wait(60)
    assert "no PodGroup of Kubernetes" in world.told("x-0")
    world.create(group("x", 2))
    assert world.running() == ["x-0", "x-1"]


def test_under_the_policy_basic_each_pod_is_a_workload_of_its_own(world):
    world.create(group("x"), *members("x", *range(5)))
    assert world.gangs() == [[f"x-{n}"] for n in range(4)]


@pytest.mark.parametrize("least", [None, 2], ids=["basic", "gang"])
def test_its_pods_stay_in_one_domain_of_its_topology_key(least):
    world = Played("ab")
    for name, node in list(world.informers.nodes.objects.items()):
        world._put("nodes", replace(node, metadata=replace(node.metadata, labels={"example.com/rack": name})))
    world.create(manifests.template("gpu", manifests.request()), *members("x", *range(5)))
    world.create(group("x", least, schedulingConstraints={"topology": [{"key": "example.com/rack"}]}))
    assert len(world.running()) == 4
    assert len({each["pool"] for each in world.results(*world.running())}) == 1


def test_a_member_with_no_claim_counts_and_is_left_to_kube_scheduler(world):
    world.create(group("x", 3), *members("x", 0, 1))
    assert not world.allocated()
    world.create(*members("x", 2, claim=None))
    assert world.running() == ["x-0", "x-1", "x-2"]
    world.remove("x-2")
    assert not world.informers.pods_without_claims


@pytest.mark.parametrize("succeeded", [True, False])
def test_the_rest_are_ended_for_a_member_that_is_lost_but_not_for_one_that_succeeds(world, succeeded):
    world.create(group("x", 2), *members("x", 0, 1))
    world.remove("x-1", succeeded=succeeded)
    assert [each.name for each in world.wait(310)] == ([] if succeeded else ["x-0"])


class TestAClaimOfTheGroup:
    @pytest.fixture(autouse=True)
    def running(self, world):
        pods = [manifests.labelled(pod, queue="team") for pod in members("x", 0, 1, claim="shared")]
        world.create(group("x", 2, resourceClaims=[SHARED]), *pods)
        assert world.running() == ["x-0", "x-1"]

    def test_it_is_allocated_and_charged_once(self, world):
        assert (world.allocated(), world.charged()) == (["x.shared"], 4)

    def test_it_is_freed_with_its_last_pod_though_the_group_lives_on(self, world):
        for name, left in (("x-0", ["x.shared"]), ("x-1", [])):
            world.remove(name)
            world.collect_garbage()
            assert world.allocated() == left
        assert world.charged() == 0

    def test_it_is_not_freed_under_a_pod_that_has_been_bound(self, world):
        with pytest.raises(Conflict):
            asyncio.run(
                world.leader.binder._writer.deallocate(world.informers.claims.objects["team/x.shared"])
            )
        assert world.allocated() == ["x.shared"]

    def test_it_is_reclaimed_though_successors_name_it_at_once(self, world):
        spec = {"namespaces": ["team"], "guarantee": 4}
        world._put("queues", convert({"metadata": {"name": "other"}, "spec": spec}, GPUQueue))
        world.wait(600)
        world.create(manifests.labelled(manifests.pod("owner", "gpu"), queue="other"))
        assert world.victims == ["x-0", "x-1"]
        for name in world.victims:
            world.edit(name, {"metadata": {"deletionTimestamp": "2027-01-15T08:11:00Z"}})
        world.create(*(manifests.labelled(pod, queue="team") for pod in members("x", 2, 3, claim="shared")))
        world.remove(*world.victims)
        world.wait(5)
        assert (world.running(), world.allocated()) == (["owner"], ["owner.gpu"])

    def test_a_cleanup_names_its_pods_and_frees_it_only_if_they_are_all_gated(self, world):
        def preview(pods):
            async def listed(kind, namespace="", **selectors):
                return SimpleNamespace(items=list(pods if kind.struct is Pod else claims))

            return asyncio.run(cleanup.preview(SimpleNamespace(list=listed)))

        claims = world.informers.claims.objects.values()
        found = preview(world.informers.pods.objects.values())
        assert (found.live, found.freed) == ({"team/x.shared": ["team/x-0", "team/x-1"]}, [])
        gate = [{"name": "gpuslice.dev/allocation"}]
        gated = [make.marked(pod, schedulingGates=gate) for pod in world.stored["pods"].values()]
        assert preview([convert(pod, Pod) for pod in gated]).freed == ["team/x.shared"]
