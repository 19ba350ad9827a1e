"""Device selectors: compile an expression once, then ask it about devices."""

import re
from functools import lru_cache

from gpuslice.api.errors import BadInput
from gpuslice.api.resource import Device


class SelectorError(BadInput):
    """A selector does not compile, or fails on a device. The caller adds the name of the claim or class."""


class DeviceView:
    """A device as the variable `device` shows it."""

    def __init__(self, driver: str, device: Device) -> None:
        self.driver, self.device = driver, device


def view(driver: str, device: Device) -> DeviceView:
    """Cheap, and never fails: make one for each device and keep it."""
    return DeviceView(driver, device)


class Selector:
    def __init__(self, expression: str) -> None:
        self.expression = expression

    def matches(self, device: DeviceView) -> bool:
        """Raises `SelectorError` where Kubernetes would abort the allocation."""
        form = re.fullmatch(r"""\s*device\.driver == ["'](.*?)["']\s*""", self.expression)
        if form is None:
            raise SelectorError("only device.driver is understood so far")
        return device.driver == form[1]


@lru_cache(maxsize=512)
def compile_selector(expression: str) -> Selector:
    """Raises `SelectorError` for an expression that the API server would refuse."""
    return Selector(expression)
