"""Pods bound a second, against kube-scheduler allocating the same claims; and the controller's footprint.

Each run has a new control plane and hollow nodes. The pods and their claims are made while whoever
allocates is stopped. It is then started, and the rate is taken from the first bind to the last.
Both sides get one ResourceSlice per GPU, since kube-scheduler 1.34 fills only a slice's first device.
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import controller_state
from benchmarks.report import Report
from gpuslice.api.core import Pod
from gpuslice.api.names import DRIVER, GATE
from gpuslice.kube import kinds
from gpuslice.kube.client import Client, connect
from gpuslice.kube.informer import Informer
from gpuslice.sandbox.chart import install_without_pods, local_controller
from gpuslice.sandbox.control_plane import ControlPlane, Options, control_plane
from gpuslice.sandbox.hollow import Hollow, hollow_nodes

HALF = {"capacity": {"requests": {"memory": "32Gi", "compute": "50"}}}
WHOLE: dict[str, Any] = {}
# What is asked for, kube-scheduler's limit on API requests, and how many times its rate we are to reach.
CASES = (
    ("half GPUs, default API limit", HALF, None, 2.5),
    ("half GPUs, limit lifted", HALF, 5000, 1.8),
    ("whole GPUs, default API limit", WHOLE, None, None),
    ("whole GPUs, limit lifted", WHOLE, 5000, None),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--pods", type=int, default=1500)
    parser.add_argument("--only", default="", help="run only the cases with this in their name, or 'state'")
    parser.add_argument("--traces", help=argparse.SUPPRESS)
    options = parser.parse_args()

    report = Report(f"Binding: {options.nodes} hollow nodes of 8 GPUs, {options.pods} pods")
    for name, request, limit, target in CASES:
        if options.only in name:
            print(f"{name} ...", file=sys.stderr)
            ours, theirs = (rate(side, request, limit, options.nodes, options.pods) for side in (True, False))
            report.add(
                f"Pods bound a second, {name}",
                f"{ours:.1f} ({ours / theirs:.2f} times)",
                f"kube-scheduler {theirs:.1f}",
                f"{target} times" if target else "",
                ours / theirs >= target if target else None,
            )
    if options.only in "state":
        controller_state.measure(report)
    return report.finish()


def rate(ours: bool, request: dict[str, Any], limit: int | None, nodes: int, pods: int) -> float:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-binding-")))
        plane = stack.enter_context(control_plane(directory, Options(scheduler_qps=limit)))
        stack.enter_context(hollow_nodes(plane, Hollow(count=nodes, slice_per_gpu=True, start_pods=False)))
        if ours:
            start: Callable[[], object] = lambda: stack.enter_context(local_controller(plane))  # noqa: E731
        else:
            install_without_pods(plane, {"controller": {"enabled": False}})
            os.kill(plane.processes.pid("kube-scheduler"), signal.SIGKILL)
            start = plane.processes.revive
        return asyncio.run(race(plane, start, request, pods, gated=ours))


async def race(
    plane: ControlPlane, start: Callable[[], object], request: dict[str, Any], pods: int, *, gated: bool
) -> float:
    bound_at: list[float] = []
    done = asyncio.Event()

    def on_change(old: Pod | None, new: Pod | None) -> None:
        if old is None:
            bound_at.append(time.monotonic())
            if len(bound_at) == pods:
                done.set()

    async with connect(plane.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        await submit(client, request, pods, gated)
        bound = Informer(client, kinds.PODS, on_change, fields="spec.nodeName!=")
        watching = tasks.create_task(bound.run())
        await bound.synced.wait()
        await asyncio.to_thread(start)  # The thread lasts as long as the loop, and so do its children.
        await asyncio.wait_for(done.wait(), 1200)
        watching.cancel()
    return (pods - 1) / (bound_at[-1] - bound_at[0])


async def submit(client: Client, request: dict[str, Any], pods: int, gated: bool) -> None:
    """Returns when every pod has its claim. The gate is set here, as the stopped webhook would have."""
    devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER, **request}}]}
    template = {"metadata": {"name": "gpu"}, "spec": {"spec": {"devices": devices}}}
    await client.create(kinds.TEMPLATES, template, "default")
    resources = {"requests": {"cpu": "1", "memory": "4Gi"}, "claims": [{"name": "gpu"}]}
    spec = {
        "containers": [{"name": "main", "image": "none", "resources": resources}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}],
        "schedulingGates": [{"name": GATE}] if gated else [],
    }

    async def create(numbers: range) -> None:
        for number in numbers:
            await client.create(kinds.PODS, {"metadata": {"name": f"pod-{number}"}, "spec": spec}, "default")

    await asyncio.gather(*(create(range(first, pods, 8)) for first in range(8)))
    while not all(pod.status.resource_claim_statuses for pod in (await client.list(kinds.PODS)).items):
        await asyncio.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
