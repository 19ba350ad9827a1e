"""Device selectors: compile an expression once, then ask it about devices."""

from collections.abc import Hashable, Mapping
from functools import lru_cache

from gpuslice.api.errors import BadInput
from gpuslice.api.resource import Device
from gpuslice.cel.budget import MAX_STEPS, Budget
from gpuslice.cel.checker import check
from gpuslice.cel.device import DeviceView, Path, reading_cost
from gpuslice.cel.errors import Failure, Rejected, TooCostly
from gpuslice.cel.evaluator import Frame, Program, build
from gpuslice.cel.folds import not_bool
from gpuslice.cel.syntax import parse
from gpuslice.cel.values import Value

__all__ = ["DeviceView", "Selector", "SelectorError", "compile_selector", "view"]

_KEPT_SELECTORS = 256
_KEPT_VERDICTS = 512
_COMPILING_STEPS = 80_000
# What goes with running a selector, in the steps that take as long.
_ASKING_STEPS = 4
_STEPS_PER_CHARACTER, _STEPS_PER_TERM, _STEPS_PER_CHECK = 6, 100, 8
_TOO_DEEP = "it is nested too deeply: flatten it"


class SelectorError(BadInput):
    """A selector does not compile, or fails on a device. The caller adds the name of the claim or class."""


def view(driver: str, device: Device) -> DeviceView:
    """Cheap, and never fails: make one for each device and keep it."""
    return DeviceView(driver, device)


class Selector:
    """Remembers verdicts by the attributes it reads, so devices that differ only in others cost one run."""

    def __init__(self, expression: str, program: Program, compiling_steps: int) -> None:
        self.expression, self.compiling_steps = expression, compiling_steps
        self._program = program
        self._verdicts: dict[tuple[Hashable, ...], bool | Failure] = {}
        self._asking_steps = _ASKING_STEPS + sum(map(reading_cost, program.reads))

    @property
    def reads(self) -> tuple[Path, ...]:
        """The parts of a device on which the verdict depends."""
        return self._program.reads

    @property
    def compares(self) -> tuple[tuple[Path, Value], ...]:
        """The parts of a device that it tests for equality with a literal, each with that literal."""
        return self._program.compares

    @property
    def texts(self) -> Mapping[Path, frozenset[str]]:
        """The attributes in which it can tell only these strings from each other and from any other."""
        return self._program.texts

    def matches(self, device: DeviceView) -> bool:
        """Raises `SelectorError` where Kubernetes would abort the allocation."""
        verdict = self.verdict(device)
        if isinstance(verdict, Failure):
            raise SelectorError(self.complaint(device, verdict))
        return verdict

    def complaint(self, device: DeviceView, failure: Failure) -> str:
        return f"selector `{excerpt(self.expression)}` fails on device {device.device.name}: {failure}"

    def verdict(self, device: DeviceView, budget: Budget | None = None) -> bool | Failure:
        """Overdrawing the `budget` raises its error, which is no verdict and is not remembered."""
        if budget:
            budget.spend(self._asking_steps)
        key = (device.driver, *map(device.fingerprint, self._program.reads))
        verdict = self._verdicts.get(key)
        if verdict is None:
            if len(self._verdicts) >= _KEPT_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._evaluate(device, budget)
        return verdict

    def _evaluate(self, device: DeviceView, budget: Budget | None) -> bool | Failure:
        steps = min(budget.left, MAX_STEPS) if budget else MAX_STEPS
        frame = Frame(steps, device)
        try:
            frame.spend(self._program.steps)
            verdict = self._program.run(frame)
            return verdict if type(verdict) is bool else not_bool(verdict)
        except Failure as failure:
            return type(failure)(*failure.args)  # A copy, which holds no frames.
        except RecursionError:
            return Failure(_TOO_DEEP)
        except TooCostly:
            return Failure(f"it costs too much (over {MAX_STEPS:,} steps): use fewer loops")
        finally:
            if budget:
                budget.spend(steps - frame.left)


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
        checked = check(parse(expression), budget)
        program = build(checked, budget)
        terms = len(checked.types) + expression.count("(")
        reading = _STEPS_PER_CHARACTER * len(expression) + _STEPS_PER_TERM * terms
        return Selector(expression, program, reading + _STEPS_PER_CHECK * (_COMPILING_STEPS - budget.left))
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
