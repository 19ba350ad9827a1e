"""An admin's DeviceTaintRules, which act as if the driver had put the taints in its slices."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuslice.api.resource import (
    Device,
    DeviceClass,
    DeviceTaintRule,
    ResourceSlice,
    SliceSpec,
    TaintSelector,
)
from gpuslice.cel.selector import SelectorError, compile_selector, view


def with_rules(
    resource_slice: ResourceSlice, rules: Collection[DeviceTaintRule], classes: Mapping[str, DeviceClass]
) -> ResourceSlice:
    if not rules:
        return resource_slice
    spec, devices = resource_slice.spec, []
    for device in spec.devices:
        taints = tuple(r.spec.taint for r in rules if _selects(r.spec.device_selector, spec, device, classes))
        devices.append(replace(device, taints=device.taints + taints) if taints else device)
    return replace(resource_slice, spec=replace(spec, devices=tuple(devices)))


def _selects(
    selector: TaintSelector | None, spec: SliceSpec, device: Device, classes: Mapping[str, DeviceClass]
) -> bool:
    if selector is None:
        return False
    names = ((selector.driver, spec.driver), (selector.pool, spec.pool.name), (selector.device, device.name))
    if any(wanted not in (None, name) for wanted, name in names):
        return False
    selectors = selector.selectors
    if selector.device_class_name is not None:
        if selector.device_class_name not in classes:
            return False
        selectors += classes[selector.device_class_name].spec.selectors
    try:
        return all(
            compile_selector(s.cel.expression).matches(view(spec.driver, device)) for s in selectors if s.cel
        )
    except SelectorError:  # Unlike in a claim, Kubernetes takes this as no match.
        return False
