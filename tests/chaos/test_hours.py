import pytest

from e2e.chaos.checker.findings import Kind
from tests.chaos.scene import Scene


@pytest.mark.parametrize(
    ("reported", "agrees"),
    [
        ({"team": 70.5, "elsewhere": 99}, True),
        ({"team": 72}, False),
        ({"team": 69}, False),
        ({"team": 60, "small": 10}, False),
    ],
)
def test_reported_gpu_time_must_be_within_a_percent(reported, agrees):
    scene = Scene()
    scene.checker.claims.see = scene.checker.hours.see
    scene.start("p", memory=10, compute=20)
    scene.now += 100
    scene.allocate("p", memory=10, compute=20, resized=(40, 20), applied="True")
    scene.now += 100
    scene.free("p")
    scene.checker.hours.compare(reported, scene.now)
    assert ((Kind.MISCOUNTED, "gpuslice usage") not in scene.found()) == agrees


@pytest.mark.parametrize(
    ("held", "saved", "wrong"),
    [(50, 100, set()), (150, 100, {"gpuslice usage"}), (50, 97, {"gpuslice usage, saved"})],
)
def test_time_in_suspension_is_saved_and_not_held(held, saved, wrong):
    scene = Scene()
    scene.checker.claims.see = scene.checker.count_hours
    scene.start("p", memory=40)
    scene.now += 97
    scene.suspend("p")
    scene.now += 199
    scene.free("p")
    scene.checker.hours.compare({"team": held}, scene.now)
    scene.checker.saved_hours.compare({"team": saved}, scene.now)
    assert scene.found() == {(Kind.MISCOUNTED, each) for each in wrong}
