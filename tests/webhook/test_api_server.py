"""Slice annotations, NVIDIA's classes and ResourceQuotas, through the chart and a real API server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuslice.sandbox.chart import CONTROLLER, install_without_pods, local_controller
from gpuslice.sandbox.cluster import CommandFailed
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from tests.controller.manifests import Tenant, claim, job, pod, template
from tests.controller.test_admission import send
from tests.convert.builders import container, old_pod
from tests.webhook.builders import deployment, nvidia_class, nvidia_request, resource_quota, sliced

pytestmark = pytest.mark.cluster

GPU, MEMORY = "requests.nvidia.com/gpu", "limits.nvidia.com/gpumem"


@pytest.fixture
def tenant(plane, namespace):
    return Tenant(plane, namespace)


def refusal(tenant, manifest):
    try:
        tenant.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(manifest))
    except CommandFailed as error:
        return str(error)
    return ""


def opt_in(tenant):
    tenant.plane.kubectl("label", "namespace", tenant.namespace, "gpuslice.dev/convert=true")
    tried = old_pod(container(gpu=1))
    tenant.until(lambda: "resourceClaims" in send(tenant, tried)[1]["spec"], "the label to be seen")


class TestWithTheController:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def controller(plane):
        nodes, values = Hollow(gpus="2xA100,2xL4,A100:3g.40gb+2g.20gb"), {"deviceClass.nvidia": True}
        with hollow_nodes(plane, nodes), local_controller(plane, values=values) as processes:
            yield
            assert "Traceback" not in processes.log(CONTROLLER).read_text()

    def test_ranks_get_slices_by_annotation_in_any_namespace(self, tenant):
        tenant.apply(job("ranks", sliced(memory="25%", rank_weights="1,3", total_compute="80"), 2))
        tenant.all_bound(2)
        held = [each["consumedCapacity"] for each in tenant.results()]
        assert sorted(each["compute"] for each in held) == ["20", "60"]
        assert {each["memory"] for each in held} in ({"20288Mi"}, {"5640Mi"})
        tenant.clear_out()

    def test_a_pod_can_be_applied_again_and_copied_but_its_annotations_cannot_change(self, tenant):
        for _ in range(2):
            send(tenant, sliced(memory="1Gi"), verb=["apply"])
        tenant.apply(old_pod(container(), name="plain"))
        tenant.bound("app")
        for name in ("app", "plain"):
            with pytest.raises(CommandFailed, match="read only when a pod is created"):
                tenant.kubectl("annotate", "--overwrite", "pod", name, "gpuslice.dev/memory=2Gi")
        tenant.kubectl(
            "debug", "app", "--copy-to=copy", "--image=none", "--keep-annotations", "--profile=general"
        )
        tenant.bound("copy")
        assert [each["consumedCapacity"]["memory"] for each in tenant.results()] == ["1Gi"] * 2
        tenant.clear_out()

    def test_mistakes_are_told_to_whoever_applies_the_workload(self, tenant):
        misplaced = deployment(old_pod(container())) | {"metadata": sliced(memory="1Gi")["metadata"]}
        inner = {"spec": job("app", sliced(memroy="1Gi"), 1)["spec"]}
        nightly = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "app"}}
        nightly["spec"] = {"schedule": "@daily", "jobTemplate": inner}
        assert "did you mean 10Gi" in refusal(tenant, deployment(sliced(memory="10")))
        assert "does not reach its pods" in refusal(tenant, misplaced)
        for misspelt in (nightly, sliced(memroy="1Gi")):
            assert "did you mean gpuslice.dev/memory" in refusal(tenant, misspelt)
        opt_in(tenant)
        (warning,), _ = send(tenant, deployment(old_pod(container(gpucores=30))))
        assert "whole GPU" in warning

    def test_a_quota_binds_pods_that_are_created_at_once_and_shows_their_use(self, tenant):
        def shows(gpus, memory):
            used = {GPU: gpus, MEMORY: memory}
            tenant.until(lambda: tenant.get("resourcequota", "gpus")["status"].get("used") == used, str(used))

        opt_in(tenant)
        tenant.apply(resource_quota({GPU: 2, MEMORY: 24000}))
        with ThreadPoolExecutor(6) as pool:
            list(
                pool.map(
                    tenant.apply, (old_pod(container(gpu=1, gpumem=1001), name=name) for name in "abcdef")
                )
            )
        first = tenant.all_bound(2)
        for name in set("abcdef") - first.keys():
            assert "ResourceQuota" in tenant.event(name, "OverResourceQuota")
        shows("2", "2002")
        tenant.finish(min(first))
        tenant.all_bound(3)
        shows("2", "2002")
        tenant.clear_out()
        shows("0", "0")

    def test_a_pod_that_is_given_a_whole_gpu_for_less_gets_an_event(self, tenant):
        opt_in(tenant)
        tenant.apply(old_pod(container(gpucores=30)))
        assert "whole GPU" in tenant.event("app", "ConvertedToWholeGPU")
        tenant.clear_out()

    def test_claims_on_nvidias_classes_work_unchanged(self, tenant):
        large = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) < 0"
        by_model = template(
            "l4", nvidia_request(f"NVIDIA.cudaComputeCapability == semver('8.9.0') && {large}")
        )
        instance = claim("mig", nvidia_request("NVIDIA.profile == '2g.20gb'", "mig.nvidia.com"))
        (warning,), _ = send(tenant, by_model, instance, verb=["apply"])
        assert "the driver's reserve" in warning
        assert send(tenant, by_model, instance, verb=["apply"])[0] == []
        tenant.apply(pod("app", "l4", claims=["mig"]))
        tenant.bound("app")
        assert sorted(each["device"] for each in tenant.results()) in (
            [gpu, "gpu-4-mig-2-0"] for gpu in ("gpu-2", "gpu-3")
        )
        assert (
            tenant.get("resourceclaimtemplate", "l4")["spec"]["spec"]["devices"]["requests"][0]["exactly"][
                "deviceClassName"
            ]
            == "gpu.nvidia.com"
        )
        (warning,), _ = send(tenant, template("brand", nvidia_request("NVIDIA.brand == 'Tesla'")))
        assert "its claims will be refused" in warning
        tenant.clear_out()

    def test_nvidias_driver_keeps_its_claims_outside_converted_namespaces(self, tenant):
        def stored():
            return json.dumps(send(tenant, claim("any", nvidia_request()))[1]["spec"])

        tenant.plane.apply(nvidia_class())
        tenant.until(lambda: "gpu.nvidia.com" in stored(), "the class to be seen")
        opt_in(tenant)
        assert "gpuslice.dev" in stored()
        tenant.apply(template("theirs", nvidia_request()), pod("app", "theirs"))
        tenant.bound("app")
        tenant.clear_out()


def test_no_pod_starts_without_its_slice_whatever_has_become_of_the_webhook(plane, tenant):
    def refuses(words):
        tenant.until(lambda: words in refusal(tenant, sliced(memory="1Gi")), words)
        assert (
            refusal(tenant, old_pod(container())) == refusal(tenant, deployment(old_pod(container()))) == ""
        )

    install_without_pods(plane)
    refuses("slice.gpuslice.dev")
    plane.kubectl("delete", "mutatingwebhookconfiguration", "gpuslice")
    refuses("webhook did not give it one")
    tenant.apply(deployment(sliced(name="earlier", memory="1Gi")))
    install_without_pods(plane, {"controller.enabled": False})
    refuses("turned off")
    assert "turned off" in refusal(tenant, deployment(sliced(memory="1Gi")))
    tenant.apply(deployment(sliced(name="earlier", memory="1Gi"), replicas=0))
