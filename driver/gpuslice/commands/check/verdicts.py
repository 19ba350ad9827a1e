"""Evaluates each class, template, slice and unallocated claim on its own, and gives the reasons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY
from gpuslice.api.quantity import whole
from gpuslice.api.resource import (
    Allocation,
    DeviceClass,
    ExactRequest,
    ResourceClaim,
    ResourceClaimTemplate,
    Result,
    Selector,
)
from gpuslice.api.share import share_of
from gpuslice.cel.errors import suggestion
from gpuslice.cel.selector import compile_selector
from gpuslice.commands.check.admitted import as_admitted
from gpuslice.commands.check.inventory import Inventory, is_checked
from gpuslice.commands.check.lent_room import IN_LENT_ROOM, place_in_lent_room
from gpuslice.commands.check.manifests import Manifest
from gpuslice.commands.check.validation import validation_error
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES
from gpuslice.manifests.mistakes import KnownAttributes, claim_mistakes, class_mistakes
from gpuslice.manifests.nvidia_classes import nvidia_classes_in
from gpuslice.manifests.warnings import missing_class, unusable
from gpuslice.scheduling.cluster.selectors import SelectorBudget, SelectorBudgetExceeded
from gpuslice.scheduling.outcomes import InvalidReason, NoFit, Placed
from gpuslice.scheduling.placement.place import place

_ADMIN_LABEL = "resource.kubernetes.io/admin-access"
_CRASHES_ON_COUNT = 34
_LISTING_COST = 10


class Outcome(StrEnum):
    FITS = "fits"
    NO_FIT = "no-fit"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class SelectorResult:
    """The devices that one selector is the first to reject, or to fail on."""

    expression: str
    device_class: str
    """The class that has the selector, or "" for a request's own selector."""
    rejected: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Selection:
    """The devices that the selectors of a request or a class match, whether or not they have room."""

    request: str
    matching: list[str]
    selectors: list[SelectorResult]


@dataclass(frozen=True, slots=True)
class Verdict:
    subject: Manifest
    outcome: Outcome
    message: str
    results: tuple[Result, ...] = ()
    selections: tuple[Selection, ...] = ()
    warnings: tuple[str, ...] = ()


def evaluate(inventory: Inventory, manifests: Sequence[Manifest]) -> list[Verdict]:
    """Adds the manifests to the inventory, and returns a verdict on each, in order.

    A class fits if any device matches it.
    """
    inventory.add_manifests(manifests)
    evaluator = _Evaluator(inventory, manifests)
    return [
        evaluator.evaluate_class(each) if each.kind == "DeviceClass" else evaluator.evaluate_claim(each)
        for each in manifests
        if is_checked(each)
    ]


class _Evaluator:
    def __init__(self, inventory: Inventory, manifests: Sequence[Manifest]) -> None:
        self._inventory, self._classes = inventory, inventory.cluster.classes
        self._devices = inventory.devices()
        self._known = KnownAttributes(self._devices.values())
        self._class_errors = {
            each.name: validation_error(each, inventory.minor)
            for each in manifests
            if each.kind == "DeviceClass"
        }

    def evaluate_class(self, manifest: Manifest) -> Verdict:
        if cause := validation_error(manifest, self._inventory.minor):
            return Verdict(manifest, Outcome.ERROR, cause, warnings=manifest.warnings)
        assert isinstance(manifest.typed, DeviceClass)
        spec = manifest.typed.spec
        warnings = (*manifest.warnings, *class_mistakes(spec, self._known))
        if cause := unusable(manifest.typed):
            return Verdict(manifest, Outcome.ERROR, cause, warnings=warnings)
        selection, error_met = self._select("", [(manifest.name, each) for each in spec.selectors])
        outcome = Outcome.ERROR if error_met else Outcome.FITS if selection.matching else Outcome.NO_FIT
        message = error_met or f"selects {len(selection.matching)} of {len(self._devices)} devices"
        return Verdict(manifest, outcome, message, (), (selection,), warnings)

    def evaluate_claim(self, manifest: Manifest) -> Verdict:
        try:
            manifest = as_admitted(manifest, self._inventory)
        except BadInput as error:
            return Verdict(manifest, Outcome.ERROR, str(error), warnings=manifest.warnings)
        if manifest.typed is None:
            return Verdict(manifest, Outcome.ERROR, manifest.problem, warnings=manifest.warnings)
        claim = _as_claim(manifest)
        options = [option for request in claim.spec.devices.requests for option in request.alternatives]
        is_unserved = not nvidia_classes_in(claim.spec) <= self._classes.keys()
        mistakes = [] if is_unserved else claim_mistakes(claim.spec.devices, self._known)
        warnings = [*manifest.warnings, *mistakes]
        if cause := validation_error(manifest, self._inventory.minor) or next(
            self._class_and_namespace_errors(manifest, options), None
        ):
            return Verdict(manifest, Outcome.ERROR, cause, warnings=tuple(warnings))

        answer = place(self._inventory.cluster, None, [claim])
        lent = (
            place_in_lent_room(self._inventory.cluster, None, [claim]) if isinstance(answer, NoFit) else None
        )
        answer = lent or answer
        results: tuple[Result, ...] = ()
        selections: tuple[Selection, ...] = ()
        if isinstance(answer, Placed):
            outcome, message = (
                Outcome.FITS,
                f"fits on node {answer.node}" if answer.node else "fits on any node",
            )
            message += f", {IN_LENT_ROOM}" * bool(lent)
            results = tuple(each for found in answer.allocations.values() for each in self._as_held(found))
            warnings += (notice.message for notice in answer.warnings)
        else:
            outcome, message = Outcome.NO_FIT if isinstance(answer, NoFit) else Outcome.ERROR, answer.message
        if isinstance(answer, Placed | NoFit) or answer.reason is InvalidReason.BAD_SELECTOR:
            for name, option in options:
                owned = [
                    (option.device_class_name, each)
                    for each in self._classes[option.device_class_name].spec.selectors
                ]
                selection, error_met = self._select(name, owned + [("", each) for each in option.selectors])
                selections += (selection,)
                if error_met and outcome is not Outcome.ERROR:
                    warnings.append(f"request {name} fails if the search ever gets this far: {error_met}")
                warnings += self._count_guard(name, option, selection)
        return Verdict(manifest, outcome, message, results, selections, tuple(warnings))

    def _as_held(self, allocation: Allocation) -> Iterator[Result]:
        """Yields the results, with a whole GPU shown as having all the compute."""
        for result in allocation.devices.results:
            memory = self._devices[device_id(result)].device.capacity.get(MEMORY)
            if result.driver == DRIVER and result.share_id and memory and not result.admin_access:
                compute = share_of(allocation, result, whole(memory.value)).compute
                result = replace(result, consumed_capacity=result.consumed_capacity | {COMPUTE: str(compute)})
            yield result

    def _class_and_namespace_errors(
        self, manifest: Manifest, options: list[tuple[str, ExactRequest]]
    ) -> Iterator[str]:
        """Yields what is wrong with the claim's classes or its namespace."""
        namespace = self._inventory.namespaces.get(manifest.namespace)
        for name, option in options:
            wanted = option.device_class_name
            if cause := self._class_errors.get(wanted):
                yield f"request {name}: its class, {wanted}, is not valid: {cause}"
            if wanted in NVIDIA_CLASSES and wanted not in self._classes:
                yield f"request {name}: {missing_class(wanted, self._classes)}"
            if wanted not in self._classes:
                fix = suggestion(wanted, self._classes) or ": create it, or give its file too"
                yield f"request {name}: there is no DeviceClass {wanted}{fix}"
            if option.admin_access and namespace and namespace.metadata.labels.get(_ADMIN_LABEL) != "true":
                yield f'request {name} asks for adminAccess: label its namespace {_ADMIN_LABEL}: "true"'

    def _count_guard(self, name: str, option: ExactRequest, selection: Selection) -> Iterator[str]:
        ours = any(self._devices[each].driver == DRIVER for each in selection.matching)
        if (
            ours
            and option.count > 1
            and option.capacity.requests
            and self._inventory.minor == _CRASHES_ON_COUNT
        ):
            yield (
                f"request {name} asks for part of a GPU with a count above 1, which can crash kube-scheduler "
                "1.34, so gpuslice refuses it there: write several requests with count 1"
            )

    def _select(self, request: str, selectors: list[tuple[str, Selector]]) -> tuple[Selection, str]:
        """Returns what the selectors match, and the first error that one meets on a device, if any."""
        left, by_selector, first_error = list(self._devices), [], ""
        # This evaluates each device in turn, which costs more steps than the controller needs.
        allowance = SelectorBudget(_LISTING_COST * len(left) * len(selectors))
        for device_class, expression in (
            (owner, each.cel.expression) for owner, each in selectors if each.cel
        ):
            selector = compile_selector(expression)
            passed: list[str] = []
            by_selector.append(SelectorResult(expression, device_class))
            for name in left:
                try:
                    verdict = selector.verdict(self._devices[name], allowance)
                except SelectorBudgetExceeded as error:
                    return Selection(request, [], by_selector[:-1]), str(error)
                if isinstance(verdict, bool):
                    (passed if verdict else by_selector[-1].rejected).append(name)
                else:
                    first_error = first_error or selector.complaint(self._devices[name], verdict)
                    by_selector[-1].failed.append(name)
            left = passed
        return Selection(request, left, by_selector), first_error


def device_id(result: Result) -> str:
    return f"{result.driver}/{result.pool}/{result.device}"


def _as_claim(manifest: Manifest) -> ResourceClaim:
    item = manifest.typed
    assert isinstance(item, ResourceClaim | ResourceClaimTemplate)
    spec = item.spec if isinstance(item, ResourceClaim) else item.spec.spec
    return ResourceClaim(metadata=replace(item.metadata, name=manifest.name, uid="checked"), spec=spec)
