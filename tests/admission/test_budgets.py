"""A queue that has spent its budget of GPU hours starts work only within its guarantee."""

import pytest

from gpuslice.api.times import format_instant, parse_instant
from gpuslice.scheduling.quota.past import period_of
from gpuslice.scheduling.quota.standing import Standings
from gpuslice.scheduling.reasons import Reason
from tests.admission.world import World, machine, queue

HOUR, DAY = 3600, 86_400
WEEKLY = {"gpuHours": 10, "period": "week"}
MONDAY = parse_instant("1970-01-19T00:00:00Z")


def spent(*queues, gpus=6):
    """The world begins on a Monday afternoon. `red` has held its GPUs for two hours, and holds them still."""
    world = World([machine("a", 8)], *(queues or (queue("red", guarantee=2, budget=WEEKLY), queue("blue"))))
    world.fill("red", gpus)
    world.live(2 * HOUR)
    return world


def budget(world, name):
    return Standings(world.cache.usage, ()).budget_of(world.cache.usage.tree.whole[name])


def test_running_work_goes_on_and_new_work_waits_for_the_next_period():
    world = spent()
    world.submit("red-more")
    why = world.why("red-more")
    assert (why.reason, why.expected_start, world.use()) == (Reason.OVER_BUDGET, MONDAY, {"red": 6})
    assert "budget of 10 GPU hours for this week, so until 1970-01-19T00:00:00Z" in why.message
    assert (budget(world, "red").spent_gpu_hours, budget(world, "red").exhausted) == (12, True)
    world.live(6 * DAY, step=DAY)
    assert "red-more" not in world.running()
    world.live(MONDAY + HOUR - world.now, step=DAY)
    assert ("red-more" in world.running(), budget(world, "red").spent_gpu_hours) == (True, 6)


def test_its_guarantee_stays_and_can_be_reclaimed():
    world = spent()
    world.end(*sorted(world.running()))
    world.fill("blue", 8)
    world.submit("red-large", 3)
    world.fill("red", 3)
    world.victims_go()
    assert world.use() == {"blue": 6, "red": 2}
    assert (world.why("red-2").expected_start, world.why("red-large").expected_start) == (None, MONDAY)


def test_what_it_still_borrows_gives_way_to_any_other_queue():
    world = spent(queue("red", guarantee=2, budget=WEEKLY, weight=100), queue("blue"))
    world.fill("blue", 8)
    world.victims_go(and_come_back=True)
    assert (world.use(), len(world.evicted)) == ({"blue": 6, "red": 2}, 4)


def test_raising_it_takes_effect_at_once_and_making_the_queue_again_does_not():
    world = spent()
    world.set_queues(queue("blue"))
    world.live(HOUR)
    world.set_queues(queue("red", budget=WEEKLY))
    world.fail_over()
    world.submit("red-more")
    assert world.why("red-more").reason == Reason.OVER_BUDGET
    world.set_queues(queue("red", budget=WEEKLY | {"gpuHours": 100}))
    world.run()
    assert "red-more" in world.running()


def test_a_parents_budget_counts_all_below_it_and_holds_back_no_childs_guarantee():
    org = queue("org", guarantee=2, budget={"gpuHours": 10, "period": "month"})
    world = spent(org, queue("red", parent="org"), queue("green", parent="org", guarantee=1))
    world.fill("green", 2)
    assert (world.use(), budget(world, "org").renews) == ({"red": 6, "green": 1}, "1970-02-01T00:00:00Z")
    assert "GPUQueue org has spent" in world.why("green-1").message


def test_a_guarantee_of_one_model_lets_only_that_model_start():
    red = queue("red", models=[{"name": "H100", "guarantee": 1}], budget=WEEKLY | {"gpuHours": 0})
    world = World([machine("a", 2), machine("b", 2, "H100")], red)
    world.live(HOUR)
    world.submit("red-slow", model="A100")
    world.fill("red", 2)
    assert (world.running(), world.jobs["red-0"].placed[0][1]) == ({"red-0"}, "b")


@pytest.mark.parametrize(
    ("period", "instant", "start", "end"),
    [
        ("week", "2027-01-03T23:59:59Z", "2026-12-28", "2027-01-04"),
        ("week", "2027-01-04T00:00:00Z", "2027-01-04", "2027-01-11"),
        ("month", "2026-12-31T12:00:00Z", "2026-12-01", "2027-01-01"),
        ("month", "2028-02-29T12:00:00Z", "2028-02-01", "2028-03-01"),
    ],
)
def test_periods_follow_the_calendar_in_utc(period, instant, start, end):
    found = [format_instant(each) for each in period_of(period, parse_instant(instant))]
    assert found == [f"{start}T00:00:00Z", f"{end}T00:00:00Z"]
