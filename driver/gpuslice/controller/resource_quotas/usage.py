"""Sums what one namespace's pods and claims use of each of its ResourceQuotas on GPUs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.policy import ResourceQuota
from gpuslice.controller.resource_quotas.amounts import counted_as, gpu_limits
from gpuslice.controller.resource_quotas.scopes import applies_to


@dataclass(frozen=True, slots=True)
class QuotaCharge:
    """Says what one pod or claim counts for."""

    pod: Pod | None
    """The pod, for the quotas' scopes, or None for a claim."""
    amounts: Counter[str]
    converted: bool = True
    """Whether Kubernetes leaves it out of its own count."""


class _QuotaEntry(NamedTuple):
    name: str
    counted_as: str
    hard: int


class Shortfall(NamedTuple):
    """Describes an entry of a ResourceQuota that has no room for what is `needed`."""

    key: str
    entry: _QuotaEntry
    needed: int


class NamespaceUsage:
    """Holds the charges by their pod's or claim's uid, and keeps each quota's sum up to date."""

    def __init__(self) -> None:
        self.quotas: dict[str, ResourceQuota] = {}
        self.charges: dict[str, QuotaCharge] = {}
        self._entries: dict[str, list[_QuotaEntry]] = {}
        self._used: dict[str, Counter[str]] = {}

    def set_quota(self, key: str, quota: ResourceQuota | None) -> None:
        for by_quota in (self.quotas, self._entries, self._used):
            by_quota.pop(key, None)
        if quota and (limits := gpu_limits(quota)):
            self.quotas[key], self._used[key] = quota, _total(quota, self.charges.values())
            self._entries[key] = [
                _QuotaEntry(name, counted_as(name) or name, hard) for name, hard in sorted(limits.items())
            ]

    def set_charge(self, uid: str, charge: QuotaCharge | None) -> bool:
        """Replaces a charge, and returns whether some quota now has more room."""
        old, freed = self.charges.pop(uid, None), False
        if charge:
            self.charges[uid] = charge
        for key, quota in self.quotas.items() if old or charge else ():
            before, after = (_total(quota, [each] if each else []) for each in (old, charge))
            self._used[key] = self._used[key] + after - before
            freed |= bool(before - after)
        return freed

    def used(self, key: str) -> dict[str, int]:
        """Returns the use of each of a quota's entries for GPUs."""
        return {entry.name: self._used[key][entry.counted_as] for entry in self._entries[key]}

    def least_limit(self, counted: str) -> int:
        hard = (each.hard for its in self._entries.values() for each in its if each.counted_as == counted)
        return min(hard, default=0)

    def shortfall(self, wanted: dict[str, QuotaCharge]) -> Shortfall | None:
        """Returns the first entry that would be exceeded if these charges replaced those of their uids."""
        held = [self.charges[uid] for uid in wanted if uid in self.charges]
        for key, quota in self.quotas.items():
            more = _total(quota, wanted.values()) - _total(quota, held)
            for entry in self._entries[key]:
                found = Shortfall(key, entry, more[entry.counted_as])
                if found.needed and self.still_lacks(found):
                    return found
        return None

    def still_lacks(self, shortfall: Shortfall) -> bool:
        key, entry, needed = shortfall
        return entry in self._entries.get(key, ()) and self._used[key][entry.counted_as] + needed > entry.hard


def _total(quota: ResourceQuota, charges: Iterable[QuotaCharge]) -> Counter[str]:
    total: Counter[str] = Counter()
    for charge in charges:
        if applies_to(quota, charge.pod):
            total.update(charge.amounts)
    return total
