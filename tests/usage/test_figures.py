"""What is counted, for whom, while one leader runs."""

from contextlib import suppress

import pytest
from msgspec.structs import replace

from gpuslice.accounting.borrowing import BorrowedTime
from gpuslice.accounting.pages import Figures
from gpuslice.accounting.subjects import MAX_LABEL_CHARACTERS, label_in, labels_of, workload_of
from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.usage import Price
from gpuslice.controller.usage import counters
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.tree import Quota
from tests.metrics.prometheus import Page
from tests.usage.rig import GIB, HOUR, Rig


def test_a_whole_gpu_that_runs_nothing_is_held_and_idle(rig):
    rig.busy["notebook"] = 0
    rig.start("notebook")
    rig.run(90)
    figures = {each: rig.seconds(each)["pod/notebook"] for each in ("held", "used", "idle", "unknown")}
    assert figures == {"held": 90, "used": 0, "idle": 90, "unknown": 0}


def test_a_slice_that_uses_more_than_it_holds_hides_no_others_idle_time(rig):
    rig.busy |= {"eager": 80, "lazy": 10}
    rig.start("eager", compute=25)
    rig.start("lazy", compute=50)
    rig.run(100)
    figures = [rig.seconds(each, "queue")["team"] for each in ("held", "used", "idle")]
    assert figures == [75, 90, 40]


def test_time_that_nobody_measured_is_unknown_and_not_idle(rig):
    rig.start("p")
    rig.run(60)
    row = rig.rows()["pod/p"]
    assert (row.used_gpu_hours, row.idle_gpu_hours, row.peak_memory_bytes) == (None, None, None)
    rig.busy["p"] = 50
    rig._totals["a"].meters.clear()
    rig.pass_time(0)
    rig.run(60)
    assert [rig.seconds(each)["pod/p"] for each in ("used", "idle", "unknown")] == [30, 30, 60]


def test_missed_polls_lose_neither_time_nor_a_peak_and_late_use_goes_to_its_own_hour(rig):
    rig.busy["p"] = 50
    rig.start("p")
    rig.run(HOUR - 600, every=1000)
    rig.silent.add("a")
    rig.memory["p"] = 7 * GIB
    rig.run(30)
    rig.memory["p"] = GIB
    rig.run(1170, every=300)
    assert rig.seconds("unknown") == {"pod/p": 1200}
    rig.silent.clear()
    rig.run(30)
    assert rig.seconds("used", until=rig.began + HOUR) == {"pod/p": 1800}
    assert rig.seconds("used", since=rig.began + HOUR) == {"pod/p": 315}
    assert rig.rows()["pod/p"].peak_memory_bytes == 7 * GIB


def test_a_pod_that_lives_between_two_rounds_is_counted_and_then_forgotten(rig):
    rig.busy["brief"] = 100
    rig.pass_time(5)
    rig.start("brief")
    rig.pass_time(3)
    rig.stop("brief")
    rig.run(22)
    assert rig.seconds() == rig.seconds("used") == {"pod/brief": 3}
    assert rig.accountant._ledger.accounts == rig.accountant._feed.charges.slices == {}
    assert (rig.accountant._feed.events, rig.accountant._feed.charges.gpus) == ([], {})


def test_a_plugin_that_has_lost_its_totals_counts_nothing_twice(rig):
    rig.busy["p"] = 100
    rig.start("p")
    rig.run(300)
    rig.pass_time(10)
    rig._totals["a"].meters.clear()
    rig.pass_time(0)
    rig.run(20)
    assert (rig.seconds("used"), rig.seconds("unknown")) == ({"pod/p": 320}, {"pod/p": 10})


def test_a_resize_changes_the_charge_from_that_moment(rig):
    rig.start("p", compute=20)
    rig.pass_time(10)
    claim = rig.informers.claims.objects["team/p"]
    grant = {"apiVersion": "gpuslice.dev/v1alpha1", "kind": "SliceGrant", "generation": 1}
    grant |= {"before": {"memory": GIB, "compute": 20}, "figures": {"memory": GIB, "compute": 60}}
    entry = {"driver": "gpuslice.dev", "pool": "a", "device": "gpu-0", "shareID": "p", "data": grant}
    devices = convert({"status": {"devices": [entry]}}, ResourceClaim).status.devices
    rig._put("claims", replace(claim, status=replace(claim.status, devices=devices)))
    rig.sync()
    rig.run(20)
    assert rig.seconds() == {"pod/p": 10 * 0.2 + 20 * 0.6}


def test_a_resize_counts_though_the_claim_changes_again_before_the_cache_has_worked_it_in(rig):
    rig.start("p", compute=60)
    rig.show(rig.granted("p", 60))
    rig.pass_time(10)
    rig._put("claims", shrunk := rig.granted("p", 20))
    rig.show(replace(shrunk))
    rig.run(20)
    assert rig.seconds() == {"pod/p": 10 * 0.6 + 20 * 0.2}


def test_a_suspended_slice_is_charged_nothing_and_what_it_would_have_cost_is_saved(monkeypatch):
    rig = Rig(monkeypatch, (Price(model="L4", per_gpu_hour=HOUR),))
    rig.busy["p"] = 0
    rig.start("p", compute=50)
    rig.pass_time(20)
    rig.show(rig.granted("p", 50, suspended=True))
    rig.run(100)
    rig.pass_time(10)
    rig.show(rig.granted("p", 50))
    rig.run(40)
    figures = {each: rig.seconds(each)["pod/p"] for each in ("held", "borrowed", "idle", "unknown", "saved")}
    assert figures == {"held": 30, "borrowed": 30, "idle": 30, "unknown": 0, "saved": 55}
    assert (rig.rows()["pod/p"].cost, rig.rows()["pod/p"].saved_cost) == (30, 55)
    assert rig.accountant.past_use.past.of("team").spent("month") == pytest.approx(30 / HOUR)
    assert sum(each.measured_time for page in rig.history().pages for each in page.figures) == 60_000
    assert (
        b'saved_gpu_seconds_total{model="NVIDIA L4",namespace="team",queue="team",workload="pod/p"} 55'
        in rig.accountant.counters.text
    )


def test_a_shared_claim_is_counted_once_and_under_its_own_name_while_workloads_share_it(rig):
    rig.start("first", labels={"team": "vision", "role": "server"})
    rig.pass_time(10)
    rig.start("second", claim="first", labels={"team": "vision"})
    rig.run(20)
    assert rig.seconds() == {"pod/first": 10, "claim/first": 20}
    assert rig.seconds(by="label:team") == {"vision": 30}
    assert rig.seconds(by="label:role") == {"server": 10, "(none)": 20}


def test_a_claim_that_outlasts_its_pod_stays_with_its_workload(rig):
    for name, gpu in (("one", "a0"), ("two", "a1")):
        rig.start(name, gpu, owner="Job", gang_size=2)
    rig.pass_time(10)
    rig._remove("pods", "one")
    rig.sync()
    rig.run(5)
    assert rig.seconds() == {"job/app": 30}


def test_what_a_queue_borrows_is_shared_among_its_slices_from_moment_to_moment(rig):
    rig.guarantee(1)
    rig.start("first")
    rig.pass_time(10)
    rig.start("second", "a1")
    rig.pass_time(12)
    rig.stop("first")
    rig.run(8)
    assert rig.seconds("borrowed") == {"pod/first": 6, "pod/second": 6}


def test_a_model_within_its_own_guarantee_borrows_nothing():
    quota = Quota("team", by_model={"A100": 2 * UNIT})
    time = BorrowedTime("team", lambda _, usage: quota.borrowed(usage), 0)
    time.change("NVIDIA A100", 2 * UNIT, 0)
    time.change("NVIDIA L4", UNIT, 0)
    assert (time.until("NVIDIA A100", 10), time.until("NVIDIA L4", 10)) == (0, 10 * UNIT)


def test_use_that_is_read_after_a_change_of_queue_goes_to_the_queue_that_held_the_time(rig):
    rig.busy["p"] = 25
    rig.start("p")
    rig.pass_time(24)
    for name in list(rig.informers.queues.objects):
        rig.informers.queues._on_change(rig.informers.queues.objects.pop(name), None)
    rig.sync()
    rig.run(16)
    assert rig.seconds(by="queue") == {"team": 24, "(none)": 16}
    assert rig.seconds("used", "queue") == {"team": 6, "(none)": 4}
    assert rig.seconds("idle", "queue") == {"team": 18, "(none)": 12}


def test_a_deleted_queue_keeps_its_history(rig):
    rig.start("p")
    rig.run(30)
    for name in ("team", "other"):
        rig.informers.queues._on_change(rig.informers.queues.objects.pop(name), None)
    rig.sync()
    rig.run(10)
    assert rig.seconds(by="queue") == {"team": 30, "(none)": 10}


def test_a_pod_that_never_starts_shows_its_wait(rig):
    rig.start("p", None)
    rig.run(70)
    rig.fail_over()
    rig.run(20)
    assert rig.rows()["pod/p"].waited_seconds == 90
    assert rig.rows("model") == {}


def test_a_wait_between_two_rounds_counts_though_the_pod_is_bound_before_that_is_read(rig):
    rig.start("p", None)
    waiting = rig.informers.pods.objects["team/p"]
    rig.pass_time(12)
    rig.end("p")
    rig.add("p", "a0")
    rig.now -= 1
    bound = rig.informers.pods.objects["team/p"]
    created = waiting.metadata.creation_timestamp
    rig._put("pods", replace(bound, metadata=replace(bound.metadata, creation_timestamp=created)))
    rig.sync()
    rig.run(18)
    assert rig.rows()["pod/p"].waited_seconds == 12


def test_an_eviction_counts_only_if_it_was_made(rig):
    rig.start("p")
    pod = rig.informers.pods.objects["team/p"]
    with suppress(KeyError), rig.leader.evictions.evicting(pod, "Reclaimed"):
        raise KeyError
    with rig.leader.evictions.evicting(pod, "Reclaimed"):
        rig.stop("p")
    rig.run(30)
    assert rig.rows("model")["NVIDIA L4"].evictions == 1


def test_cost_is_held_time_at_the_models_price(monkeypatch):
    rig = Rig(monkeypatch, prices=(Price(model="", per_gpu_hour=9), Price(model="L4", per_gpu_hour=0.8)))
    rig.start("p", compute=50)
    rig.run(HOUR // 2, every=900)
    assert rig.rows()["pod/p"].cost == 0.2


def test_the_counters_begin_at_zero_follow_the_report_and_are_bounded(rig, monkeypatch):
    def held():
        found = Page(rig.accountant.counters.text.decode()).series("gpuslice_usage_held_gpu_seconds_total")
        return {(each.labels["queue"], each.labels["workload"]): each.value for each in found}

    monkeypatch.setattr(counters, "MAX_WORKLOADS", 2)
    monkeypatch.setattr(counters, "_AT_ONCE", 2)
    for number in range(4):
        rig.start(f"p{number}", f"a{number}")
    rig.run(30)
    assert set(held().values()) == {0}
    rig.run(30)
    assert held() == {("team", "pod/p0"): 60, ("team", "pod/p1"): 60, ("team", "(other)"): 120}
    assert rig.accountant.counters.text.count(b"# TYPE gpuslice_usage_held") == 1
    for number in range(4):
        rig.stop(f"p{number}")
    rig.run(1200, every=300)
    assert held() == {}


def pod_with(owner=None, labels=None):
    owners = [{"kind": owner[0], "name": owner[1], "uid": "u", "controller": True}] if owner else []
    metadata = {"name": "p", "labels": labels or {}, "ownerReferences": owners, "namespace": "team"}
    return convert({"metadata": metadata | {"creationTimestamp": "2026-12-31T00:00:00Z"}}, Pod)


@pytest.mark.parametrize(
    ("pod", "name"),
    [
        (pod_with(), "pod/p"),
        (pod_with(("ReplicaSet", "web-5d4f"), {"pod-template-hash": "5d4f"}), "deployment/web"),
        (pod_with(("StatefulSet", "db")), "statefulset/db"),
        (pod_with(("Job", "nightly-29977920")), "cronjob/nightly"),
        (pod_with(("Job", "train-20261231")), "job/train-20261231"),
        (pod_with(labels={"gpuslice.dev/gang": "ranks"}), "gang/ranks"),
    ],
)
def test_a_workload_is_named_for_what_its_user_made(pod, name):
    assert workload_of(pod) == name


def test_labels_that_tell_pods_apart_are_dropped_and_too_many_are_cut():
    generated = (
        "pod-template-hash controller-revision-hash batch.kubernetes.io/controller-uid job-name "
        "batch.kubernetes.io/job-completion-index statefulset.kubernetes.io/pod-name"
    )
    assert labels_of([pod_with(labels=dict.fromkeys([*generated.split(), "team"], "x"))]) == "team=x"
    many = labels_of([pod_with(labels={f"example.com/key-{n}": "x" * 60 for n in range(99)} | {"team": "x"})])
    assert len(many) < MAX_LABEL_CHARACTERS + 10
    assert (label_in(many, "team"), label_in(many, "example.com/key-98")) == ("x", "(other)")


def test_refusals_of_memory_count_once_across_a_failover_and_a_restart_of_the_agent(rig):
    rig.busy["p"] = 50
    rig.start("p", compute=50)
    (meter,) = rig._totals["a"].meters.values()
    for count, wanted in ((2, 3), (2, 3), (5, 7), (1, 2)):
        meter.note_refusals(rig.now, count, wanted * GIB, agent_uptime=1e9)
        rig.run(30)
        rig.fail_over()
        rig.round()
    total = Figures()
    for page in rig.history().pages:
        for figures in page.figures:
            total.add(figures)
    assert (total.memory_refusals, total.wanted_memory) == (6, 7 * 1024)
