"""Defines the rules that others set on pods: PodDisruptionBudgets, ResourceQuotas and PodGroups."""

from msgspec import field

from gpuslice.api.meta import LabelSelector, Object, Struct
from gpuslice.api.quantity import Quantity


class BudgetSpec(Struct, frozen=True, kw_only=True):
    selector: LabelSelector | None = None


class BudgetStatus(Struct, frozen=True, kw_only=True):
    disruptions_allowed: int = 0


class PodDisruptionBudget(Object, frozen=True, kw_only=True):
    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()


class QuotaScope(Struct, frozen=True, kw_only=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ScopeSelector(Struct, frozen=True, kw_only=True):
    match_expressions: tuple[QuotaScope, ...] = ()


class QuotaSpec(Struct, frozen=True, kw_only=True):
    hard: dict[str, Quantity] = field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector | None = None


class QuotaStatus(Struct, frozen=True, kw_only=True):
    hard: dict[str, Quantity] = field(default_factory=dict)
    used: dict[str, Quantity] = field(default_factory=dict)


class ResourceQuota(Object, frozen=True, kw_only=True):
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class GangPolicy(Struct, frozen=True, kw_only=True):
    min_count: int = 1


class SchedulingPolicy(Struct, frozen=True, kw_only=True):
    gang: GangPolicy | None = None
    """None under the policy `basic`, which has each pod scheduled by itself."""


class PodGroupSpec(Struct, frozen=True, kw_only=True):
    min_member: int = 1
    scheduling_policy: SchedulingPolicy | None = None
    """Only Kubernetes' own kind has it, in place of `min_member`."""

    @property
    def is_gang(self) -> bool:
        return self.scheduling_policy is None or self.scheduling_policy.gang is not None

    @property
    def size(self) -> int:
        gang = self.scheduling_policy and self.scheduling_policy.gang
        return gang.min_count if gang else self.min_member


class PodGroup(Object, frozen=True, kw_only=True):
    """Describes a PodGroup of Kubernetes, of Volcano or of scheduler-plugins."""

    spec: PodGroupSpec = PodGroupSpec()
