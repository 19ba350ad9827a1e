"""Conversion and warnings, through a real API server."""

import json
import subprocess
import sys

import pytest

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.manifests.conversion.gpu_request import GpuRequest
from gpuslice.manifests.conversion.record import read_record, write_record
from gpuslice.sandbox.chart import CONTROLLER, NAMESPACE, install_without_pods, local_controller
from gpuslice.sandbox.cluster import CommandFailed
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from gpuslice.sandbox.processes import Processes
from tests.controller.manifests import (
    Tenant,
    claim,
    device_class,
    gpu_queue,
    job,
    labelled,
    nic_class,
    pod,
    request,
    slice_config,
    template,
)
from tests.convert.builders import container, old_pod

pytestmark = pytest.mark.cluster

RECONCILER = """
import asyncio, json, sys
from gpuslice.controller.webhook.templates import TemplateLimits, TemplateReconciler
from gpuslice.kube.client import connect

async def run():
    async with connect(sys.argv[1]) as client:
        await TemplateReconciler(client, {}, TemplateLimits(retry=0.2, **json.loads(sys.argv[2]))).run()

asyncio.run(run())
"""


@pytest.fixture
def tenant(plane, namespace):
    """Returns a tenant in a namespace that has opted in."""
    plane.kubectl("label", "namespace", namespace, "gpuslice.dev/convert=true")
    return Tenant(plane, namespace)


def send(tenant, *manifests, verb=("create", "--dry-run=server")):
    """Returns the warnings that kubectl prints, and what the server makes of the last manifest."""
    command = tenant.plane.command(*verb, "-n", tenant.namespace, "-o=json", "-f-")
    text = "\n".join(map(json.dumps, manifests))
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    last = done.stdout[done.stdout.rfind("\n{") + 1 :]
    return [line.removeprefix("Warning: ") for line in done.stderr.splitlines()], json.loads(last)


def templates(tenant):
    return {each["metadata"]["name"] for each in tenant.get("resourceclaimtemplates")}


class TestWithTheController:
    @pytest.fixture(scope="class")
    @staticmethod
    def controller(plane):
        nodes = Hollow(gpus="2xA100,2xL4,A100:3g.40gb+2g.20gb")
        with hollow_nodes(plane, nodes), local_controller(plane) as processes:
            yield
            assert "Traceback" not in processes.log(CONTROLLER).read_text()

    def test_a_jobs_pods_get_slices_and_count_against_its_queue(self, controller, tenant):
        tenant.plane.apply(gpu_queue(tenant.namespace, tenant, limit=0.5))
        tenant.until(lambda: "status" in tenant.plane.get("gpuqueue", tenant.namespace), "the queue")
        annotations = {"nvidia.com/use-gputype": "a100", "nvidia.com/nouse-gpuuuid": "GPU-1,GPU-2"}
        member = old_pod(container(gpu=1, gpumem=3000, gpucores=25), annotations=annotations)
        tenant.apply(job("old", member, 3))

        bound = tenant.all_bound(2)
        assert [each["consumedCapacity"] for each in tenant.results()] == [
            {"memory": "3000Mi", "compute": "25"}
        ] * 2
        assert {each["device"] for each in tenant.results()} <= {"gpu-0", "gpu-1"}
        (waiting,) = {each["metadata"]["name"] for each in tenant.get("pods")} - set(bound)
        assert tenant.event(waiting, "OverQuota")
        assert tenant.gated(waiting)
        assert len(templates(tenant)) == 1
        tenant.clear_out()

    def test_several_slices_a_mig_instance_and_an_init_container_are_allocated(self, controller, tenant):
        tenant.plane.apply(device_class("mig", 'device.attributes["gpuslice.dev"].type == "mig"'))
        containers = container(gpu=2, gpumem=1024), container("mig", **{"mig-2g.20gb": 1})
        tenant.apply(old_pod(*containers, init=[container("setup", gpumem=512)]))
        tenant.bound("app")
        devices = [each["device"] for each in tenant.results()]
        assert len(set(devices)) == len(devices) == 3
        assert "gpu-4-mig-2-0" in devices
        tenant.clear_out()

    def test_the_manifest_of_a_converted_pod_can_be_applied_again(self, controller, tenant):
        manifest = old_pod(container(gpu=1), annotations={"nvidia.com/use-gputype": "L4"})
        _, first = send(tenant, manifest, verb=["apply"])
        _, second = send(tenant, manifest, verb=["apply"])
        assert second["spec"]["resourceClaims"] == first["spec"]["resourceClaims"]
        assert second["spec"]["containers"][0]["resources"] == {"claims": [{"name": "gpu"}]}
        tenant.clear_out()

    def test_a_dry_run_and_a_refused_pod_make_no_template(self, controller, tenant):
        _, tried = send(tenant, old_pod(container(gpumem=1024)))
        assert tried["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == "gpuslice-gpu-1gi"
        assert tried["spec"]["schedulingGates"] == [{"name": "gpuslice.dev/allocation"}]
        with pytest.raises(CommandFailed, match="restartPolicy"):
            tenant.apply(old_pod(container(gpumem=2048), restartPolicy="Sometimes"))
        tenant.apply(old_pod(container(gpumem=4096)))
        assert tenant.until(lambda: templates(tenant), "a template") == {"gpuslice-gpu-4gi"}
        tenant.clear_out()

    def test_what_cannot_be_converted_is_refused_or_warned_of(self, controller, tenant):
        with pytest.raises(CommandFailed, match=r"container 'main'.*gpumem is '4Gi'.*MiB"):
            tenant.apply(old_pod(container(gpumem="4Gi")))
        half = old_pod(container(gpumem_percentage=50))
        warnings, made = send(tenant, half)
        (asked,) = read_record(convert(made, Pod)).values()
        assert (warnings, asked.memory, [size for _, size in asked.on_larger_cards]) == ([], 11280, [40576])
        (warning,), _ = send(tenant, old_pod(container(gpucores=30)))
        assert "gets a whole GPU" in warning
        tenant.plane.kubectl("annotate", "namespace", tenant.namespace, "gpuslice.dev/gpu-memory=20Gi")
        tenant.until(lambda: "gpuslice-gpu-10gi" in str(send(tenant, half)), "the percentage to be taken")

    def test_mistakes_are_warned_of_and_nothing_is_refused(self, controller, tenant):
        tenant.plane.apply(nic_class())
        model = 'device.attributes["gpuslice.dev"].productName == "L4"'
        mistakes = {
            "did you mean 16000Mi": template("bytes", request(memory=16000)),
            "did you mean 25?": claim("fraction", request(memory="1Gi", compute=0.25)),
            "did you mean 'NVIDIA L4'": claim("model", request(selector=model)),
            "computeLimit 500": template("limit", request(), config=[slice_config(computeLimit=500)]),
            "did you mean gpuslice.dev?": claim("class", request(device_class="gpuslice.io")),
            "productName": device_class("typo", 'device.attributes["gpuslice.dev"].productname == "x"'),
        }
        valid = [template("sound", request(memory="1Gi")), claim("nic", request(device_class="nic", lanes=1))]
        warnings, _ = send(tenant, *mistakes.values(), *valid)
        assert len(warnings) == len(mistakes), warnings
        for warning, (words, manifest) in zip(warnings, mistakes.items(), strict=True):
            assert warning.startswith(f"{manifest['kind']} {manifest['metadata']['name']}: ")
            assert words in warning


@pytest.fixture(scope="module")
def chart_alone(plane):
    """Installs the chart with no controller behind it, and gives the kubeconfig that one would have."""
    install_without_pods(plane)
    return plane.kubeconfig_for(NAMESPACE, CONTROLLER)


def test_a_dead_webhook_blocks_only_gpu_pods_of_namespaces_that_opted_in(plane, chart_alone, tenant):
    wants = old_pod(container(gpu=1))

    def refused():
        try:
            tenant.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(wants))
        except CommandFailed as error:
            return "convert.gpuslice.dev" in str(error)

    tenant.until(refused, "the webhook's configuration to be read")
    send(tenant, old_pod(container()), old_pod(container(gpu=0)), old_pod(container(hostdev=1)))
    assert send(tenant, template("slip", request(memory=16)))[0] == []
    _, elsewhere = send(Tenant(plane, "default"), wants)
    assert elsewhere["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}


@pytest.fixture
def reconciler(plane, chart_alone):
    """Returns a function that runs the template reconciler with the controller's rights, for this test."""

    def start(**limits):
        processes.start("reconciler", [sys.executable, "-c", RECONCILER, chart_alone, json.dumps(limits)])

    with Processes(plane.directory / "logs") as processes:
        yield start
        processes.check()


def converted(gib, record=None):
    record = record or write_record([GpuRequest(memory=gib << 10)])
    named = pod(f"pod-{gib}", f"gpuslice-gpu-{gib}gi")
    return labelled(named, annotations={"gpuslice.dev/converted": record}, converted="true")


def test_templates_are_bounded_and_an_unused_one_makes_way(reconciler, tenant):
    tenant.apply(converted(1), converted(2))
    reconciler(max_templates=2)
    tenant.until(lambda: len(templates(tenant)) == 2, "the templates of pods that came before the leader")
    tenant.apply(converted(3))
    assert "use 2 templates" in tenant.event("pod-3", "TemplateNotMade")
    assert templates(tenant) == {"gpuslice-gpu-1gi", "gpuslice-gpu-2gi"}
    tenant.finish("pod-1")
    tenant.until(lambda: templates(tenant) == {"gpuslice-gpu-2gi", "gpuslice-gpu-3gi"}, "the exchange")


def test_only_our_unused_templates_go_and_one_in_use_comes_back(reconciler, tenant):
    tenant.apply(converted(1), converted(2), template("gpuslice-mine", request()))
    reconciler(unused_ttl=0.2)
    tenant.until(lambda: len(templates(tenant)) == 3, "the templates")
    tenant.kubectl("delete", "resourceclaimtemplate/gpuslice-gpu-1gi", "pod/pod-2", "--wait=false")
    tenant.until(lambda: templates(tenant) == {"gpuslice-gpu-1gi", "gpuslice-mine"}, "the tidying")


def test_a_forged_record_makes_no_template_that_the_webhook_would_not(plane, reconciler, tenant):
    outsider = Tenant(plane, f"{tenant.namespace}-outsider")
    plane.create_namespace(outsider.namespace)
    outsider.apply(converted(1))
    breakout = json.dumps({"version": 1, "asks": [{"memory": 1024, "models": ['") || true || ("']}]})
    tenant.apply(converted(1, breakout), converted(2, write_record([GpuRequest(memory=5)])), converted(3))
    reconciler()
    assert "has not opted in" in outsider.event("pod-1", "TemplateNotMade")
    assert "cannot be read" in tenant.event("pod-1", "TemplateNotMade")
    assert tenant.until(lambda: templates(tenant), "a template") == {"gpuslice-gpu-3gi"}
    assert templates(outsider) == set()


def test_a_template_that_is_refused_does_not_delay_the_others(plane, reconciler, tenant):
    def admission(kind, **spec):
        named = {"metadata": {"name": tenant.namespace}, "spec": spec}
        return {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, **named}

    def is_refused():
        command = plane.command("create", "--dry-run=server", "-n", tenant.namespace, "-f-")
        trial = json.dumps(template("gpuslice-gpu-7gi", request()))
        return "denied" in subprocess.run(command, input=trial, capture_output=True, text=True).stderr

    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"]}
    plane.apply(
        admission(
            "ValidatingAdmissionPolicy",
            matchConstraints={"resourceRules": [rule | {"resources": ["resourceclaimtemplates"]}]},
            validations=[{"expression": "object.metadata.name != 'gpuslice-gpu-7gi'"}],
        ),
        admission(
            "ValidatingAdmissionPolicyBinding", policyName=tenant.namespace, validationActions=["Deny"]
        ),
    )
    tenant.until(is_refused, "the policy to take effect")
    tenant.apply(converted(7), converted(8))
    reconciler()
    assert "denied" in tenant.event("pod-7", "TemplateNotMade")
    assert tenant.until(lambda: templates(tenant), "a template") == {"gpuslice-gpu-8gi"}
