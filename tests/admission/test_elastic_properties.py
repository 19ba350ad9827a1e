"""Checks, over random clusters and histories, what elastic gangs lose and what their growth costs others."""

import random
from collections import Counter
from itertools import combinations

import pytest

from gpuslice.scheduling.config import ORDERINGS
from tests.admission.elastic import ElasticWorld
from tests.admission.world import machine, queue

TEAMS = ("red", "blue", "green")


class Watched(ElasticWorld):
    """Checks each eviction as it is decided, against an account of its own. All GPUs are taken whole."""

    def __init__(self, counts, guarantees, **config):
        self.counts, self.guarantees, self.owed, self.seen = counts, guarantees, [], Counter()
        queues = [queue(team, guarantee=guarantees[team]) for team in TEAMS]
        super().__init__([machine(name, count) for name, count in counts.items()], *queues, **config)

    def preempt(self, workload, decision):
        job, going = self._by_key[workload.key], {n for each in decision.victims for n in self.names_in(each)}
        for name in {self.gang_name(each) for each in going}.intersection(self.gangs):
            gang, left = self.gangs[name], self.members(name)
            lost = [each for each in going if self.gang_name(each) == name]
            self.seen["shrunk" if left else "whole"] += 1
            if left:
                assert len(left) >= gang.minimum, f"{name} is left below its minimum"
                assert f"{name}0" not in lost, "rank 0 went alone"
            elif (spare := len(lost) - gang.minimum) > 0 and self._has_the_cluster_to_itself(workload):
                self.seen["whole, with members to spare"] += 1
                for some in combinations(set(lost) - {f"{name}0"}, spare):
                    assert not self._fits(job, set(lost) - set(some)), f"{some} would have done"
        if workload.elastic:
            whole = (each for each in decision.victims if not each.elastic)
            assert all(each.namespace != job.namespace for each in whole), "growth has preempted"
        if going:
            self.owed.append((job, len(self.started)))
        super().preempt(workload, decision)

    def _has_the_cluster_to_itself(self, workload):
        others = {*self.cache.reservations.nominated(), *(each.owner for each in self.queue.reservations())}
        return others <= {workload.key}

    def _fits(self, job, staying):
        free = Counter(self.counts)
        for name, each in self.jobs.items():
            if name in staying or not self.is_leaving(each) or self._has_overstayed(each):
                free.subtract(result.pool for result in each.results)
        return sum(count // job.options["gpus"] for count in free.values()) >= len(job.members)

    def _has_overstayed(self, job):
        return (self.cache.workloads.of_pod(job.placed[0][0]).gone_by or self.now + 1) <= self.now

    def let_victims_go(self):
        """Whoever evicted starts now, unless a workload of its queue with a better right took the room."""
        owed, self.owed = self.owed, []
        gone = self.victims_go(and_come_back=True)
        for job, before in owed:
            nominated = (self._by_key[key].name for key in self.cache.reservations.nominated())
            rivals = {name for name in (*self.started[before:], *nominated) if name != job.name}
            assert (
                job.since is not None
                or self.jobs.get(job.name) is not job
                or any(name.startswith(job.namespace) for name in rivals)
            ), f"{job.name} evicted in vain"
        return gone

    def check(self):
        assert self.charged() == self.use(), "the parts of a gang do not add up"
        for name, gang in self.gangs.items():
            assert not 0 < len(self.members(name)) < gang.minimum


def history(seed, *, sizes, priorities):
    rng = random.Random(seed)
    counts = {f"n{number}": rng.choice([2, 4]) for number in range(rng.randint(2, 3))}
    cuts = sorted(rng.randint(0, sum(counts.values())) for _ in TEAMS)
    guarantees = dict(zip(TEAMS, (b - a for a, b in zip([0, *cuts], cuts, strict=False)), strict=True))
    world = Watched(counts, guarantees, ordering=ORDERINGS[seed % 4], min_run_time=rng.choice([0, 60]))
    for number in range(16):
        roll, name, priority = rng.random(), f"{rng.choice(TEAMS)}-{number}x", rng.choice(priorities)
        if roll < 0.25:
            size = rng.choice(sizes)
            least = rng.choice([None, None, rng.randint(1, size)])
            world.gang(name, size, size + rng.randint(0, 4), min_size=least, priority=priority)
        elif roll < 0.6:
            world.submit(name, min(rng.choice(sizes), 2), pods=rng.choice(sizes[:2]), priority=priority)
        elif roll < 0.7 and (
            jobs := [n for n in sorted(world.running()) if world.gang_name(n) not in world.gangs]
        ):
            world.end(rng.choice(jobs))
        elif roll < 0.75 and world.gangs:
            world.end_gang(rng.choice(sorted(world.gangs)))
        else:
            world.let_victims_go()
            world.wait(rng.choice([10, 100, 3600]))
        world.check()
    for _ in range(40):
        world.let_victims_go()
        world.wait(61)
        world.check()
        if not world.cache.workloads.terminating:
            return world
    raise AssertionError(f"evictions go on: {world.evicted}")


def test_a_gang_keeps_its_minimum_or_goes_whole_and_only_if_its_elastic_members_would_not_do():
    seen = Counter()
    for seed in range(40):
        world = history(seed, sizes=[1, 2, 3], priorities=[0, 0, 5])
        assert not world.cache.reservations.nominated(), "room is reserved, and no one is leaving it"
        seen += world.seen

        elastic, evicted = set(world.elastic()), len(world.evicted)
        world.fail_over()
        if len(world.evicted) == evicted:  # It may reserve other room, and so find someone to evict.
            seen["taken over"] += bool(elastic)
            assert set(world.elastic()) == elastic, "a new leader disagrees"

        for name in list(world.gangs):
            world.end_gang(name)
        admitted = world.cache.workloads
        assert not (admitted.elastic_gangs or admitted.elastic_members or admitted._gangs.minimums)
    assert len(+seen) == 4, "the histories must try each case"


@pytest.mark.parametrize("seed", range(20))
def test_growth_keeps_no_workload_of_its_queue_waiting_and_leaves_no_gpu_idle(seed):
    world = history(seed, sizes=[1], priorities=[0, 5])
    use = Counter(world.use())
    if waiting := world.queue.pending():
        assert use.total() == sum(world.counts.values())
    for each in waiting:
        elastic = [world.jobs[name] for name in world.elastic() if name.startswith(each.queue)]
        assert use[each.queue] >= world.guarantees[each.queue]
        if not each.elastic and each.priority == max(e.priority for e in waiting if e.queue == each.queue):
            assert all(job.options["priority"] > each.priority for job in elastic)
            assert use[each.queue] - len(elastic) >= world.guarantees[each.queue]
