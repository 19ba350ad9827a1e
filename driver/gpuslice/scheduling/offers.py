"""The terms of the search on one node: what each option may have there, and what it was given."""

from dataclasses import dataclass, field

from gpuslice.api.resource import Attribute
from gpuslice.scheduling.capacity import Amounts, consumption
from gpuslice.scheduling.devices import Entry
from gpuslice.scheduling.needs import Option, Rule


@dataclass(frozen=True, slots=True, eq=False)
class Offer:
    """An option on one node: `count` shares from `devices`, which are in order of preference.

    Each of them could be had if nothing else were asked, except those in `failing`: coming to one of these
    is an error.
    """

    option: Option
    count: int
    devices: tuple[Entry, ...]
    rules: tuple[Rule, ...]
    failing: frozenset[Entry] = field(default_factory=frozenset)

    @property
    def admin(self) -> bool:
        return self.option.request.admin_access

    @property
    def claim(self) -> str:
        return self.option.claim.metadata.uid

    def takes(self, entry: Entry) -> Amounts:
        return () if self.admin else consumption(entry.kind, self.option.asked) or ()


Pick = tuple[Offer, Entry]


def binds(rule: Rule, entry: Entry) -> bool:
    return entry.kind.is_gpu or not rule.wish


def value(rule: Rule, entry: Entry) -> Attribute | Entry | None:
    """What the rule compares. A device that has nothing to compare breaks it."""
    return entry.attribute(rule.attribute) if rule.attribute else entry
