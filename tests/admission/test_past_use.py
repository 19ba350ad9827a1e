"""Idle GPUs go by past use, which evicts nobody and starves nobody."""

import random
from collections import Counter

import pytest

from gpuslice.scheduling.quota.standing import Standings
from gpuslice.scheduling.quota.tree import QueueTree
from tests.admission.world import World, machine, queue

HOUR, DAY = 3600, 86_400
WEEK = 7 * DAY


def after_a_week_of(team, *queues, seconds=WEEK, **config):
    """Eight idle GPUs, all of which that team has held until now."""
    world = World([machine("a", 8)], *(queues or (queue("blue"), queue("red"))), **config)
    world.submit(f"{team}-past", 8)
    world.live(seconds, step=DAY)
    world.end(f"{team}-past")
    return world


def all_at_once(world, teams, count=8, gpus=1):
    for team in teams:
        world.fill(team, count, gpus, run=False)
    world.run()


def standings(world):
    usage = world.cache.usage
    order = Standings(usage, {each.queue for each in world.queue.pending()})
    return {name: order.of(quota) for name, quota in usage.tree.whole.items()}


@pytest.mark.parametrize(("heavy", "light"), [("red", "blue"), ("blue", "red")])
def test_a_team_that_borrowed_all_week_gets_less_but_still_some_and_evicts_nobody(heavy, light):
    world = after_a_week_of(heavy)
    all_at_once(world, (heavy, light))
    world.live(HOUR, step=60)
    assert (world.use(), world.evicted) == ({heavy: 2, light: 6}, [])


def test_the_shares_even_out_as_the_past_does_with_one_eviction_for_each_gpu():
    world = after_a_week_of("blue")
    all_at_once(world, ("blue", "red"))
    for _ in range(28):
        world.live(DAY, step=DAY)
        world.victims_go(and_come_back=True)
    assert (world.use(), len(world.evicted)) == ({"blue": 4, "red": 4}, 2)


def test_past_use_alone_evicts_nobody():
    world = after_a_week_of("blue")
    world.fill("blue", 8)
    world.fill("red", 8)
    for _ in range(8):
        world.victims_go(and_come_back=True)
        world.live(HOUR)
    assert (world.use(), len(world.evicted)) == ({"blue": 4, "red": 4}, 4)


def test_a_guarantee_comes_first_whatever_the_past():
    world = after_a_week_of("red", queue("blue"), queue("red", guarantee=3), seconds=4 * WEEK)
    world.fill("blue", 8)
    world.fill("red", 3)
    world.victims_go(and_come_back=True)
    assert world.use() == {"blue": 5, "red": 3}


def test_use_within_the_guarantee_is_no_past():
    world = after_a_week_of("red", queue("blue"), queue("red", guarantee=8))
    assert standings(world)["red"].past_borrowed == 0


def test_with_no_half_life_only_the_present_counts():
    world = after_a_week_of("blue", half_life=0)
    all_at_once(world, ("blue", "red"))
    assert world.use() == {"blue": 4, "red": 4}


def test_the_past_counts_at_each_level_of_the_tree():
    children = [queue(name, parent="org") for name in ("green", "red")]
    world = after_a_week_of("green", queue("org"), *children, queue("white"))
    all_at_once(world, ("green", "red", "white"))
    assert world.use() == {"red": 2, "white": 6}


def test_a_queue_does_not_shed_its_past_by_being_made_again_nor_with_a_new_leader():
    world = after_a_week_of("blue")
    world.set_queues(queue("red"))
    world.live(HOUR)
    world.fail_over()
    world.set_queues(queue("blue"), queue("red"))
    all_at_once(world, ("blue", "red"))
    assert world.use() == {"blue": 2, "red": 6}


def test_a_deleted_queue_is_forgotten_once_nothing_of_it_counts():
    past = after_a_week_of("blue").cache.usage.past
    assert not past.advanced(past.through + 40 * WEEK, QueueTree(), {}, (), WEEK).queues


def take_turns(world, teams, turns, hours):
    """Each team always has a job waiting that needs all the GPUs. Returns who ran."""
    all_at_once(world, teams, count=1, gpus=8)
    ran = []
    for turn in range(turns):
        (name,) = world.running()
        ran.append(name.split("-")[0])
        world.submit(f"{ran[-1]}-next{turn}", 8)
        world.live(hours * HOUR, step=hours * HOUR)
        world.end(name)
    return ran


@pytest.mark.parametrize("guarantee", [0, 2])
@pytest.mark.parametrize("hours", [6, 24])
def test_teams_whose_jobs_each_need_every_gpu_take_turns_by_weight(hours, guarantee):
    weights = {"blue": 1, "green": 1, "red": 2}
    queues = (queue(name, weight=weight, guarantee=guarantee) for name, weight in weights.items())
    turns = Counter(take_turns(World([machine("a", 8)], *queues), weights, 120, hours))
    assert turns == {name: pytest.approx(30 * weight, rel=0.05) for name, weight in weights.items()}


def test_a_heavy_past_delays_a_job_that_needs_every_gpu_by_a_seventh_of_the_half_life():
    ran = take_turns(after_a_week_of("blue", seconds=4 * WEEK), ("blue", "red"), 14, 4)
    assert ran == (["red"] * 6 + ["blue"]) * 2


def test_a_large_job_of_a_heavy_team_keeps_no_gpu_idle_until_it_has_been_passed_over():
    world = after_a_week_of("blue")
    world.submit("red-first", activeDeadlineSeconds=2 * DAY)
    world.submit("blue-large", 8)
    world.fill("red", 7)
    assert world.use() == {"red": 8}
    world.live(DAY + HOUR)
    assert standings(world)["blue"].reason == "PassedOver"
    world.submit("red-late")
    world.end(*sorted(world.running()))
    assert world.running() == {"blue-large"}


def test_each_queue_is_told_its_turn_and_why():
    others = queue("green", guarantee=1), queue("grey", limit=0), queue("idle")
    world = after_a_week_of("blue", queue("blue", weight=2), queue("red"), *others)
    world.submit("stray-all", 8, labels={})
    world.guarded.add("stray-all")
    all_at_once(world, ("blue", "red", "green", "grey"), count=1, gpus=8)
    assert {
        name: (each.past_borrowed, each.score, each.turn, each.reason)
        for name, each in standings(world).items()
    } == {
        "green": (0, 0, 1, "BelowGuarantee"),
        "red": (0, 0, 2, "BehindOthers"),
        "blue": (4, 2, 3, "BehindOthers"),
        "grey": (0, 0, None, "AtLimit"),
        "idle": (0, 0, None, "NothingWaits"),
    }


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_past_nothing_just_admitted_is_evicted_and_evictions_come_to_an_end(seed):
    chance, teams = random.Random(seed), ("blue", "green", "red", "white")
    queues = [queue(name, weight=chance.randint(1, 3), parent=chance.choice(["", "org"])) for name in teams]
    world = World([machine("a", 12)], queue("org"), *queues)
    for team in chance.choices(teams, k=4):
        world.submit(f"{team}-past", chance.randint(1, 12))
        world.live(chance.randint(1, 5) * DAY, step=DAY)
        world.end(f"{team}-past")
    all_at_once(world, teams, count=12)
    world.live(600, step=60)
    assert (len(world.running()), world.evicted) == (12, [])
    for _ in range(20):
        world.live(3 * DAY, step=3 * DAY)
        world.victims_go(and_come_back=True)
    assert len(world.evicted) <= 12
    assert len(world.running()) == 12
