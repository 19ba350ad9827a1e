"""`gpuslice check` on slice annotations, and on claims that the webhook would convert."""

from tests.check.samples import device_class, gpu_slice
from tests.controller.manifests import template
from tests.convert.builders import container, old_pod
from tests.webhook.builders import deployment, nvidia_request, sliced

CLUSTER = [device_class(), gpu_slice()]


def test_each_pod_template_gets_the_verdict_of_its_slice(check):
    groups = [{"template": sliced(memory=size)} for size in ("30Gi", "100Gi", "50%", "10")]
    ray = {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": "r"},
        "spec": {"groups": groups},
    }
    ran = check(CLUSTER, [ray])
    assert [each["result"] for each in ran.verdicts] == ["fits", "no-fit", "fits", "error"]
    assert (ran.status, ran.verdicts[0]["devices"]) == (1, ["gpuslice.dev/node-a/gpu-0"])


def test_a_deployment_that_fits_passes(check):
    ran = check(CLUSTER, [deployment(sliced(memory="1Gi", compute="25"))])
    assert (ran.status, ran.verdict["kind"], ran.verdict["name"]) == (0, "Deployment", "app")


def test_what_the_webhook_would_refuse_is_an_error(check):
    misplaced = deployment(old_pod(container())) | {"metadata": sliced(memory="1Gi")["metadata"]}
    wrong = [
        misplaced,
        sliced(memroy="1Gi"),
        sliced(memory="1Gi", compute=25),
        sliced(**{"memory": "1Gi", "class": "x"}),
    ]
    verdicts = check(CLUSTER, wrong).verdicts
    for verdict, words in zip(
        verdicts, ("does not reach", "did you mean", "quotes", "no DeviceClass x"), strict=True
    ):
        assert (verdict["result"], words in verdict["message"]) == ("error", True), verdict


def test_a_request_that_cannot_be_checked_is_named(check):
    pods = [old_pod(container(gpu=1), annotations={"nvidia.com/gpumem": "5000"}), old_pod(container(gpu=1))]
    errors = check(CLUSTER, pods).err
    assert "nvidia.com/gpumem sets nothing" in errors
    assert "run `gpuslice convert` first" in errors


def test_a_claim_on_nvidias_class_is_checked_as_it_would_be_stored(check):
    theirs = template("l4", nvidia_request("NVIDIA.productName.contains('L4')"))
    verdict = check(CLUSTER, [theirs]).verdict
    assert (verdict["result"], verdict["warnings"]) == ("error", [])
    assert "deviceClass.nvidia" in verdict["message"]
    on_l4 = ["gpuslice.dev/node-a/gpu-1"]
    assert check(CLUSTER, [device_class("mig.gpuslice.dev"), theirs]).verdict["devices"] == on_l4
    metadata = {"name": "legacy", "labels": {"gpuslice.dev/convert": "true"}}
    opted_in = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    assert check(CLUSTER, [opted_in, theirs], flags=("--json", "-n", "legacy")).verdict["devices"] == on_l4
