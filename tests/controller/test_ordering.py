"""Tests the queue on a real control plane. Where hours must pass, the test moves the leader's clock."""

import json
import time
from datetime import datetime

import pytest

from gpuslice.api.names import EXPECTED_START, GATE, PLACE_IN_LINE
from gpuslice.commands.simulate.queue import replay
from gpuslice.commands.simulate.queue_trace import TraceJob
from gpuslice.controller.state.history import NAME, HistoryStore
from gpuslice.kube import clock as real
from gpuslice.kube.client import connect
from gpuslice.sandbox.chart import NAMESPACE, local_controller
from gpuslice.scheduling.config import DEFAULT_ORDERING
from gpuslice.scheduling.workload import Workload
from tests.controller import manifests
from tests.controller.in_process import allocator_in_process
from tests.controller.manifests import labelled, pod, priority_class, request, template

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

TEMPLATES = [template(f"gpus-{count}", request(count=count)) for count in range(1, 5)]
HOUR = 3600


class Clock(real.Clock):
    passed = 0

    def now(self):
        return super().now() + self.passed


def gated(name, gpus=1, **spec):
    return pod(name, f"gpus-{gpus}", schedulingGates=[{"name": GATE}], **spec)


def annotations(tenant, name):
    return tenant.get("pod", name)["metadata"].get("annotations", {})


def queued(tenant, name):
    return tenant.until(lambda: annotations(tenant, name).get(PLACE_IN_LINE), f"pod {name} to be queued")


def test_a_trace_starts_in_the_simulators_order(plane, tenant, add_hollow_nodes):
    rows = [(0, 600, 3), (10, 3000, 4), (20, 900, 8), (30, 500, 4), (40, 300, 2), (50, 100, 1), (700, 50, 3)]
    jobs = [TraceJob(f"job-{number}", *row) for number, row in enumerate(rows)]
    schedule = replay(jobs, 2, 4, DEFAULT_ORDERING)
    expected = [jobs[index].name for index in schedule.starts.argsort(kind="stable")]
    assert expected != [job.name for job in jobs], (
        "the trace must call for more than first come, first served"
    )

    def pods_of(job):
        if job.gpus <= 4:
            return [gated(f"{job.name}-0", job.gpus)]
        return [labelled(gated(f"{job.name}-{n}", 4), gang=job.name, gang_size=2) for n in range(2)]

    def have_started(count):
        bound = tenant.nodes()
        whole = (job.name for job in jobs if all(each["metadata"]["name"] in bound for each in pods_of(job)))
        started.extend(sorted(set(whole) - set(started), key=expected.index))
        return len(started) >= count

    add_hollow_nodes(count=2, gpus="4xL4")
    clock, started = Clock(), []
    events = [(job.submitted, True, job) for job in jobs]
    events += [(end, False, job) for job, end in zip(jobs, schedule.ends, strict=True)]
    with allocator_in_process(plane, clock=clock):
        tenant.apply(*TEMPLATES)
        for clock.passed, comes, job in sorted(events, key=lambda event: event[0]):
            due = expected[: (schedule.starts <= clock.passed).sum()]
            if comes:
                tenant.apply(*pods_of(job))
            for each in pods_of(job):
                if not comes:
                    tenant.finish(each["metadata"]["name"])
                elif job.name not in due:
                    queued(tenant, each["metadata"]["name"])
            tenant.until(lambda: have_started(len(due)), f"{due} to start")  # noqa: B023
            assert started == due, f"at {clock.passed} s"
    assert started == expected


def test_a_large_workload_starts_despite_pods_that_never_end_and_a_false_run_time_is_found_out(
    plane, tenant, new_tenant, add_hollow_nodes
):
    add_hollow_nodes(count=2, gpus="3xL4")
    liar, honest, clock = new_tenant("liar"), new_tenant("honest"), Clock()
    lies = (labelled(gated(f"lie-{number:02}"), runtime="1m") for number in range(100))
    with allocator_in_process(plane, clock=clock):
        liar.apply(*TEMPLATES)
        first_half = {"nodeSelector": {"kubernetes.io/hostname": "hollow-0"}}
        tenant.apply(*TEMPLATES, *(gated(f"endless-{number}", **first_half) for number in range(3)))
        tenant.all_bound(3)
        liar.apply(next(lies), next(lies), next(lies))
        liar.all_bound(3)
        tenant.apply(labelled(gated("large", 3), runtime="10h"))
        queued(tenant, "large")

        def oldest_lie():
            alive = set(liar.nodes()) - finished
            return min(alive) if alive else "large" in tenant.nodes()

        # Each of the liar's jobs takes an hour and a half, and there is always another waiting.
        finished = set()
        while (oldest := tenant.until(oldest_lie, "a job to start")) is not True:
            assert len(finished) < 10, "the large job starves"
            liar.apply(lie := next(lies))
            name = lie["metadata"]["name"]
            liar.until(lambda: name in liar.nodes() or annotations(liar, name), "it to be seen")  # noqa: B023
            clock.passed += HOUR / 2
            liar.finish(oldest)
            finished.add(oldest)
        assert tenant.bound("large") == "hollow-1"

        # A GPU is now free for half an hour: enough for one minute, but not for what the liar means by it.
        liar.kubectl("delete", "pods", "--all", "--force")
        tenant.finish("large")
        honest.apply(*TEMPLATES, labelled(gated("brief", 2, activeDeadlineSeconds=1800), runtime="30m"))
        honest.bound("brief")
        plane.apply(priority_class("first", 1, preemptionPolicy="Never"))
        tenant.apply(gated("next", 3, priorityClassName="first"))
        queued(tenant, "next")
        liar.apply(labelled(gated("lie-100"), runtime="1m"))
        liar.told("lie-100", "not expected to end in time")
        honest.apply(labelled(gated("truth"), runtime="1m"))
        honest.bound("truth")


def test_a_job_that_looked_short_is_evicted_for_the_large_one_that_it_passed(plane, tenant, add_hollow_nodes):
    def submit(name, gpus, runtime):
        def its_pod():
            pods = plane.get("pods", "-n", tenant.namespace, "-l", f"job-name={name}")
            return pods and pods[0]["metadata"]["name"]

        tenant.apply(
            manifests.job(
                name, labelled(gated("", gpus, terminationGracePeriodSeconds=1), runtime=runtime), 1
            )
        )
        return tenant.until(its_pod, f"the pod of Job {name}")

    def has_a_deadline():
        start = annotations(tenant, large).get(EXPECTED_START)
        return start and 0 < datetime.fromisoformat(start).timestamp() - clock.now() < HOUR

    add_hollow_nodes(gpus="4xL4")
    clock = Clock()
    with allocator_in_process(plane, clock=clock):
        tenant.apply(*TEMPLATES)
        tenant.bound(old := submit("old", 2, "10h"))
        queued(tenant, large := submit("large", 4, "1h"))
        tenant.bound(liar := submit("liar", 1, "1m"))
        clock.passed = 10 * HOUR
        tenant.finish(old)
        tenant.until(lambda: len(tenant.get("resourceclaims")) == 2, "the old Job's claim to go")
        # A check just before that end would have put off the next by 3% of the wait, or 18 minutes.
        clock.passed += HOUR / 3
        tenant.apply(gated("meanwhile", 4))  # The controller's timers do not follow the test's clock.
        tenant.until(has_a_deadline, "its turn to come")

        clock.passed = 11.5 * HOUR
        tenant.apply(gated("later", 4))

        tenant.bound(large)
        events = plane.get("events", "-n", tenant.namespace, "--field-selector=reason=BackfillOverrun")
        assert liar in {each["involvedObject"]["name"] for each in events}


def test_run_times_outlive_the_controller_and_a_waiting_pod_is_told_its_position_and_start(
    plane, tenant, add_hollow_nodes
):
    def history():
        found = plane.get("configmaps", "-n", NAMESPACE, "--field-selector=metadata.name=gpuslice-history")
        return found and json.loads(found[0]["data"]["history.json"])

    add_hollow_nodes(gpus="1xL4", start_pods=False)
    tenant.apply(*TEMPLATES)
    with local_controller(plane):
        tenant.apply(pod("train-1", "gpus-1"))
        tenant.bound("train-1")
    # It has run for five hours, as the next leader will see it.
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 5 * HOUR))
    status = json.dumps({"status": {"phase": "Running", "startTime": since}})
    tenant.kubectl("patch", "pod", "train-1", "--subresource=status", "-p", status)
    with local_controller(plane):
        tenant.apply(pod("train-2", "gpus-1"))
        queued(tenant, "train-2")
        tenant.finish("train-1")
        tenant.bound("train-2")
        assert not {PLACE_IN_LINE, EXPECTED_START} & set(annotations(tenant, "train-2"))
    assert list(history()["tenants"]) == [tenant.namespace], "it is saved at the latest on the way out"

    with local_controller(plane):
        tenant.apply(pod("train-3", "gpus-1"), pod("train-4", "gpus-1"))
        for place, name in enumerate(("train-3", "train-4"), 1):
            tenant.until(lambda: annotations(tenant, name).get(PLACE_IN_LINE) == str(place), "its place")  # noqa: B023
        start = datetime.fromisoformat(annotations(tenant, "train-3")[EXPECTED_START]).timestamp()
        assert (start - time.time()) / HOUR == pytest.approx(5, rel=0.2)


async def test_a_history_that_cannot_be_read_is_never_overwritten(plane):
    later = {"history.json": '{"version": 99}'}
    plane.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": later})
    async with connect(plane.kubeconfig) as client:
        store = HistoryStore(client, "default")
        await store.load()
        for deleted in (False, True):
            if deleted:
                plane.kubectl("delete", "configmap", NAME)
            store.predictor.learn(Workload(key="job", created=0, gpus=1), 100)
            await store.save()
            assert (plane.get("configmap", NAME)["data"] == later) != deleted
