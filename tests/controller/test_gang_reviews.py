"""The work for a large gang grows with its size, and not with the square of that."""

from unittest.mock import patch

from gpuslice.controller.gangs import tracker
from tests.controller.offline import Offline

SIZE = 80


def test_a_large_gang_is_reviewed_at_intervals_until_a_change_bears_on_the_queue():
    world = Offline("a")
    with patch.object(tracker, "gang_status", wraps=tracker.gang_status) as review:

        def reviews_for(*numbers):
            before = review.call_count
            for number in numbers:
                world.add(f"g-{number}", gang="g", gang_size=SIZE)
                world.now -= 1  # They all come within a moment.
                world.sync()
            return review.call_count - before

        for number in range(70):
            world.add(f"g-{number}", gang="g", gang_size=SIZE)
        world.wait(2)
        assert reviews_for(*range(70, SIZE - 1)) == 0
        assert "lacks 1 of its 80 members" in (world.wait(2) or world.told("g-78"))
        assert reviews_for(SIZE - 1) > 0
        assert [len(each) for each in world.queued()] == [SIZE]


def test_a_running_large_gang_is_reviewed_at_once_for_a_loss_but_not_for_each_update():
    world = Offline("a")
    for number in range(SIZE):
        world.add(f"g-{number}", "a0", claim="shared", gang="g", gang_size=SIZE)
    world.wait(2)
    with patch.object(tracker, "gang_status", wraps=tracker.gang_status) as review:
        for pod in list(world.informers.pods.objects.values())[:5]:
            world._put("pods", pod)
            world.sync()
        assert review.call_count == 0
        world.delete("g-0")
        assert review.call_count > 0
