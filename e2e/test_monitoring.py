"""What `gpuslice top` and the metrics say of pods that really run."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time

import pytest
import yaml

from e2e.tenant import GIB, Tenant, held_to, model, workload
from gpuslice.sandbox import chart, measure
from gpuslice.sandbox.processes import wait_for
from tests.metrics.prometheus import Page

TOP = (sys.executable, "-m", "gpuslice", "top")


@pytest.fixture(scope="module")
def team(cluster):
    with Tenant(cluster, "e2e-monitoring") as tenant:
        busy = workload("busy", "--memory=1Gi")
        tenant.submit("capped", busy, memory="4Gi", compute=30, config={"computeLimit": 80})
        tenant.submit("whole", busy, selector=model("L4"))
        tenant.wait_until_ready("capped", "whole")
        for pod in ("capped", "whole"):
            tenant.output(pod, until="busy")
        yield tenant


def top(kubeconfig, *arguments):
    command = [*TOP, f"--kubeconfig={kubeconfig}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def slices_in(answer):
    gpus = (gpu for node in json.loads(answer.stdout)["nodes"] for gpu in node["gpus"])
    return {each["pods"][0]: each for gpu in gpus for each in gpu["slices"]}


def test_a_slice_that_borrows_shows_between_its_guarantee_and_its_limit(cluster, team):
    node, _ = team.gpu_of("capped")
    path = f"/api/v1/namespaces/{chart.NAMESPACE}/pods/{measure.node_pod(cluster, node)}:9400/proxy/metrics"
    readings = {}

    def read():
        """Each reading is timed from when it first shows, so the one that we found there is of no use."""
        page = Page(cluster.kubectl("get", "--raw", path))
        if used := page.value("gpuslice_slice_compute_used_seconds_total", pod="capped"):
            readings.setdefault(used, time.monotonic())
        return page if len(readings) > 3 else None

    page = wait_for(read, "four readings", pause=0.1)
    _, (before, start), _, (after, end) = readings.items()
    assert page.value("gpuslice_slice_compute_guaranteed_ratio", pod="capped") == 0.3
    assert page.value("gpuslice_slice_compute_limit_ratio", pod="capped") == 0.8
    assert 0.35 < (after - before) / (end - start) < 0.95


def test_top_sets_use_against_guarantees_for_slices_and_whole_gpus(cluster, team):
    def measured():
        found = slices_in(top(cluster.kubeconfig, "--json", "-n", team.namespace))
        return found if all((each["compute"]["used"] or 0) > 40 for each in found.values()) else None

    found = wait_for(measured, "both pods' use to show")
    assert found["capped"]["compute"] == {"guaranteed": 30, "limit": 80, "used": held_to(80)}
    assert GIB < found["capped"]["memory"]["used"] < found["capped"]["memory"]["guaranteed"] == 4 * GIB
    assert found["whole"]["compute"]["guaranteed"] == 100 and found["whole"]["memory"]["used"] > GIB


def test_top_shows_as_much_as_its_user_may_see_and_says_what_is_missing(cluster, team, tmp_path):
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": team.kubectl("create", "token", "default").strip()}
    (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(config))
    name, who = team.namespace, f"--serviceaccount={team.namespace}:default"

    def seen_once(condition):
        return wait_for(lambda: condition(done := top(kubeconfig, "-n", name)) and done, "the new rights")

    refused = top(kubeconfig, "-n", name)
    assert refused.returncode == 1 and "viewers" in refused.stderr

    team.kubectl("create", "rolebinding", name, "--clusterrole=gpuslice-viewer", who)
    # It may not ask the plugins, so its use comes from the namespace's GPUUsage.
    own = seen_once(lambda done: done.returncode == 0 and "?/4Gi" not in done.stdout)
    assert "/4Gi" in own.stdout and "\x1b" not in own.stdout
    assert all(words in own.stderr for words in ("ResourceSlices", "other namespaces"))

    cluster.kubectl("create", "clusterrolebinding", name, "--clusterrole=gpuslice-viewer", who)
    cluster.kubectl("create", "rolebinding", name, "--role=gpuslice-viewer", who, "-n", chart.NAMESPACE)
    try:
        everything = seen_once(lambda done: "you may not" not in done.stderr)
        assert "/30%" in everything.stdout and "?/4Gi" not in everything.stdout
    finally:
        cluster.kubectl("delete", "clusterrolebinding,rolebinding", name, "-n", chart.NAMESPACE)


def test_on_a_terminal_top_follows_the_cluster_and_leaves_the_terminal_as_it_was(cluster, team):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 100))
    before = termios.tcgetattr(terminal)
    command = [*TOP, f"--kubeconfig={cluster.kubeconfig}", "-A", "--interval=0.5s"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}

    def shows(words):
        seen = bytearray()

        def look():
            while select.select([screen], [], [], 0)[0]:
                seen.extend(os.read(screen, 65536))
            return words in seen

        wait_for(look, f"top to show {words}", pause=0.05)

    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=environment) as process:
        try:
            shows(b"limit 80%")
            team.kubectl("annotate", "pod", "capped", "gpuslice.dev/resize=compute=45")
            shows(b"/45%")
            os.write(screen, b"q")
            shows(b"\x1b[?1049l")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert termios.tcgetattr(terminal) == before
    os.close(screen)
    os.close(terminal)
