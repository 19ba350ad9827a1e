"""What an eviction does to a Job, and how long a victim can delay it, against the real Job controller."""

import asyncio
import json
import re
import time

import pytest

from gpuslice.api.names import DELAYS_SUCCESSOR, JOB_FINALIZER, RELEASED
from gpuslice.api.times import parse_instant
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.drain.evictions import evict_together, with_peers
from gpuslice.commands.why.lookup import explain_pod
from gpuslice.controller.evictor.ending import Eviction, PodEnder
from gpuslice.controller.informers import Inbox, Informers
from gpuslice.controller.status.evictions import EvictionCounts
from gpuslice.kube.client import connect
from gpuslice.kube.errors import Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.job_tracking import JobTracking
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.reasons import Reason, Status
from tests.controller.manifests import gpu_queue, job, labelled, pod, request, template
from tests.controller.test_admission import send
from tests.controller.test_queues import install

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]

WHOLE = template("whole", request())
MEMBER = pod("member", "whole", terminationGracePeriodSeconds=1)
RECLAIM = Eviction(Status(Reason.RECLAIMED, "evicted"))
INSTANT = r"\d{4}-\d\d-\d\dT[\d:]{8}Z"


def on_exit(action):
    return {"rules": [{"action": action, "onExitCodes": {"operator": "In", "values": [137, 143]}}]}


def fragile(name, count=1, member=MEMBER, **spec):
    """Returns a Job that its first failure ends."""
    limit = {} if "backoffLimitPerIndex" in spec else {"backoffLimit": 0}
    return job(name, member, count, **limit, **spec)


def gang(size):
    return labelled(MEMBER, gang_size=size)


def budget(name, **spec):
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    return kind | {"metadata": {"name": name}, "spec": {"selector": {}, **spec}}


def uids(tenant):
    return {each["metadata"]["uid"] for each in tenant.get("pods")}


def failures(tenant):
    """Returns the status of each Job that has counted a failure, or has failed."""
    return {
        each["metadata"]["name"]: status
        for each in tenant.get("jobs")
        if any(map((status := each["status"]).get, ("failed", "failedIndexes", "conditions")))
        or status.get("uncountedTerminatedPods")
    }


def as_admin(tenant, act):
    """Returns what `act(client, pods)` does."""

    async def run():
        async with connect(tenant.plane.kubeconfig) as client:
            return await act(client, (await client.list(PODS, tenant.namespace)).items)

    return asyncio.run(run())


def ender(client):
    return PodEnder(
        client, Informers(client, Inbox()), Recorder(client, "test"), EvictionCounts(Cache(SchedulerConfig()))
    )


def tracking_of(tenant):
    keys = ("ownerReferences", "finalizers", "annotations", "deletionTimestamp")
    pods = (each for each in tenant.get("pods") if each["status"]["phase"] == "Running")
    return {each["metadata"]["uid"]: [each["metadata"].get(key) for key in keys] for each in pods}


@pytest.fixture(scope="module")
def values():
    return {"controller.reclaim": {"minRunTime": "0s", "budgetDeadline": "3s", "maxGracePeriod": "2s"}}


@pytest.fixture
def rival(plane, new_tenant):
    yield new_tenant("rival")
    plane.kubectl("delete", "gpuqueues", "--all")


def test_no_kind_of_job_counts_a_reclaim_and_each_runs_again(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="8xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=8))
    restarting = fragile("restarting", 2, gang(2))
    restarting["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    ignoring = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    rival.apply(
        WHOLE,
        fragile("gang", 2, gang(2)),
        restarting,
        fragile("plain", completionMode="NonIndexed"),
        fragile("ignoring", podFailurePolicy=ignoring),
        fragile("fail-job", podFailurePolicy=on_exit("FailJob")),
        fragile("fail-index", backoffLimitPerIndex=0, podFailurePolicy=on_exit("FailIndex")),
    )
    rival.running(8)
    first = uids(rival)

    tenant.apply(template("all", request(count=8)), pod("owner", "all", terminationGracePeriodSeconds=1))
    tenant.bound("owner")
    tenant.finish("owner")
    rival.running(8)
    assert uids(rival).isdisjoint(first)
    assert failures(rival) == {}


def test_a_sweep_loses_only_the_pod_that_is_reclaimed(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="3xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=1))
    rival.apply(WHOLE, fragile("sweep", 3))
    rival.running(3)
    before = tracking_of(rival)

    tenant.apply(WHOLE, pod("owner", "whole"))
    tenant.bound("owner")
    rival.until(lambda: len(uids(rival) - before.keys()) == 1, "the victim's successor")
    after = tracking_of(rival)
    assert len(after) == 2 and all(before[uid] == after[uid] for uid in after)
    assert failures(rival) == {}


def test_a_rule_to_fail_the_job_never_sees_the_victim_and_its_successor_waits_for_it(
    tenant, add_hollow_nodes
):
    add_hollow_nodes(gpus="2xA100")
    lingering = pod("member", "whole", terminationGracePeriodSeconds=600)
    tenant.apply(WHOLE, fragile("strict", member=lingering, podFailurePolicy=on_exit("FailJob")))
    tenant.running(1)
    (victim,) = tenant.nodes()
    tenant.kubectl("patch", "pod", victim, "-p", '{"metadata": {"finalizers": ["example.com/slow"]}}')

    as_admin(tenant, lambda client, pods: ender(client).end(pods, RECLAIM))
    (successor,) = tenant.until(
        lambda: {each["metadata"]["name"] for each in tenant.get("pods")} - {victim}, "a successor"
    )
    tenant.told(successor, "podReplacementPolicy")
    tenant.kubectl("delete", "pod", victim, "--grace-period=1", "--wait=false")
    tenant.until(lambda: tenant.get("job", "strict")["status"].get("ready"), "the Job to see its new pod run")
    assert tenant.get("pod", victim)["status"]["phase"] == "Failed"
    tenant.kubectl("patch", "pod", victim, "--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    assert failures(tenant) == {}


def test_a_whole_gang_is_released_before_any_of_it_is_evicted(tenant, add_hollow_nodes):
    add_hollow_nodes(gpus="3xA100")
    tenant.apply(WHOLE, fragile("ranks", 3, gang(3)))
    tenant.running(3)
    first, tracked = uids(tenant), []

    async def drain_one(client, pods):
        evict = client.evict

        async def look_first(*args, dry_run=False, **more):
            if not dry_run:
                now = (each for each in (await client.list(PODS, tenant.namespace)).items)
                tracked.extend(e for e in now if e.metadata.uid in first and e.metadata.finalizers)
            await evict(*args, dry_run=dry_run, **more)

        client.evict = look_first
        await act(client, pods)

    async def by_drain(client, pods):
        await evict_together(client, await with_peers(client, pods[0]), lambda _: None, pytest.fail)

    for act in (by_drain, lambda client, pods: ender(client).end(pods, RECLAIM)):  # noqa: B007
        as_admin(tenant, drain_one)
        tenant.until(lambda: uids(tenant).isdisjoint(first), "the gang to go")  # noqa: B023
        tenant.running(3)
        first = uids(tenant)
    assert tracked == []
    assert failures(tenant) == {}


def test_a_refused_eviction_leaves_the_pods_as_they_were_and_a_real_failure_counts(tenant, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    tenant.apply(WHOLE, fragile("plain"), fragile("strict", podFailurePolicy=on_exit("FailJob")))
    tenant.apply(budget("none", minAvailable=2))
    tenant.running(2)
    before = tracking_of(tenant)

    with pytest.raises(Unavailable, match="disruption budget"):
        as_admin(tenant, lambda client, pods: ender(client).end(pods, RECLAIM))
    assert tracking_of(tenant) == before
    for name in tenant.nodes():
        tenant.finish(name, "Failed")
    tenant.until(lambda: len(failures(tenant)) == 2, "both Jobs to fail")


def test_a_pod_that_succeeds_before_its_eviction_still_completes_its_job(tenant, add_hollow_nodes):
    add_hollow_nodes(gpus="1xA100")
    tenant.apply(WHOLE, fragile("quick"))
    tenant.running(1)

    async def too_late(client, pods):
        tenant.finish(pods[0].metadata.name)
        await ender(client).end(pods, RECLAIM)

    as_admin(tenant, too_late)
    tenant.until(lambda: tenant.get("job", "quick")["status"].get("succeeded"), "the Job to succeed")
    assert [each["status"]["phase"] for each in tenant.get("pods")] == ["Succeeded"]


def test_an_interrupted_eviction_is_finished_and_an_interrupted_drain_is_undone(tenant, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    strict = {"podFailurePolicy": on_exit("FailJob")}
    tenant.apply(WHOLE, fragile("drained", **strict), fragile("reclaimed", **strict))
    tenant.running(2)
    drained, reclaimed = sorted(tenant.nodes())

    async def die_after_the_release(client, pods):
        for each, reason in zip(pods, ("Drained", "Reclaimed"), strict=True):
            await JobTracking(client).release(each, reason)

    as_admin(tenant, die_after_the_release)
    assert "interrupted" in tenant.event(reclaimed, "Reclaimed")
    tenant.until(lambda: tenant.get("pod", drained)["metadata"].get("finalizers"), "the pod to be given back")
    meta = tenant.get("pod", drained)["metadata"]
    assert meta["finalizers"] == [JOB_FINALIZER] and not {RELEASED, DELAYS_SUCCESSOR} & set(
        meta["annotations"]
    )
    assert [(each["name"], each["controller"]) for each in meta["ownerReferences"]] == [("drained", True)]
    tenant.until(lambda: len(tenant.get("pods")) == 2 == len(tracking_of(tenant)), "one pod a Job")
    assert drained in tenant.nodes() and failures(tenant) == {}


@pytest.mark.parametrize("mode", ["Indexed", "NonIndexed"])
def test_undoing_an_eviction_removes_the_successor_so_that_its_end_fails_no_job(
    tenant, add_hollow_nodes, mode
):
    add_hollow_nodes(gpus="4xA100")
    tenant.apply(WHOLE, fragile("strict", 2, podFailurePolicy=on_exit("FailJob"), completionMode=mode))
    tenant.running(2)
    before = uids(tenant)
    newest = max(parse_instant(each["metadata"]["creationTimestamp"]) for each in tenant.get("pods"))
    tenant.until(lambda: time.time() > newest + 1, "a second in which no pod was created")

    async def refused_late(client, pods):
        tracking = JobTracking(client)
        await tracking.release(pods[0], "Drained")
        tenant.until(lambda: len(uids(tenant)) == 3, "the successor")
        await tracking.restore(pods[0])

    as_admin(tenant, refused_late)
    tenant.until(lambda: uids(tenant) == before, "the successor to go")
    assert "SuccessfulDelete" not in {each["reason"] for each in tenant.get("events")}
    assert failures(tenant) == {}


@pytest.mark.parametrize(
    ("budgets", "ready"),
    [
        pytest.param([budget("few", minAvailable=1)], True, id="one that spares some"),
        pytest.param([budget("few", minAvailable=0), budget("too", minAvailable=0)], True, id="two on a pod"),
        pytest.param([budget("few", minAvailable=2)], False, id="one over unhealthy pods"),
    ],
)
def test_budgets_delay_the_owner_until_a_time_that_both_sides_are_told(
    tenant, rival, add_hollow_nodes, budgets, ready
):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=2))
    rival.apply(WHOLE, fragile("borrower", 2), *budgets)
    rival.running(2)
    victims = list(rival.nodes())
    for name in victims if not ready else ():
        unready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
        rival.kubectl("patch", "pod", name, "--subresource=status", "-p", unready)
    rival.until(
        lambda: rival.get("pdb", "few")["status"]["currentHealthy"] == 2 * ready, "the budget's status"
    )

    tenant.apply(template("two", request(count=2)), pod("owner", "two"))
    blocked = tenant.event("owner", "EvictionBlocked")
    assert f"PodDisruptionBudget {rival.namespace}/few" in blocked and "borrower" not in blocked
    (deadline,) = set(re.findall(INSTANT, blocked))
    for name in victims:
        pending = rival.event(name, "EvictionPending")
        assert all(words in pending for words in (f"{rival.namespace}/few", "GPUQueue red", deadline))
        assert "owner" not in pending
    tenant.bound("owner")
    assert any("could delay that no longer" in rival.event(name, "Reclaimed") for name in victims)
    for event in rival.get("events", fieldSelector="reason=Reclaimed"):
        assert event["firstTimestamp"] >= deadline
    assert failures(rival) == {}


def test_a_long_grace_period_is_cut_even_if_it_has_begun(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=2))
    rival.apply(WHOLE, pod("slow", "whole", terminationGracePeriodSeconds=3600), pod("leaving", "whole"))
    rival.running(2)
    rival.kubectl("delete", "pod", "leaving", "--grace-period=3600", "--wait=false")

    tenant.apply(template("two", request(count=2)), pod("owner", "two"))
    tenant.bound("owner")
    assert "grace period was cut from 3600 s to 2 s" in rival.event("slow", "Reclaimed")
    assert "grace period was cut to 2 s" in rival.event("leaving", "Reclaimed")


def test_a_deadline_that_runs_in_the_queue_is_warned_of_when_applied_in_why_and_in_an_event(tenant):
    tenant.apply(WHOLE)
    hurried = fragile("hurried", activeDeadlineSeconds=3600)
    nightly = {"schedule": "@daily", "jobTemplate": {"spec": hurried["spec"]}}
    harmless = [fragile("patient"), fragile("no-gpu", member=pod("member"), activeDeadlineSeconds=60)]
    warnings, _ = send(tenant, hurried, hurried | {"kind": "CronJob", "spec": nightly}, *harmless)
    assert [each.partition(" of 3600 ")[0] for each in warnings] == [
        f"{kind} hurried: its activeDeadlineSeconds" for kind in ("Job", "CronJob")
    ]

    tenant.apply(hurried, fragile("doomed", activeDeadlineSeconds=8))
    assert "it fails at" in tenant.event("doomed", "JobDeadlineNear")
    assert tenant.events("hurried") == {}
    (waiting,) = tenant.get("pods", labelSelector="job-name=hurried")
    name = waiting["metadata"]["name"]
    answer = as_admin(tenant, lambda client, _: explain_pod(ClusterReader(client), tenant.namespace, name))
    assert answer.notes[0].startswith("Job hurried fails in 59m")
    assert 3500 < parse_instant(re.search(INSTANT, answer.notes[0])[0]) - time.time() <= 3600
