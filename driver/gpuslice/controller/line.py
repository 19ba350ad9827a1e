"""The order in which pods are considered, and the sleep of those that cannot run yet.

A parked pod costs nothing until a change that could help it. Pods of one shape are parked together, and a
change wakes only the first: if that still does not fit, nor will the thousand behind it.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Flag, auto


class Change(Flag):
    """What can happen in the cluster that might let a waiting pod run."""

    CATALOGUE = auto()  # Classes, slices, nodes, volumes.
    DEVICE_FREED = auto()
    POD_LEFT = auto()
    POD_CAME = auto()


Rank = tuple[object, ...]
_Entry = tuple[Rank, str]

_RESTART_WITHIN = 200


@dataclass(slots=True)
class _Group:
    reason: str
    members: list[_Entry] = field(default_factory=list)
    awake: bool = False


class Line:
    """Pods by key. The lowest rank goes first, however often it has been tried."""

    def __init__(self) -> None:
        self._ranks: dict[str, Rank] = {}
        self._ready: list[_Entry] = []
        self._queued: set[str] = set()
        self._alarms: list[tuple[float, str]] = []
        self._alarm_of: dict[str, float] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._shape_of: dict[str, Hashable] = {}
        self._sleepers: dict[Change, set[Hashable]] = {change: set() for change in Change}
        self._stirred = Change(0)
        self._parked_this_pass = 0
        # Awake groups that have lost a member. If it comes straight back, they fall asleep again instead.
        self._next_up: list[_Group] = []

    def __contains__(self, key: str) -> bool:
        return key in self._ranks

    def enter(self, key: str, rank: Rank) -> None:
        self._ranks.setdefault(key, rank)
        self.wake(key)

    def leave(self, key: str) -> None:
        self._unpark(key)
        self._ranks.pop(key, None)
        self._queued.discard(key)
        self._alarm_of.pop(key, None)

    def wake(self, key: str) -> None:
        if key in self._ranks and key not in self._queued:
            self._queued.add(key)
            heapq.heappush(self._ready, (self._ranks[key], key))

    def wake_at(self, key: str, when: float) -> None:
        """A pod has one alarm: the earliest asked for."""
        if key in self._ranks and when < self._alarm_of.get(key, float("inf")):
            self._alarm_of[key] = when
            heapq.heappush(self._alarms, (when, key))

    def next_alarm(self) -> float | None:
        return self._alarms[0][0] if self._alarms else None

    def take(self, now: float) -> str | None:
        """The next pod to consider. It stays in line, but comes up again only if something wakes it."""
        while self._next_up:
            group = self._next_up.pop()
            if group.awake and group.members:
                self.wake(group.members[0][1])
        while self._alarms and self._alarms[0][0] <= now:
            when, key = heapq.heappop(self._alarms)
            if self._alarm_of.get(key) == when:
                del self._alarm_of[key]
                self.wake(key)
        if not self._queued:
            self._parked_this_pass = 0
        # A change sends us back to the front, but not for ever, or a long line's back would never be reached.
        if self._stirred and self._parked_this_pass < _RESTART_WITHIN:
            self._wake_sleepers()
        while self._ready:
            rank, key = heapq.heappop(self._ready)
            if key in self._queued and self._ranks[key] == rank:
                self._queued.remove(key)
                self._unpark(key)
                return key
        return None

    def park(self, key: str, shape: Hashable, reason: str, until: Change) -> None:
        """Sleeps until one of those changes. Pods with equal `shape` must get equal answers.

        If the reason has changed, the others of that shape are woken, to learn their new reason too.
        """
        group = self._groups.setdefault(shape, _Group(reason))
        if group.reason != reason:
            group.reason = reason
            for _, member in group.members:
                self.wake(member)
        group.awake = False
        self._parked_this_pass += 1
        insort(group.members, (self._ranks[key], key))
        self._shape_of[key] = shape
        for change, sleepers in self._sleepers.items():
            if change in until:
                sleepers.add(shape)
            else:
                sleepers.discard(shape)

    def stir(self, change: Change) -> None:
        self._stirred |= change

    def _wake_sleepers(self) -> None:
        for change in self._stirred:
            sleepers = self._sleepers[change]
            while sleepers:
                group = self._groups[sleepers.pop()]
                group.awake = True
                self.wake(group.members[0][1])
        self._stirred = Change(0)

    def _unpark(self, key: str) -> None:
        if key not in self._shape_of:
            return
        shape = self._shape_of.pop(key)
        group = self._groups[shape]
        del group.members[bisect_left(group.members, (self._ranks[key], key))]
        if not group.members:
            del self._groups[shape]
            for sleepers in self._sleepers.values():
                sleepers.discard(shape)
        elif group.awake:
            self._next_up.append(group)
