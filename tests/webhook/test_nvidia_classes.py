"""Which claims on NVIDIA's classes are converted, and which are left to NVIDIA's driver."""

import pytest

from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.resource import DeviceClass
from gpuslice.manifests.nvidia_classes import convert_nvidia_claim
from tests.controller.manifests import claim, device_class, nic_class, request
from tests.webhook.builders import nvidia_class, nvidia_request

MIXED = (nvidia_request(), request("nic", "nic"))
BY_BRAND = (nvidia_request("NVIDIA.brand == 'Tesla'"),)


def outcome(requests, *more_classes, opted_in):
    """Returns the class of the claim's first request as it is stored, and the warnings."""
    plain = (device_class("gpuslice.dev", 'device.driver == "gpuslice.dev"'), nic_class(), *more_classes)
    classes = {each["metadata"]["name"]: convert(each, DeviceClass) for each in plain}
    spec = claim("any", *requests)["spec"]
    made = convert_nvidia_claim(spec, classes, ["gpuslice.dev"], opted_in=opted_in)
    stored = made.spec if made else spec
    return stored["devices"]["requests"][0]["exactly"]["deviceClassName"], made.notes if made else ()


def test_only_a_namespace_that_opts_in_takes_claims_from_a_driver_that_is_installed():
    assert outcome([nvidia_request()], opted_in=False) == ("gpuslice.dev", ())
    assert outcome([nvidia_request()], nvidia_class(), opted_in=False) == ("gpu.nvidia.com", ())
    assert outcome([nvidia_request()], nvidia_class(), opted_in=True) == ("gpuslice.dev", ())


@pytest.mark.parametrize(("requests", "words"), [(MIXED, "also claims from nic"), (BY_BRAND, "brand")])
def test_what_cannot_be_served_is_left_to_that_driver_or_else_refused(requests, words):
    stored, (warning,) = outcome(requests, nvidia_class(), opted_in=True)
    assert (stored, words in warning) == ("gpu.nvidia.com", True)
    with pytest.raises(BadInput, match=words):
        outcome(requests, opted_in=True)


def test_that_drivers_monitors_keep_their_admin_access():
    monitor = nvidia_request()
    monitor["exactly"]["adminAccess"] = True
    assert outcome([monitor], nvidia_class(), opted_in=True)[0] == "gpu.nvidia.com"


def test_a_mig_claim_goes_to_the_charts_class_if_there_is_one():
    requests = [nvidia_request(device_class="mig.nvidia.com")]
    charts = device_class("mig.gpuslice.dev", 'device.driver == "gpuslice.dev"')
    assert outcome(requests, charts, opted_in=False)[0] == "mig.gpuslice.dev"
    assert outcome(requests, opted_in=True)[0] == "mig"
