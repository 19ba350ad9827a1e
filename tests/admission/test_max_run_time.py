"""A queue's maxRunTime says when its pods are ended, and backfill and the expected start rely on it."""

import pytest
from msgspec.structs import replace

from gpuslice.api.meta import Condition
from gpuslice.api.names import MAX_RUN_TIME_NEAR
from gpuslice.api.times import format_instant
from gpuslice.scheduling.cache.run_limits import near_their_end
from gpuslice.scheduling.quota.tree import QueueTree
from tests.admission.world import World, machine, queue

HOUR = 3600


def test_it_is_inherited_and_a_child_may_state_its_own_or_none():
    children = queue("a", parent="org"), queue("b", parent="org", maxRunTime="2d")
    tree = QueueTree([queue("org", maxRunTime="1h"), *children, queue("c", parent="org", maxRunTime="never")])
    found = {name: (each.seconds, each.queue) for name, each in tree.max_run_times.items()}
    assert found == {"org": (HOUR, "org"), "a": (HOUR, "org"), "b": (48 * HOUR, "b")}


@pytest.mark.parametrize("set_later", [False, True])
def test_the_expected_start_counts_on_it_also_for_work_that_already_runs(set_later):
    world = World([machine("a", 1)], queue("red", maxRunTime="" if set_later else "1m"))
    world.fill("red", 3)
    world.set_queues(queue("red", maxRunTime="1m"))
    world.run()
    assert world.estimates()[world.jobs["red-2"].key].start <= world.now + 120


@pytest.mark.parametrize(("limit", "backfills"), [("30s", True), ("never", False)])
def test_a_pod_that_could_not_be_evicted_backfills_on_its_strength(limit, backfills):
    world = World([machine("a", 2)], queue("blue", guarantee=2), queue("red", maxRunTime=limit))
    world.submit("blue-0", labels={"runtime": "5m"})
    world.submit("blue-large", 2)
    world.submit("red-0")
    assert ("red-0" in world.running()) == backfills


class Running:
    """One workload of a queue with a limit of ten hours, whose pods started so many hours after it."""

    def __init__(self, *starts):
        self.world = World([machine("a", 4)], queue("red", maxRunTime="10h"))
        self.world.now = self.began = 1_000_000
        self.world.submit("red-0", pods=len(starts))
        self.pods = {
            pod.key: replace(
                pod, status=replace(pod.status, start_time=format_instant(self.began + HOUR * at))
            )
            for (pod, _, _), at in zip(self.world.jobs["red-0"].placed, starts, strict=True)
        }

    def at(self, hours):
        """Warns those that are due, and returns how many that were, and the hour at which they end."""
        cache, now = self.world.cache, self.began + hours * HOUR
        (workload,), limit = cache.workloads.by_key.values(), cache.usage.tree.max_run_times["red"]
        found = near_their_end(workload, limit, now, lambda pod: self.pods[pod.key])
        for group in found:
            told = Condition(
                type=MAX_RUN_TIME_NEAR,
                status="True",
                message=group.cause,
                last_transition_time=format_instant(now),
            )
            self.pods |= {
                p.key: replace(p, status=replace(p.status, conditions=(told,))) for p in group.unwarned
            }
        return [(len(each.unwarned), round((each.end - self.began) / HOUR, 2)) for each in found]


def test_a_gang_is_warned_once_and_ends_together_by_its_oldest_member():
    gang = Running(0, 5)
    assert [gang.at(hours) for hours in (8.9, 9.001, 9.5, 11)] == [[], [(2, 10)], [(0, 10)], [(0, 10)]]


def test_a_pod_has_its_notice_even_if_the_limit_is_lowered_below_its_age():
    pod = Running(0)
    assert pod.at(9.001) == [(1, 10)]
    pod.world.set_queues(queue("red", maxRunTime="5h"))
    assert [pod.at(9.2), pod.at(9.6)] == [[(1, 9.7)], [(0, 9.7)]]
