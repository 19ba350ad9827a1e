"""What the node says of a claim's slices, and which changes are worth a write."""

import pytest
from msgspec.structs import replace

from gpuslice.agent.control import Phase, SliceActivity
from gpuslice.api.grant import Grant, SliceSize
from gpuslice.api.quantity import GIB
from gpuslice.api.suspension import Activity
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice
from gpuslice.plugin.grants.activity import Reading, Urgency, activity_of, last_call, urgency

NOW = 10_000
SIZE = SliceSize(memory=GIB, compute=1)


def claim(*kinds, **fields):
    devices = tuple(
        PreparedDevice(id=str(at), kind=kind, request="", name="gpu", uuid=f"GPU-{at}", memory=GIB, compute=1)
        for at, kind in enumerate(kinds)
    )
    return PreparedClaim(uid="uid", namespace="ns", name="name", devices=devices, running_since=100, **fields)


def reading(*slices, at=NOW):
    return Reading(at, {str(position): each for position, each in enumerate(slices)})


def reported(prepared, seen, old=None, idle_since=None):
    return activity_of(
        prepared, prepared.devices[0], seen, idle_since, Grant(figures=SIZE, before=SIZE, activity=old)
    )


@pytest.mark.parametrize(
    ("kinds", "seen", "by_nvml", "expected"),
    [
        pytest.param(
            ["slice"] * 2,
            reading(SliceActivity(idle_for=900), SliceActivity(idle_for=5)),
            {},
            NOW - 5,
            id="the latest call of any slice",
        ),
        pytest.param(
            ["slice"], reading(SliceActivity(idle_for=NOW)), {}, 100, id="never before it began to run"
        ),
        pytest.param(
            ["slice"],
            reading(SliceActivity(idle_for=900), at=NOW - 60),
            {},
            None,
            id="unknown while the agent is away",
        ),
        pytest.param(["whole"], reading(), {"GPU-0": 500}, 500, id="a bare GPU goes by NVML"),
        pytest.param(
            ["slice", "whole"],
            reading(SliceActivity(idle_for=900)),
            {},
            None,
            id="a busy bare GPU counts too",
        ),
        pytest.param(
            ["slice", "admin"],
            reading(SliceActivity(idle_for=900)),
            {},
            NOW - 900,
            id="admin access does not",
        ),
    ],
)
def test_a_claim_is_idle_only_while_all_of_it_is_known_to_be(kinds, seen, by_nvml, expected):
    assert last_call(claim(*kinds), seen, by_nvml, NOW) == expected


def test_jitter_in_the_agents_times_causes_no_write():
    suspended = claim("slice", phase=Phase.SUSPENDED)
    first = reported(suspended, reading(SliceActivity(waiting_for=3)), idle_since=500.9)
    again = reported(suspended, reading(SliceActivity(waiting_for=3.01)), first, idle_since=501.1)
    assert (first.waiting_since, first.idle_since, urgency(first, again)) == (NOW - 3, 500, None)


def test_the_round_trip_is_no_obstacle_yet_and_hides_no_waiting_call():
    trying = reading(SliceActivity(obstacle="DriverUnsupported", pending=True, waiting_for=1))
    assert reported(claim("slice"), trying) is None
    after_restart = reported(claim("slice", phase=Phase.SUSPENDED), trying, Activity(suspended=True))
    assert (after_restart.obstacle, after_restart.waiting_since) == ("", NOW - 1)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"waiting_since": 1.0}, Urgency.NOW),
        ({"suspended": True}, Urgency.NOW),
        ({"idle_since": 1}, Urgency.SOON),
        ({"obstacle": ""}, Urgency.SOON),
        ({"host_memory": 20 * GIB}, Urgency.LATER),
        ({"host_memory": 10 * GIB + (100 << 20)}, None),
        ({"message": "it needs 11Gi more"}, None),
    ],
)
def test_only_a_change_of_substance_is_written(change, expected):
    old = Activity(host_memory=10 * GIB, obstacle="PodMemoryLimit", message="it needs 10Gi more")
    assert urgency(old, replace(old, **change)) is expected
