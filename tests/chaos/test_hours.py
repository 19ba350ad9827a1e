from fractions import Fraction

import pytest

from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.hours import Hours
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
def test_the_reported_gpu_time_must_be_within_a_percent_of_what_claims_held(reported, agrees):
    scene = Scene()
    scene.start("p", memory=10, compute=20)
    scene.now += 100
    scene.allocate("p", memory=10, compute=20, resized=(40, 20), applied="True")
    scene.now += 100
    scene.free("p")
    scene.checker.hours.compare(reported, scene.now)
    assert ((Kind.MISCOUNTED, "gpuslice usage") not in scene.found()) == agrees


@pytest.mark.parametrize(("reported", "agrees"), [(105, True), (108, False)])
def test_a_leader_may_charge_for_a_freed_claim_only_while_it_is_blind(reported, agrees):
    hours = Hours(findings := Findings(), ["team"])
    hours.see("claim", "team", Fraction(1), 0)
    hours.see("claim", "team", Fraction(0), 100)
    hours.compare({"team": reported}, 200, blind=[(50, 60), (99, 105)])
    assert (not findings.violations) == agrees
