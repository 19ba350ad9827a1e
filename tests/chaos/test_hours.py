import pytest

from e2e.chaos.checker.findings import Kind
from tests.chaos.scene import Scene


@pytest.mark.parametrize(
    ("reported", "blind", "agrees"),
    [
        ({"team": 70.5, "elsewhere": 99}, False, True),
        ({"team": 72}, False, True),
        ({"team": 72.2}, False, False),
        ({"team": 69}, False, False),
        ({"team": 60, "small": 10}, False, False),
        ({"team": 72.2}, True, True),
        ({"team": 76}, True, False),
    ],
)
def test_reported_gpu_time_must_be_within_a_percent_but_for_what_the_leader_sees_late(
    reported, blind, agrees
):
    scene = Scene()
    scene.checker.claims.see = scene.checker.hours.see
    scene.start("p", memory=10, compute=20)
    scene.now += 100
    scene.allocate("p", memory=10, compute=20, resized=(40, 20), applied="True")
    scene.now += 100
    windows = [(scene.now - 1, scene.now + 5)] * blind
    scene.free("p")
    scene.checker.hours.compare(reported, scene.now, windows)
    assert ((Kind.MISCOUNTED, "gpuslice usage") not in scene.found()) == agrees
