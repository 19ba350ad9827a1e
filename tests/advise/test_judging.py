"""Which advice follows from which history."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.accounting.pages import DAY, HOUR, OTHER, Figures, Page, Series
from gpuslice.api.decode import convert
from gpuslice.api.grant import APPLIED, Grant, GrantStatus, SliceSize, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.receipt import ChargedDevice, Receipt, with_receipt
from gpuslice.api.resource import ResourceClaim, ResourceClaimTemplate
from gpuslice.api.suspension import Activity, Cause, Suspension
from gpuslice.api.times import format_instant
from gpuslice.commands.advise.facts import Facts
from gpuslice.commands.advise.judging import advise
from gpuslice.commands.diagnosis.pod_templates import CronJob, Pod
from gpuslice.scheduling.cluster.resources import UNIT
from tests.cli.running import gpuslice
from tests.controller import manifests

GIB = 1 << 30
NOW = 20_000 * DAY
CARD = 40
replace = msgspec.structs.replace


class Team:
    """A namespace with one workload, on GPUs of 40Gi. Sizes are in Gi."""

    def __init__(self, kind="Job"):
        self.kind, self.name = kind, f"{kind.lower()}/w"
        self.pods, self.claims, self.pages, self.more = [], [], [], {}

    def runs(self, memory=CARD, compute=1, *, limit=None, age=30 * DAY, gpus=1, mig=False, meta=None, **main):
        name, device = f"p{len(self.pods)}", "gpu-0-mig-1-0" if mig else "gpu-0"
        share = {"shareID": name, "consumedCapacity": {"memory": f"{memory}Gi", "compute": str(compute)}}
        results = [
            {"request": f"r{n}", "driver": "gpuslice.dev", "pool": "a", "device": device, **share}
            for n in range(gpus)
        ]
        parameters = {"apiVersion": "gpuslice.dev/v1alpha1", "kind": "SliceConfig", "computeLimit": limit}
        config = [{"source": "FromClaim", "opaque": {"driver": "gpuslice.dev", "parameters": parameters}}]
        metadata = {"name": name, "namespace": "team", "uid": name}
        status = {"allocation": {"devices": {"results": results, "config": config}}}
        claim = convert({"metadata": metadata, "spec": {}, "status": status}, ResourceClaim)
        receipt = Receipt(version=1, devices=(ChargedDevice(device, "A100", UNIT, CARD * GIB),))
        allocation = with_receipt(claim.status.allocation, receipt)
        self.claims.append(replace(claim, status=replace(claim.status, allocation=allocation)))
        metadata |= {
            "creationTimestamp": format_instant((NOW - age) / 1000),
            "ownerReferences": [{"kind": self.kind, "name": "w", "uid": "w", "controller": True}],
            **(meta or {}),
        }
        spec = {"containers": [main], "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}
        status = {"phase": "Running", "resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}
        self.pods.append(convert({"metadata": metadata, "spec": spec, "status": status}, Pod))
        self.size = memory, 100 if memory == CARD else compute
        return self

    def used(self, peak, busy, *, hours=48, ago=0, size=None, part=1.0, burst=0, refused=0, wanted=0):
        """Adds hours in which each slice was `busy` percent of the time, and `part` of it was measured."""
        memory, compute = size or self.size
        slices = max(1, len(self.pods))
        time = int(HOUR * slices * part)
        for hour in range(ago, ago + hours):
            figures = Figures(HOUR * slices, 0, time, time * busy // 100, 0, 0, 0, time, int(peak * 1024))
            figures.peak_compute, figures.slice_memory = max(busy, burst), memory * 1024
            figures.slice_compute, figures.wanted_memory = compute, wanted * 1024
            figures.memory_refusals = refused
            page = Page(period="hour", start=NOW - (hour + 1) * HOUR, through=NOW)
            self.pages.append(page.with_rows({Series("q", "team", self.name, "A100"): figures}))
        return self

    def resized(self, memory, compute, ago):
        claim, at = self.claims[0], format_instant((NOW - ago) / 1000)
        before = SliceSize(memory=self.size[0] * GIB, compute=self.size[1])
        grant = Grant(generation=1, figures=SliceSize(memory=memory * GIB, compute=compute), before=before)
        done = Condition(type=APPLIED, status="True", observed_generation=1, last_transition_time=at)
        change = claim.status.allocation.devices.results[0], GrantStatus(grant=grant, conditions=(done,))
        self.claims[0] = replace(
            claim, status=replace(claim.status, devices=device_statuses(claim, [change]))
        )
        return self

    def suspended(self, *, hours=0, resumed=False):
        """Its first slice was suspended, or resumed, a minute ago. These last `hours` held nothing."""
        claim, size = self.claims[0], SliceSize(memory=self.size[0] * GIB, compute=self.size[1])
        why = None if resumed else Suspension(cause=Cause.IDLE, since=0)
        grant = Grant(
            generation=2, figures=size, before=size, suspension=why, activity=Activity(suspended=not resumed)
        )
        at = format_instant(NOW / 1000 - 60)
        done = Condition(type=APPLIED, status="True", observed_generation=2, last_transition_time=at)
        change = claim.status.allocation.devices.results[0], GrantStatus(grant=grant, conditions=(done,))
        self.claims[0] = replace(
            claim, status=replace(claim.status, devices=device_statuses(claim, [change]))
        )
        for hour in range(hours):
            figures = Figures(slice_memory=self.size[0] * 1024, slice_compute=self.size[1], saved=HOUR)
            page = Page(period="hour", start=NOW - (hour + 1) * HOUR, through=NOW)
            self.pages.append(page.with_rows({Series("q", "team", self.name, "A100"): figures}))
        return self

    def has_template(self, memory, compute):
        made = manifests.template("t", manifests.request(memory=f"{memory}Gi", compute=compute))
        self.more["templates"] = {"team/t": convert(made, ResourceClaimTemplate)}
        return self

    def report(self, **options):
        return advise(Facts("team", NOW, self.pages, self.pods, self.claims, **self.more), **options)

    def advice(self):
        return [f"{row.action} {row.advised or ''}".strip() for row in self.report().rows]


def job(*size, **options):
    return Team().runs(*size, **options)


VLLM = {"image": "vllm/vllm-openai:v0.11.0"}
GANG = {"labels": {"gpuslice.dev/gang": "w", "gpuslice.dev/gang-size": "2"}}
RANKS = {"annotations": {"gpuslice.dev/rank-weights": "1,2", "gpuslice.dev/total-compute": "90"}}
CASES = {
    "a slice that fits": (job(10, 30).used(8, 25), []),
    "a full slice is not told to grow": (job(10, 30).used(10, 25), []),
    "memory far above the peak": (job(20, 30).used(5, 25), ["shrink 6Gi, 30%"]),
    "time far above its use": (job(10, 80).used(8, 10), ["shrink 10Gi, 15%"]),
    "suspended hours do not show that it needs nothing": (job(10, 30).suspended(hours=48), []),
    "they do not lower its needs either": (job(10, 30).used(8, 25, ago=48).suspended(hours=48), []),
    "being resumed is no resize": (job(20, 30).used(5, 25).suspended(resumed=True), ["shrink 6Gi, 30%"]),
    "a short burst does not keep a guarantee": (job(10, 80).used(8, 10, burst=100), ["shrink 10Gi, 25%"]),
    "one busy hour keeps it": (job(10, 80).used(8, 1).used(8, 70, hours=1, ago=48), []),
    "one old peak keeps the memory": (job(20, 30).used(2, 25).used(15, 25, hours=1, ago=90), []),
    "one busy replica may hide in a mean": (job(10, 80).runs(10, 80).used(8, 35, burst=70), []),
    "a sampled whole GPU gets more headroom": (job().used(10, 20), ["shrink 13Gi, 25%"]),
    "a busy whole GPU stays whole": (job().used(2, 95), []),
    "a full whole GPU stays whole": (job().used(35, 5), []),
    "a gang keeps whole GPUs": (job(meta=GANG).runs(meta=GANG).used(5, 10), []),
    "a pod keeps several whole GPUs": (job(gpus=2).used(5, 10), []),
    "an operator's pods keep whole GPUs": (Team("PyTorchJob").runs().runs().used(5, 10), []),
    "a gang that never used them does not": (job(meta=GANG).runs(meta=GANG).used(0, 0), ["release"]),
    "it borrows far more than its guarantee": (job(10, 10).used(8, 62), ["grow 10Gi, 65%"]),
    "it sits at its limit": (job(10, 30, limit=30).used(8, 29), ["grow 10Gi, 30%, limit 60%"]),
    "its use is from before its limit": (job(10, 60, limit=60).used(8, 80), []),
    "ranks with weights keep their time": (job(20, 60, meta=RANKS).used(5, 5), ["shrink 6Gi, 60%"]),
    "it keeps being refused": (job(10, 30).used(9, 25, refused=1, wanted=12), ["grow 15Gi, 30%"]),
    "refusals need no long history": (
        job(10, 30).used(1, 0, hours=1, part=0.01, refused=3, wanted=12),
        ["grow 15Gi, 30%"],
    ),
    "one refusal is not enough, and forbids shrinking": (
        job(10, 30).used(1, 25, hours=1, refused=1, wanted=12).used(1, 25, ago=1),
        [],
    ),
    "refusals have stopped": (job(10, 30).used(9, 25).used(9, 25, ago=48, refused=9, wanted=12), []),
    "refusals of pods that were replaced": (
        Team("StatefulSet")
        .runs(10, 30, age=HOUR)
        .used(9, 25, hours=1)
        .used(9, 25, ago=1, refused=9, wanted=12),
        [],
    ),
    "it needs the whole GPU": (job(30, 30).used(29, 25, refused=1, wanted=38), ["grow whole GPU"]),
    "it wants more than the GPU": (job(30, 30).used(29, 25, refused=1, wanted=50), ["check"]),
    "growth that was taken": (job(10, 30).used(2, 25, refused=1, wanted=12).resized(15, 30, 0), []),
    "a shrink that was taken": (job(20, 80).used(5, 10).resized(6, 15, 2 * HOUR), []),
    "a shrink that went half way": (job(30, 15).used(5, 10).resized(12, 15, 2 * HOUR), ["shrink 6Gi, 15%"]),
    "a resize a moment ago": (job(30, 15).used(5, 10).resized(12, 15, 1000), []),
    "a template that has just grown": (job(20, 30).used(5, 25, hours=1).used(5, 25, ago=1, size=(6, 30)), []),
    "a new revision may need more": (Team("StatefulSet").runs(20, 30, age=1000).used(5, 25), []),
    "only the oversized replicas shrink": (job(6, 30).runs(20, 30).used(5, 25), ["shrink 6Gi, 30%"]),
    "only the likeliest replicas grow": (
        job(4, 30).runs(10, 30).used(9, 25, refused=1, wanted=12),
        ["grow 15Gi, 30%"],
    ),
    "a full vLLM": (job(10, 30, **VLLM).used(9.9, 25), []),
    "a refused vLLM": (job(10, 30, **VLLM).used(9.9, 25, refused=1, wanted=11), ["check"]),
}


@pytest.mark.parametrize(("team", "advice"), CASES.values(), ids=CASES)
def test_the_advice_for(team, advice):
    assert team.advice() == advice


@pytest.mark.parametrize(
    ("team", "why"),
    [
        (job(20, 50), "less than 60m has been measured"),
        (job(20, 50).runs(20, 50).runs(20, 50).used(0, 0, hours=1, part=0.6), "less than 60m"),
        (job(20, 50).used(0, 0, part=0), "not measured"),
        (job(20, 50).used(1, 1, part=0.3), "not measured"),
        (job(mig=True).used(1, 0, part=0), "MIG"),
    ],
)
def test_too_little_history_gives_no_advice_and_says_so(team, why):
    report = team.report()
    assert not report.rows and why in report.notes[0] and "job/w" in report.notes[0]


def test_a_row_has_what_quota_would_free_and_the_history_and_what_to_ask_for():
    report = job(20, 30).runs(20, 30).used(5, 25).report()
    (row,) = report.rows
    assert (row.slices, row.freed_gpus, row.measured_seconds) == (2, 2 * (0.5 - 0.3), 48 * 3600)
    assert row.steps == [
        "For later pods, ask for memory 6Gi and compute 30 in place of ResourceClaimTemplate t."
    ]
    assert (len(report.changes[0].claims), str(report.changes[0].wanted)) == (2, "memory=6Gi")


def test_a_template_that_was_edited_is_not_to_be_edited_again():
    (row,) = job(20, 30).used(5, 25).has_template(6, 30).report().rows
    assert row.resizable and row.steps == ["Later pods get that size already."]


@pytest.mark.parametrize(
    ("main", "setting"),
    [
        (VLLM, "--gpu-memory-utilization"),
        ({"command": ["sh", "-c", "python -m sglang.launch_server"]}, "--mem-fraction-static"),
        ({"image": "ghcr.io/huggingface/text-generation-inference:3"}, "--cuda-memory-fraction"),
        ({"image": "nvcr.io/nvidia/jax:25.01"}, "XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ({"env": [{"name": "XLA_PYTHON_CLIENT_MEM_FRACTION", "value": ".2"}]}, "MEM_FRACTION"),
        ({"image": "tensorflow/tensorflow:latest-gpu"}, "TF_FORCE_GPU_ALLOW_GROWTH"),
    ],
)
def test_a_program_that_fills_its_slice_is_told_its_setting_and_keeps_its_memory(main, setting):
    assert setting in job(10, 30, **main).used(9.5, 25).report().notes[0]
    report = job(30, 30, **main).used(6, 25).report()
    assert setting in report.rows[0].steps[0] and not report.changes
    assert str(job(10, 80, **main).used(9.5, 10).report().changes[0].wanted) == "compute=15"


@pytest.mark.parametrize(
    "main",
    [
        {"image": "ajax-server"},
        {"args": ["--server=http://vllm:8000"], "env": [{"name": "VLLM_URL", "value": "x"}]},
        {"image": "jax", "env": [{"name": "XLA_PYTHON_CLIENT_PREALLOCATE", "value": "False"}]},
    ],
)
def test_other_programs_are_not_taken_for_one(main):
    assert job(30, 30, **main).used(6, 25).report().changes


def test_what_cannot_be_resized_is_left_alone():
    waiting = job(20, 30).used(5, 25)
    metadata = replace(waiting.claims[0].metadata, annotations={"gpuslice.dev/resize": "memory=30Gi"})
    waiting.claims[0] = replace(waiting.claims[0], metadata=metadata)
    for team in (waiting, job().used(5, 10), job(5, 5).used(0, 0)):
        report = team.report()
        assert not report.changes and not report.rows[0].resizable
    assert str(job(limit=100).used(5, 10).report().changes[0].wanted) == "memory=6Gi,compute=15"


def test_a_workload_that_has_ended_frees_nothing_and_is_listed_for_a_day_unless_it_is_named():
    (row,) = Team().used(5, 25, size=(20, 30)).report().rows
    assert (row.slices, row.freed_gpus, row.resizable, str(row.advised)) == (0, 0, False, "6Gi, 30%")
    old = Team().used(5, 25, size=(20, 30), ago=30)
    assert not old.report().rows and old.report(only={("team", "job/w")}).rows


def test_a_cron_job_between_its_runs_is_judged_by_its_template():
    team = Team("CronJob").used(5, 25, size=(20, 30), ago=30)
    pod = {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}}
    team.more["cron_jobs"] = {
        "team/w": convert({"spec": {"jobTemplate": {"spec": {"template": pod}}}}, CronJob)
    }
    assert team.has_template(20, 30).advice() == ["shrink 6Gi, 30%"]
    assert team.has_template(6, 30).advice() == []


def test_merged_workloads_get_no_advice():
    team = Team()
    team.name = OTHER
    report = team.used(0, 0, size=(20, 30)).report()
    assert not report.rows and OTHER in report.notes[0]


@given(st.integers(2, 39), st.integers(1, 100), st.integers(1, 100), st.integers(0, 100), st.integers(0, 100))
def test_advice_covers_the_peak_and_once_taken_is_not_followed_by_more(memory, compute, full, busy, burst):
    peak = max(2, memory * full / 100)
    team = job(memory, compute).used(peak, busy, hours=3, burst=burst)
    for row in team.report().rows:
        assert row.advised.memory_bytes >= row.peak_memory_bytes
        size = row.advised.memory_bytes // GIB, row.advised.compute
        assert job(*size).used(peak, busy, hours=3, burst=burst).advice() == []


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--since 7", "neither a duration nor a time"),
        ("--since 2999-01-01", "in the past"),
        ("--min-history soon", "--min-history"),
        ("--since 2h --min-history 1d", "covers less than"),
        ("job/", "KIND/NAME"),
    ],
)
def test_a_mistake_shows_before_any_connection(words, told):
    ran = gpuslice("advise", *words.split())
    assert ran.status == 2 and told in ran.err


def test_a_suspended_slice_frees_nothing_and_is_left_alone():
    report = job(20, 30).runs(20, 30).used(5, 25).suspended().report()
    assert [claim.key for claim in report.changes[0].claims] == ["team/p1"]
    assert report.rows[0].freed_gpus == pytest.approx(0.2)
    alone = job(20, 30).used(5, 25).suspended().report()
    assert not (alone.changes or alone.rows[0].resizable) and "suspended" in alone.rows[0].steps[0]


def test_a_slice_that_was_suspended_throughout_is_said_to_have_been():
    assert "not suspended" in job(10, 30).suspended(hours=48).report().notes[0]
