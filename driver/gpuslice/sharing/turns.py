"""Decides which commands of a standalone agent are suspended, resumed or ended.

Commands that wait are served first come, first served. Each takes its room from those that have been idle
longest, and from a busy one only after that has had its turn. So no command waits for ever, unless one that
cannot be suspended is in its way.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

# A command that is idle for this long gives way, and one that has just resumed stays for this long.
SHORT_WHILE = 1.0

# Amounts by GPU and by resource, which is "memory" or "compute".
Amounts = Counter[tuple[str, str]]


class Place(Enum):
    ON_GPU = auto()
    ARRIVING = auto()
    LEAVING = auto()
    AWAY = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Command:
    name: str
    size: Amounts
    place: Place = Place.ON_GPU
    since: float = 0  # When it came to that place.
    active_at: float = 0
    waiting_since: float | None = None
    suspend_after: float | None = None
    was_suspended: bool = False
    waited_a_turn: bool = False  # For the room that it has now.
    suspendable: bool = True
    preemptible: bool = False


@dataclass
class Plan:
    suspend: dict[str, float] = field(default_factory=dict)  # Each, if it is still idle for so long.
    resume: list[str] = field(default_factory=list)
    end: list[str] = field(default_factory=list)
    behind: dict[str, list[str]] = field(default_factory=dict)  # Those in the way of each that must wait.
    again_at: float = math.inf


def total(commands: Iterable[Command]) -> Amounts:
    return sum((command.size for command in commands), Amounts())


def owners(commands: Sequence[Command], capacity: Amounts) -> set[Command]:
    """Returns the commands that fit together with all older ones. The others are borrowers."""
    used, found = Amounts(), set()
    for command in commands:
        used += command.size
        if all(used[key] <= capacity[key] for key in command.size):
            found.add(command)
    return found


def movable(commands: Sequence[Command], capacity: Amounts) -> list[Command]:
    """Returns the commands that may be suspended. An owner that has never agreed to that is not."""
    owning = owners(commands, capacity)
    return [each for each in commands if each.suspend_after or each.was_suspended or each not in owning]


def decide(commands: Sequence[Command], capacity: Amounts, now: float, turn: float) -> Plan:
    """Returns what to do now. `commands` has the oldest first."""
    plan, owning = Plan(), owners(commands, capacity)
    free = capacity.copy()
    free.subtract(total(each for each in commands if each.place is not Place.AWAY))
    running = [each for each in commands if each.place is Place.ON_GPU]
    for each in running:
        if (
            each.suspend_after
            and each.suspendable
            and _is_due(plan, each.active_at + each.suspend_after, now)
        ):
            plan.suspend[each.name] = each.suspend_after
    candidates = [each for each in movable(commands, capacity) if each.place is not Place.AWAY]
    # A borrower that never asked for turns has no claim on an owner's room until it has waited for one.
    borrowers = {each for each in commands if each not in owning and not each.suspend_after}
    queue = {
        each: each.waiting_since + (turn if each in borrowers else 0)
        for each in commands
        if each.place is Place.AWAY and each.waiting_since is not None
    }
    for waiter in sorted(queue, key=queue.__getitem__):
        if fits(waiter, free):
            plan.resume.append(waiter.name)
            free.subtract(waiter.size)
            continue
        has_claim = waiter not in borrowers or _is_due(plan, queue[waiter], now)
        turn_ends = {
            each: _end_of_turn(each, now, turn, cut_short=waiter in owning and each in borrowers)
            for each in candidates
            if (has_claim or each not in owning) and _can_leave(each, waiter in owning and each not in owning)
        }
        victims = _fewest(
            waiter, free, sorted(turn_ends, key=lambda each: _order(each, turn_ends[each], now))
        )
        plan.behind[waiter.name] = [
            each.name
            for each in victims or commands
            if each.place is not Place.AWAY and each.size.keys() & waiter.size.keys()
        ]
        _clear(plan, {each: turn_ends[each] for each in victims}, now)
        if victims and has_claim:  # Later ones may have only what it will not need.
            candidates = [each for each in candidates if each not in victims]
            free.subtract(waiter.size - total(victims))
    return plan


def _can_leave(command: Command, may_be_ended: bool) -> bool:
    return command.suspendable or command.place is Place.LEAVING or (command.preemptible and may_be_ended)


def _end_of_turn(command: Command, now: float, turn: float, cut_short: bool) -> float:
    """Returns from when a command may be made to give up its room, even if it is busy."""
    if command.place is Place.LEAVING:
        return -math.inf
    since = now if command.place is Place.ARRIVING else command.since
    if cut_short and not command.waited_a_turn:
        return since + (SHORT_WHILE if command.was_suspended else 0)
    return since + turn


def _idle_from(command: Command) -> float:
    return max(command.active_at, command.since) + SHORT_WHILE if command.place is Place.ON_GPU else math.inf


def _order(command: Command, turn_ends: float, now: float) -> tuple[int, float]:
    """Puts first those that are leaving, then the longest idle, then the busy one whose turn ends first."""
    if command.place is Place.LEAVING:
        return 0, 0
    if not command.suspendable:
        return 3, -command.since
    return (1, command.active_at) if _idle_from(command) <= now else (2, turn_ends)


def _clear(plan: Plan, turn_ends: Mapping[Command, float], now: float) -> None:
    """Makes these commands leave, once each of them is idle or has had its turn."""
    times = [min(ends, _idle_from(each)) for each, ends in turn_ends.items()]
    if times and _is_due(plan, max(times), now):
        for each, ends in turn_ends.items():
            if each.place is Place.ON_GPU and each.suspendable:
                plan.suspend[each.name] = 0 if ends <= now else SHORT_WHILE
            elif each.place is Place.ON_GPU:
                plan.end.append(each.name)


def _fewest(waiter: Command, free: Amounts, ordered: list[Command]) -> list[Command]:
    """Returns the earliest of `ordered` that make room, without any that the others make needless."""

    def enough(victims: list[Command]) -> bool:
        freed = total(victims)
        return all(free[key] + freed[key] >= amount for key, amount in waiter.size.items())

    if not enough(ordered):
        return []
    for each in reversed(ordered):
        if enough(others := [other for other in ordered if other is not each]):
            ordered = others
    return ordered


def fits(command: Command, free: Amounts) -> bool:
    return all(amount <= free[key] for key, amount in command.size.items())


def _is_due(plan: Plan, at: float, now: float) -> bool:
    if at > now:
        plan.again_at = min(plan.again_at, at)
    return at <= now
