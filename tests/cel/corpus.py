"""A device, and what Kubernetes 1.34.3 made of each selector in `corpus.tsv` on it.

There `$a` stands for the device's attributes and `$c` for its capacity. tests/agreement checks the verdicts.
"""

from pathlib import Path

import msgspec

from gpuslice.api.resource import Device
from gpuslice.cel.admission import check_admission
from gpuslice.cel.selector import SelectorError, compile_selector, view

DRIVER = "gpuslice.dev"
DEVICE = {
    "name": "gpu-3",
    "allowMultipleAllocations": True,
    "attributes": {
        "type": {"string": "gpu"},
        "index": {"int": 3},
        "least": {"int": -(2**63)},
        "cooled": {"bool": True},
        "productName": {"string": "NVIDIA A100-SXM4-80GB"},
        "empty": {"string": ""},
        "greek": {"string": "αβγ δ"},
        "cudaVersion": {"version": "12.8.0"},
        "firmware": {"version": "2.0.0-rc.1+build5"},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:40"},
    },
    "capacity": {
        "memory": {"value": "80Gi", "requestPolicy": {"default": "1Mi", "validRange": {"min": "1Mi"}}},
        "power": {"value": "1500m", "requestPolicy": {"default": "0", "validRange": {"min": "0"}}},
    },
}
VIEW = view(DRIVER, msgspec.convert(DEVICE, Device))


def expand(text):
    return text.replace("$a", f'device.attributes["{DRIVER}"]').replace("$c", f'device.capacity["{DRIVER}"]')


def recorded():
    """Pairs of verdict and expression."""
    lines = Path(__file__).with_name("corpus.tsv").read_text(encoding="utf-8").splitlines()
    return [tuple(expand(line).split("\t")) for line in lines if not line.startswith("#")]


def our_verdict(expression, device=VIEW):
    """fits, no-fit, error, or rejected if the API server of 1.34 would refuse it."""
    try:
        check_admission(expression, 34)
    except SelectorError:
        return "rejected"
    try:
        return "fits" if compile_selector(expression).matches(device) else "no-fit"
    except SelectorError:
        return "error"
