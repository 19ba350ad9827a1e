"""What a search has picked so far, on top of the books, which it never touches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from gpuslice.scheduling.devices import Devices, Entry
from gpuslice.scheduling.needs import Rule
from gpuslice.scheduling.offers import Offer, Pick, binds, value


class Tally:
    def __init__(self, devices: Devices) -> None:
        self._counters_left = devices.counters_left
        self._spent: defaultdict[object, int] = defaultdict(int)
        self._values: defaultdict[Rule, list[object]] = defaultdict(list)
        self.picks: list[Pick] = []
        self.on: defaultdict[Entry, list[Offer]] = defaultdict(list)
        self.of_claim: defaultdict[str, int] = defaultdict(int)

    def push(self, offer: Offer, entry: Entry) -> None:
        self._spend(offer, entry, 1)
        self.picks.append((offer, entry))
        self.on[entry].append(offer)
        for rule in offer.rules:
            if binds(rule, entry):
                self._values[rule].append(value(rule, entry))

    def pop(self) -> None:
        offer, entry = self.picks.pop()
        self.on[entry].pop()
        self._spend(offer, entry, -1)
        for rule in offer.rules:
            if binds(rule, entry):
                self._values[rule].pop()

    def room(self, offer: Offer, entry: Entry) -> float:
        """How many more shares of the device the offer could have, rules aside."""
        if not entry.kind.shared:
            if any(not offer.admin or other.claim == offer.claim for other in self.on[entry]):
                return 0
            shares = 1.0
        else:
            shares = self._fitting(entry, offer.takes(entry))
        if any(number > self._counter_left(entry, counter) for counter, number in self._draws(offer, entry)):
            return 0
        return shares

    def broken_rule(self, offer: Offer, entry: Entry) -> Rule | None:
        for rule in offer.rules:
            if binds(rule, entry):
                own, others = value(rule, entry), self._values[rule]
                if own is None or (own in others if rule.distinct else others and own != others[0]):
                    return rule
        return None

    def could_meet(self, wanted: Sequence[tuple[Offer, int]]) -> bool:
        """False only if these offers cannot all be given so many more shares.

        It counts shares, capacity and attribute values, for each offer alone and for each with all before
        it. With the hardest first, that finds a hopeless claim out at once, not after every permutation.
        """
        most: dict[Entry, float] = {}
        least: dict[Entry, dict[str, int]] = {}
        asked: Counter[str] = Counter()
        demand = 0
        by_rule: defaultdict[Rule, list[tuple[dict[Entry, float], int]]] = defaultdict(list)
        for offer, count in wanted:
            shares = {
                entry: room
                for entry in offer.devices
                if (room := self.room(offer, entry)) > 0 and not self.broken_rule(offer, entry)
            }
            if (sum(shares.values()) if offer.admin else self._total(shares)) < count:
                return False
            for rule in offer.rules:
                if all(binds(rule, entry) for entry in shares):
                    by_rule[rule].append((shares, count))
            if offer.admin:
                continue
            demand += count
            takes = [dict(offer.takes(entry)) for entry in shares]
            for (entry, room), own in zip(shares.items(), takes, strict=True):
                # One offer may be short of memory and another of compute, so a mixture can hold more.
                before = least.get(entry, own)
                least[entry] = mixed = {name: min(number, before[name]) for name, number in own.items()}
                most[entry] = room if mixed == own else self._fitting(entry, mixed.items())
            asked.update({name: count * min(each.get(name, 0) for each in takes) for name in takes[0]})
            if self._total(most) < demand or any(
                sum(self._left(entry, name) for entry in most if name in entry.free) < number
                for name, number in asked.items()
                if number
            ):
                return False
        return all(_values_suffice(rule, bound) for rule, bound in by_rule.items())

    def _total(self, shares: dict[Entry, float]) -> float:
        """Partitions that all draw on one counter cannot outnumber what it has left."""
        total = 0.0
        partitions: defaultdict[object, list[Entry]] = defaultdict(list)
        for entry, room in shares.items():
            if entry.counters and not entry.kind.shared:
                partitions[entry.pool, entry.counters[0][0][0]].append(entry)
            else:
                total += room
        for entries in partitions.values():
            draws = [dict(entry.counters) for entry in entries]
            least = {counter: min(each.get(counter, 0) for each in draws) for counter in draws[0]}
            limits = (
                self._counter_left(entries[0], key) // number for key, number in least.items() if number
            )
            total += min([len(entries), *limits])
        return total

    def _fitting(self, entry: Entry, takes: Iterable[tuple[str, int]]) -> float:
        return min((self._left(entry, name) // number for name, number in takes if number), default=inf)

    def _left(self, entry: Entry, capacity: str) -> int:
        return entry.free[capacity] - self._spent[entry, capacity]

    def _counter_left(self, entry: Entry, counter: tuple[str, str]) -> int:
        return self._counters_left[entry.pool][counter] - self._spent[entry.pool, counter]

    def _draws(self, offer: Offer, entry: Entry) -> Iterator[tuple[tuple[str, str], int]]:
        """The first holder of a device draws its counters."""
        if (
            entry.counters
            and not (offer.admin or entry.in_use)
            and all(each.admin for each in self.on[entry])
        ):
            yield from entry.counters

    def _spend(self, offer: Offer, entry: Entry, times: int) -> None:
        self.of_claim[offer.claim] += times
        for name, number in offer.takes(entry):
            self._spent[entry, name] += times * number
        for counter, number in self._draws(offer, entry):
            self._spent[entry.pool, counter] += times * number


def _values_suffice(rule: Rule, bound: list[tuple[dict[Entry, float], int]]) -> bool:
    if rule.distinct:
        values: set[object] = set()
        demand = 0
        for shares, count in bound:
            own = {value(rule, entry) for entry in shares}
            values |= own
            demand += count
            if len(own) < count or len(values) < demand:
                return False
        return True
    possible = []
    for shares, count in bound:
        by_value: defaultdict[object, float] = defaultdict(float)
        for entry, room in shares.items():
            by_value[value(rule, entry)] += room
        possible.append({each for each, room in by_value.items() if room >= count})
    return bool(set.intersection(*possible))
