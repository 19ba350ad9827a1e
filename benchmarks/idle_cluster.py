"""How many notebooks two GPUs serve, and what a borrower loses to a reclaim, with real pods on a sandbox."""

import contextlib
import io
import random
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.report import Report
from e2e.tenant import Tenant, events_in, workload
from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.sandbox import lifecycle, manifests
from gpuslice.sandbox.cluster import Cluster
from gpuslice.sandbox.processes import wait_for

NOTEBOOKS, FIT_TODAY = 18, 6
SECONDS, BURSTS = 240, 2
"""A notebook is served if it has done so many bursts in so many seconds, and goes on running."""
TAKING_TURNS = {"after": "10s", "action": "suspend", "oversubscription": 2.5}
_STEP_MS, _STEPS_BEFORE_RECLAIM = 100, 100


@contextlib.contextmanager
def sandbox() -> Iterator[Cluster]:
    shape = lifecycle.Shape(nodes=1, gpus="2xA100", node_memory=512 << 30)
    with tempfile.TemporaryDirectory(prefix="gpuslice-idle-") as folder:
        print("Starting a sandbox", flush=True)
        with lifecycle.running(Path(folder), shape) as state:
            yield state.cluster


@contextlib.contextmanager
def team(cluster: Cluster, **spec: object) -> Iterator[Tenant]:
    """Yields a namespace with a GPUQueue of its own."""
    name = f"team-{uuid.uuid4().hex[:6]}"
    queue = {"apiVersion": CONFIG_API_VERSION, "kind": "GPUQueue", "metadata": {"name": name}}
    cluster.apply(queue | {"spec": {"namespaces": [name], **spec}})
    tenant = Tenant(cluster, name).__enter__()
    try:
        yield tenant
    finally:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints the namespace's events.
            tenant.__exit__()
        cluster.kubectl("delete", "gpuqueue", name)


def printed(tenant: Tenant, pod: str, kind: str | None = None) -> list[dict]:
    return [each for each in events_in(tenant.kubectl("logs", pod)) if kind in (None, each["event"])]


def notebooks(report: Report, cluster: Cluster) -> None:
    (served, faults, waits), (before, faults_before, _) = (
        _serve(cluster, policy) for policy in ({"idle": TAKING_TURNS}, {})
    )
    measure = f"Notebooks of 20Gi served on two 80Gi GPUs, of {NOTEBOOKS}"
    target = f"{NOTEBOOKS}, where {FIT_TODAY} fit"
    report.add(measure, str(served), str(before), target, served == NOTEBOOKS)
    report.add(
        "  that ran out of memory, lost data or ended", str(faults), str(faults_before), "0", not faults
    )
    median, longest = np.percentile(waits or [np.nan], [50, 100])
    report.add(f"  wait for a burst's first call, of {len(waits)}", f"{median:.1f} s; at most {longest:.1f}")
    report.note(
        f"Each notebook holds 19Gi, and rests for 45 to 63 s between bursts a ninth as long. It is served "
        f"if it has done {BURSTS} bursts within {SECONDS} s, with its data intact. The queue has "
        f"{TAKING_TURNS}."
    )


def _serve(cluster: Cluster, policy: dict) -> tuple[int, int, list[float]]:
    """Returns how many were served, how many failed, and how long each burst's first call waited."""
    seeded = random.Random(1)
    with team(cluster, guarantee=2, **policy) as tenant:
        pods = []
        for number in range(NOTEBOOKS):
            rest = seeded.uniform(45, 63)
            options = f"--seed={number}", f"--every={rest:.1f}", f"--work-ms={rest / 9 * 1000:.0f}"
            pods.append(manifests.pod(f"n{number}", ["slice"], workload("notebook", "19Gi", *options)))
        tenant.apply(manifests.template("slice", "20Gi", 10), *pods)
        time.sleep(SECONDS)
        phases = [pod["status"]["phase"] for pod in tenant.get("pods")]
        bursts = [printed(tenant, pod, "burst") for pod in tenant.running()]
    faults = NOTEBOOKS - phases.count("Running") - phases.count("Pending")
    waits = [burst["waited"] for own in bursts for burst in own]
    return sum(len(own) >= BURSTS for own in bursts), faults, waits


def reclaim(report: Report, cluster: Cluster) -> None:
    (lost, owner), (lost_before, owner_before) = (_reclaim(cluster, how) for how in ("suspend", "evict"))
    figure, baseline = (f"{steps * _STEP_MS / 1000:.1f} s of GPU time" for steps in (lost, lost_before))
    report.add("Work lost by a reclaimed borrower", figure, baseline, "none", lost == 0)
    report.add("  until the owner's pod is ready", f"{owner:.1f} s", f"{owner_before:.1f} s")
    report.note(
        f"The borrower is a Job that holds 19Gi and counts its steps of {_STEP_MS} ms on the GPU. After "
        f"{_STEPS_BEFORE_RECLAIM} steps, the owner takes both GPUs and gives them back. The baseline evicts."
    )


def _reclaim(cluster: Cluster, action: str) -> tuple[int, float]:
    """Returns the steps that the borrower must do again, and the seconds that the owner waited."""
    with (
        team(cluster, guarantee=2) as owner,
        team(cluster, minRunTime="1s", reclaim={"action": action}) as borrower,
    ):
        steps = workload("notebook", "19Gi", "--every=0", f"--work-ms={_STEP_MS}")
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}}
        pod = {"spec": manifests.pod("", ["slice"], steps)["spec"]}
        borrower.apply(manifests.template("slice", "20Gi", 25), job | {"spec": {"template": pod}})

        def counts() -> list[int]:
            return [each["count"] for pod in borrower.running() for each in printed(borrower, pod, "burst")]

        done = wait_for(lambda: (n := len(counts())) >= _STEPS_BEFORE_RECLAIM and n, "the borrower's steps")
        began, owners = time.monotonic(), ("first", "second")
        for name in owners:
            owner.submit(name)
        owner.wait_until_ready(*owners)
        waited, returned = time.monotonic() - began, time.monotonic()
        owner.kubectl("delete", "pods", *owners)

        def next_step() -> list[int]:
            bursts = (each for pod in borrower.running() for each in printed(borrower, pod, "burst"))
            return [each["count"] for each in bursts if each["time"] > returned][:1]

        (first,) = wait_for(next_step, "the borrower to go on")
        return max(done - first + 1, 0), waited
