"""Whatever looks like a GPU request is named, and nothing else is."""

import pytest
import yaml

from tests.convert.builders import container, limited, old_pod, rewrite, workload

CUSTOM = "apiVersion: example.com/v1\nkind: Thing\n"


def with_limit(name, amount=1):
    return old_pod(limited(**{name: amount}))


REQUESTS = [
    *(
        (with_limit(name), name)
        for name in (
            *("nvidia.com/vgpu", "nvidia.com/GPU", "nvidia.com/a100", "nvidia/gpu", "gpu", "amd.com/gpu"),
            *("alpha.kubernetes.io/nvidia-gpu", "tencent.com/vcuda-core", "koordinator.sh/gpu-core"),
        )
    ),
    (old_pod(container(gpu=1), limited("b", **{"aliyun.com/gpu-mem": 2})), "aliyun.com/gpu-mem"),
    (
        workload("Deployment", old_pod({"name": "a"}), metadata={"annotations": {"gpu-fraction": "0.5"}}),
        "gpu-fraction",
    ),
    (old_pod({"name": "a"}, annotations={"nvidia.com/gpumem": "500"}), "nvidia.com/gpumem"),
    (old_pod(container(gpu=1), annotations={"gpuslice.dev/memory": "4Gi"}), "remove one"),
    ("model: {podAnnotations: {gpu-memory: '8192'}}", "gpu-memory"),
    ("kind: ResourceQuota\nspec: {hard: {limits.nvidia.com/gpumem: 4000}}", "nvidia.com/gpumem"),
    ("kind: ResourceQuota\nspec: {hard: {requests.nvidia.com/gpu: 0}}", "nvidia.com/gpu"),
    (
        "kind: ResourceQuota\nspec: {hard: {gpu.nvidia.com.deviceclass.resource.k8s.io/devices: 2}}",
        "gpu.nvidia.com",
    ),
    ("kind: ClusterQueue\nspec: {resources: [{name: nvidia.com/gpu, nominalQuota: 4}]}", "GPUQueue"),
    ("apiVersion: scheduling.run.ai/v2\nkind: Queue\nspec: {resources: {gpu: {quota: 4}}}", "GPUQueue"),
    (CUSTOM + "spec: {executor: {gpu: {name: nvidia.com/gpu, quantity: 1}}}", "spec.executor.gpu.name"),
    (CUSTOM + "spec: {conf: {spark.executor.resource.gpu.amount: '1'}}", "gpu.amount"),
    (CUSTOM + "spec: {gpuDevices: {value: 8}}", "gpuDevices"),
    (CUSTOM + "spec: {compute: {gpuPortionRequest: 0.5}}", "gpuPortionRequest"),
    (CUSTOM + "spec: {limits: {nvidia.com/gpu: '{{inputs.gpus}}'}}", "spec.limits"),
    (CUSTOM + "spec: {deviceClassName: mig.nvidia.com}", "mig.nvidia.com"),
    (CUSTOM + "spec: {deviceClassName: gpu.intel.com}", "only NVIDIA's"),
    ("servingEngine: {requestGPU: 1}", "requestGPU"),
    ("- {op: add, path: /spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}", "nvidia.com~1gpu"),
    *(
        ({"kind": "ConfigMap", "data": {"job": text}}, "the text under data.job")
        for text in (
            "limits:\n  nvidia.com/gpu: 2\n",
            '{"limits": {"nvidia.com/mig-1g.10gb": "{{n}}"}}',
            r"helm install --set resources.limits.nvidia\.com/gpu=1",
            "c.KubeSpawner.extra_resource_limits['nvidia.com/gpu'] = '1'",
            "annotations:\n  gpu-fraction: '0.5'\n",
            "exactly: {deviceClassName: gpu.nvidia.com}",
        )
    ),
]


@pytest.mark.parametrize(("manifest", "words"), REQUESTS)
def test_a_request_that_is_left_is_named_once(manifest, words):
    assert [words in each for each in rewrite(manifest).left] == [True]


TERM = {"matchExpressions": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
OTHERS = [
    *(
        with_limit(f"nvidia.com/{name}")
        for name in ("hostdev", "mlnxnics", "rdma_shared_a", "sriov_net", "ib0")
    ),
    with_limit("nvidia.com/gpu", 0),
    old_pod({"name": "a"}, tolerations=[{"key": "nvidia.com/gpu"}], affinity={"terms": [TERM]}),
    old_pod(
        {"name": "a", "args": ["--taint=nvidia.com/gpu=present:NoSchedule", "--gpu-memory-utilization=0.9"]}
    ),
    old_pod({"name": "a", "args": ["--gpu-memory=12"]}, nodeSelector={"nvidia.com/gpu.count": "8"}),
    old_pod({"name": "a"}, annotations={"gpuslice.dev/memory": "4Gi", "gpuslice.dev/gpu-memory": "79Gi"}),
    "kind: Node\nstatus: {capacity: {nvidia.com/gpu: 8}}",
    "kind: ResourceQuota\nspec: {hard: {gpuslice.dev.deviceclass.resource.k8s.io/devices: 2}}",
    "apiVersion: gpuslice.dev/v1alpha1\nkind: GPUQueue\nspec: {guarantee: {gpus: 4}}",
    CUSTOM + "spec: {gpu: true, gpus: 0, deviceClassName: compute-domain-daemon.nvidia.com}",
    "kind: CustomResourceDefinition\nspec: {description: 'such as nvidia.com/gpu: 1'}",
]


@pytest.mark.parametrize("manifest", OTHERS)
def test_what_only_mentions_gpus_is_passed_over(manifest):
    new = rewrite(manifest)
    assert (new.left, new.warnings) == ([], "")


def test_kubectls_copy_of_the_old_manifest_is_no_request():
    applied = {"kubectl.kubernetes.io/last-applied-configuration": '{"limits":{"nvidia.com/gpu":1}}'}
    assert rewrite(old_pod(container(gpu=1), annotations=applied)).left == []


def test_a_flood_of_places_is_summed_up():
    left = rewrite({"kind": "Thing", "spec": [{"limits": {"nvidia.com/gpu": 1}} for _ in range(500)]}).left
    assert (len(left), left[-1]) == (21, "480 more places ask for GPUs")


def test_the_command_never_says_that_there_is_nothing_to_convert_of_a_request(gpuslice):
    for manifest, _ in REQUESTS:
        ran = gpuslice(
            "convert", "-", stdin=manifest if isinstance(manifest, str) else yaml.safe_dump(manifest)
        )
        assert (ran.status, "nothing to convert" in ran.err) == (1, False)
