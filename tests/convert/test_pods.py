import copy
import json
import re

import pytest

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import GIB
from gpuslice.manifests.conversion.extended_resources import RESOURCE
from gpuslice.manifests.conversion.fractions import ANNOTATION
from gpuslice.manifests.conversion.gpu_request import GpuRequest, template, template_name
from gpuslice.manifests.conversion.pods import Options, convert_pod
from gpuslice.manifests.conversion.record import read_enlarged, read_record, write_record
from gpuslice.sandbox.chart import chart_directory
from tests.convert.builders import container, old_pod

FORCE = {"GPU_CORE_UTILIZATION_POLICY": "FORCE"}


def converted(*containers, options=None, **pod):
    return convert_pod(old_pod(*containers, **pod), "app", options or Options())


def claims_by_container(result):
    spec = result.pod["spec"]
    return {
        each["name"]: [claim["name"] for claim in each["resources"].get("claims", ())]
        for each in spec.get("initContainers", []) + spec["containers"]
    }


MEANINGS = {
    "a count is whole GPUs": (container(gpu="2"), GpuRequest(count=2), None),
    "a request stands for a limit": (container(section="requests", gpu=1), GpuRequest(), None),
    "gpumem is MiB on each GPU": (container(gpu=2, gpumem="3k"), GpuRequest(count=2, memory=3000), None),
    "gpumem alone implies one GPU": (container(gpumem=100), GpuRequest(memory=100), None),
    "gpucores is a guarantee": (container(gpumem=100, gpucores=30), GpuRequest(memory=100, compute=30), None),
    "and a limit if forced": (
        container(gpumem=100, gpucores=30, env=FORCE),
        GpuRequest(memory=100, compute=30, limit=30),
        None,
    ),
    "zero is unset": (container(gpu=1, gpumem=0, gpucores=0, gpumem_percentage=0), GpuRequest(), None),
    "all the memory is a whole GPU": (container(gpumem_percentage=100), GpuRequest(), None),
    "all the cores are a whole GPU": (container(gpumem=100, gpucores=100), GpuRequest(), "no longer limited"),
    "cores without memory": (container(gpucores=30, env=FORCE), GpuRequest(limit=30), "sets no memory"),
    "a percentage of an unknown card": (container(gpumem_percentage=50), GpuRequest(), "gets a whole GPU"),
    "gpumem outranks a percentage": (
        container(gpumem=5, gpumem_percentage=50),
        GpuRequest(memory=5),
        "outranks",
    ),
    "time slices are whole GPUs": (container(**{"gpu.shared": 1}), GpuRequest(), "sets no memory"),
    "unless they have memory": (container(gpumem=9, **{"gpu.shared": 1}), GpuRequest(memory=9), None),
    "priority is dropped": (container(gpu=1, priority=0), GpuRequest(), "priority has no equivalent"),
    "MIG": (container(**{"mig-1g.10gb": 2}), GpuRequest(count=2, profile="1g.10gb"), "DeviceClass mig"),
    "MIG with media engines": (container(**{"mig-1g.10gb.me": 1}), GpuRequest(profile="1g.10gb+me"), "mig"),
}


@pytest.mark.parametrize(("given", "ask", "note"), MEANINGS.values(), ids=MEANINGS)
def test_resources_keep_their_meaning(given, ask, note):
    before = copy.deepcopy(given)
    result = converted(given)
    assert list(result.requests.values()) == [ask]
    assert [note in each for each in result.notes] == [True] * bool(note)
    assert result.pod["spec"]["containers"][0]["resources"] == {"claims": [{"name": "gpu"}]}
    assert given == before
    assert convert_pod(result.pod, "app", Options()) is None


def test_a_percentage_is_taken_of_the_memory_given():
    result = converted(container(gpumem_percentage=25), options=Options(gpu_memory=80 * GIB))
    assert (result.requests, result.notes) == ({"app-gpu-20gi": GpuRequest(memory=20480)}, ())


def test_hamis_annotations_move_into_the_claim_or_are_told_of():
    annotations = {
        "nvidia.com/use-gputype": "A100, NVIDIA-Tesla V100",
        "nvidia.com/nouse-gpuuuid": "GPU-1",
        "nvidia.com/numa-bind": "true",
        "hami.io/gpu-scheduler-policy": "spread",
    }
    result = converted(container(gpu=2), annotations=annotations, schedulerName="hami-scheduler")
    (ask,) = result.requests.values()
    assert ask == GpuRequest(
        count=2, models=("A100", "Tesla V100"), whole_words=True, not_uuids=("GPU-1",), one_numa_node=True
    )
    assert result.pod["metadata"]["annotations"] == {"hami.io/gpu-scheduler-policy": "spread"}
    assert "schedulerName" not in result.pod["spec"]
    assert "gpu-scheduler-policy has no equivalent" in result.notes[-1]


def test_a_pod_that_asks_for_no_gpu_is_left_alone():
    assert converted(container(gpu=0), container("nic", hostdev=1), {"name": "bare"}) is None


SHARING = {
    "containers have a claim each": ([], [1, 1], {"a": ["gpu"], "b": ["gpu-2"]}),
    "an init container uses a later one's": ([1], [2], {"i0": ["gpu"], "a": ["gpu"]}),
    "or those of several": ([2], [1, 1], {"i0": ["gpu-2", "gpu"], "a": ["gpu"], "b": ["gpu-2"]}),
    "and adds only what they lack": ([3], [1], {"i0": ["gpu", "gpu-2"], "a": ["gpu"]}),
    "init containers take turns": ([1, 1], [0], {"i0": ["gpu"], "i1": ["gpu"], "a": []}),
}


@pytest.mark.parametrize(("inits", "apps", "claims"), SHARING.values(), ids=SHARING)
def test_a_pod_holds_as_many_gpus_as_it_did_under_the_device_plugin(inits, apps, claims):
    result = converted(
        *(container(name, gpu=count) for name, count in zip("ab", apps, strict=False)),
        init=[container(f"i{at}", gpu=count) for at, count in enumerate(inits)],
    )
    assert claims_by_container(result) == claims
    held = [
        result.requests[each["resourceClaimTemplateName"]] for each in result.pod["spec"]["resourceClaims"]
    ]
    assert sum(each.count for each in held) == max([sum(apps), *inits])


def test_a_sidecar_keeps_its_gpu_from_the_init_containers_after_it():
    init = [container("before", gpu=1), container("sidecar", sidecar=True, gpu=1), container("after", gpu=1)]
    claims = claims_by_container(converted(container("a"), init=init))
    assert claims["before"] == claims["sidecar"] != claims["after"]


def test_an_init_container_does_not_squeeze_into_a_smaller_slice():
    init = [container("small", gpumem=512), container("large", gpumem=4096)]
    result = converted(container("a", gpumem=1024), init=init)
    assert claims_by_container(result) == {"small": ["gpu"], "large": ["gpu-2"], "a": ["gpu"]}
    assert ["'large' needs more" in each for each in result.notes] == [True]


def test_the_pods_own_claims_and_other_resources_stay():
    given = container(gpu=1)
    given["resources"] |= {"requests": {"cpu": 1, "nvidia.com/gpu": "1"}, "claims": [{"name": "gpu"}]}
    result = converted(given, resourceClaims=[{"name": "gpu", "resourceClaimName": "nic"}])
    assert result.pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": 1},
        "claims": [{"name": "gpu"}, {"name": "gpu-2"}],
    }
    assert [each["name"] for each in result.pod["spec"]["resourceClaims"]] == ["gpu", "gpu-2"]


UNEQUAL = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": 2}, "requests": {"nvidia.com/gpu": 1}}}


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (old_pod(container(gpu=0.5)), "container 'main': nvidia.com/gpu is 0.5: write a whole number"),
        (old_pod(container(gpu=-1)), "whole number"),
        (old_pod(container(gpu="${GPUS}")), "whole number"),
        (old_pod(container(gpu=[1])), "whole number"),
        (old_pod(container(gpu=10**9)), "up to 32"),
        (old_pod(container(gpumem="4Gi")), "MiB, such as 4096 for 4Gi"),
        (old_pod(container(gpucores=101)), "up to 100"),
        (old_pod(container(**{"mig-huge": 1})), "names no MIG profile"),
        (old_pod(UNEQUAL), "make them equal"),
        (old_pod(*[container(gpu=1)] * 33), "over 32 claims"),
        (old_pod(container(gpu=1), annotations={"nvidia.com/use-gputype": '") || ("'}), "use-gputype"),
        (old_pod(container(gpu=1), resourceClaims="gpu"), "not a list"),
    ],
)
def test_what_has_no_meaning_is_refused_with_its_mend(pod, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        convert_pod(pod, "app", Options())


def test_different_asks_never_share_a_templates_name():
    asks = [
        GpuRequest(),
        GpuRequest(count=2),
        GpuRequest(limit=5),
        GpuRequest(memory=5),
        GpuRequest(memory=5, compute=5),
        GpuRequest(models=("a",)),
    ]
    asks += [GpuRequest(models=("a",), whole_words=True), GpuRequest(memory=5, on_larger_cards=((50, 9),))]
    asks += [GpuRequest(not_models=("a",)), GpuRequest(profile="1g.5gb+me"), GpuRequest(profile="1g.5gb-me")]
    names = {
        template_name("app", ask, device_class) for ask in asks for device_class in ("gpuslice.dev", "b")
    }
    assert len(names) == 2 * len(asks)


def test_a_record_of_version_1_still_names_its_pods_templates():
    record = '{"version":1,"asks":[{"count":2,"memory":4096,"compute":30,"limit":30,"models":["A100"]},{}]}'
    names = ["gpuslice-2xgpu-4gi-30-max30-1ff3a6b8", "gpuslice-gpu"]
    claims = [{"name": "gpu", "resourceClaimTemplateName": name} for name in names]
    pod = {
        "metadata": {"annotations": {"gpuslice.dev/converted": record}},
        "spec": {"resourceClaims": claims},
    }
    requests = read_record(convert(pod, Pod))
    assert list(requests) == names
    assert 'matches(\\"(?i)A100\\")' in json.dumps(template({}, requests[names[0]]))


def test_the_record_keeps_why_a_small_request_became_a_whole_gpu():
    result = converted(container(gpumem_percentage=50, priority=1))
    record = write_record(result.requests.values(), result.enlarged)
    (note,) = read_enlarged(convert({"metadata": {"annotations": {"gpuslice.dev/converted": record}}}, Pod))
    assert "gpumem-percentage is part of a card of unknown size, so it gets a whole GPU" in note


def test_a_requests_own_class_outranks_the_default():
    request = GpuRequest(device_class="spread")
    assert template_name("app", request) == template_name("app", GpuRequest(), "spread")
    assert template({}, request) == template({}, GpuRequest(), "spread") != template({}, GpuRequest())


def test_the_chart_calls_the_webhook_for_exactly_the_resources_that_it_converts():
    chart = (chart_directory() / "templates" / "webhook.yaml").read_text()
    assert f"'^{RESOURCE.pattern}$'" in chart
    assert f"'^{ANNOTATION.pattern}$'" in chart
