"""What `gpuslice usage` takes and prints, as far as that needs no cluster."""

import csv
import io
import subprocess
import sys

import msgspec
import pytest

from gpuslice.accounting.pages import HOUR, Figures, Page, Series
from gpuslice.api.usage import Price
from gpuslice.cli import usage
from gpuslice.commands.usage.report import Row, report
from gpuslice.commands.usage.spreadsheet import as_csv
from tests.cli.running import gpuslice

KEYS = [
    "name",
    "heldGpuHours",
    "borrowedGpuHours",
    "usedGpuHours",
    "idleGpuHours",
    "unknownGpuHours",
    "peakMemoryBytes",
    "waitedSeconds",
    "evictions",
    "cost",
    "savedGpuHours",
    "savedCost",
]


def page_of(*series):
    return Page(period="hour", start=0, through=0).with_rows({each: Figures(held=HOUR) for each in series})


def csv_of(name):
    rows = report([page_of(Series(name, "team", "job/x", "NVIDIA L4"))], "queue", "", ()).rows
    return list(csv.reader(io.StringIO(as_csv(rows))))


def test_json_and_csv_have_the_documented_keys_and_an_unknown_figure_is_empty():
    assert [each.encode_name for each in msgspec.structs.fields(Row)] == KEYS
    assert csv_of("vision") == [KEYS, ["vision", "1", "0", "", "", "1", "", "0", "0", "", "0", ""]]


@pytest.mark.parametrize(
    "name",
    ["=1+1", "+a", "-a", "@a", " =a", "007", "1e5", "2026-01-02", "mar-1", "1-September", "TRUE", "3pm"],
)
def test_a_name_that_a_spreadsheet_would_convert_is_marked_as_text(name):
    assert csv_of(name)[1][0] == f"'{name}"


@pytest.mark.parametrize("name", ["3d-vision", "marketing-1", "(none)", 'a,"b";=c', "e2", "NVIDIA L4"])
def test_any_other_name_is_unchanged(name):
    assert csv_of(name)[1][0] == name


def test_a_cost_that_would_leave_out_a_model_is_unknown():
    page = page_of(*(Series(q, "team", "job/x", m) for q, m in ("aA", "bA", "bB")))
    found = report([page], "queue", "", [Price(model="A", per_gpu_hour=2)])
    assert {row.name: row.cost for row in (*found.rows, found.total)} == {"a": 2, "b": None, "total": None}
    assert "no price for B" in found.notes[0]


@pytest.mark.parametrize(
    ("saved", "priced", "heading", "cells"),
    [
        (0, True, "EVICTIONS COST", "0 2.00"),
        (3, False, "EVICTIONS SAVED", "0 3.00"),
        (3, True, "EVICTIONS COST SAVED SAVED COST", "0 2.00 3.00 6.00"),
    ],
)
def test_the_table_shows_what_suspension_saved_only_if_it_saved_something(
    saved, priced, heading, cells, capsys
):
    page = page_of(Series("q", "team", "job/x", "L4"))
    page.figures[0].saved = saved * HOUR
    usage._say(
        report([page], "queue", "", [Price(model="", per_gpu_hour=2)] * priced), "queue", priced=priced
    )
    first, second = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert first.endswith(heading) and second.endswith(cells)


def test_workloads_of_one_name_in_two_namespaces_stay_apart():
    page = page_of(*(Series("q", namespace, "job/x", "L4") for namespace in "ab"))
    assert [row.name for row in report([page], "workload", "", ()).rows] == ["a/job/x", "b/job/x"]
    assert [row.held_gpu_hours for row in report([page], "queue", "a", ()).rows] == [1]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--by queues", "queue"),
        ("--by label:", "label:team"),
        ("--since 7", "neither a duration nor a time"),
        ("--since 1w", "7d"),
        ("--since 2026-13-01", "--since"),
        ("--until yesterday", "--until"),
        ("--since 1h --until 2h", "before --until"),
        ("--since 9999-12-31", "in the past"),
        ("--since 9999999999d --until 500d", "400 days"),
        ("--json --csv", "leave one out"),
    ],
)
def test_a_mistake_is_named_before_any_cluster_is_asked(words, told, tmp_path):
    ran = gpuslice("usage", *words.split(), "--kubeconfig", tmp_path / "none")
    assert (ran.status, ran.out) == (2, "") and told in ran.err


def test_a_report_does_not_import_the_scheduler_which_would_take_a_third_of_its_time():
    code = "import sys, gpuslice.commands.usage.history, gpuslice.commands.usage.report; print(*sys.modules)"
    assert (
        "gpuslice.scheduling" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
