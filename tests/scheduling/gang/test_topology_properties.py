"""Placement, preemption and reservation by topology agree with a brute-force answer on small clusters."""

import math
import random
from collections import Counter
from itertools import combinations, product
from typing import NamedTuple

import pytest

from gpuslice.api.topology import HOSTNAME
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.outcomes import Invalid, InvalidReason
from gpuslice.scheduling.preemption.forecast import fits_when_empty, plan_earliest_start
from gpuslice.scheduling.preemption.victims import plan_preemption
from tests.scheduling.gang.builders import RACK
from tests.scheduling.gang.racks import BLOCK, Racks, asking, kueue, preferred, ranks, required

SEEDS = range(120)
LABELS = {1: BLOCK, 2: RACK, 3: HOSTNAME}


class Case(NamedTuple):
    world: Racks
    members: list
    gpus: int
    """What each member asks for."""
    rules: list
    """The members that must be in one domain, by their places in the gang, each with the level's depth."""


def domain_of(name, depth):
    return name if depth == 3 else None if "_" in name[:depth] else name[:depth]


def obeys(nodes, rules):
    found = ({domain_of(nodes[each], depth) for each in together} for together, depth in rules)
    return all(len(each) == 1 and None not in each for each in found)


def can_fit(case, gone=(), rules=None):
    """Tries every node for every member, and gives up on a beginning that already breaks a rule."""
    room, rules = case.world.rooms(case.gpus, 80, 0, gone), case.rules if rules is None else rules

    def extend(nodes):
        if not obeys(
            nodes, [(so_far, d) for each, d in rules if (so_far := [n for n in each if n < len(nodes)])]
        ):
            return False
        left = (name for name in room if nodes.count(name) < room[name])
        return len(nodes) == len(case.members) or any(extend([*nodes, name]) for name in left)

    return sum(room.values()) >= len(case.members) and extend([])


def cluster(rng, busy):
    names = ["".join(each) for each in product("aabb_", "aabb_", "123")]
    world = Racks(**{name: rng.choice([1, 2, 2, 3, 4]) for name in rng.sample(names, 6)})
    spots = [f"{name}:{index}" for name, size in world.sizes.items() for index in range(size)]
    for spot in rng.sample(spots, min(busy, len(spots))):
        world.run(spot, spot)
    return world


def random_case(seed, busy):
    rng = random.Random(seed)
    world, gpus, whole = cluster(rng, busy), rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 1, 1, 2])
    members, rules = [], []
    for role in "ab"[: rng.choice([1, 1, 2])]:
        size, level, sliced = rng.randint(2, 4 - len(members) // 2), rng.randint(0, 3), rng.choice([0, 2, 3])
        places, annotations = (
            range(len(members), len(members) + size),
            required(LABELS[whole]) if whole else {},
        )
        if level:
            annotations |= kueue(required_topology=LABELS[level])
            rules.append((places, level))
        if sliced:
            annotations |= kueue(slice_required_topology=LABELS[sliced], slice_size=2)
            rules += [(places[at : at + 2], sliced) for at in range(0, size, 2)]
        members += ranks(size, annotations, gpus, role=role)
    return Case(world, members, gpus, rules + [(range(len(members)), whole)] * bool(whole))


def audit(case, asked, placements, gone=()):
    case.world.audit(asked, placements, gone)
    assert obeys([each.node for each in placements], case.rules)


def test_a_gang_is_placed_if_any_placement_obeys_its_levels_and_is_told_if_none_ever_could():
    seen = Counter()
    for seed in SEEDS:
        case = random_case(seed, busy=3)
        world, asked = case.world, asking(*case.members)
        outcome, ever = place_gang(world.cluster, asked), can_fit(case, world.running)
        assert isinstance(outcome, tuple) == can_fit(case), seed
        assert fits_when_empty(world.cluster, asked, world.on_node) == ever, seed
        if isinstance(outcome, tuple):
            audit(case, asked, outcome)
        is_told = isinstance(outcome, Invalid) and outcome.reason is InvalidReason.NO_DOMAIN
        assert is_told == (not ever and can_fit(case, world.running, rules=[])), seed
        seen[type(outcome)] += 1
    assert len(seen) == 3 and min(seen.values()) > 10


def test_victims_make_room_within_the_levels_and_none_of_them_could_be_spared():
    planned = 0
    for seed in SEEDS:
        case = random_case(seed, busy=9)
        world, asked, candidates = case.world, asking(*case.members), case.world.running[:8]
        plan = plan_preemption(world.cluster, asked, candidates, terminating=(), allowed=lambda _: True)
        assert bool(plan) == can_fit(case, candidates), seed
        if plan and (victims := plan.waits_for):
            audit(case, asked, plan.placements, victims)
            planned += 1
            assert not any(can_fit(case, fewer) for fewer in combinations(victims, len(victims) - 1)), seed
            if len(case.rules) == 1 and len(case.rules[0][0]) == len(case.members):
                assert not any(can_fit(case, each) for each in combinations(candidates, len(victims) - 1)), (
                    seed
                )
    assert planned > 20


def test_a_reservation_is_for_the_first_time_at_which_the_levels_can_be_kept():
    planned = 0
    for seed in SEEDS:
        case, rng = random_case(seed, busy=9), random.Random(seed)
        world, asked = case.world, asking(*case.members)
        ends = {each.key: rng.choice([1, 2, 3, 4, 5, math.inf]) for each in world.running}
        times = (
            t for t in range(6) if can_fit(case, [each for each in world.running if ends[each.key] <= t])
        )
        plan = plan_earliest_start(world.cluster, asked, world.on_node, ends.__getitem__)
        start = max((ends[each.key] for each in plan.waits_for), default=0) if plan else None
        assert start == next(times, None), seed
        if plan:
            audit(case, asked, plan.placements, plan.waits_for)
            planned += 1
    assert planned > 20


@pytest.mark.parametrize("depth", LABELS)
def test_a_preference_gets_the_tightest_domain_of_the_first_level_that_has_one(depth):
    for seed in SEEDS[:60]:
        rng = random.Random(seed)
        world, size = cluster(rng, busy=3), rng.randint(2, 6)
        room, nodes = world.rooms(1, 80, 0), world.place(*ranks(size, preferred(LABELS[depth])))
        assert isinstance(nodes, list) == (sum(room.values()) >= size), seed
        for level in range(depth, 0, -1):
            sums = Counter(domain_of(name, level) for name, count in room.items() for _ in range(count))
            if enough := [count for domain, count in sums.items() if domain and count >= size]:
                (chosen,) = {domain_of(name, level) for name in nodes}
                assert chosen and sums[chosen] == min(enough), seed
                break
