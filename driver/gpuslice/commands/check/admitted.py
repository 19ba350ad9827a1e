"""Does to a manifest what the webhook would, so that the claim which is checked is the one that pods get."""

from dataclasses import replace

from gpuslice.api.decode import convert
from gpuslice.api.names import CONVERT, DRIVER
from gpuslice.api.resource import ResourceClaimTemplate
from gpuslice.commands.check.inventory import Inventory
from gpuslice.commands.check.manifests import Manifest
from gpuslice.manifests.conversion.cards import cards_in
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.gpu_request import template
from gpuslice.manifests.nvidia_classes import convert_nvidia_claim, is_offered
from gpuslice.manifests.slices import class_warning


def as_admitted(manifest: Manifest, inventory: Inventory) -> Manifest:
    """Returns slice annotations as their template, and a claim on NVIDIA's class as it would be stored.

    Raises `BadInput` for what the webhook would refuse.
    """
    classes = inventory.cluster.classes
    if asked := manifest.asked:
        class_warning(asked, classes, [DRIVER])  # A class that is missing is reported with the claim.
        cards = {card for each in inventory.slices.values() for card in cards_in(each)} if asked.part else ()
        plain = template({"name": "slice"}, asked.sized(cards))
        named = replace(manifest, name=manifest.name or "unnamed")
        return replace(named, plain=plain, typed=convert(plain, ResourceClaimTemplate))
    namespace = inventory.namespaces.get(manifest.namespace)
    label = namespace.metadata.labels.get(CONVERT) if namespace else None
    if manifest.typed is None or not is_offered(label, classes):
        return manifest
    outer = mapping(manifest.plain, "spec")
    is_template = isinstance(manifest.typed, ResourceClaimTemplate)
    spec = mapping(outer, "spec") if is_template else outer
    if (converted := convert_nvidia_claim(spec, classes, [DRIVER], opted_in=label == "true")) is None:
        return manifest
    plain = manifest.plain | {"spec": outer | {"spec": converted.spec} if is_template else converted.spec}
    warnings = (*manifest.warnings, *converted.notes)
    return replace(manifest, plain=plain, typed=convert(plain, type(manifest.typed)), warnings=warnings)
