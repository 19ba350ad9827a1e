"""Claims and classes that were written for NVIDIA's DRA driver."""

import copy
from textwrap import dedent

import pytest

from gpuslice.manifests.conversion.nvidia_claims import convert_claim_spec
from tests.check.samples import as_yaml, claim, device_class, gpu_slice, selectors
from tests.convert.builders import old_pod, rewrite
from tests.scheduling.builders import gpu

ATTRIBUTES, MEMORY = "device.attributes['gpu.nvidia.com']", 'device.capacity["gpu.nvidia.com"].memory'
TIME_SLICING = {"kind": "GpuConfig", "sharing": {"strategy": "TimeSlicing"}}


def theirs(*expressions, **rest):
    return claim("mine", *expressions, **{"deviceClassName": "gpu.nvidia.com"} | rest)


def config(driver="gpu.nvidia.com", **parameters):
    return {"opaque": {"driver": driver, "parameters": parameters}}


SELECTORS = {
    f"{ATTRIBUTES}.productName.lowerAscii().matches('^.*l4$')": "gpu-1",
    f"device.driver == 'gpu.nvidia.com' && {ATTRIBUTES}.architecture == 'Ampere' // not.brand": "gpu-0",
    f"{ATTRIBUTES}.cudaComputeCapability.compareTo(semver('8.9.0')) >= 0": "gpu-1",
    f"{ATTRIBUTES}['cudaComputeCapability'].minor() == 0": "gpu-0",
    f"'cudaDriverVersion' in {ATTRIBUTES} && {ATTRIBUTES}.architecture == 'Ampere'": "gpu-0",
    f"{ATTRIBUTES}.?productName.orValue('brand').endsWith('L4')": "gpu-1",
    f"cel.bind(it, {ATTRIBUTES}, it.cudaComputeCapability.minor() == 9)": "gpu-1",
    # NVIDIA's driver says that these cards have 40Gi and 24Gi.
    f"{MEMORY}.compareTo(quantity('40Gi')) >= 0": "gpu-0",
    f"!{MEMORY}.isLessThan(quantity('40Gi'))": "gpu-0",
    f"{MEMORY}.compareTo(quantity('40Gi')) < 0": "gpu-1",
    f"{MEMORY}.isGreaterThan(quantity('24Gi'))": "gpu-0",
    f"{MEMORY}.compareTo(quantity('40Gi')) > 0": None,
}


@pytest.mark.parametrize(("expression", "device"), SELECTORS.items())
def test_a_selector_takes_the_same_cards(gpuslice, expression, device):
    node = gpu_slice()
    node["spec"]["devices"] = [
        gpu(at, memory, productName=name, architecture=architecture, **versions)
        for at, (memory, name, architecture, capability) in enumerate(
            [("40326Mi", "NVIDIA A100", "Ampere", "8.0.0"), ("24100Mi", "NVIDIA L4", "Ada Lovelace", "8.9.0")]
        )
        for versions in [{"computeCapability": {"version": capability}, "cudaVersion": {"version": "12.8.0"}}]
    ]
    new = rewrite(theirs(expression))
    verdict = gpuslice(
        "check", "-", "--json", stdin=f"{as_yaml(device_class(), node)}---\n{new.text}"
    ).verdict
    assert [each.rpartition("/")[2] for each in verdict["devices"]] == [device] * bool(device)
    assert verdict["result"] == ("fits" if device else "no-fit")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (theirs(f"{ATTRIBUTES}.brand == 'Tesla'"), "'brand'"),
        (theirs(f"'addressingMode' in {ATTRIBUTES}"), "'addressingMode'"),
        (theirs("device.capacity['gpu.nvidia.com']['multiprocessors'].isInteger()"), "'multiprocessors'"),
        (theirs(f"{MEMORY}.compareTo(quantity('40Gi')) == 0"), "exactly 40Gi"),
        (theirs("x" * 70_000), "longer than"),
        (theirs(amounts={"shares": 1}), "'shares'"),
        (theirs(devices={"constraints": [{"matchAttribute": "gpu.nvidia.com/partition4"}]}), "'partition4'"),
        (theirs(devices={"config": [config(kind="VfioDeviceConfig")]}), "'VfioDeviceConfig'"),
        (theirs(deviceClassName="vfio.gpu.nvidia.com"), "virtual machine"),
        (theirs(f"{ATTRIBUTES}.index == 0", deviceClassName="elsewhere"), "by hand"),
        (device_class("gpu.nvidia.com") | {"spec": {}}, "NVIDIA's own classes"),
        (
            device_class("x")
            | {"spec": {"selectors": selectors(f"{ATTRIBUTES}.index == 0"), "extendedResourceName": "a/b"}},
            "extendedResourceName",
        ),
    ],
)
def test_what_has_no_equivalent_is_left_whole_and_named(manifest, words):
    new = rewrite(manifest)
    assert new.text == as_yaml(manifest)
    assert ["gpu.nvidia.com stays" in each and words in each for each in new.left] == [True]


def test_an_older_template_keeps_its_comments_and_its_selectors_layout():
    new = rewrite(
        dedent("""\
        apiVersion: resource.k8s.io/v1beta1
        kind: ResourceClaimTemplate
        metadata: {name: pair}
        spec:
          spec:
            devices:
              requests:
              - deviceClassName: mig.nvidia.com  # small
                name: pair
                count: 2
              - name: either
                firstAvailable:
                - name: new
                  deviceClassName: "gpu.nvidia.com"
                  selectors:
                  - cel:
                      expression: >-
                        device.attributes["gpu.nvidia.com"].cudaDriverVersion.major() > 12 &&
                        true
              constraints:
              - {requests: [pair], matchAttribute: 'gpu.nvidia.com/parentUUID'}
        """),
        device_class="spread",
    )
    assert new.text == dedent("""\
        apiVersion: resource.k8s.io/v1
        kind: ResourceClaimTemplate
        metadata: {name: pair}
        spec:
          spec:
            devices:
              requests:
              -
                # small
                name: pair
                exactly:
                  deviceClassName: mig
                  count: 2
              - name: either
                firstAvailable:
                - name: new
                  deviceClassName: "spread"
                  selectors:
                  - cel:
                      expression: >-
                        device.attributes["gpuslice.dev"].cudaVersion.major() > 12 &&
                        true
              constraints:
              - {requests: [pair], matchAttribute: 'gpuslice.dev/index'}
        """)
    assert ("deviceclasses/mig.yaml" in new.warnings, "delete the old object" in new.warnings) == (True, True)


def test_a_block_that_cannot_be_edited_in_place_is_written_afresh():
    head = "kind: DeviceClass\nspec:\n  selectors:\n  - cel:\n      expression: | # ours\n"
    new = rewrite(f"{head}        device.driver == 'gpu.nvidia.com'\nmetadata: {{name: x}}\n")
    assert new.objects[0]["spec"]["selectors"] == selectors("device.driver == 'gpuslice.dev'\n")


def test_nvidias_sharing_is_dropped_and_another_drivers_configuration_stays():
    mps, nic = config(kind="GpuConfig", sharing={"strategy": "MPS"}), config("nic.example.com", mtu=9000)
    manifest = theirs(devices={"config": [mps, nic]}, amounts={"gpu.nvidia.com/memory": "4Gi"})
    manifest["spec"]["devices"]["requests"].append({"name": "nic", "exactly": {"deviceClassName": "nic"}})
    new = rewrite(manifest, theirs(devices={"config": [config(**TIME_SLICING)]}))
    first, second = (each["spec"]["devices"] for each in new.objects)
    assert (first["config"], "config" in second, new.left) == ([nic], False, [])
    assert first["requests"][0]["exactly"]["capacity"] == {"requests": {"memory": "4Gi"}}
    assert ("without MPS's limits" in new.warnings, "controller.otherDrivers" in new.warnings) == (True, True)


def test_a_class_of_ones_own_moves_with_its_claims_and_their_pods_in_other_files(gpuslice, tmp_path):
    own = device_class("large") | {"spec": {"selectors": selectors("device.driver == 'gpu.nvidia.com'")}}
    pod = old_pod(
        {"name": "a"}, schedulerName="kai-scheduler", resourceClaims=[{"resourceClaimName": "mine"}]
    )
    for name, manifest in enumerate([pod, theirs(f"{ATTRIBUTES}.index == 0", deviceClassName="large"), own]):
        (tmp_path / f"{name}.yaml").write_text(as_yaml(manifest))
    ran = gpuslice("convert", ".")
    assert (ran.status, "nvidia" in ran.out, "kai" in ran.out) == (0, False, False)
    assert "deviceClassName: large" in ran.out


def test_a_class_may_keep_its_name_and_a_second_pass_changes_nothing():
    spec, same = (
        theirs(f"{MEMORY}.compareTo(quantity('40Gi')) >= 0")["spec"],
        {"gpu.nvidia.com": "gpu.nvidia.com"},
    )
    before = copy.deepcopy(spec)
    new = convert_claim_spec(spec, same).spec
    assert new["devices"]["requests"][0]["exactly"]["deviceClassName"] == "gpu.nvidia.com"
    assert (spec, convert_claim_spec(new, same), convert_claim_spec(theirs()["spec"], same)) == (
        before,
        None,
        None,
    )


@pytest.mark.parametrize("devices", [None, [], {"requests": 1}, {"requests": [None, {"exactly": []}]}])
def test_a_malformed_claim_is_left_for_the_api_server_to_refuse(devices):
    assert convert_claim_spec({"devices": devices}, {"gpu.nvidia.com": "gpuslice.dev"}) is None
