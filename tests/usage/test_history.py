"""The stored history: its periods, its bounds, its format, and each namespace's copy."""

import base64
import gzip
import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from gpuslice.accounting import thinning
from gpuslice.accounting.pages import OTHER, Figures, Page, Series, Unreadable, unpack
from gpuslice.accounting.subjects import label_in
from gpuslice.controller.usage import accountant, archive
from gpuslice.controller.usage.pacing import packed
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS, RECORDS
from tests.usage.rig import DAY, HOUR

SAMPLE = Path(__file__).with_name("records-v1.json")


def test_spans_that_meet_add_up_wherever_they_meet(rig):
    rig.start("p")
    rig.run(3 * DAY + 1000, every=DAY)
    for cut in (1.5 * HOUR, 16 * HOUR, DAY + 1234, 3 * DAY + 10):
        before, after = rig.seconds(until=rig.began + cut), rig.seconds(since=rig.began + cut)
        assert (before, after) == (
            {"pod/p": cut // HOUR * HOUR},
            {"pod/p": 3 * DAY + 1000 - cut // HOUR * HOUR},
        )


def test_a_team_sees_the_same_figures_before_and_after_the_archive_has_them(rig):
    rig.start("p")
    for seconds in (600, DAY, 600, HOUR):
        rig.pass_time(seconds)
        rig.round(archive=False)
        rig.publish_to_the_team()
        assert rig.seconds(as_team=True) == rig.seconds() == {"pod/p": rig.now - rig.began}
        rig.round()
        assert rig.seconds(as_team=True) == rig.seconds() == {"pod/p": rig.now - rig.began}


def test_the_history_outlasts_a_namespace_and_a_successor_of_its_name_is_not_given_it(rig, monkeypatch):
    monkeypatch.setattr(archive, "NAMED_LATER", 1)
    rig.start("p")
    rig.start("q", "a1")
    rig.run(HOUR, every=HOUR)
    rig.stop("p")
    rig.stop("q")
    rig.api.objects = {path: each for path, each in rig.api.objects.items() if "/namespaces/" not in path}
    rig.run(40 * DAY, every=40 * DAY)
    rig._put("namespaces", rig._namespace())
    rig.tidy()
    assert rig.seconds(by="namespace") == {"team": 2 * HOUR}
    assert rig.seconds(as_team=True) == {}


def test_a_namespace_that_refuses_its_copy_does_not_hold_up_the_history(rig):
    rig.api.fault = lambda method, path: "refused" if "/namespaces/" in path else None
    rig.start("p")
    rig.run(2 * HOUR, every=HOUR)
    assert "hour-2027-01-15-09" in rig.api.names()


def test_hours_go_after_a_week_names_after_a_month_and_days_after_400(rig, monkeypatch):
    def after(days):
        rig.run(days * DAY, every=days * DAY)
        rig.tidy()
        kept = (*rig.api.names(), *rig.api.names("gpuusagerecords"))
        return sorted(name.partition("-")[0] for name in kept if name.startswith(("hour", "day")))

    monkeypatch.setattr(archive, "NAMED_LATER", 1)
    rig.start("large")
    rig.start("small", "a1", compute=10)
    rig.run(600)
    rig.stop("large")
    rig.stop("small")
    assert after(8) == ["day", "day", "hour", "hour"]
    assert after(1) == ["day", "day"]
    assert rig.seconds(since=rig.began + HOUR) == {"pod/large": 600, "pod/small": 60}, "the day is the unit"
    assert after(30) == ["day", "day"]
    assert rig.seconds() == rig.seconds(as_team=True) == {"pod/large": 600, OTHER: 60}
    assert after(361) == ["day", "day"] and rig.seconds(by="queue") == {"team": 660}
    assert after(17) == []


def test_a_damaged_page_is_named_and_the_rest_is_shown(rig):
    rig.start("p")
    rig.run(2 * HOUR, every=HOUR)
    rig.api.objects[CLUSTER_RECORDS.path(name="hour-2027-01-15-08")]["data"]["2027-01-15-08"] = "e30="
    assert rig.seconds() == {"pod/p": HOUR}
    assert "ClusterGPUUsageRecord hour-2027-01-15-08" in rig.history().notes[0]


def test_the_records_of_version_1_are_read_and_carried_on(rig):
    """Its leader saw `p` and `ended` run for 90 minutes, and then `ended` end, and `brief` live for 5 s."""
    rig.api.objects = json.loads(SAMPLE.read_text())
    assert RECORDS.path("team", "hour-2027-01-15-00") in rig.api.objects
    rig.start("p")
    rig.pass_time(5400 + 100)
    assert rig.seconds(as_team=True) == rig.seconds() == {"pod/p": 5400, "pod/ended": 2700}
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/p": 5500, "pod/ended": 2700, "pod/brief": 5}
    assert rig.seconds("used")["pod/ended"] == 540


def test_a_pod_that_keeps_changing_its_labels_fills_no_memory_and_costs_no_other_its_name(rig, monkeypatch):
    monkeypatch.setattr(accountant, "MAX_OPEN_ROWS", 100)
    rig.start("small", "b0", compute=5)
    rig.start("restless")
    pod = rig.informers.pods.objects["team/restless"]
    for number in range(300):
        metadata = msgspec.structs.replace(pod.metadata, labels=pod.metadata.labels | {"step": str(number)})
        rig._put("pods", msgspec.structs.replace(pod, metadata=metadata))
        rig.sync()
        rig.pass_time(1)
    rig.round()
    assert sum(map(len, rig.accountant._open.values())) <= 100
    assert rig.seconds() == {"pod/small": 15, OTHER: 300}


def as_text(plain):
    return base64.b64encode(gzip.compress(json.dumps(plain).encode())).decode()


def test_a_page_may_gain_columns_and_keys_but_not_a_version():
    page = {"period": "day", "start": 0, "through": 0, "new": 1, "series": [["q", "n", "w", "m", "", "new"]]}
    assert unpack(as_text(page | {"figures": [[5] * 20]}), Page).figures == [Figures(*[5] * 15)]
    for wrong in ({"figures": [[5]], "version": 2}, {"figures": []}):
        with pytest.raises(Unreadable):
            unpack(as_text(page | wrong), Page)


def crowded(namespaces, workloads):
    dice = random.Random(1)
    rows = {}
    for number in range(workloads):
        run = f"{dice.getrandbits(64):x}"
        labels = f"k{run}=1,run={run},team=t{number % 3}"
        series = Series(f"q{number % 2}", f"n{number % namespaces}", f"job/{run}", "L4", labels)
        rows[series] = Figures(held=dice.randrange(1, 10**7), evictions=1, peak_memory=number)
    return Page(period="day", start=0, through=0).with_rows(rows)


def held_by(page, name_of):
    sums = Counter()
    for series, figures in page.rows().items():
        sums[name_of(series)] += figures.held
    return sums


async def test_a_crowded_page_keeps_its_largest_workloads_and_all_sums_by_namespace_and_by_team(monkeypatch):
    monkeypatch.setattr(thinning, "_MAX_MERGED_ROWS", 10)
    page = crowded(namespaces=5, workloads=2000)
    before = msgspec.json.encode(page)
    thinned, _ = await packed(page, named=100, max_bytes=10**6)
    assert len(thinned.series) <= 100 + 5 * 2 * 6 and msgspec.json.encode(page) == before
    for name_of in (lambda each: (each.queue, each.namespace), lambda each: label_in(each.labels, "team")):
        assert held_by(thinned, name_of) == held_by(page, name_of)
    for name_of in (lambda each: each.workload, lambda each: label_in(each.labels, "run")):
        assert set(held_by(thinned, name_of)) == {OTHER, *dict(held_by(page, name_of).most_common(100))}


@pytest.mark.parametrize(("max_bytes", "queues_are_kept"), [(20_000, True), (1000, True), (100, False)])
async def test_a_page_is_made_to_fit_and_keeps_its_totals(max_bytes, queues_are_kept):
    page = crowded(namespaces=1500, workloads=1500)
    thinned, text = await packed(page, named=8000, max_bytes=max_bytes)
    assert len(text) <= max_bytes or len(thinned.series) == 1
    name_of = (lambda each: each.queue) if queues_are_kept else (lambda each: "")
    assert held_by(thinned, name_of) == held_by(page, name_of)
    assert sum(each.evictions for each in thinned.figures) == 1500
    assert max(each.peak_memory for each in thinned.figures) == 1499
