"""How quick the web page's map is at 500 nodes, on a real API server and in Chromium, beside `top --json`."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import msgspec

from benchmarks.report import Report
from benchmarks.usage_rig import Plain
from e2e.browser import chromium
from gpuslice.api.chart import FENCE
from gpuslice.api.names import DRIVER
from gpuslice.api.receipt import VERSION, Receipt, with_receipt
from gpuslice.api.resource import Allocation, only_node
from gpuslice.kube import kinds
from gpuslice.kube.client import Client, connect
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.hollow import as_discovered
from tests.ui.running import ui

NODES, GPUS, SLICES, TEAMS = 500, 8, 8000, 20
_ANSWER_SECONDS, _DRAWING_SECONDS = 0.2, 1.0
_ANSWERS, _DRAWINGS = 40, 5
_FILTERS = {"all of it": "", "a search": "?search=pod-79", "one queue": "?queue=team-3"}
# It is in the frame after the one that paints the nodes.
_DRAWN_AT = """async () => {
  while (!document.querySelector('.node')) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return performance.now() / 1000;
}"""


async def measure(report: Report, plane: ControlPlane) -> None:
    plane.kubectl(
        "delete", "validatingadmissionpolicybinding", FENCE
    )  # We allocate in the controller's place.
    async with connect(plane.kubeconfig) as client:
        await _in_parallel(
            lambda n: client.create(kinds.NAMESPACES, {"metadata": {"name": f"team-{n}"}}), range(TEAMS)
        )
        await _in_parallel(lambda n: client.create(kinds.SLICES, _offered(f"node-{n}")), range(NODES))
        await _in_parallel(lambda n: _allocate(client, n), range(SLICES))
    await asyncio.to_thread(_time_the_page, report, plane.kubeconfig)


async def _in_parallel(write: Callable[[int], Awaitable[object]], numbers: Iterable[int]) -> None:
    left = iter(numbers)

    async def work() -> None:
        for number in left:
            await write(number)

    await asyncio.gather(*(work() for _ in range(8)))


def _offered(node: str) -> Plain:
    spec = resource_slice(node, as_discovered(f"{GPUS}xA100", node)).spec
    return {"metadata": {"name": node}, "spec": msgspec.to_builtins(spec)}


async def _allocate(client: Client, number: int) -> None:
    name, team, node = f"pod-{number}", f"team-{number % TEAMS}", f"node-{number // GPUS % NODES}"
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
    claim = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
    uid = (await client.create(kinds.CLAIMS, claim, team)).metadata.uid
    result = {"request": "gpu", "driver": DRIVER, "pool": node, "device": f"gpu-{number % GPUS}"}
    devices = {
        "results": [result | {"shareID": uid, "consumedCapacity": {"memory": "16Gi", "compute": "25"}}],
        "config": with_receipt(Allocation(), Receipt(version=VERSION, queue=team)).devices.config,
    }
    status = {
        "allocation": {"devices": devices, "nodeSelector": only_node(node)},
        "reservedFor": [{"resource": "pods", "name": name, "uid": uid}],
    }
    await client.patch(
        kinds.CLAIMS, name, {"status": msgspec.to_builtins(status)}, team, subresource="status"
    )


def _time_the_page(report: Report, kubeconfig: Path) -> None:
    top = min(_timed_top(kubeconfig) for _ in range(3))
    baseline = f"top --json: {top:.1f} s"
    with ui(kubeconfig, "-A") as address:
        first, whole = _timed_answer(address, "")
        assert (whole["allNodes"], whole["slices"]) == (NODES, SLICES), whole["notes"]
        report.add(
            f"The map's first answer, for {NODES} nodes and {SLICES} slices", f"{first:.1f} s", baseline
        )
        for what, query in _FILTERS.items():
            answers = [_timed_answer(address, query) for _ in range(_ANSWERS)]
            assert answers[0][1]["slices"], what
            seconds = sorted(each for each, _ in answers)
            slow = seconds[len(seconds) * 95 // 100 - 1]
            figure = f"{statistics.median(seconds) * 1000:.0f} ms; p95 {slow * 1000:.0f} ms"
            target = f"p95 {_ANSWER_SECONDS * 1000:.0f} ms"
            report.add(f"A later answer, for {what}", figure, baseline, target, slow <= _ANSWER_SECONDS)
        drawn = statistics.median(_drawing_times(address))
    target = f"{_DRAWING_SECONDS:g} s"
    report.add(
        "From opening the address to a drawn map",
        f"{drawn:.2f} s",
        baseline,
        target,
        drawn <= _DRAWING_SECONDS,
    )
    report.note("The page's nodes have no plugins, so the map has guarantees but no use.")


def _timed_top(kubeconfig: Path) -> float:
    command = [sys.executable, "-m", "gpuslice", "top", "-A", "--json", f"--kubeconfig={kubeconfig}"]
    began = time.monotonic()
    subprocess.run(command, capture_output=True, check=True)
    return time.monotonic() - began


def _timed_answer(address: str, query: str) -> tuple[float, Plain]:
    direct, began = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic()
    with direct.open(f"{address}api/map{query}") as reply:
        body = reply.read()
    return time.monotonic() - began, json.loads(body)


def _drawing_times(address: str) -> list[float]:
    times = []
    with chromium() as browser:
        for _ in range(_DRAWINGS):
            page = browser.new_page()
            page.goto(address, wait_until="commit")
            times.append(page.evaluate(_DRAWN_AT))
            page.close()
    return times
