"""What a selector says of each device. It is asked once for all devices that it cannot tell apart."""

import numpy as np
from numpy.typing import NDArray

from gpuslice.cel.budget import Budget
from gpuslice.cel.device import DeviceView, Path, reading_cost
from gpuslice.cel.selector import Selector
from gpuslice.scheduling.columns import UNKNOWN
from gpuslice.scheduling.devices import Devices
from gpuslice.scheduling.labels import Mask

MATCHES, DIFFERS, FAILS = 1, 2, 3

_TOLD_BY_KIND = (("driver",), ("allowMultipleAllocations",))
# The devices that numpy gets through in the time of one step.
_MASKED_PER_STEP, _SORTED_PER_STEP = 80, 5


def verdicts(devices: Devices, selector: Selector, wanted: Mask, budget: Budget) -> NDArray[np.int32]:
    """By device, good wherever `wanted` is true. Only what is not known yet is paid for."""
    budget.spend(80 + len(wanted) // _MASKED_PER_STEP)
    found = known_verdicts(devices, selector)
    new = wanted & (found == UNKNOWN)
    if new.any():
        indices = new.nonzero()[0]
        paths = [path for path in selector.reads if path not in _TOLD_BY_KIND]
        budget.spend((1 + len(paths)) * (200 + len(indices) // _SORTED_PER_STEP))
        _, first, alike = np.unique(devices.kind[indices], return_index=True, return_inverse=True)
        for path in paths:
            codes = _codes(devices, path, selector.texts.get(path), new, budget)[indices].astype(np.int64)
            _, first, alike = np.unique(codes * len(first) + alike, return_index=True, return_inverse=True)
        asked = [_verdict(selector, devices.entries[index].view, budget) for index in indices[first].tolist()]
        found[indices] = np.array(asked)[alike]
    return found


def known_verdicts(devices: Devices, selector: Selector) -> NDArray[np.int32]:
    return devices.columns.numbers(("selector", selector.expression))


def _codes(
    devices: Devices, path: Path, texts: frozenset[str] | None, wanted: Mask, budget: Budget
) -> NDArray[np.int32]:
    """If the selector only sets this part against `texts`, all other strings are alike: a uuid is cheap."""
    columns, key = devices.columns, ("read", path)
    budget.spend(reading_cost(path) * int(np.count_nonzero(wanted & (columns.numbers(key) == UNKNOWN))))
    codes = columns.codes(key, wanted, lambda index: devices.entries[index].view.fingerprint(path))
    if texts is None:
        return codes
    named = np.isin(codes, [columns.code(key, text) for text in texts])
    return np.where(columns.is_text(codes) & ~named, UNKNOWN, codes)


def _verdict(selector: Selector, device: DeviceView, budget: Budget) -> int:
    verdict = selector.verdict(device, budget)
    return MATCHES if verdict is True else DIFFERS if verdict is False else FAILS
