"""What a real plugin and a real controller export. Each goes through one story, and keeps the pages."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pytest import approx

from gpuslice.api import health
from gpuslice.gpu import mock_faults
from gpuslice.metrics.endpoint import Address
from gpuslice.sandbox.chart import local_controller
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from gpuslice.sandbox.processes import free_port, wait_for
from tests.controller.manifests import Tenant, claim, gpu_queue, pod, request, template
from tests.metrics.prometheus import MANUAL, Page, fetch, promtool, queries
from tests.plugin.conftest import machine_on  # noqa: F401
from tests.plugin.machine import limit, share

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

GIB = 1 << 30
# What Prometheus itself adds.
TARGET_LABELS = {"job", "instance"}


def page_when(port, condition, what):
    def scrape():
        with suppress(OSError):
            page = Page(fetch(port))
            return page if condition(page) else None

    return wait_for(scrape, what, timeout=60, pause=0.1)


@pytest.fixture(scope="module")
def node(plane, machine_on):  # noqa: F811
    port, story = free_port(), SimpleNamespace()
    with machine_on(plane) as machine:
        machine.restart_plugin(metrics=Address("127.0.0.1", port), patience=2)
        page_when(port, lambda p: p.series("gpuslice_gpu_memory_used_bytes"), "NVML to answer")
        capped = machine.claim(share("gpu-0", "4Gi", 30), config=[limit(80)], name="capped")
        whole, idle = machine.claim(share("gpu-2"), name="whole"), machine.claim(share("gpu-0", "1Gi", 70))
        story.pod, story.idle = machine.pod(capped).metadata.name, idle.metadata.name
        for each in (capped, whole, idle):
            machine.prepare(each)
        machine.refusal(machine.claim(share("gpu-0", "1Gi", 1)))

        def in_use(page):
            return (
                (page.value("gpuslice_slice_compute_used_seconds_total", claim="capped") or 0) > 0.15
                and page.value("gpuslice_slice_memory_used_bytes", claim="whole")
                and page.value("gpuslice_gpu_breaches", gpu="gpu-1")
            )

        with machine.bare_process(2), machine.bare_process(1), machine.program(capped) as program:
            page_when(port, lambda p: p.value("gpuslice_slice_idle_seconds", claim="capped"), "a reading")
            program(f"alloc({GIB})\nbusy(0.4)")
            story.busy = page_when(port, in_use, "the use to show")
            story.use = json.loads(fetch(port, "/use"))

        machine.resize(capped, "6Gi", compute=20)
        machine.unprepare(whole)
        mock_faults.inject(machine.settings.mock_state, 1, "xid=79")
        story.later = page_when(port, lambda p: p.value("gpuslice_gpu_healthy", gpu="gpu-1") == 0, "sickness")

        mock_faults.inject(machine.settings.mock_state, 0, "hang")
        os.kill(machine.processes.pid("agent"), signal.SIGSTOP)
        story.stuck = Page(fetch(port))
        os.kill(machine.processes.pid("agent"), signal.SIGKILL)
        machine.processes.stop("agent")
        story.alone = page_when(port, lambda p: p.value("gpuslice_agent_up") == 0, "the agent to be missed")
        story.name = machine.name
    Tenant(plane, machine.namespace).clear_out()
    return story


@pytest.fixture(scope="module")
def leader(plane, node):
    """The node's slice is still there, with no plugin."""
    plane.kubectl("annotate", "resourceslices", "--all", "--overwrite", f"{health.NEEDS_READY_POD}=true")
    port, story, red, blue = free_port(), SimpleNamespace(), Tenant(plane, "red"), Tenant(plane, "blue")
    for tenant in (red, blue):
        plane.create_namespace(tenant.namespace)
    queues = gpu_queue("all", idle={"after": "1d"}), gpu_queue("red", red, parent="all", guarantee=1, limit=1)
    plane.apply(*queues, gpu_queue("blue", blue, guarantee=0.5, parent="gone"))
    values = {"controller.reclaim.minRunTime": "0s", "usage.interval": "1s"}
    with (
        hollow_nodes(plane, Hollow(gpus="2xA100")),
        local_controller(plane, values=values, flags=[f"--metrics-port={port}"]),
    ):
        blue.apply(template("whole", request()), pod("a", "whole"), pod("b", "whole"))
        blue.apply(pod("typo", "no-such-template"))
        blue.all_bound(2)
        red.apply(claim("half", request(memory="1Gi", compute=50)), pod("owner", claims=["half"]))
        red.bound("owner")
        red.kubectl("annotate", "resourceclaim", "half", "gpuslice.dev/resize=compute=60")
        red.apply(template("whole", request()), pod("greedy", "whole"))

        def settled(page):
            reasons = {each.labels["reason"] for each in page.series("gpuslice_queue_waiting_pods")}
            granted = page.value("gpuslice_resizes_total", result="granted")
            accounted = page.value("gpuslice_usage_held_gpu_seconds_total", workload="pod/owner")
            return granted and accounted and reasons == {"OverQuota", "MissingClaimTemplate"}

        story.busy = page_when(port, settled, "the line to settle")
        blue.clear_out()
        plane.kubectl("delete", "gpuqueue", "blue")
        story.later = page_when(
            port, lambda page: not page.series("gpuslice_queue_used_gpus", queue="blue"), "the queue to go"
        )
    return story


@pytest.fixture(scope="module")
def pages(node, leader):
    return node.busy, node.later, leader.busy


@pytest.fixture(scope="module")
def exported(pages):
    """Each series' name, and its labels."""
    labels = {}
    for sample in (each for page in pages for each in page.samples):
        labels.setdefault(sample.name, set()).update(sample.labels)
    return labels


def test_a_slice_shows_its_guarantee_and_its_limit_beside_its_use(node):
    def of(name):
        own = {"node": node.name, "gpu": "gpu-0", "namespace": "tenant", "claim": "capped", "pod": node.pod}
        return node.busy.value(f"gpuslice_slice_{name}", **own)

    assert (of("compute_guaranteed_ratio"), of("compute_limit_ratio")) == (0.3, 0.8)
    assert of("compute_used_seconds_total") > 0.15
    assert GIB < of("memory_used_bytes") < of("memory_guaranteed_bytes") == 4 * GIB
    assert node.busy.value("gpuslice_slice_compute_used_seconds_total", claim=node.idle) == 0
    assert of("compute_ungated_ratio") == of("video_used_ratio") == 0
    assert node.busy.value("gpuslice_slice_idle_seconds", claim=node.idle) > of("idle_seconds")
    assert node.busy.value("gpuslice_gpu_compute_guaranteed_ratio", gpu="gpu-0") == 1


def test_a_whole_gpu_has_figures_though_it_has_no_shim(node):
    def of(name):
        return node.busy.value(f"gpuslice_slice_{name}", claim="whole", kind="whole")

    assert of("memory_guaranteed_bytes") == node.busy.value("gpuslice_gpu_memory_capacity_bytes", gpu="gpu-2")
    assert (of("compute_guaranteed_ratio"), of("compute_used_seconds_total")) == (1, 0)
    assert of("memory_used_bytes") == node.use["gpus"]["gpu-2"]["memory"] > 0


def test_a_slices_series_follow_a_resize_and_go_with_its_claim(node):
    assert node.later.value("gpuslice_slice_memory_guaranteed_bytes", claim="capped") == 6 * GIB
    assert node.later.value("gpuslice_slice_compute_guaranteed_ratio", claim="capped") == 0.2
    assert 'claim="whole"' in node.busy.text and 'claim="whole"' not in node.later.text


def test_trouble_on_the_node_is_counted_by_its_cause(node):
    failures = node.busy.series("gpuslice_prepare_failures_total")
    assert {each.labels["reason"]: each.value for each in failures if each.value} == {"NotReady": 1}
    assert node.busy.value("gpuslice_prepare_duration_seconds_count") == 3
    assert node.later.value("gpuslice_unprepare_duration_seconds_count") == 1
    assert node.busy.value("gpuslice_gpu_breaches", reason="UnclaimedGpuUse") == 1
    assert node.later.value("gpuslice_gpu_out_of_service", state="sick", reason="Xid") == 1


def test_a_scrape_waits_for_neither_a_stopped_agent_nor_a_hung_gpu(node):
    for page in (node.stuck, node.alone):
        assert page.value("gpuslice_slice_compute_limit_ratio", claim="capped") == 0.8


def test_a_queue_shows_what_it_has_borrows_and_waits_for(leader):
    def of(queue):
        kinds = ("guaranteed_gpus", "limit_gpus", "used_gpus", "borrowed_gpus", "valid")
        return [leader.busy.value(f"gpuslice_queue_{each}", queue=queue) for each in kinds]

    assert of("red") == [1, 1, 0.6, 0, 1]
    assert of("all") == [1, None, 0.6, 0, 1]
    assert of("blue") == [0.5, None, 1, 0.5, 0]
    assert leader.busy.value("gpuslice_queue_waiting_pods", queue="red", reason="OverQuota") == 1
    assert leader.busy.value("gpuslice_queue_waiting_pods", queue="blue", reason="MissingClaimTemplate") == 1
    assert leader.busy.value("gpuslice_queue_wait_duration_seconds_count", queue="blue") == 2


def test_the_leader_counts_its_decisions(leader, node):
    page = leader.busy
    assert page.value("gpuslice_controller_leader") == page.value("gpuslice_controller_terms_total") == 1
    evictions = {
        (each.labels["queue"], each.labels["reason"]): each.value
        for each in page.series("gpuslice_evictions_total")
    }
    assert evictions["blue", "Reclaimed"] == sum(evictions.values()) == 1
    assert evictions["red", "Moved"] == 0
    assert page.value("gpuslice_decision_duration_seconds_count", step="place") >= 3
    assert page.value("gpuslice_api_requests_total", method="PATCH", code="200") > 3
    assert page.value("gpuslice_plugin_down", node=node.name) == 1
    expiry = page.value("gpuslice_webhook_certificate_expiry_timestamp_seconds")
    assert (expiry - time.time()) / 86_400 == approx(365, abs=1)


def test_the_leader_counts_usage_by_queue_and_workload(leader):
    def of(name, **labels):
        return sum(each.value for each in leader.busy.series(f"gpuslice_usage_{name}_total", **labels))

    assert of("evictions", queue="blue", namespace="blue") == of("evictions") == 1
    assert 0 < of("borrowed_gpu_seconds", queue="blue") < of("held_gpu_seconds", queue="blue")
    assert of("borrowed_gpu_seconds", queue="red") == of("measured_gpu_seconds") == 0


def test_a_queues_series_go_with_it(leader):
    """Those of usage stay for some minutes, so that Prometheus sees their last increase."""
    left = {each.name for each in leader.later.samples if each.labels.get("queue") == "blue"}
    assert all(name.startswith("gpuslice_usage_") for name in left)


def test_promtool_finds_no_fault_with_the_names(pages):
    for page in pages:
        promtool("check", "metrics", stdin=page.text)
        series = [(each.name, *sorted(each.labels.items())) for each in page.samples]
        assert len(series) == len(set(series))


def test_every_query_names_only_what_is_exported(exported):
    exported = exported | {"up": set()}
    for query, text in queries():
        bare = re.sub(r'"[^"]*"', "", query)
        selectors = re.findall(r"\b(gpuslice_\w+|up\b)(?:\{([^}]*)\})?", bare)
        groupings = re.findall(r"\b(?:by|on) \(([^)]*)\)", bare)
        rest = re.sub(r"\b(gpuslice_\w+|up\b)|\{[^}]*\}|\[[^]]*\]|\b(by|on) \([^)]*\)", "", bare)
        rest = re.sub(r"\w+ *(?=\()", "", rest)  # Functions and aggregations.
        assert selectors and set(re.findall(r"[a-z_]\w*", rest)) <= {"and", "or", "unless"}, query
        for name, matchers in selectors:
            assert name in exported, query
            assert set(re.findall(r"\w+", matchers)) <= exported[name] | TARGET_LABELS, query
        known = TARGET_LABELS.union(*(exported[name] for name, _ in selectors))
        grouped = [set(re.findall(r"\w+", each)) for each in groupings]
        assert all(each <= known for each in grouped), query
        in_result = grouped[0] if grouped else known
        assert set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text)) <= in_result, query


def test_the_manual_lists_every_metric_with_its_labels_and_no_other(pages, exported):
    text = MANUAL.read_text()
    names = {
        name for page in pages for name in re.findall(r"^# TYPE (gpuslice_\w+)", page.text, re.MULTILINE)
    }
    assert set(re.findall(r"^\| `(gpuslice_\w+)`", text, re.MULTILINE)) == names
    for name, labels in exported.items():
        if name.startswith("gpuslice_"):
            assert all(f"`{label}`" in text for label in labels - {"le"}), name
