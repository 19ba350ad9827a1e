"""Gives `check`'s warnings on a class or a claim that the API server accepts, without trying to place it."""

from collections.abc import Mapping

from gpuslice.api.errors import BadInput
from gpuslice.api.resource import ClaimSpec, DeviceClaim, DeviceClass, ExactRequest, Request, ResourceClaim
from gpuslice.cel.errors import shown, suggestion
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES
from gpuslice.manifests.mistakes import KnownAttributes, claim_mistakes, class_mistakes
from gpuslice.manifests.nvidia_classes import HOW_TO_CONVERT, nvidia_classes_in
from gpuslice.scheduling.cluster.selectors import SelectorBudgetExceeded
from gpuslice.scheduling.placement.requests import read_requests


def class_warnings(device_class: DeviceClass, known: KnownAttributes) -> list[str]:
    # A field of a later Kubernetes is no fault in another driver's class.
    cause = not device_class.unknown_fields and unusable(device_class)
    return [*class_mistakes(device_class.spec, known), *([cause] if cause else [])]


def claim_warnings(
    claim: ResourceClaim, classes: Mapping[str, DeviceClass], known: KnownAttributes
) -> list[str]:
    # Until a claim on NVIDIA's class is converted, its selectors rightly name what no device of ours has.
    warnings = [] if nvidia_classes_in(claim.spec) else claim_mistakes(claim.spec.devices, known)
    wanted = (
        option.device_class_name for each in claim.spec.devices.requests for _, option in each.alternatives
    )
    if missing := [name for name in dict.fromkeys(wanted) if name not in classes]:
        # It may be on its way, in the same file.
        return [*warnings, *(missing_class(name, classes) for name in missing)]
    try:
        read_requests([claim], classes)
    except (BadInput, SelectorBudgetExceeded) as error:
        warnings.append(str(error).removeprefix(f"claim {claim.key}").lstrip(",: "))
    return warnings


def missing_class(name: str, classes: Mapping[str, DeviceClass]) -> str:
    if name in NVIDIA_CLASSES:
        return f"there is no DeviceClass {name}, which NVIDIA's driver would install: {HOW_TO_CONVERT}"
    fix = suggestion(name, classes) or ": its pods wait until it exists"
    return f"there is no DeviceClass {shown(name)} yet{fix}"


def unusable(device_class: DeviceClass) -> str | None:
    """Returns why every claim of the class would fail, without any claim's name, or None if none would."""
    request = Request(name="any", exactly=ExactRequest(device_class_name=device_class.key))
    claim = ResourceClaim(spec=ClaimSpec(devices=DeviceClaim(requests=(request,))))
    try:
        read_requests([claim], {device_class.key: device_class})
    except SelectorBudgetExceeded as error:
        return str(error)
    except BadInput as error:
        return str(error).partition(": ")[2]
    return None
