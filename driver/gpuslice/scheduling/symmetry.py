"""Tells which devices are interchangeable, so that the search refutes an arrangement once, not 8! times.

Devices that draw on the same counters form a block, as the partitions of one GPU do; any other device is
a block of its own. Blocks of one shape can be swapped without changing what fits.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from gpuslice.scheduling.devices import Devices, Entry
from gpuslice.scheduling.offers import Offer, Pick, value

Load = tuple[tuple[int, int], ...]  # a block's picks: the device's position in it, and what is on it


class Symmetry:
    def __init__(self, needs: Sequence[Sequence[Offer]], devices: Devices) -> None:
        self._offers = [offer for need in needs for offer in need]
        self._devices = devices
        self._users: defaultdict[Entry, list[tuple[int, bool]]] = defaultdict(list)
        for number, offer in enumerate(self._offers):
            for entry in offer.devices:
                self._users[entry].append((number, entry in offer.failing))
        blocks = _blocks(self._users)
        self._place = {
            entry: (number, position)
            for number, block in enumerate(blocks)
            for position, entry in enumerate(block)
        }
        self._values = self._number_values()
        self._labels: dict[Hashable, int] = {}
        self._has_admin = any(offer.admin for offer in self._offers)
        shapes = [self._shape(block) for block in blocks]
        numbers: dict[Hashable, int] = {}
        self._shapes = [numbers.setdefault(shape, len(numbers)) for shape in shapes]
        self.problem: Hashable = (
            tuple(tuple((offer.option, offer.count, offer.rules) for offer in need) for need in needs),
            frozenset((shape, self._shapes.count(number)) for shape, number in numbers.items()),
        )
        """Equal for two nodes only if the same needs fit both or neither."""

    def loads(self, picks: Iterable[Pick]) -> dict[int, Load]:
        loads: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for offer, entry in picks:
            block, position = self._place[entry]
            label = (offer.takes(entry), offer.rules, self._has_admin and (offer.admin, offer.claim))
            loads[block].append((position, self._labels.setdefault(label, len(self._labels))))
        return {block: tuple(sorted(load)) for block, load in loads.items()}

    def state(self, loads: dict[int, Load]) -> Hashable:
        """Equal for picks that leave the same possibilities."""
        return tuple(sorted((self._shapes[block], load) for block, load in loads.items()))

    def likeness(self, entry: Entry, loads: dict[int, Load]) -> Hashable:
        """Equal for devices that it makes no difference to choose between."""
        block, position = self._place[entry]
        return self._shapes[block], position, loads.get(block)

    def _number_values(self) -> dict[Entry, list[object]]:
        """Rules only compare, so a value that no other block has, such as a UUID, sets no block apart."""
        numbered: dict[Entry, list[object]] = {entry: [] for entry in self._place}
        for rule in dict.fromkeys(rule for offer in self._offers for rule in offer.rules):
            having: defaultdict[object, list[Entry]] = defaultdict(list)
            for entry in self._place:
                having[value(rule, entry)].append(entry)
            for number, (each, entries) in enumerate(having.items()):
                private = len({self._place[entry][0] for entry in entries}) == 1
                name = None if each is None else (private, self._place[entries[0]][1] if private else number)
                for entry in entries:
                    numbered[entry].append(name)
        return numbered

    def _shape(self, block: list[Entry]) -> Hashable:
        counters: dict[Hashable, int] = {}
        return tuple(
            (
                entry.kind,
                entry.in_use,
                tuple(entry.free.values()),
                tuple(self._users[entry]),
                tuple(self._values[entry]),
                tuple(
                    (
                        counters.setdefault(counter, len(counters)),
                        number,
                        self._devices.counters_left[entry.pool][counter],
                    )
                    for counter, number in entry.counters
                ),
            )
            for entry in block
        )


def _blocks(entries: Iterable[Entry]) -> list[list[Entry]]:
    alone = []
    joined: list[tuple[set[Hashable], list[Entry]]] = []
    for entry in entries:
        if not entry.counters:
            alone.append([entry])
            continue
        sets: set[Hashable] = {(entry.pool, counter_set) for (counter_set, _), _ in entry.counters}
        touching = [block for block in joined if block[0] & sets]
        joined = [block for block in joined if not block[0] & sets]
        members = [member for _, block in touching for member in block]
        joined.append((sets.union(*(block[0] for block in touching)), [*members, entry]))
    return alone + [sorted(members, key=lambda entry: entry.order) for _, members in joined]
