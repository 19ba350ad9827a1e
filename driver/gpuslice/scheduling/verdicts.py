"""What a selector says of each device. It is asked once for all devices that agree in what it reads."""

import numpy as np
from numpy.typing import NDArray

from gpuslice.cel.device import Path
from gpuslice.cel.selector import DeviceView, Selector, SelectorError, compile_selector
from gpuslice.scheduling.columns import UNKNOWN
from gpuslice.scheduling.devices import Devices
from gpuslice.scheduling.labels import Mask

MATCHES, DIFFERS, FAILS = 1, 2, 3


def verdicts(devices: Devices, expression: str, wanted: Mask) -> NDArray[np.int32]:
    """By device, good wherever `wanted` is true."""
    found = devices.columns.numbers(("selector", expression))
    new = wanted & (found == UNKNOWN)
    if new.any():
        selector, indices = compile_selector(expression), new.nonzero()[0]
        _, first, alike = np.unique(devices.kind[indices], return_index=True, return_inverse=True)
        for path in selector.reads:
            codes = _codes(devices, path, new)[indices].astype(np.int64)
            _, first, alike = np.unique(codes * len(first) + alike, return_index=True, return_inverse=True)
        asked = [_verdict(selector, devices.entries[index].view) for index in indices[first].tolist()]
        found[indices] = np.array(asked)[alike]
    return found


def _codes(devices: Devices, path: Path, wanted: Mask) -> NDArray[np.int32]:
    return devices.columns.codes(("read", path), wanted, lambda i: devices.entries[i].view.fingerprint(path))


def _verdict(selector: Selector, device: DeviceView) -> int:
    try:
        return MATCHES if selector.matches(device) else DIFFERS
    except SelectorError:
        return FAILS
