"""What the webhook makes of a pod's slice annotations, and tells whoever applies a workload."""

import copy

import pytest

from gpuslice.api.core import Namespace, Pod
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import GIB
from gpuslice.api.resource import DeviceClass, ResourceClaimTemplate
from gpuslice.controller.webhook.convert import Converter
from gpuslice.controller.webhook.gate import GateInjector
from gpuslice.controller.webhook.workloads import WorkloadChecker
from gpuslice.manifests import slices
from gpuslice.manifests.conversion.cards import Card
from gpuslice.manifests.conversion.gpu_request import GpuRequest
from gpuslice.manifests.conversion.record import read_record
from gpuslice.sandbox.chart import chart_directory
from tests.controller.manifests import device_class, job, nic_class, request, template
from tests.convert.builders import container, old_pod
from tests.webhook.builders import deployment, sliced

OURS = 'device.driver == "gpuslice.dev"'
L4 = Card("NVIDIA L4", 24 * GIB)


def converter(cards=(L4,)):
    classes = [device_class("gpuslice.dev", OURS), device_class("capped", OURS), nic_class()]
    nic = convert(template("nic", request(device_class="nic")), ResourceClaimTemplate)
    by_name = {each["metadata"]["name"]: convert(each, DeviceClass) for each in classes}
    injector = GateInjector(by_name, {"team/nic": nic}, ["gpuslice.dev"])
    return Converter({"legacy": Namespace()}, cards, injector)


def admitted(pod):
    return converter().add_slice(pod, "team")[0]


def warnings_on(pod):
    return converter().add_slice(pod, "team")[1]


def requests_of(pod):
    return list(read_record(convert(pod, Pod)).values())


def users(pod):
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    return [
        each["name"]
        for each in containers
        if {"name": "gpuslice"} in each.get("resources", {}).get("claims", [])
    ]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"memory": "10Gi", "compute": "25"}, GpuRequest(memory=10240, compute=25)),
        (
            {"memory": " 1.5Gi ", "compute": "25%", "compute_limit": "60"},
            GpuRequest(memory=1536, compute=25, limit=60),
        ),
        ({"memory": "1G", "compute": "", "container": ""}, GpuRequest(memory=954)),
        ({"memory": "25%"}, GpuRequest(memory=6144)),
        ({"memory": "100%", "compute": "50"}, GpuRequest()),
        ({"memory": "1Gi", "class": "capped"}, GpuRequest(memory=1024, device_class="capped")),
        ({"memory": "1Gi", "class": "gpuslice.dev"}, GpuRequest(memory=1024)),
    ],
)
def test_annotations_become_one_claim(options, wanted):
    pod = sliced(**options)
    before = copy.deepcopy(pod)
    made = admitted(pod)
    assert (requests_of(made), users(made), pod) == ([wanted], ["main"], before)
    (name,) = read_record(convert(made, Pod))
    assert slices.is_slice_of(convert(made, Pod), name, wanted)
    assert not slices.is_slice_of(convert(made, Pod), name, GpuRequest(count=8))


def test_the_taint_of_gpu_nodes_is_tolerated_unless_the_pod_says_how():
    pod = sliced(memory="1Gi")
    assert [each["key"] for each in admitted(pod)["spec"]["tolerations"]] == ["nvidia.com/gpu"]
    pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "value": "spot"}]
    assert admitted(pod)["spec"]["tolerations"] == pod["spec"]["tolerations"]


def test_labels_will_do_and_outrank_annotations():
    pod = sliced(memory="1Gi", compute="10")
    pod["metadata"]["labels"] = {"gpuslice.dev/memory": "2Gi"}
    assert requests_of(admitted(pod)) == [GpuRequest(memory=2048, compute=10)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compute": "25"}, "no gpuslice.dev/memory"),
        ({"memory": ""}, "no gpuslice.dev/memory"),
        ({"memory": "16384"}, r"did you mean 16384Mi \(16Gi\)"),
        ({"memory": "10GB"}, "write 10Gi"),
        ({"memory": "512m"}, "did you mean 512Mi"),
        ({"memory": "0.5"}, "did you mean 50%"),
        ({"memory": "0"}, "from 1Mi"),
        ({"memory": "-1Gi"}, "from 1Mi"),
        ({"memory": "1e999"}, "from 1Mi"),
        ({"memory": "150%"}, "up to 100"),
        ({"memory": "1Gi", "compute": "0.25"}, "did you mean 25"),
        ({"memory": "1Gi", "compute": "200"}, "from 1 to 100"),
        ({"memory": "1Gi", "compute": 25}, "in quotes"),
        ({"memory": "1Gi", "compute": "50", "compute_limit": "20"}, "above gpuslice.dev/compute-limit"),
        ({"memory": "1Gi", "class": 'a" || true'}, "name a DeviceClass"),
        ({"memory": "1Gi", "class": "nic"}, "another driver's class"),
        ({"memory": "1Gi", "container": "mian"}, "did you mean main"),
    ],
)
def test_a_bad_value_is_refused_with_its_fix(options, words):
    with pytest.raises(BadInput, match=words):
        admitted(sliced(**options))


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *((key, "memory") for key in ("gpuslice.dev/memroy", "gpuslice.io/memory", "gpu-slice.dev/memory")),
        *((key, "memory") for key in ("gpuslice/mem", "gpuslice.dev/gpu-memory", "gpuslice.dev/Memory")),
        ("gpuslice.dev/computeLimit", "compute-limit"),
        ("gpuslice.dev/containers", "container"),
    ],
)
def test_a_key_that_is_nearly_right_is_refused(key, meant):
    with pytest.raises(BadInput, match=f"did you mean gpuslice.dev/{meant}[?]"):
        admitted(old_pod(container(), annotations={key: "1"}))


@pytest.mark.parametrize(
    "key",
    [
        "gpuslice.dev/total-compute",
        "gpuslice.dev/resize",
        "gpuslice.dev/waiting",
        "gpuslice.dev/replaced",
        "example.com/memory",
    ],
)
def test_other_keys_are_left_alone(key):
    pod = old_pod(container(), annotations={key: "1"})
    assert admitted(pod) == pod


def test_a_key_given_as_a_resource_is_refused():
    with pytest.raises(BadInput, match="is not a resource"):
        admitted(old_pod({"name": "main", "resources": {"limits": {"gpuslice.dev/memory": "1Gi"}}}))


def test_a_percentage_is_refused_while_there_is_no_gpu():
    with pytest.raises(BadInput, match="write an amount"):
        converter(cards=()).add_slice(sliced(memory="50%"), "team")


def test_a_second_request_for_a_gpu_is_refused_unless_it_is_zero():
    with pytest.raises(BadInput, match=r"nvidia\.com/gpu"):
        admitted(sliced(container(gpu=1), memory="1Gi"))
    assert users(admitted(sliced(container(gpu=0), memory="1Gi"))) == ["main"]


def test_other_claims_are_kept_and_one_that_may_be_a_gpu_is_warned_of():
    def claiming(name):
        pod = sliced({"name": "main", "resources": {"claims": [{"name": name}]}}, memory="1Gi")
        pod["spec"]["resourceClaims"] = [{"name": name, "resourceClaimTemplateName": name}]
        return pod

    made = admitted(claiming("nic"))
    assert made["spec"]["containers"][0]["resources"]["claims"] == [{"name": "nic"}, {"name": "gpuslice"}]
    assert warnings_on(claiming("nic")) == []
    assert "keep only one" in warnings_on(claiming("big"))[0]
    with pytest.raises(BadInput, match="rename it"):
        admitted(claiming("gpuslice"))


def test_named_containers_share_the_slice():
    pod = sliced(container("proxy"), container("app"), memory="1Gi", container="setup, app")
    pod["spec"]["initContainers"] = [{"name": "setup"}]
    assert (users(admitted(pod)), warnings_on(pod)) == (["setup", "app"], [])


def test_the_default_is_kubectls_container_or_else_the_first_that_was_not_injected():
    pod = sliced(container("proxy"), container("app"), memory="1Gi")
    assert users(admitted(pod)) == ["proxy"]
    assert "only its first container, proxy" in warnings_on(pod)[0]
    injected = copy.deepcopy(pod)
    injected["metadata"]["managedFields"] = [
        {"fieldsV1": {"f:spec": {"f:containers": {'k:{"name":"app"}': {}}}}}
    ]
    pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"] = "app"
    for each in (pod, injected):
        assert (users(admitted(each)), warnings_on(each)) == (["app"], [])


def test_a_second_call_changes_nothing_even_after_a_sidecar_was_put_first():
    made = admitted(sliced(memory="1Gi"))
    made["spec"]["containers"].insert(0, {"name": "proxy"})
    assert admitted(made) == made


def test_an_edited_copy_gets_the_new_slice_in_place_of_the_old():
    made = admitted(sliced(container("a"), container("b"), memory="1Gi"))
    made["metadata"]["annotations"] |= {"gpuslice.dev/memory": "2Gi", "gpuslice.dev/container": "b"}
    again = admitted(made)
    assert (requests_of(again), users(again)) == ([GpuRequest(memory=2048)], ["b"])
    assert len(again["spec"]["resourceClaims"]) == 1


def test_the_chart_has_the_same_keys_and_pattern():
    text = "".join(each.read_text() for each in (chart_directory() / "templates").iterdir())
    assert str(list(slices.KEYS)) in text
    assert f"'{slices.LIKE_OURS.pattern}'" in text


def review(workload, old=None, namespace="team", **options):
    return WorkloadChecker(converter(**options)).review(workload, old, namespace)


def test_a_workload_is_refused_for_a_new_mistake_and_warned_of_an_old_one():
    wrong = deployment(sliced(memory="10"))
    for old in (None, deployment(sliced(memory="10Gi"))):
        with pytest.raises(BadInput, match=r"Deployment app: spec\.template: .*did you mean 10Gi"):
            review(wrong, old)
    assert len(review(wrong | {"spec": wrong["spec"] | {"replicas": 0}}, wrong)) == 1


def test_annotations_on_the_workload_itself_are_refused_unless_its_pods_have_them_too():
    metadata = sliced(memory="1Gi")["metadata"]
    with pytest.raises(BadInput, match=r"put it in spec\.template\.metadata\.annotations"):
        review(deployment(old_pod(container())) | {"metadata": metadata})
    assert review(deployment(sliced(memory="1Gi")) | {"metadata": metadata}) == []
    inner = job("app", old_pod(container()), 1) | {"metadata": metadata}
    with pytest.raises(BadInput, match=r"in spec\.jobTemplate\.metadata does not reach"):
        review({"apiVersion": "batch/v1", "kind": "CronJob", "spec": {"jobTemplate": inner}})


def test_what_an_operator_or_a_new_node_may_put_right_is_only_warned_of():
    groups = {"workerGroupSpecs": [{"template": sliced(memory="10")}]}
    (warning,) = review({"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": groups})
    assert "spec.workerGroupSpecs[0].template" in warning
    assert "refused for now" in review(deployment(sliced(memory="50%")), cards=())[0]
    assert "did you mean capped" in review(deployment(sliced(**{"memory": "1Gi", "class": "caped"})))[0]


def test_a_converted_namespaces_workload_is_told_what_its_pods_would_be():
    bad, whole = (deployment(old_pod(each)) for each in (container(gpumem="4Gi"), container(gpucores=30)))
    assert "cannot be converted" in review(bad, namespace="legacy")[0]
    assert "whole GPU" in review(whole, namespace="legacy")[0]
    assert review(bad) == []


def test_a_job_with_a_slice_is_warned_of_its_deadline():
    hurried = job("train", sliced(memory="1Gi"), 1, activeDeadlineSeconds=20)
    assert len(WorkloadChecker(converter()).deadline_warnings(hurried, "team")) == 1
