"""A leader behind a bad network, and the one that follows it."""

import asyncio
import json
import os
import signal
from collections import Counter, deque
from contextlib import suppress

import pytest

from gpuslice.api.errors import GpusliceError
from gpuslice.api.names import GATE, RESIZE
from gpuslice.api.resource import DeviceStatus
from gpuslice.controller import bind_tracker
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.process.term import in_term, manager_of
from gpuslice.controller.resize import resize
from gpuslice.controller.status.evictions import EvictionCounts
from gpuslice.controller.usage.accountant import UsageConfig
from gpuslice.controller.writes import Writer
from gpuslice.kube.client import connect
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import CLAIMS, PODS
from gpuslice.sandbox.chart import CONTROLLER, NAMESPACE, install_without_pods
from gpuslice.sandbox.cluster import CommandFailed
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from gpuslice.sandbox.processes import wait_for
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.config import SchedulerConfig
from tests import direct
from tests.controller.in_process import leader_in_process
from tests.controller.manifests import Tenant, claim, labelled, pod, priority_class, request, template
from tests.kube.proxy import proxy_to

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

HALF, WHOLE = template("half", request(memory="4Gi", compute=50)), template("whole", request())
GPUS = 8


@pytest.fixture(scope="module")
def any_proxy(plane):
    install_without_pods(plane)
    with hollow_nodes(plane, Hollow(count=2, gpus="4xL4")), proxy_to(plane, NAMESPACE, CONTROLLER) as proxy:
        yield proxy


@pytest.fixture
def proxy(any_proxy):
    any_proxy.mend()
    return any_proxy


@pytest.fixture
def tenant(plane, proxy, namespace):
    tenant = Tenant(plane, namespace)
    tenant.apply(HALF, WHOLE)
    yield tenant
    tenant.clear_out()


def gated(name, *templates, **spec):
    return pod(name, *templates, schedulingGates=[{"name": GATE}], **spec)


def delete(tenant, *names):
    for name in names:
        direct.call(tenant.plane, "DELETE", tenant.namespace, "pod", name, gracePeriodSeconds=0)


def kind_of(call):
    """Which of the leader's writes this is, if any."""
    body, last = call.body, call.path.rpartition("/")[2]
    if "/leases/" in call.path and call.is_write:
        return "lease"
    if last == "eviction" and not body["deleteOptions"]["dryRun"]:
        return "eviction"
    if "/resourceclaims/" in call.path and call.is_write:
        if last != "status":
            return "finalizer"
        return (
            "grant"
            if "allocation" not in body["status"]
            else ("allocation" if body["status"]["allocation"] else "take-back")
        )
    return "gate" if "schedulingGates" in body.get("spec", {}) else None


def test_bursts_overbook_nothing_while_watches_lag(proxy, tenant):
    proxy.delay_watch = lambda call: asyncio.sleep(0.15)
    with leader_in_process(proxy.kubeconfig):
        for burst in "ab":
            before = len(proxy.calls)
            tenant.apply(*(gated(f"{burst}{n}", "half") for n in range(2 * GPUS + 1)))
            (last,) = {f"{burst}{n}" for n in range(2 * GPUS + 1)} - set(tenant.all_bound(2 * GPUS))
            assert list(tenant.slices_per_gpu().values()) == [2] * GPUS
            written = Counter(kind_of(call) for call in proxy.calls[before:] if call.status == 200)
            assert (written["allocation"], written["take-back"]) == (2 * GPUS, 0), "nothing had to be undone"
            assert tenant.gated(last)
            delete(tenant, last)
            tenant.until(lambda: len(tenant.get("resourceclaims")) == 2 * GPUS, "its claim to go")
            tenant.clear_out()


def test_nobody_is_evicted_before_the_nomination_is_written_however_slow_that_is(plane, proxy, tenant):
    done = []

    async def delay_nominations(call):
        if is_nomination := call.is_write and "nominatedNodeName" in call.body.get("status", {}):
            await asyncio.sleep(0.5)
        reply = await call.forward()
        done.append("nomination" if is_nomination else kind_of(call))
        return reply

    plane.apply(priority_class("high", 10))
    there = {"nodeSelector": {"kubernetes.io/hostname": "hollow-0"}}
    with leader_in_process(proxy.kubeconfig):
        tenant.apply(template("four", request(count=4)), gated("victim", "four", **there))
        tenant.running(1)
        proxy.fault = delay_nominations
        tenant.apply(gated("vip", "four", priorityClassName="high", **there))
        tenant.bound("vip")
    assert [each for each in done if each in ("nomination", "eviction")] == ["nomination", "eviction"]


def test_a_pod_deleted_while_the_watches_were_down_frees_its_gpus_once_they_have_expired(proxy, tenant):
    tenant.apply(template("four", request(count=4)))
    expired = set()

    async def expire_once(call):
        if call.is_watch and (watch := (call.path, call.request.query.get("fieldSelector"))) not in expired:
            await restored.wait()
            expired.add(watch)
            return await call.expire()
        return await call.forward()

    with leader_in_process(proxy.kubeconfig) as leader:
        tenant.apply(gated("stays", "four"), gated("goes", "four"))
        node = tenant.all_bound(2)["goes"]
        restored, proxy.fault = asyncio.Event(), expire_once
        proxy.cut_watches()
        delete(tenant, "goes")
        tenant.until(lambda: len(tenant.get("resourceclaims")) == 1, "its claim to go")
        tenant.apply(gated("next", "four"))
        assert leader.look(lambda it: f"{tenant.namespace}/goes" in it.informers.pods.objects)
        before = len(proxy.calls)
        proxy.loop.call_soon_threadsafe(restored.set)
        assert tenant.bound("next") == node
    assert any(call.path == CLAIMS.path() and not call.is_watch for call in proxy.calls[before:])


def test_each_kind_of_write_outlasts_a_429_a_conflict_and_a_lost_reply(plane, proxy, tenant):
    tries, lost, conflicts = Counter(), set(), []

    async def fault(call):
        if not (kind := kind_of(call)):
            return await call.forward()
        tries[kind, call.path] += 1
        if (attempt := tries[kind, call.path]) == 1 and kind != "eviction":  # There it means a budget.
            return await call.throttle()
        if attempt == 2 and "/resourceclaims/" in call.path:
            name, change = call.path.split("/")[7], {"apiVersion": CLAIMS.api_version, "kind": CLAIMS.name}
            change["metadata"] = {"name": name, "annotations": {"rival": kind}}
            direct.call(plane, "PATCH", tenant.namespace, "resourceclaim", name, change, fieldManager="rival")
            conflicts.append(call)
        elif (kind, call.path) not in lost:
            response = await call.lose_reply()
            if call.status < 300:
                lost.add((kind, call.path))
            return response
        return await call.forward()

    plane.apply(priority_class("high", 10))
    tenant.apply(template("four", request(count=4)), claim("small", request(memory="1Gi", compute=20)))
    proxy.fault = fault
    with leader_in_process(proxy.kubeconfig) as leader:
        here, there = ({"nodeSelector": {"kubernetes.io/hostname": f"hollow-{n}"}} for n in (0, 1))
        tenant.apply(gated("small", claims=["small"], **here), gated("victim", "four", **there))
        tenant.apply(gated("refused", "half", schedulerName="by-hand", **here))
        tenant.running(2)
        tenant.until(lambda: not tenant.gated("refused"), "the gate to come off")
        refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        tenant.kubectl(
            "patch",
            "pod",
            "refused",
            "--subresource=status",
            "-p",
            json.dumps({"status": {"conditions": [refusal]}}),
        )
        tenant.kubectl("annotate", "resourceclaim", "small", f"{RESIZE}=compute=40")
        tenant.apply(gated("urgent", "four", priorityClassName="high", **there))

        tenant.bound("urgent")
        tenant.event("victim", "Preempted")
        every = {"lease", "finalizer", "allocation", "gate", "take-back", "grant", "eviction"}
        tenant.until(lambda: {kind for kind, _ in list(lost)} == every, "every kind of write")
        delete(tenant, "refused")
        tenant.until(lambda: len(tenant.results()) == 5, "only two claims to hold anything")
        (entry,) = tenant.get("resourceclaim", "small")["status"]["devices"]
        assert (entry["data"]["generation"], entry["data"]["figures"]["compute"]) == (1, 40)
    assert len(leader.terms) == 1
    assert {call.status for call in conflicts} == {409}


def test_of_two_gangs_that_each_need_the_cluster_one_gets_it_though_the_leader_stops_halfway(proxy, tenant):
    stalled = []

    async def stall_halfway(call):
        if kind_of(call) == "allocation" and sum(kind_of(each) == "allocation" for each in proxy.calls) > 2:
            stalled.append(call)
            await late.wait()
        return await call.forward()

    tenant.apply(template("two", request(count=2)))
    names = [f"{gang}-{n}" for n in range(4) for gang in "ab"]
    late, proxy.fault = asyncio.Event(), stall_halfway
    with leader_in_process(proxy.kubeconfig):
        tenant.apply(*(labelled(gated(name, "two"), gang=name[0], gang_size=4) for name in names))
        tenant.until(lambda: len(stalled) == 2 and len(tenant.results()) == 4, "half of a gang")
        assert all(map(tenant.gated, names))
    proxy.mend()

    with leader_in_process(proxy.kubeconfig):
        (winner,) = {name[0] for name in tenant.all_bound(4)}
        proxy.loop.call_soon_threadsafe(late.set)
        assert all(tenant.until(lambda call=call: call.status, "an answer") >= 400 for call in stalled)
    assert list(tenant.slices_per_gpu().values()) == [1] * GPUS
    assert all(tenant.gated(name) for name in names if name[0] != winner)


def cached(leader):
    devices, nodes = leader.cache.cluster.devices, leader.cache.cluster.nodes
    admitted = leader.cache.workloads.by_key.values()
    return {
        "devices": {entry.id: (entry.taken, dict(entry.free)) for entry in devices.entries.values()},
        "cpu": {
            name: nodes.free("cpu")[nodes.find(name)]
            for name in leader.informers.nodes.objects
            if nodes.find(name) is not None
        },
        "jobs": {frozenset(pod.key for pod in each.pods): each.charged for each in admitted},
        "waiting": {pod.key for each in leader.queue.pending() for pod in each.pods},
    }


def test_the_successor_of_a_leader_stopped_in_mid_churn_has_the_cache_of_a_fresh_start(proxy, tenant):
    def batch(prefix):
        yield from (gated(f"{prefix}-{n}", "half", cpu=n + 1) for n in range(3))
        yield from (labelled(gated(f"{prefix}-g{n}", "whole"), gang=prefix, gang_size=2) for n in range(2))

    with leader_in_process(proxy.kubeconfig):
        tenant.apply(*batch("a"))
        tenant.all_bound(5)
        proxy.fault = lambda call: call.stay_silent() if kind_of(call) == "gate" else call.forward()
        delete(tenant, "a-0")
        tenant.apply(*batch("b"))
        tenant.until(lambda: len(tenant.results()) > 5, "allocations in flight")
    proxy.mend()
    delete(tenant, "a-g0", "a-g1", "b-1")
    with leader_in_process(proxy.kubeconfig) as successor:
        tenant.apply(*batch("c"), gated("too-large", "half", cpu=1000))
        delete(tenant, "a-1")
        tenant.running(10)
        tenant.until(lambda: len(tenant.results()) == 10, "the claims of deleted pods to be freed")

        def settled():
            found = successor.look(cached)
            return (len(found["jobs"]), len(found["waiting"])) == (8, 1) and found

        lived = tenant.until(settled, "the successor to have seen it all")
    with leader_in_process(proxy.kubeconfig) as fresh:
        tenant.until(lambda: fresh.terms and fresh.look(cached)["waiting"], "a fresh start")
        assert fresh.look(cached) == lived


def sizes(root):
    """How many items there are in every container that can be reached, by the attributes that lead there."""
    found, seen, due = Counter(), set(), deque([("", root)])
    while due:
        path, each = due.popleft()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, asyncio.Queue):
            found[path] += each.qsize()
        elif isinstance(each, dict | list | set | deque):
            found[path] += len(each)
            due.extend((f"{path}[]", item) for item in (each.values() if isinstance(each, dict) else each))
        elif isinstance(each, tuple):
            due.extend((path, item) for item in each)
        elif type(each).__module__.startswith("gpuslice."):
            names = [*getattr(each, "__dict__", ()), *getattr(each, "__slots__", ())]
            owner = type(each).__name__
            due.extend((f"{owner}.{name}", getattr(each, name, None)) for name in names)
    return found


# These remember on purpose, and each has a limit of its own.
REMEMBERING = (
    "Backlog.",
    "Client.answers",
    "DecayingCounter.",
    "Predictor.",
    "History.",
    "TenantHistory.series",
    "Accountant._open",
    "Ledger.accounts",
    "Page.",
    "UsageCounters.",
)


def test_nothing_is_left_in_the_leaders_memory_by_pods_that_have_come_and_gone(proxy, tenant):
    def churn(run):
        ranks = {"gpuslice.dev/rank-weights": "1,2", "gpuslice.dev/total-compute": "60"}
        tenant.apply(claim(run, request(memory="1Gi")), gated(f"{run}-resized", claims=[run]))
        for n in range(2):
            index = {"batch.kubernetes.io/job-completion-index": str(n)}
            member = gated(f"{run}-rank-{n}", "half")
            tenant.apply(labelled(member, index, ranks | index, gang=run, gang_size=2))
        tenant.apply(
            gated(f"{run}-done", "whole"),
            gated(f"{run}-too-large", "half", cpu=1000),
            gated(f"{run}-no-template", "missing"),
            labelled(gated(f"{run}-no-queue", "half"), queue=run),
            labelled(gated(f"{run}-alone", "half"), gang=f"{run}-alone", gang_size=2),
        )
        tenant.until(lambda: f"{run}-done" in tenant.nodes(), "the pods to be bound")
        tenant.until(lambda: tenant.results(run) and f"{run}-rank-1" in tenant.nodes(), "the others")
        tenant.kubectl("annotate", "resourceclaim", run, f"{RESIZE}=memory=999Gi")
        tenant.finish(f"{run}-done")
        tenant.unschedulable(f"{run}-too-large")
        tenant.clear_out()

    def at_rest():
        found = leader.look(sizes)
        busy = ("AdmittedWorkloads.by_key", "PendingPods.states", "Rebalancer._gangs")
        unknown = [name for name in (*busy, *REMEMBERING) if not any(path.startswith(name) for path in found)]
        assert not unknown, "these have been renamed"
        return not any(found[name] for name in busy) and found

    def growth():
        more = leader.look(sizes) - before
        return {path: count for path, count in more.items() if not path.startswith(REMEMBERING)}

    with leader_in_process(proxy.kubeconfig, usage=UsageConfig(interval=1)) as leader:
        churn("first")
        for run in ("second", "third", "fourth"):  # A cache may grow once. A leak grows every time.
            before = tenant.until(at_rest, "the leader to see the pods go")
            churn(run)
            with suppress(GpusliceError):
                wait_for(lambda: not growth(), "the leader to forget them", timeout=10)
                break
        else:
            pytest.fail(f"these keep growing: {growth()}")
    assert len(before) > 100, "it looked into the leader"


def test_only_the_schedulers_task_changes_the_cache(plane, proxy, tenant, monkeypatch):
    tasks = {}

    def note(owner, name):
        real = getattr(owner, name)

        def noted(*args, **options):
            tasks.setdefault(name, set()).add(asyncio.current_task())
            return real(*args, **options)

        monkeypatch.setattr(owner, name, noted)

    for name in ("set_pod", "remove_pod", "set_claim", "remove_claim", "assume_claim", "nominate", "refresh"):
        note(Cache, name)
    ranks = {"gpuslice.dev/rank-weights": "1,2", "gpuslice.dev/total-compute": "60"}
    there = {"nodeSelector": {"kubernetes.io/hostname": "hollow-1"}}
    plane.apply(priority_class("high", 10))
    tenant.apply(template("four", request(count=4)))
    with leader_in_process(proxy.kubeconfig):
        tenant.apply(gated("victim", "four", **there))
        tenant.running(1)
        tenant.apply(claim("small", request(memory="1Gi")), gated("small", claims=["small"]))
        for n in range(2):
            index = {"batch.kubernetes.io/job-completion-index": str(n)}
            tenant.apply(labelled(gated(f"rank-{n}", "half"), index, ranks | index, gang="g", gang_size=2))
        tenant.running(4)
        tenant.kubectl("annotate", "resourceclaim", "small", f"{RESIZE}=compute=5")
        tenant.kubectl("annotate", "pod", "rank-0", "gpuslice.dev/rebalance=2,1")
        tenant.apply(gated("urgent", "four", priorityClassName="high", **there))
        tenant.bound("urgent")

        def granted():
            return sum(bool(each["status"].get("devices")) for each in tenant.get("resourceclaims"))

        tenant.until(lambda: granted() >= 2, "a resize and a rebalancing to be granted")
    assert len(tasks) == 7
    assert len(set().union(*tasks.values())) == 1


def test_a_pod_whose_scheduler_does_not_exist_gives_its_gpus_to_others(proxy, tenant, monkeypatch):
    monkeypatch.setattr(bind_tracker, "_SILENCE", 0.5)
    here = {"nodeSelector": {"kubernetes.io/hostname": "hollow-0"}}
    with leader_in_process(proxy.kubeconfig):
        tenant.apply(template("four", request(count=4)), gated("typo", "four", schedulerName="typo", **here))
        tenant.until(lambda: not tenant.gated("typo"), "the gate to come off")
        tenant.apply(gated("next", "four", **here))
        tenant.bound("next")
        assert "no scheduler named typo" in tenant.event("typo", "AllocationTakenBack")


def test_room_that_a_former_rank_gave_up_is_not_kept_for_ever(plane, proxy, tenant, monkeypatch):
    monkeypatch.setattr(resize, "_ABANDONED_SECONDS", 0.5)
    with leader_in_process(proxy.kubeconfig):
        tenant.apply(claim("former", request(memory="1Gi", compute=90)), gated("former", claims=["former"]))
        tenant.running(1)
        (result,) = tenant.results()
        entry = {key: result[key] for key in ("driver", "pool", "device", "shareID")}
        figures, before = ({"memory": 1 << 30, "compute": compute} for compute in (10, 90))
        entry["data"] = {"kind": "SliceGrant", "generation": 1, "figures": figures, "before": before}
        entry["data"]["provisional"] = True
        applied = {"type": "Applied", "status": "True", "reason": "Test", "message": ""}
        entry["conditions"] = [applied | {"observedGeneration": 1, "lastTransitionTime": timestamp()}]

        async def leave_halfway():
            async with connect(proxy.kubeconfig) as client:
                change = {"status": {"devices": [entry]}}
                await client.patch(CLAIMS, "former", change, tenant.namespace, subresource="status")

        def grant():
            return tenant.get("resourceclaim", "former")["status"]["devices"][0]["data"]

        asyncio.run(leave_halfway())
        tenant.until(lambda: "provisional" not in grant(), "the old room to be let go")
        assert grant()["figures"] == figures


def test_every_write_of_an_earlier_term_is_refused_even_after_a_reinstall(plane, proxy, tenant):
    def fenced():
        two = json.dumps(claim("two", request(count=2, memory="1Gi")))
        with suppress(CommandFailed):
            return not tenant.kubectl("create", "--dry-run=server", "--filename=-", stdin=two)
        return True

    with leader_in_process(proxy.kubeconfig):
        tenant.apply(
            claim("held", request(memory="1Gi")), gated("held", claims=["held"], schedulerName="none")
        )
        tenant.until(lambda: not tenant.gated("held"), "an allocation")
    tenant.apply(claim("new", request(memory="1Gi")), gated("new", cpu=1))
    plane.kubectl("delete", "validatingadmissionpolicybindings,validatingadmissionpolicies", "--all")
    tenant.until(lambda: not fenced(), "the API server to drop the policies")
    plane.kubectl("delete", "serviceaccount/gpuslice-term", f"lease/{CONTROLLER}", "--namespace", NAMESPACE)
    install_without_pods(plane)
    tenant.until(fenced, "the API server to take up the policies")
    with leader_in_process(proxy.kubeconfig) as first:
        tenant.until(lambda: first.terms and first.look(lambda it: it.informers.claims.served), "a leader")
        tenant.until(lambda: not tenant.gated("new"), "its own write to pass")
    tenant.apply(gated("late", cpu=1))
    (term,), informers = first.terms, first.latest.informers
    lease, _, count = term.partition("/")

    async def refusals(later):
        async with (
            connect(proxy.kubeconfig) as client,
            in_term(client, NAMESPACE, later, lambda: True) as successor,
        ):
            held, new = [await client.get(CLAIMS, name, tenant.namespace) for name in ("held", "new")]
            late = await client.get(PODS, "late", tenant.namespace)
            informers.claims.observe(held)
            # It believes that it leads, as when its requests were on their way.
            earlier = client.writing_as(manager_of(term), lambda: True)
            writer = Writer(earlier, informers, term)
            (result,) = held.status.allocation.devices.results
            entry = DeviceStatus(
                driver=result.driver, pool=result.pool, device=result.device, share_id=result.share_id
            )
            with suppress(ApiError):  # The API server's copy of the post lags by a moment.
                for _ in range(1000):
                    await earlier.evict("late", tenant.namespace, uid=late.metadata.uid, dry_run=True)
            await successor.evict("late", tenant.namespace, uid=late.metadata.uid, dry_run=True)
            writes = {
                "finalizer": lambda: writer.allocate(new, held.status.allocation, late),
                "take-back": lambda: writer.deallocate(held),
                "grant": lambda: writer.write_devices(held, lambda _: [entry]),
                "gate": lambda: writer.ungate(late, pin_to="hollow-0"),
                "annotation": lambda: writer.annotate(late, {"late": "yes"}),
                "cpu": lambda: writer.resize_cpu(late, 2000),
                "eviction": lambda: Evictor(
                    earlier, informers, None, None, None, None, EvictionCounts(Cache(SchedulerConfig()))
                ).evict_unstarted(late, "late"),
            }
            for name, write in writes.items():
                with pytest.raises(ApiError, match=r"denied request: .* no longer holds the Lease"):
                    await write()
                    pytest.fail(f"a late {name} was accepted")

    asyncio.run(refusals(f"{lease}/{int(count) + 1}"))
    asyncio.run(refusals("a-lease-made-anew/1"))


def test_pods_are_allocated_after_the_api_server_restarts(plane, proxy):
    """It comes last, and needs no other component: they take their time to come back."""
    tenant = Tenant(plane, "default")

    def submit(name):
        with suppress(CommandFailed, OSError):
            tenant.apply(claim(name, request(count=4)), gated(name, claims=[name], schedulerName="none"))
            return True

    with leader_in_process(proxy.kubeconfig):
        submit("before")
        tenant.until(lambda: not tenant.gated("before"), "an allocation")
        os.kill(plane.processes.pid("kube-apiserver"), signal.SIGKILL)
        tenant.until(plane.processes.revive, "the API server to end")
        plane.processes.wait_for(lambda: submit("after"), "the API server")
        tenant.until(lambda: not tenant.gated("after"), "another allocation")
    assert list(tenant.slices_per_gpu().values()) == [1] * GPUS
