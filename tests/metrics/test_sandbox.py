"""The alerts and the dashboard's queries, under a real Prometheus that scrapes a sandbox with real faults."""

import json
import re
import time
from contextlib import ExitStack

import pytest

from e2e.tenant import Tenant, model, workload
from gpuslice.sandbox import chart, lifecycle, measure
from gpuslice.sandbox.processes import wait_for
from tests.cluster import skip_if_unavailable
from tests.controller.manifests import gpu_queue
from tests.metrics.prometheus import DASHBOARD
from tests.metrics.servers import prometheus_in

pytestmark = [pytest.mark.cluster, pytest.mark.long, pytest.mark.timeout(900)]

PANELS = [each for each in json.loads(DASHBOARD.read_text())["panels"] if "targets" in each]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        with skip_if_unavailable():
            state = stack.enter_context(
                lifecycle.running(tmp_path_factory.mktemp("sandbox"), lifecycle.Shape(nodes=1))
            )
        yield state.cluster


@pytest.fixture(scope="module")
def prometheus(cluster):
    with prometheus_in(cluster) as server:
        yield server


@pytest.fixture(scope="module")
def team(cluster, prometheus):
    """Borrows on the A100s, and has a pod that waits. Then one L4 has a fault, and the other a wrong mode."""
    assert prometheus.alerts("firing") == {}
    with Tenant(cluster, "research") as tenant:
        cluster.apply(gpu_queue("research", tenant, guarantee=0.25, limit=2))
        busy = workload("busy", "--memory=2Gi")
        tenant.submit(
            "train", busy, memory="20Gi", compute=30, selector=model("A100"), config={"computeLimit": 60}
        )
        tenant.submit("notebook", memory="10Gi", compute=10, selector=model("A100"))
        tenant.submit("huge", memory="500Gi")
        tenant.wait_until_ready("train", "notebook")
        tenant.kubectl("annotate", "pod", "notebook", "gpuslice.dev/resize=compute=20")
        inject(cluster, "gpu-2", "lost")
        inject(cluster, "gpu-3", "exclusive")
        yield tenant


def inject(cluster, gpu, fault):
    (node,) = (each["metadata"]["name"] for each in cluster.get("nodes"))
    agent = measure.node_pod(cluster, node), "-n", chart.NAMESPACE, "--container=agent"
    cluster.kubectl("exec", *agent, "--", "gpuslice", "inject", gpu, fault)


def drawn(prometheus, panel):
    """Returns the series of each of the panel's queries, with the variables as Grafana's "All" sets them."""
    found, now = [], time.time()
    for target in panel["targets"]:
        expression = re.sub(r"\$(node|namespace|queue)", ".*", target["expr"]).replace(
            "$__rate_interval", "20s"
        )
        if target.get("instant"):
            found.append(prometheus.query(expression))
        else:
            span = {"start": now - 180, "end": now, "step": 2}
            found.append(prometheus.api("query_range", query=expression, **span)["result"])
    return found


def test_faults_fire_their_alerts_and_no_other(prometheus, team):
    firing = wait_for(lambda: prometheus.alerts("firing"), "an alert to fire", 400)
    assert firing == {"GpusliceGpuSick": "gpu-2 of node-1 is unhealthy (Lost)"}
    assert "(ComputeMode)" in prometheus.alerts("pending")["GpusliceNodeMisconfigured"]


def test_every_panel_has_data_but_those_of_troubles_that_have_not_come(prometheus, team):
    empty = [each for each in PANELS if not all(drawn(prometheus, each))]
    assert {each["title"] for each in empty} <= {
        *("Use that no claim allows", "Plugins and agents that are down", "Idle for over half an hour"),
        *("Evictions", "Prepare failures", "Failed API requests", "Errors and dropped events"),
        *("Suspended slices", "GPUs saved", "Time to wake"),
    }
    assert all(each["fieldConfig"]["defaults"]["noValue"] == "None" for each in empty)


def test_the_panels_show_the_cluster_as_it_is(prometheus, team):
    def latest(title):
        series = drawn(prometheus, next(each for each in PANELS if each["title"] == title))
        return [float((each.get("value") or each["values"][-1])[1]) for query in series for each in query]

    assert (latest("GPUs"), latest("Unhealthy GPUs"), latest("Leaders")) == ([4], [1], [1])
    assert latest("Time: guaranteed and used")[1:] == [pytest.approx(0.5), 2]
    assert latest("Memory guaranteed") == [pytest.approx(30 / 160, abs=0.01)]
    assert (latest("Waiting pods"), latest("Resizes")) == ([1], [1])


def test_the_alerts_end_with_the_faults(cluster, prometheus, team):
    for gpu in ("gpu-2", "gpu-3"):
        inject(cluster, gpu, "recover")
    wait_for(lambda: not prometheus.alerts("pending", "firing"), "the alerts to end", 60)
