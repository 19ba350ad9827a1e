"""A ResourceQuota on a device plugin's resources, held by a real leader that has no API server."""

import pytest
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.policy import ResourceQuota
from gpuslice.api.quantity import GIB
from gpuslice.api.resizing import Resize
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.times import format_instant
from gpuslice.controller.resource_quotas.status import corrections
from gpuslice.manifests.conversion.gpu_request import template
from gpuslice.manifests.conversion.record import read_record
from gpuslice.scheduling.resize import slices_of
from tests.controller import manifests
from tests.controller.offline import Offline
from tests.convert.builders import container, old_pod
from tests.webhook.builders import nvidia_request, resource_quota, sliced
from tests.webhook.test_slices import converter

GPU, MEMORY, CORES = "requests.nvidia.com/gpu", "limits.nvidia.com/gpumem", "limits.nvidia.com/gpucores"


class Team(Offline):
    """Its pods go through the webhook's conversion, and get their claims as Kubernetes would make them."""

    def quota(self, hard, **spec):
        plain = resource_quota(hard, **spec)
        plain["metadata"]["namespace"] = "team"
        self._put("resource_quotas", convert(plain, ResourceQuota))

    def create(self, name, *containers, pod=None, converted=True, labels=None, **spec):
        pod = pod or old_pod(*containers or [container(section="requests", gpu=1)])
        if converted:
            pod = converter().convert(converter().add_slice(pod, "team")[0], "team")[0]
        pod["metadata"] |= self._metadata(name) | {"labels": {"gpuslice.dev/queue": "team"} | (labels or {})}
        pod["spec"] |= spec | {"schedulingGates": [{"name": "gpuslice.dev/allocation"}] * converted}
        made = []
        for entry in pod["spec"].get("resourceClaims", ()):
            if source := entry.get("resourceClaimTemplateName"):
                made.append({"name": entry["name"], "resourceClaimName": name + "+" * len(made)})
                plain = template({}, read_record(convert(pod, Pod))[source])["spec"]
                self.put_claim(made[-1]["resourceClaimName"], plain)
        self._put("pods", convert(pod | {"status": {"resourceClaimStatuses": made}}, Pod))
        self.now += 1
        self.sync()

    def put_claim(self, name, plain):
        metadata = plain.get("metadata", {}) | self._metadata(name)
        self._put("claims", convert(plain | {"metadata": metadata}, ResourceClaim))

    def start(self, name, memory="22Gi", compute="1"):
        claim, pod = (each.objects[f"team/{name}"] for each in (self.informers.claims, self.informers.pods))
        result = {"request": "gpu", "driver": "gpuslice.dev", "pool": "a", "device": "gpu-0", "shareID": name}
        result["consumedCapacity"] = {"memory": memory, "compute": compute}
        status = convert({"status": {"allocation": {"devices": {"results": [result]}}}}, ResourceClaim).status
        self._put("claims", replace(claim, status=status))
        bound = replace(pod.spec, node_name="a", scheduling_gates=())
        self._put("pods", replace(pod, spec=bound, status=replace(pod.status, phase="Running")))
        self.sync()

    def used(self, name="gpus"):
        self.sync()
        return self.leader.pods.resource_quotas.usage_in("team").used(f"team/{name}")

    def _metadata(self, name):
        uid, stamp = f"{name}-{next(self._serial)}", format_instant(self.now)
        return {
            "name": name,
            "namespace": "team",
            "uid": uid,
            "creationTimestamp": stamp,
            "resourceVersion": "1",
        }


@pytest.fixture
def team():
    return Team()


@pytest.mark.parametrize("name", [GPU, "limits.nvidia.com/gpu", "nvidia.com/gpu"])
def test_only_as_many_pods_join_the_queue_as_the_quota_allows(team, name):
    team.quota({name: 2})
    for each in "abcd":
        team.create(each)
    assert (team.queued(), team.used()) == ([["a"], ["b"]], {name: 2})
    assert f"ResourceQuota team/gpus has no room: it needs 1 of {name}, limited to 2: wait" in team.told("c")


def test_freed_room_goes_by_priority_and_then_age_and_not_to_a_newcomer(team):
    team.quota({GPU: 1})
    for name, priority in (("a", 0), ("old", 0), ("young", 0), ("urgent", 9)):
        team.create(name, priority=priority)
    team.end("a")
    team.create("newcomer")
    assert team.queued() == [["urgent"]]
    team.end("urgent")
    assert team.queued() == [["old"]]


def test_a_quota_binds_pods_that_waited_before_it_and_lets_go_when_raised_or_deleted(team):
    for each in "abcd":
        team.create(each)
    team.start("d")
    team.quota({GPU: 2})
    assert (team.queued(), team.used()) == ([["a"]], {GPU: 2})
    team.quota({GPU: 3})
    assert team.queued() == [["a"], ["b"]]
    team._remove("resource_quotas", "gpus")
    assert team.queued() == [["a"], ["b"], ["c"]]
    assert team.leader.pods.resource_quotas.usage_in("team") is None


def test_a_new_leader_counts_what_runs_before_it_admits_more(team):
    team.quota({GPU: 1})
    team.create("z")
    team.start("z")
    team.create("a")
    old = team.informers
    team._lead()
    for kind in ("queues", "classes", "pods", "claims", "resource_quotas"):
        for each in getattr(old, kind).objects.values():
            team._put(kind, each)
    assert (team.queued(), team.used()) == ([], {GPU: 1})


def test_pods_of_the_device_plugin_and_pods_with_slice_annotations_count_too(team):
    team.create("before", container(section="requests", gpu=2, gpumem=1000), converted=False)
    team.quota({GPU: 3, MEMORY: 9000})
    team.create("a", pod=sliced(memory="1Gi"))
    team.create("b", pod=sliced(memory="1Gi"))
    assert (team.queued(), team.used()) == ([["a"]], {GPU: 3, MEMORY: 3024})


def test_a_teams_own_claims_are_not_counted(team):
    team.quota({GPU: 0})
    team.add("own")
    assert team.queued() == [["own"]]


def test_two_gangs_do_not_each_take_half_of_the_quota(team):
    team.quota({GPU: 4})
    for name in ("a1", "b1", "a2", "b2", "a3", "b3"):
        team.create(name, labels={"gpuslice.dev/gang": name[0], "gpuslice.dev/gang-size": "3"})
    assert team.queued() == [["a1", "a2", "a3"]]
    assert "the 3 pods of its gang need 3 of" in team.told("b1")
    for name in ("a1", "a2", "a3"):
        team.end(name)
    assert team.queued() == [["b1", "b2", "b3"]]


def test_hamis_entries_are_sums_over_gpus_and_kubernetes_are_what_was_written(team):
    hard = {
        MEMORY: 24000,
        CORES: 200,
        "requests.nvidia.com/gpumem": 24000,
        "requests.nvidia.com/gpu.shared": 1,
    }
    team.quota(hard | {"requests.nvidia.com/mig-1g.10gb": 1, "requests.cpu": 1})
    team.create("a", container(section="requests", gpu=2, gpumem=5000, gpucores=30))
    team.create("b", container(section="requests", gpu=0, gpumem=1000, **{"gpu.shared": 1}))
    team.create("c", container(section="requests", gpu=2, gpumem=7000))
    assert team.queued() == [["a"], ["b"]]
    assert list(team.used().values()) == [60, 11000, 1, 6000, 0]


def test_a_whole_gpu_counts_as_the_largest_until_it_is_chosen(team):
    team.quota({MEMORY: 40000})
    team.create("a")
    team.create("b")
    assert team.queued() == [["a"]]
    team.start("a", memory="10Gi")
    assert team.queued() == [["b"]]


def test_a_resize_stays_within_the_quota(team):
    team.quota({MEMORY: 6144})
    team.create("a", container(section="requests", gpumem=4096))
    team.start("a", memory="4Gi")
    (held,) = slices_of(team.informers.claims.objects["team/a"])
    check = team.leader.resizer._grants.check
    assert check([(held, held.size_after(Resize(memory=6 * GIB)))]) is None
    assert "a further 3072 of" in check([(held, held.size_after(Resize(memory=7 * GIB)))]).message


def test_a_pod_that_outlasts_its_grace_period_stops_counting(team):
    team.quota({GPU: 1})
    team.create("a")
    team.start("a")
    team.create("b")
    team.delete("a", grace=30)
    team.wait(25)
    assert team.queued() == []
    team.wait(10)
    assert team.queued() == [["b"]]


def of_priority(operator, *values):
    return {
        "scopeSelector": {
            "matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]
        }
    }


ELSEWHERE = {"weight": 1, "podAffinityTerm": {"namespaceSelector": {}}}
HIGH, LOW = {"priorityClassName": "high"}, {"priorityClassName": "low"}


@pytest.mark.parametrize(
    ("scope", "inside", "outside"),
    [
        ({"scopes": ["Terminating"]}, {"activeDeadlineSeconds": 5}, {}),
        ({"scopes": ["NotTerminating"]}, {}, {"activeDeadlineSeconds": 5}),
        ({"scopes": ["NotBestEffort"]}, {"resources": {"limits": {"cpu": "1"}}}, {}),
        ({"scopes": ["BestEffort"]}, {}, {"resources": {"requests": {"memory": "1"}}}),
        (of_priority("In", "high"), HIGH, LOW),
        (of_priority("NotIn", "high"), {}, HIGH),
        (of_priority("Exists"), LOW, {}),
        (of_priority("DoesNotExist"), {}, LOW),
        ({"scopes": ["Terminating"]} | of_priority("In", "high"), HIGH | {"activeDeadlineSeconds": 5}, HIGH),
        (
            {"scopes": ["CrossNamespacePodAffinity"]},
            {"affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [ELSEWHERE]}}},
            {},
        ),
    ],
)
def test_a_scoped_quota_binds_only_its_pods(team, scope, inside, outside):
    team.quota({GPU: 0}, **scope)
    team.create("inside", **inside)
    team.create("outside", **outside)
    assert team.queued() == [["outside"]]
    assert "ask for less" in team.told("inside")


def test_a_quota_on_nvidias_class_counts_each_converted_claim_once(team):
    name = "gpu.nvidia.com.deviceclass.resource.k8s.io/devices"
    team.quota({name: 3})
    team.put_claim("theirs", manifests.claim("", nvidia_request()))
    for each in ("shared", "other"):
        team.put_claim(
            each, converter().convert_claim(manifests.claim("", nvidia_request(count=2)), opted_in=True)[0]
        )
    for pod, claim in (("a", "shared"), ("b", "shared"), ("c", "other")):
        team.create(pod, pod=manifests.pod(pod, claims=[claim]))
    assert (team.queued(), team.used()) == ([["a"], ["b"]], {name: 3})
    for each in "ab":
        team._remove("pods", each)
    assert team.queued() == [["c"]]


def test_nothing_is_remembered_of_pods_that_have_gone(team):
    team.quota({GPU: 1})
    for each in "ab":
        team.create(each)
    team.start("a")
    team.delete("a")
    for each in "ba":
        team.end(each)
    tracker = team.leader.pods.resource_quotas
    assert team.used() == {GPU: 0}
    assert not (tracker.usage_in("team").charges or tracker._blocked_in or tracker._terminating)


@pytest.mark.parametrize(
    ("name", "shown", "written", "converted", "wanted"),
    [
        pytest.param(GPU, 0, {}, True, {GPU: 1}, id="Kubernetes has erased it"),
        pytest.param(GPU, 2, {GPU: 2}, False, {GPU: 1}, id="our own figure is lowered"),
        pytest.param(GPU, 2, {GPU: 1}, True, {}, id="the API server is storing a pod"),
        pytest.param(MEMORY, 2, {}, False, {MEMORY: 1}, id="an earlier leader's figure"),
        pytest.param(MEMORY, 0, {}, False, {}, id="HAMi's namespace"),
    ],
)
def test_the_status_is_corrected_without_undoing_kubernetes_own_count(
    name, shown, written, converted, wanted
):
    quota = convert({"status": {"hard": {name: "9"}, "used": {name: str(shown)}}}, ResourceQuota)
    assert corrections(quota, {name: 1}, written, converted=converted) == wanted
