"""Seeded days in which slices are suspended, wake, are refused and end, under changing leaders."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.config import ORDERINGS
from tests.admission.suspending import IDLE, PROTECTED, SUSPENDS, SuspendingWorld
from tests.admission.world import machine, queue

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 40))]
LIMITS = {"lab": 2, "web": 1.5}


def percent(result):
    held = result.consumed_capacity
    return 100 if held["memory"] == "80Gi" else int(held["compute"])


class Day(SuspendingWorld):
    """Goes by its own sums over the claims, and asks the cache only who may be displaced."""

    def __init__(self, seed):
        self.rng, self.firm, self.protected = random.Random(seed), set(), set()
        super().__init__(
            [machine("a", 2, cpu="8"), machine("b", 1, cpu="8")],
            queue("lab", idle=IDLE | {"oversubscription": 2}, guarantee=1, limit=LIMITS["lab"]),
            queue("web", idle=IDLE, guarantee=1.5, limit=LIMITS["web"]),
            queue("batch", reclaim=SUSPENDS, guarantee=self.rng.choice([0, 0.5])),
            queue("plain"),
            ordering=self.rng.choice(ORDERINGS),
        )

    def slices(self):
        """Yields the job, GPU, compute and state of each."""
        for name in sorted(self.running()):
            for result, state in zip(self.jobs[name].results, self.states(name), strict=True):
                yield name, (result.pool, result.device), percent(result), state

    def held(self, counts):
        total = Counter()
        for _, gpu, compute, state in self.slices():
            total[gpu] += compute * counts(state)
        return total

    def bind(self, workload, placements):
        self.now += 1  # A pod's start is recorded in whole seconds.
        super().bind(workload, placements)
        name, asked = self._by_key[workload.key].name, self.cache.slices.asked
        booked = Counter()
        for other in self.running():
            for key, result, state in zip(
                self._keys(other), self.jobs[other].results, self.states(other), strict=True
            ):
                has_right = not state.suspension or (state.keeps_right and key not in asked)
                booked[result.pool, result.device] += percent(result) * has_right
        is_firm = all(booked[each.pool, each.device] <= 100 for each in self.jobs[name].results)
        (self.firm.add if is_firm else self.firm.discard)(name)
        assert is_firm or workload.preemptible, f"protected {name} is in lent room"
        self.protected.update([name] * (not workload.preemptible))

    def check(self):
        assert max(self.held(lambda state: not state.suspension).values(), default=0) <= 100
        assert not self.cluster.overcommitted()
        used = Counter()
        for name, _, compute, state in self.slices():
            used[name.split("-")[0]] += Fraction(compute, 100) * (not state.suspension)
            if not state.keeps_right:
                assert name not in self.protected
                self.firm.discard(name)
        assert self.charged() == dict(+used)
        assert all(used[name] <= limit for name, limit in LIMITS.items())
        for name in self.firm & self.running():
            assert {each.role for each in self.own_slices(name)} == {Role.OWNER}, f"{name} lost its right"

    def own_slices(self, name):
        keys, slices = self._keys(name), self.cache.slices
        return [e for k in keys for g in slices.gpus_of(k) for e in slices.gpu(g).slices if e.claim.key == k]

    def wake(self, name):
        """Resumes it if it fits. For an owner, those that are no owners end first, which must be enough."""
        own, slices = self.own_slices(name), self.cache.slices
        usage = sum((Counter(slices.usage_of(key)) for key in self._keys(name)), Counter())
        with self.cache.reservations.except_for():
            if any(self.cache.usage.excesses(name.split("-")[0], usage)):
                return
        gpus = [slices.gpu(gpu) for key in self._keys(name) for gpu in slices.gpus_of(key)]
        if is_owner := all(each.role is Role.OWNER for each in own):
            others = [e for gpu in gpus for e in gpu.slices if e.resident and e.role is not Role.OWNER]
            assert not any(each.protected for each in others)
            self.end(*{self._job_of(each.workload).name for each in others}, run=False)
        held = self.held(lambda state: not state.suspension)
        fits = all(held[gpu] + compute <= 100 for each, gpu, compute, _ in self.slices() if each == name)
        assert fits or not is_owner, f"{name} cannot have its room back"
        if fits and (is_owner or not any(slices.nominated_on(gpu.id) for gpu in gpus)):
            self.resume(name, run=False)
        self.wait(1)

    def victims_end(self):
        leaving = {self._job_of(each).name for each in self._terminating().values()}
        self.end(*leaving)
        return leaving

    def step(self, number):
        rng, choice = self.rng, self.rng.random()
        settled = [n for n in sorted(self.running()) if not any(map(self._is_pending, self._keys(n)))]
        awake = [name for name in settled if not any(each.suspension for each in self.states(name))]
        asleep = [name for name in settled if all(each.suspension for each in self.states(name))]
        if choice < 0.3 or not settled:
            self.submit(
                f"{rng.choice(['lab', 'lab', 'web', 'batch', 'batch', 'plain'])}-{number}",
                rng.choice([0.25, 0.5, 0.5, 1]),
                pods=rng.choice([1, 1, 1, 1, 2]),
                cpu=rng.choice([0, 0, 1, 3]),
                priority=rng.choice([0, 0, 0, 5]),
                labels=rng.choice([{}, {}, {}, PROTECTED]),
            )
        elif choice < 0.4 and awake:
            self.report(*awake, idle=rng.random() < 0.7)
        elif choice < 0.55 and awake:
            self.suspend(rng.choice(awake), cause=rng.choice([Cause.IDLE, Cause.IDLE, Cause.HELD]))
        elif choice < 0.6 and asleep:
            self.call(rng.choice(asleep))
        elif choice < 0.7 and asleep:
            self.wake(rng.choice(asleep))
        elif choice < 0.8:
            self.answer(refusal=rng.choice(["", "", "", "NodeTrouble"]), busy=rng.random() < 0.5)
        elif choice < 0.87:
            self.victims_end()
        elif choice < 0.91:
            self.fail_over()
        elif choice < 0.95:
            self.wait(rng.choice([10, 400]))
        else:
            self.end(rng.choice(sorted(self.jobs)))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_gpu_is_overbooked_rights_hold_quota_is_exact_and_all_comes_to_rest(seed):
    day = Day(seed)
    for number in range(60):
        day.step(number)
        day.check()
    assert not day.protected.intersection(day.evicted)

    for _ in range(30):
        day.answer()
        day.wait(31)  # A workload with no one to wait for is tried again after the exit timeout.
        day.check()
        if not (day.victims_end() or day.suspending()):
            break
    else:
        raise AssertionError(f"evictions or suspensions go on: {day.evicted}, {day.suspending()}")
    assert not day.cache.reservations.nominated(), "room is reserved, and no one is leaving it"

    day.end(*day.jobs)
    cache = day.cache
    for part in (cache.slices, cache.rights, cache._runs):
        assert not [name for name, kept in vars(part).items() if isinstance(kept, dict | set) and kept]
    assert not (cache.workloads.suspended or cache.workloads._leaving or day.cluster.suspended)
    assert not (cache.usage._protected_suspended or day.cluster.nodes.host_memory)


def test_where_nothing_is_suspended_the_ledger_keeps_nothing_and_no_room_is_opened(monkeypatch):
    monkeypatch.setattr("gpuslice.scheduling.schedule.decide_with_lending", None)
    world = SuspendingWorld([machine("a", 2)], queue("lab", idle=IDLE), queue("web", guarantee=1))
    world.fill("lab", 3)
    world.submit("web-1")
    assert world.victims_go() == ["lab-1"]
    assert not [name for name, kept in vars(world.cache.slices).items() if isinstance(kept, dict) and kept]
