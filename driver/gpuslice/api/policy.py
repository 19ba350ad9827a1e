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


class TopologyConstraint(Struct, frozen=True, kw_only=True):
    key: str = ""


class SchedulingConstraints(Struct, frozen=True, kw_only=True):
    topology: tuple[TopologyConstraint, ...] = ()


class PodGroupSpec(Struct, frozen=True, kw_only=True):
    min_member: int = 1
    scheduling_policy: SchedulingPolicy | None = None
    """Only Kubernetes' own kind has it, in place of `min_member`."""
    scheduling_constraints: SchedulingConstraints = SchedulingConstraints()

    @property
    def required_level(self) -> str:
        """Returns the node label of which all its pods must have one value, if there is one."""
        return next((each.key for each in self.scheduling_constraints.topology), "")

    @property
    def is_gang(self) -> bool:
        """Returns whether its pods are placed with regard to each other, if only to share a domain."""
        policy = self.scheduling_policy
        return policy is None or policy.gang is not None or bool(self.required_level)

    @property
    def size(self) -> int:
        gang = self.scheduling_policy and self.scheduling_policy.gang
        return gang.min_count if gang else self.min_member


class PodGroup(Object, frozen=True, kw_only=True):
    """Describes a PodGroup of Kubernetes, of Volcano or of scheduler-plugins."""

    spec: PodGroupSpec = PodGroupSpec()
