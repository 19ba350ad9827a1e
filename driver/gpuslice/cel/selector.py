"""Device selectors: compile an expression once, then ask it about devices."""

from collections.abc import Hashable
from functools import lru_cache

from gpuslice.api.errors import BadInput
from gpuslice.api.resource import Device
from gpuslice.cel.budget import MAX_STEPS, Budget
from gpuslice.cel.checker import check
from gpuslice.cel.device import DeviceView, Path
from gpuslice.cel.errors import Failure, Rejected, TooCostly
from gpuslice.cel.evaluator import Frame, Program, build
from gpuslice.cel.folds import not_bool
from gpuslice.cel.syntax import parse
from gpuslice.cel.values import Value

__all__ = ["DeviceView", "Selector", "SelectorError", "compile_selector", "view"]

# What a selector may spend on each device, on average, once it has used up `MAX_STEPS`.
STEPS_PER_DEVICE = 200

_KEPT_SELECTORS = 256
_KEPT_VERDICTS = 512
_COMPILING_STEPS = 300_000
_TOO_DEEP = "it is nested too deeply: flatten it"


class SelectorError(BadInput):
    """A selector does not compile, or fails on a device. The caller adds the name of the claim or class."""


def view(driver: str, device: Device) -> DeviceView:
    """Cheap, and never fails: make one for each device and keep it."""
    return DeviceView(driver, device)


class Selector:
    """Remembers verdicts by the attributes it reads, so devices that differ only in others cost one run.

    Kubernetes bounds the cost on one device. We run over a whole cluster, between other tenants' pods, so
    we bound the sum too: a selector that overdraws its allowance fails from then on, at no further cost.
    """

    def __init__(self, expression: str, program: Program) -> None:
        self.expression = expression
        self._program = program
        self._verdicts: dict[tuple[Hashable, ...], bool | str] = {}
        self._allowance = MAX_STEPS

    @property
    def reads(self) -> tuple[Path, ...]:
        """The parts of a device on which the verdict depends."""
        return self._program.reads

    @property
    def compares(self) -> tuple[tuple[Path, Value], ...]:
        """The parts of a device that it tests for equality with a literal, each with that literal."""
        return self._program.compares

    def matches(self, device: DeviceView) -> bool:
        """Raises `SelectorError` where Kubernetes would abort the allocation."""
        key = (device.driver, *map(device.fingerprint, self._program.reads))
        verdict = self._verdicts.get(key)
        if verdict is None:
            if len(self._verdicts) >= _KEPT_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._evaluate(device)
        if isinstance(verdict, str):
            raise SelectorError(
                f"selector `{excerpt(self.expression)}` fails on device {device.device.name}: {verdict}"
            )
        return verdict

    def _evaluate(self, device: DeviceView) -> bool | str:
        """The verdict, or why there is none."""
        frame = Frame(self._allowance, device)
        try:
            frame.spend(self._program.steps)
            verdict = self._program.run(frame)
            return verdict if type(verdict) is bool else str(not_bool(verdict))
        except Failure as failure:
            return str(failure)
        except RecursionError:
            return _TOO_DEEP
        except TooCostly:
            return (
                f"it costs too much (the limit is {MAX_STEPS:,} steps, and {STEPS_PER_DEVICE} more for each "
                "device): use fewer loops, and `in` for a list of values"
            )
        finally:
            self._allowance = min(frame.left + STEPS_PER_DEVICE, MAX_STEPS) if frame.left >= 0 else -1


def compile_selector(expression: str) -> Selector:
    """Raises `SelectorError` for bad syntax, types or literals. Both outcomes are cached.

    It takes the functions of every Kubernetes that we know, as what reaches the controller has been accepted
    by its own. `gpuslice.cel.admission` says whether a given version would accept an expression.
    """
    compiled = _compile(expression)
    if isinstance(compiled, Rejected):
        raise does_not_compile(expression, compiled)
    return compiled


@lru_cache(maxsize=_KEPT_SELECTORS)
def _compile(expression: str) -> Selector | Rejected:
    budget = Budget(_COMPILING_STEPS)
    try:
        return Selector(expression, build(check(parse(expression), budget), budget))
    except Rejected as rejected:
        return Rejected(str(rejected), rejected.at)  # A copy, which holds no frames.
    except RecursionError:
        return Rejected(_TOO_DEEP, 0)
    except TooCostly:
        return Rejected("its types or patterns are too large: simplify it", 0)


def does_not_compile(expression: str, rejected: Rejected) -> SelectorError:
    *lines, last = expression[: rejected.at].split("\n")
    place = f"{f'line {len(lines) + 1}, ' if lines else ''}column {len(last) + 1}"
    return SelectorError(f"selector `{excerpt(expression)}` is invalid at {place}: {rejected}")


def excerpt(expression: str) -> str:
    """On one line, and short enough for an event."""
    text = " ".join(expression[:2000].split())
    return text if len(text) <= 200 else f"{text[:197]}..."
