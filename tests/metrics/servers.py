"""Runs a real Prometheus in a sandbox, set up as the monitoring guide says."""

import json
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from urllib.parse import urlencode

import yaml

from gpuslice.sandbox import apt, chart, manifests, programs
from gpuslice.sandbox.processes import free_port, wait_for
from tests.cluster import skip_if_unavailable
from tests.docs.pages import TOP, Page
from tests.metrics.prometheus import ALERTS, fetch

NAMESPACE = "e2e-prometheus"


class Prometheus:
    def __init__(self, port):
        self.port = port

    def api(self, path, **query):
        return json.loads(fetch(self.port, f"/api/v1/{path}?{urlencode(query)}"))["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def alerts(self, *states):
        """Returns the summary of each alert in these states, by its name."""
        listed = self.api("alerts")["alerts"]
        found = (each for each in listed if each["state"] in states)
        return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in found}

    def jobs_that_are_up(self):
        return sorted(each["metric"]["job"] for each in self.query("up == 1"))


def configuration(interval):
    blocks = Page(TOP / "docs/guides/monitoring.md").blocks("yaml")
    (guide,) = (each.text for each in blocks if "scrape_configs" in each.text)
    intervals = {"global": {"scrape_interval": interval, "evaluation_interval": interval}}
    return guide + yaml.safe_dump(intervals)


@contextmanager
def prometheus_in(cluster, interval="2s"):
    """Yields once it scrapes every pod. It runs in a pod, so it finds and reaches them as a user's would."""
    with skip_if_unavailable():  # conda-forge's is years old.
        unpack = partial(apt.unpack, "prometheus", fix="Run this test on Debian or Ubuntu.")
        folder = programs.cached("prometheus", unpack) / "usr/bin"
    files = {"prometheus.yaml": configuration(interval), ALERTS.name: ALERTS.read_text()}
    pod = manifests.pod("prometheus", [], ["/prometheus/prometheus", "--config.file=/files/prometheus.yaml"])
    pod["spec"] |= {
        "automountServiceAccountToken": True,
        "volumes": [
            {"name": "prometheus", "hostPath": {"path": str(folder)}},
            {"name": "files", "configMap": {"name": "files"}},
            {"name": "data", "emptyDir": {}},
        ],
    }
    pod["spec"]["containers"][0] |= {
        "args": ["--storage.tsdb.path=/data"],
        "volumeMounts": [
            {"name": each["name"], "mountPath": f"/{each['name']}"} for each in pod["spec"]["volumes"]
        ],
        "readinessProbe": {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 1},
    }
    with ExitStack() as stack:
        cluster.create_namespace(NAMESPACE)
        stack.callback(cluster.kubectl, "delete", "namespace", NAMESPACE, "--wait=false")
        stack.callback(cluster.kubectl, "delete", "pods", "--all", "-n", NAMESPACE)
        rights = ("prometheus", "-n", chart.NAMESPACE)
        cluster.kubectl("create", "role", *rights, "--verb=get,list,watch", "--resource=pods")
        cluster.kubectl(
            "create", "rolebinding", *rights, "--role=prometheus", f"--serviceaccount={NAMESPACE}:default"
        )
        stack.callback(cluster.kubectl, "delete", "role,rolebinding", *rights)
        config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "files"}, "data": files}
        cluster.apply(config_map, pod, namespace=NAMESPACE)
        cluster.wait_until_ready(NAMESPACE, "prometheus")

        server = Prometheus(free_port())
        forward = cluster.command(
            "port-forward", "--address=127.0.0.1", "-n", NAMESPACE, "prometheus", f"{server.port}:9090"
        )
        process = stack.enter_context(subprocess.Popen(forward, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        pods = len(cluster.get("pods", "-n", chart.NAMESPACE, "--field-selector=status.phase=Running"))

        def scrapes_all():
            with suppress(OSError):
                return len(server.jobs_that_are_up()) == pods

        wait_for(scrapes_all, "Prometheus to scrape every pod")
        yield server
