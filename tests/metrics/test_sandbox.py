"""The alerts and the dashboard's queries, under a real Prometheus that scrapes a sandbox with real faults."""

import json
import os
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
    panels = [each for each in json.loads(DASHBOARD.read_text())["panels"] if "targets" in each]
    if os.environ.get("OUTSIDE_DUMP"):
        open(os.environ["OUTSIDE_DUMP"], "w").write(
            json.dumps(
                [[each, drawn(prometheus, each)] for each in panels]
                + [
                    [{"title": "alerts"}, prometheus.api("alerts")],
                    [{"title": "all"}, prometheus.query('{__name__=~"gpuslice.*|up"}')],
                ]
            )
        )
    empty = {each["title"] for each in panels if not all(drawn(prometheus, each))}
    assert empty == set()


def test_the_alerts_end_with_the_faults(cluster, prometheus, team):
    for gpu in ("gpu-2", "gpu-3"):
        inject(cluster, gpu, "recover")
    wait_for(lambda: not prometheus.alerts("pending", "firing"), "the alerts to end", 60)
