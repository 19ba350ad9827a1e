"""Decides whether a claim on one of NVIDIA's DRA classes is converted, or is left to NVIDIA's driver.

gpuslice never makes a class under one of NVIDIA's names, so where such a class exists it is that driver's.
"""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from gpuslice.api.decode import convert
from gpuslice.api.names import CONVERT, DRIVER
from gpuslice.api.ownership import Owner, owners_by_class
from gpuslice.api.resource import ClaimSpec, DeviceClass, ResourceClaim
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.nvidia_claims import (
    NVIDIA_CLASSES,
    ConvertedSpec,
    classes_for,
    convert_claim_spec,
)

CHART_MIG_CLASS = f"mig.{DRIVER}"
"""The class that the chart installs with `deviceClass.nvidia`, which shows that the value is set."""
HOW_TO_CONVERT = (
    f"rewrite it with `gpuslice convert`, or have an admin label its namespace {CONVERT}=true, or set the "
    "chart's deviceClass.nvidia"
)


def nvidia_classes_in(spec: ClaimSpec) -> set[str]:
    named = (option.device_class_name for each in spec.devices.requests for _, option in each.alternatives)
    return {name for name in named if name in NVIDIA_CLASSES}


def is_offered(label: str | None, classes: Mapping[str, DeviceClass]) -> bool:
    """Returns whether the webhook is sent the claims of a namespace that has this `gpuslice.dev/convert`."""
    return label == "true" or (label != "false" and CHART_MIG_CLASS in classes)


def convert_nvidia_claim(
    spec: dict[str, Any], classes: Mapping[str, DeviceClass], drivers: Collection[str], *, opted_in: bool
) -> ConvertedSpec | None:
    """Returns the spec to store and any warnings, or None if the claim is left without a word.

    Where NVIDIA's classes exist, only a namespace that has `opted_in` is converted, and what gpuslice cannot
    serve is left to NVIDIA's driver. Where they do not, that raises `Unconvertible`.
    """
    try:
        before = _typed(spec)
    except msgspec.ValidationError:
        return None  # The API server says what is wrong with it.
    theirs = nvidia_classes_in(before)
    is_served = theirs <= classes.keys()
    if not theirs or (is_served and not opted_in):
        return None
    # The driver's own monitors use admin access, to see the GPUs that it has given out.
    if is_served and any(each.exactly and each.exactly.admin_access for each in before.devices.requests):
        return None
    replacements = classes_for(DRIVER)
    replacements |= {NVIDIA_CLASSES[1]: CHART_MIG_CLASS} if CHART_MIG_CLASS in classes else {}
    try:
        converted = convert_claim_spec(spec, replacements)
        owners = owners_by_class(_typed(converted.spec), classes.get, drivers) if converted else {}
        if other := next((name for name, owner in owners.items() if owner is Owner.SOMEONE_ELSE), None):
            raise Unconvertible(f"it also claims from {other}, which is another driver's class: split it")
    except Unconvertible as error:
        if not is_served:
            raise
        return ConvertedSpec(spec, (f"it is left to NVIDIA's driver, since {error}",))
    return converted


def _typed(spec: dict[str, Any]) -> ClaimSpec:
    return convert({"spec": spec}, ResourceClaim).spec
