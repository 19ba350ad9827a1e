"""Seeded days of a crowded node. The played node itself fails any start or resume in room that is taken."""

import random

import pytest

from gpuslice.scheduling.cluster.resources import UNIT
from tests.controller.test_outages import sizes

IDLE = {"after": "10m", "action": "suspend"}
TURNS = IDLE | {"oversubscription": 3, "turn": "2m"}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 40))]


def disturb(rig, rng):
    """Has the node answer late or refuse, and the API server lose writes."""
    rig.node.delay = lambda: rng.choice([0, 0, 0, 1, 5, 20])
    rig.node.refuses_resume = lambda: rng.random() < 0.05
    rig.api.fails = lambda: rng.choice(["before", "after"]) if rng.random() < 0.05 else None


def fail_over_at_some_step(rig, rng):
    rig.settle(steps=rng.choice([0, 0.5, 1, 1.5, 2, 2.5]))
    rig.fail_over()


@pytest.mark.parametrize("seed", SEEDS)
def test_peers_lose_nothing_and_each_call_is_answered_within_a_round_of_turns(new_rig, seed):
    rng, rig = random.Random(seed), new_rig()
    rig.queue("lab", idle=TURNS, limit=rng.choice([None, 0.75]))
    for number in range(6):
        rig.start(f"lab-{number}", quarters=rng.choice([1, 2]))
        rig.wait(10)
    disturb(rig, rng)
    for _ in range(60):
        program = rng.choice(list(rig.programs.values()))
        program.rest(rig.now) if rng.random() < 0.3 else program.call(rig.now, busy=rng.random() < 0.5)
        if rng.random() < 0.15:
            fail_over_at_some_step(rig, rng)
        rig.wait(rng.choice([0, 1, 20, 100]))
        waiting = [rig.now - each.waiting_since for each in rig.programs.values() if each.waiting_since]
        assert max(waiting, default=0) <= 5 * (120 + 2 * 20)
    assert len(rig.programs) == 6 and not rig.evicted
    assert sum(len(each.waits) for each in rig.programs.values()) > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_happens_nothing_is_overbooked_no_call_waits_for_ever_and_all_is_forgotten(new_rig, seed):
    rng, rig = random.Random(seed), new_rig(2)
    reclaim = {"action": "suspend", "evictAfter": "20m"}
    policies = {
        "lab": [{"idle": TURNS}, {"idle": TURNS}, {"idle": IDLE, "guarantee": 1}, {}],
        "web": [{"idle": IDLE, "guarantee": 1}, {"idle": TURNS}, {"idle": IDLE | {"action": "evict"}}],
        "batch": [{}, {"guarantee": 0.5}],
    }
    for name, (first, *_) in policies.items():
        rig.queue(name, reclaim=reclaim, **first)
    disturb(rig, rng)
    rig.node.resumes_by_itself = seed % 2
    for step in range(70):
        running = [each for each in rig.programs.values() if each.started]
        program, choice = rng.choice(running) if running else None, rng.random()
        if program is None or (choice < 0.25 and len(rig.programs) < 12):
            name, obstacle = f"{rng.choice(list(policies))}-{step}", rng.choice(["", "", "", "MIG"])
            shape = {"quarters": rng.choice([1, 1, 2, 4]), "count": rng.choice([1] * 7 + [2])}
            rig.start(name, busy=rng.random() < 0.3, obstacle=obstacle, **shape)
        elif choice < 0.55:
            program.call(rig.now, busy=rng.random() < 0.5)
        elif choice < 0.7:
            program.rest(rig.now)
        elif choice < 0.76:
            rig.ask(program.name, f"{rng.choice(['true', 'hold', 'false'])} #{step}")
        elif choice < 0.82:
            rig.resize(program.name, f"compute={rng.choice([10, 25, 50])},attempt={step}")
        elif choice < 0.87:
            program.refuses = rng.choice(["", "CheckpointFailed"])
        elif choice < 0.92:
            rig.queue(name := rng.choice(list(policies)), reclaim=reclaim, **rng.choice(policies[name]))
        else:
            rig.end(program.name)
        if rng.random() < 0.15:
            fail_over_at_some_step(rig, rng)
            rig.now += rng.choice([0, 15])
            rig.node.step()
        rig.wait(rng.choice([0, 1, 10, 100, 400]))
        for each in rig.programs.values():
            if each.waiting_since and each.suspended != "Held" and rig.now > each.waiting_since + 2400:
                assert rig.status(each.name).grant.suspension.since > rig.now - 2400, rig.said(each.name)

    rig.node.delay, rig.node.refuses_resume, rig.api.fails = (lambda: 0), (lambda: False), (lambda: None)
    rig.wait(60)
    held = [rig.status(name).in_force.compute * len(rig.claim(name).status.devices) for name in rig.running()]
    charged = sum(sum(rig.cache.usage.used[each].values()) for each in rig.cache.usage.tree.own.values())
    assert charged >= sum(held) * UNIT // 100, "every slice that runs is charged"
    rig.end(*rig.programs)
    rig.wait(60)
    ours = ("Waker.", "WatchedClaims.notes", "WatchedClaims._being_written", "SliceLedger.")
    assert {path: n for path, n in sizes(rig.leader).items() if n and path.startswith(ours)} == {}
    assert {kind.name for kind, _ in rig.leader.inbox.work._times} <= {"CYCLE", "REPORT"}
