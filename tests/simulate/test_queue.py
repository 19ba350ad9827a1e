"""`gpuslice simulate queue`, and the rules of its replay."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuslice.cli.main import main
from gpuslice.commands.simulate import queue_synthetic
from gpuslice.commands.simulate.queue import replay
from gpuslice.commands.simulate.queue_synthetic import Workload, synthetic_jobs
from gpuslice.commands.simulate.queue_trace import TraceJob
from gpuslice.scheduling.config import ORDERINGS

HEADER = "job_id,submit_time,duration,gpu_num\n"
JOBS = f"{HEADER}late,20.5,10,3\nwide,0,100,10\nall,10,50,16\nnone,0,0,0\n"
STARTS = "job_id,start_time,nodes\nlate,150,0:3\nwide,0,0:8|1:2\nall,100,0:8|1:8\nnone,0,\n"
TWO_NODES = "--node-count", "2"


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Returns the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, jobs=JOBS):
        if jobs is not None:
            Path("jobs.csv").write_text(jobs)
            flags = "--jobs", "jobs.csv", *flags
        monkeypatch.setattr(sys, "argv", ["gpuslice", "simulate", "queue", *flags])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def team_jobs(column="team"):
    rows = (f"{team}{n},0,{4 * 3600},16,{team}\n" for team in ("a", "b", "[c]") for n in range(90))
    return f"{HEADER.strip()},{column}\n{''.join(rows)}"


@pytest.mark.parametrize("column", ["team", "vc"])
def test_teams_whose_jobs_need_the_whole_pool_get_hours_by_weight_only_with_past_use(simulate, column):
    def shares(*flags):
        out = simulate(*TWO_NODES, "--team", "[c]=2", "--json", *flags, jobs=team_jobs(column))[1]
        return {row["team"]: row["share_percent"] for row in json.loads(out)["teams"]}

    assert shares() == pytest.approx({"a": 25, "b": 25, "[c]": 50}, rel=0.05)
    assert shares("--half-life", "0s") == {"a": 0, "b": 0, "[c]": 100}


def test_the_table_shows_a_teams_name_as_text(simulate):
    assert " [c] " in simulate(*TWO_NODES, "--team", "a", jobs=team_jobs())[1]


@pytest.mark.parametrize(
    ("teams", "jobs", "said"),
    [
        (["a=0"], team_jobs(), "a whole weight from 1"),
        (["a=1.5"], team_jobs(), "a whole weight from 1"),
        (["a", "A=2"], team_jobs(), "names a twice"),
        (["nobody"], team_jobs(), "nobody, which has no job"),
        (["a"], team_jobs() + "x,0,1,1,\n", "line 272: team is empty"),
        (["a"], team_jobs() + "x,0,1,1,a\x1b[0m\n", "cannot be shown"),
        (["a"], JOBS, "has no column team"),
    ],
    ids=range(7),
)
def test_bad_teams_are_refused_with_the_cause(simulate, teams, jobs, said):
    status, _, error = simulate(*TWO_NODES, *(f"--team={each}" for each in teams), jobs=jobs)
    assert status and said in error


@pytest.mark.parametrize("header", [HEADER, "job_id,submission_time,duration,num_gpu\n"])
def test_the_starts_and_the_json_are_the_published_formats(simulate, header):
    flags = "--policy", "fifo", "--starts", "out.csv", "--json"
    status, out, _ = simulate(*TWO_NODES, *flags, jobs=JOBS.replace(HEADER, header))

    assert status == 0
    assert Path("out.csv").read_text() == STARTS
    figures = {
        "policy": "fifo",
        "mean_wait_seconds": 54.88,
        "p99_wait_seconds": 128.31,
        "longest_wait_seconds": 129.5,
        "whole_node_mean_wait_seconds": 45.0,
        "utilisation_percent": 62.5,
        "predicted_within_2x_percent": 0.0,
        "evictions": 0,
        "lost_gpu_hours": 0.0,
    }
    assert json.loads(out) == {"nodes": 2, "gpus": 16, "jobs": 4, "policies": [figures]}


def test_ids_are_not_written_as_formulas_and_dates_become_seconds(simulate):
    jobs = f"{HEADER}=1+1,2020-09-01 00:00:00,1,1\n-7,2020-09-01T02:00:00.25+02:00,1,1\n"
    simulate(*TWO_NODES, "--starts", "out.csv", jobs=jobs)

    assert Path("out.csv").read_text().split()[1:] == ["'=1+1,1598918400,0:1", "-7,1598918400.25,0:1"]


def test_all_policies_are_compared_in_a_table_and_a_plot(simulate):
    status, out, _ = simulate(*TWO_NODES, "--policy", "all", "--plot", "waits.svg")

    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[-4:]] == list(ORDERINGS)
    assert "Utilisation" in Path("waits.svg").read_text()


def test_with_no_options_the_default_policy_runs_a_synthetic_workload(simulate, monkeypatch):
    monkeypatch.setattr(queue_synthetic, "Workload", lambda: Workload(jobs=50))

    status, out, _ = simulate(jobs=None)

    assert status == 0
    assert "50 synthetic jobs" in out
    assert out.splitlines()[-1].split()[0] == "balanced"


def test_an_evicted_job_starts_again_from_nothing_and_its_lost_run_counts_as_waiting(simulate):
    jobs = f"{HEADER}old,0,36000,8\nall,20000,3600,16\nlooks-short,20001,360000,2\n"
    _, out, _ = simulate(*TWO_NODES, "--starts", "out.csv", "--json", jobs=jobs)

    starts = {row.split(",")[0]: float(row.split(",")[1]) for row in Path("out.csv").read_text().split()[1:]}
    assert 36000 < starts["all"] <= 20000 + 1.5 * 16000
    assert starts["looks-short"] == starts["all"] + 3600
    (figures,) = json.loads(out)["policies"]
    assert figures["evictions"] == 1
    assert figures["lost_gpu_hours"] == pytest.approx(2 * (starts["all"] - 20001) / 3600, abs=0.01)
    assert figures["longest_wait_seconds"] == pytest.approx(starts["looks-short"] - 20001, abs=0.01)
    assert "Evictions under balanced: 1, which lost 9." in simulate(*TWO_NODES, jobs=jobs)[1]


def test_a_seed_delays_jobs_by_under_a_minute_and_repeats(simulate):
    def start(seed):
        simulate(*TWO_NODES, "--seed", seed, "--starts", "out.csv", jobs=f"{HEADER}a,100,1,1\n")
        return int(Path("out.csv").read_text().split(",")[-2])

    assert 100 <= start("1") == start("1") != start("2") < 160


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("huge,0,1,17", "job huge needs 17 GPUs, and the cluster has 16"),
        ("wide,0,1,1", "job wide is listed twice"),
        (",0,1,1", "job_id is empty"),
        ("x,0,-1,1", "duration is -1"),
        ("x,0,nan,1", "duration is 'nan'"),
        ("x,0,1,0.5", "gpu_num is 0.5"),
        ("x,1e99,1,1", "submit_time is 1e99"),
        ("x,2020-13-01,1,1", "submit_time is '2020-13-01'"),
        ("x,2020-12-01,1,1", "submit_time mixes dates and seconds"),
    ],
)
def test_a_bad_row_is_named(simulate, row, message):
    status, out, err = simulate(*TWO_NODES, jobs=f"{JOBS}{row}\n")

    assert (status, out) == (2, "")
    assert f"jobs.csv, line 6: {message}" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give --node-count"),
        (("--node-count", "0"), "--node-count is 0"),
        ((*TWO_NODES, "--gpus-per-node", "0"), "--gpus-per-node is 0"),
        ((*TWO_NODES, "--policy", "sjf"), "no policy 'sjf'"),
        ((*TWO_NODES, "--policy", "all", "--starts", "a.csv"), "give one --policy"),
        ((*TWO_NODES, "--starts", "jobs.csv"), "would be overwritten"),
        ((*TWO_NODES, "--starts", "a.png", "--plot", "a.png"), "two outputs"),
    ],
)
def test_bad_usage_is_refused(simulate, flags, message):
    status, _, err = simulate(*flags)

    assert status == 2
    assert message in err


traces = st.lists(
    st.builds(
        TraceJob,
        st.just(""),
        st.integers(0, 100).map(lambda halves: halves / 2),
        st.sampled_from([0, 0.5, 3, 20, 100, 1e10]),
        st.integers(0, 12),
        st.sampled_from("ab"),
    ),
    min_size=1,
    max_size=20,
)


@settings(max_examples=100)
@given(traces, st.sampled_from(ORDERINGS))
def test_every_job_starts_whole_and_no_node_is_overbooked(jobs, policy):
    schedule = replay(jobs, 3, 4, policy)

    for job, start, taken in zip(jobs, schedule.starts, schedule.nodes, strict=True):
        assert start >= job.submitted
        assert sorted(taken.values(), reverse=True) == [4] * (job.gpus // 4) + [job.gpus % 4][: job.gpus % 4]
        running = [*zip(schedule.starts, schedule.ends, schedule.nodes, strict=True)]
        running += [(run.start, run.end, run.nodes) for run in schedule.lost]
        used = sum((Counter(nodes) for since, end, nodes in running if since <= start < end), Counter())
        assert all(gpus <= 4 and node in range(3) for node, gpus in used.items())
    if policy == "fifo":
        assert sorted(schedule.starts) == list(schedule.starts[schedule.submits.argsort(kind="stable")])


@pytest.mark.parametrize("policy", ORDERINGS)
def test_no_duration_is_seen_before_its_job_ends(policy):
    jobs = synthetic_jobs(32, Workload(jobs=150))
    schedule, moment = replay(jobs, 4, 8, policy), jobs[100].submitted
    stretched = [
        replace(job, duration=9 * job.duration) if end > moment else job
        for job, end in zip(jobs, schedule.ends, strict=True)
    ]

    other = replay(stretched, 4, 8, policy)

    def started(replayed):
        runs = [*enumerate(replayed.starts), *((run.job, run.start) for run in replayed.lost)]
        return sorted(run for run in runs if run[1] < moment)

    assert started(other) == started(schedule)


def test_the_default_policy_cuts_the_mean_wait_and_keeps_the_longest_near_fifos():
    jobs = synthetic_jobs(64, Workload(jobs=500))
    ours, fifo = (replay(jobs, 8, 8, policy).waits for policy in ("balanced", "fifo"))

    assert ours.mean() < 0.6 * fifo.mean()
    assert ours.max() < 1.5 * fifo.max()
