"""Models a pool of equal nodes. A job takes empty nodes, and puts its remainder on the fullest that fits."""

import math
from collections.abc import Callable, Collection, Iterator

from gpuslice.commands.simulate.queue_teams import Teams
from gpuslice.scheduling.decision import Admit, Attempt, Decision, Reservation, ReservationKind, Reserve, Wait
from gpuslice.scheduling.queue.lending import owner_of
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import Code, Reason, Status
from gpuslice.scheduling.workload import Workload

Taken = dict[int, int]
"""GPUs, by the index of their node."""

_NO_ROOM = Status(Reason.NO_FIT, "", Code.NO_ROOM)
_RESERVED = Status(Reason.BEHIND_OTHERS, "", Code.RESERVED)


class NodePool:
    """Stands in for the cache and `schedule`, around the controller's own queue."""

    def __init__(self, nodes: int, gpus_per_node: int, teams: Teams | None = None) -> None:
        self._teams, self._team_of = teams, dict[str, str]()
        self.gpus = nodes * gpus_per_node
        self._size = gpus_per_node
        self._free = [gpus_per_node] * nodes
        self._with_free: list[set[int]] = [set() for _ in range(gpus_per_node)] + [set(range(nodes))]
        self._jobs: list[dict[str, int]] = [{} for _ in range(nodes)]
        self._taken: dict[str, Taken] = {}
        self._started: dict[str, float] = {}
        self._withheld: dict[Reservation, Taken] = {}  # The free GPUs that each keeps, on each of its nodes.

    def cycle(
        self, queue: Queue, now: float, evicted: Callable[[str], None] = lambda key: None
    ) -> Iterator[tuple[Workload, Taken | None]]:
        """Runs one cycle, and yields each workload that it decides on, with its GPUs if it has started.

        It calls `evicted` with the key of each job that it takes the GPUs from.
        """
        queue.begin_cycle(now)
        self._withheld.clear()
        while workload := queue.pop(self._teams.usage.next_queue if self._teams else min):
            attempt = queue.attempt(workload, now)
            outcome = self._start(attempt)
            if isinstance(outcome, Status) and (victims := self._victims(attempt)):
                for key in victims:
                    self.release(key)
                    queue.ended(key, now, completed=False)
                    evicted(key)
                outcome = self._start(attempt)
            decision: Decision = Admit(())
            if not isinstance(outcome, Status):
                self._started[workload.key] = now
                queue.running(workload, now)
            elif outcome.code in attempt.may_reserve_on and (reservation := self._reserve(attempt)):
                decision = Reserve(outcome, reservation)
            else:
                decision = Wait(outcome)
            queue.record(attempt, decision, now)
            yield workload, None if isinstance(outcome, Status) else outcome

    def fits(self, gpus: int) -> bool:
        whole, rest = divmod(gpus, self._size)
        spare = len(self._with_free[-1]) - whole
        return spare > 0 or (spare == 0 and (not rest or any(self._with_free[rest:-1])))

    def place(self, workload: Workload, reservations: Collection[Reservation] = ()) -> Taken | Status:
        """Gives the workload its GPUs if that leaves these reservations whole, or else says why not."""
        if not self.fits(int(workload.gpus)):
            return _NO_ROOM
        if (taken := self._choose(int(workload.gpus), self._withheld_by(reservations))) is None:
            return _RESERVED
        self._take(workload.key, taken)
        if self._teams:
            self._team_of[workload.key] = workload.queue
            self._teams.hold(workload.queue, int(workload.gpus))
        return taken

    def release(self, key: str) -> None:
        self._started.pop(key, None)
        if self._teams:
            self._teams.hold(self._team_of.pop(key), -sum(self._taken[key].values()))
        for node in self._taken.pop(key):
            self._change(node, self._jobs[node].pop(key))

    def _take(self, key: str, taken: Taken) -> None:
        self._taken[key] = taken
        for node, gpus in taken.items():
            self._jobs[node][key] = gpus
            self._change(node, -gpus)

    def _start(self, attempt: Attempt) -> Taken | Status:
        if attempt.passed_by and attempt.known:  # The queue only asks whether its turn has come.
            return attempt.known
        binding, team = attempt.reservations, attempt.workload.queue
        if teams := self._teams:
            binding = [each for each in binding if not teams.usage.has_had_less(team, owner_of(each).queue)]
        return self.place(attempt.workload, binding)

    def _victims(self, attempt: Attempt) -> list[str]:
        """Returns the overrunning jobs whose eviction would start the workload, losing little work."""
        if not attempt.overrunning:
            return []
        whole, rest = divmod(int(attempt.workload.gpus), self._size)
        others = self._withheld_by(attempt.reservations)
        nodes = [node for node in range(len(self._free)) if node not in others]
        victims: dict[str, None] = {}
        for gpus in [self._size] * whole + [rest] * bool(rest):
            options = [found for node in nodes if (found := self._to_free(node, gpus, attempt, victims))]
            if not options:
                return []
            _, node, keys = min(options)
            nodes.remove(node)
            victims |= dict.fromkeys(keys)
        return list(victims)

    def _to_free(
        self, node: int, gpus: int, attempt: Attempt, gone: Collection[str]
    ) -> tuple[float, int, list[str]] | None:
        """Returns the work that is lost in freeing so many GPUs of a node, the node, and the jobs that go."""

        def work(key: str) -> float:
            return 0 if key in gone else (attempt.now - self._started[key]) * sum(self._taken[key].values())

        jobs = self._jobs[node]
        keys = sorted((key for key in jobs if key in attempt.overrunning), key=work, reverse=True)
        if (spare := self._free[node] + sum(jobs[key] for key in keys) - gpus) < 0:
            return None
        for key in list(keys):
            if jobs[key] <= spare:
                spare -= jobs[key]
                keys.remove(key)
        return sum(map(work, keys)), node, keys

    def _reserve(self, attempt: Attempt) -> Reservation | None:
        workload, now, end_of = attempt.workload, attempt.now, attempt.expected_end
        whole, rest = divmod(int(workload.gpus), self._size)
        others = self._withheld_by(attempt.reservations)
        nodes = [node for node in range(len(self._free)) if node not in others]
        if len(nodes) < whole + bool(rest):
            return None
        room, start = {}, now
        if whole:
            jobs = self._jobs
            empty_at = sorted([(max(map(end_of, jobs[node])) if jobs[node] else now, node) for node in nodes])
            room = {node: self._free[node] for _, node in empty_at[:whole]}
            start = empty_at[whole - 1][0]
        if rest:
            ready, withheld, node = min(
                self._ready(node, rest, attempt) for node in nodes if node not in room
            )
            room[node], start = withheld, max(start, ready)
        if start == math.inf:
            return None
        reservation = Reservation(workload.key, ReservationKind.BACKFILL, None, start, workload)
        self._withheld[reservation] = room
        return reservation

    def _ready(self, node: int, gpus: int, attempt: Attempt) -> tuple[float, int, int]:
        """Returns when the node will have so many GPUs free, how many of those are free already, and it."""
        ready, freed, end_of = attempt.now, 0, attempt.expected_end
        if self._free[node] < gpus:
            for ready, held in sorted([(end_of(key), held) for key, held in self._jobs[node].items()]):  # noqa: B007
                freed += held
                if self._free[node] + freed >= gpus:
                    break
        return ready, max(gpus - freed, 0), node

    def _choose(self, gpus: int, withheld: Taken) -> Taken | None:
        whole, rest = divmod(gpus, self._size)
        taken: Taken = {}
        if whole:
            empty = sorted(node for node in self._with_free[-1] if not withheld.get(node))
            if len(empty) < whole:
                return None
            taken = dict.fromkeys(empty[:whole], self._size)
        if not rest:
            return taken
        for free in range(rest, self._size + 1):
            nodes = [n for n in self._with_free[free] if free - withheld.get(n, 0) >= rest and n not in taken]
            if nodes:
                return taken | {min(nodes): rest}
        return None

    def _change(self, node: int, freed: int) -> None:
        self._with_free[self._free[node]].remove(node)
        self._free[node] += freed
        self._with_free[self._free[node]].add(node)

    def _withheld_by(self, reservations: Collection[Reservation]) -> Taken:
        """Merges the reservations' GPUs. No two of them share a node."""
        withheld: Taken = {}
        for reservation in reservations:
            withheld |= self._withheld[reservation]
        return withheld
