"""How the hardware benchmark works out its figures, and what it counts as meeting a target."""

import json

import pytest

from benchmarks.hardware import timing
from benchmarks.hardware.calibration import turn_and_switch
from benchmarks.hardware.cases import Machine, Row, Verdict
from benchmarks.hardware.cost import cost_row
from benchmarks.hardware.jobs import BERT, GPT2, RESNET, SLICE
from benchmarks.hardware.results import Results
from benchmarks.hardware.server import latency_row
from benchmarks.hardware.shares import Tenant, share_row
from benchmarks.hardware.unchanged import unchanged_row
from gpuslice.api.errors import GpusliceError

GUARANTEES = Tenant(RESNET, 25), Tenant(GPT2, 75)
LIMITED = Tenant(GPT2, 30, limit=30), Tenant(RESNET, 30)
LAUNCH_BOUND = Tenant(RESNET, 25), Tenant(BERT, 75)


@pytest.mark.parametrize(
    ("workload", "sliced", "verdict"),
    [
        (RESNET, [98, 50, 99], "met"),
        (RESNET, [97, 97, 120], "missed"),
        (BERT, [95, 95, 95], "met"),
        (BERT, [94, 94, 94], "missed"),
    ],
)
def test_the_cost_is_that_of_the_median_round(workload, sliced, verdict):
    assert cost_row(workload, [100] * 3, sliced).verdict == verdict


@pytest.mark.parametrize(
    ("tenants", "shares", "verdict"),
    [
        (GUARANTEES, [27, 72], "met"),
        (GUARANTEES, [25, 71], "missed"),
        (GUARANTEES, [29, 75], "missed"),
        (LIMITED, [31, 68], "met"),
        (LIMITED, [30, 30], "missed"),
        (LIMITED[:1], [34], "missed"),
        (LAUNCH_BOUND, [40, 73], "met"),
        (LAUNCH_BOUND, [40, 71], "missed"),
    ],
)
def test_shares_are_held_to_three_points(tenants, shares, verdict):
    assert share_row(tenants, shares, [50, 50]).verdict == verdict


@pytest.mark.parametrize(
    ("p99", "unserved", "verdict"), [(3, 0, "met"), (3.1, 0, "missed"), (2, 1, "missed")]
)
def test_the_server_is_judged_against_itself_alone(p99, unserved, verdict):
    alone = {"p99": 2, "count": 100, "unserved": 0, "training": 50}
    assert (
        latency_row(alone, alone | {"p99": 9}, alone | {"p99": p99, "unserved": unserved}).verdict == verdict
    )


@pytest.mark.parametrize(
    ("change", "peak", "verdict"),
    [
        ({}, SLICE, "met"),
        ({"answer": [2.0001, "name"]}, SLICE, "met"),
        ({"answer": [2.1, "name"]}, SLICE, "missed"),
        ({"answer": [float("nan"), "name"]}, SLICE, "missed"),
        ({"answer": [2.0, "other"]}, SLICE, "missed"),
        ({"answer": [2.0]}, SLICE, "missed"),
        ({"total": 20 * SLICE}, SLICE, "missed"),
        ({}, SLICE + 1, "missed"),
        ({"granted": 0}, SLICE, "missed"),
        ({"granted": 2 * SLICE}, 0, "missed"),
        ({}, 0, "reported"),
    ],
)
def test_a_program_must_give_the_same_answers_within_its_slice(change, peak, verdict):
    bare = {"answer": [2.0, "name"], "total": SLICE, "granted": SLICE // 2}
    assert unchanged_row("program", bare, bare | change, peak).verdict == verdict


def test_a_step_under_way_counts_in_part():
    assert [timing.progress([10, 12, 16], moment) for moment in (9, 11, 12, 15, 16)] == [0, 0.5, 1, 1.75, 2]


def test_turns_and_switches_are_told_from_the_long_intervals():
    turn, switch = 20, 0.25
    intervals = [1] * 7 + ([1 + turn + 2 * switch] + [1] * (turn - 1)) * 4
    assert turn_and_switch(1, [intervals]) == (turn, switch)
    with pytest.raises(GpusliceError, match="did not take turns"):
        turn_and_switch(1, [[1] * 50])


def test_an_absent_library_is_named():
    assert Machine(None, "cuda").lacks("json") is None
    assert "no module imaginary" in Machine(None, "cuda").lacks("json", "imaginary")


@pytest.mark.parametrize("verdict", Verdict)
def test_each_row_is_printed_and_saved_at_once_and_decides_the_status(verdict, tmp_path, capsys):
    results = Results({"card": "T4"}, tmp_path / "results.json")
    results.add("part", Row("Rate", "97%", "bare 5", "98%", verdict))
    assert f"{verdict:<8}  rate: 97%; bare 5; target: 98%" in capsys.readouterr().out.lower()
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["card"], saved["complete"], saved["rows"][0]["verdict"]) == ("T4", False, verdict)
    assert results.finish() == (verdict in ("missed", "failed"))
