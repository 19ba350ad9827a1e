"""What the history of usage costs at 5,000 nodes and a million pods a month, on a real API server.

The leader's accounting is the real one, and asks a server for each node. Its pods and claims are fed in
process. One day is archived hour by hour, and then stands for each of the others.
"""

import argparse
import asyncio
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import usage_page
from benchmarks import usage_rig as rig
from benchmarks.report import Report
from benchmarks.usage_rig import NAMESPACES, NODES, PODS_AN_HOUR, QUEUES, SLICES, Plain, Slice
from gpuslice.accounting.ledger import Ledger
from gpuslice.accounting.pages import DAY, HOUR, Page, by_namespace, unpack
from gpuslice.accounting.records import location_of
from gpuslice.accounting.retention import DETAILED_FOR, KEPT, NAMED, NAMED_LATER, floor
from gpuslice.api.decode import decode
from gpuslice.api.errors import GpusliceError
from gpuslice.api.times import format_instant
from gpuslice.controller.leader import Leader
from gpuslice.controller.usage.accountant import UsageConfig
from gpuslice.controller.usage.archive import Archive
from gpuslice.controller.usage.pacing import in_turns, packed
from gpuslice.controller.usage.store import LedgerStore
from gpuslice.kube import kinds
from gpuslice.kube.client import Client, connect
from gpuslice.kube.clock import Clock
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS
from gpuslice.sandbox import chart
from gpuslice.sandbox.control_plane import ControlPlane, Options, control_plane
from gpuslice.sandbox.processes import free_port
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor

PARTS = ("leader", "history", "page")
MB = 1e6
_LONGEST_TURN = 0.05
_ROUNDS = 2
_PLUGIN = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "node"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this part")
    part = parser.parse_args().part
    report = Report(f"Usage: {NODES} nodes, {SLICES} slices, {NAMESPACES} namespaces, a million pods a month")
    for name, measure in zip(PARTS, (_leader, _history, usage_page.measure), strict=True):
        if part in (None, name):
            with (
                tempfile.TemporaryDirectory(prefix="gpuslice-usage-") as folder,
                control_plane(Path(folder), Options(scheduler=False)) as plane,
            ):
                chart.install_without_pods(plane)
                plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
                asyncio.run(measure(report, plane))
    return report.finish()


@asynccontextmanager
async def _turns() -> AsyncIterator[list[float]]:
    """Yields the CPU seconds that the event loop has spent between two turns of another task."""
    gaps: list[float] = []

    async def watch() -> None:
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.002)
            gaps.append(time.thread_time() - before)

    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(watch())
        yield gaps
        watching.cancel()


def _add_turns(report: Report, what: str, gaps: list[float]) -> None:
    figure = f"{max(gaps) * 1000:.0f} ms; p99 {sorted(gaps)[len(gaps) * 99 // 100] * 1000:.0f} ms"
    report.add(f"Longest wait for the event loop, {what}", figure, "", "50 ms", max(gaps) <= _LONGEST_TURN)


def _count_writes(client: Client) -> tuple[Counter[str], Counter[str]]:
    writes, sizes, send = Counter[str](), Counter[str](), client.request

    async def request(method: str, path: str, body: Mapping[str, Any] | None = None, **options: Any) -> bytes:
        reply = await send(method, path, body, **options)
        if method != "GET":
            kind = (
                "namespaces" if "/namespaces/" in path else "journal" if "journal" in path else "checkpoint"
            )
            writes[kind] += 1
            sizes[kind] += len(reply)
        return reply

    client.request = request  # type: ignore[method-assign]
    return writes, sizes


async def _leader(report: Report, plane: ControlPlane) -> None:
    config = UsageConfig(plugin_port=free_port())
    with rig.plugins(config.plugin_port):
        async with connect(plane.kubeconfig) as client:
            leader = Leader(client, "term", chart.NAMESPACE, SchedulerConfig(), Predictor(), Clock(), config)
            await _fill(client, leader)
            writes, sizes = _count_writes(client)
            async with asyncio.TaskGroup() as tasks:
                work = [tasks.create_task(each) for each in (leader.accountant.run(), _churn(leader))]
                while writes["namespaces"] < NAMESPACES:  # The first round creates every object.
                    await asyncio.sleep(1)
                gc.collect()
                writes.clear()
                sizes.clear()
                cpu, began, oldest = time.process_time(), time.monotonic(), 0.0
                async with _turns() as gaps:
                    while (seconds := time.monotonic() - began) < _ROUNDS * config.interval:
                        await asyncio.sleep(1)
                        oldest = max(oldest, time.time() - leader.accountant.saved_through / 1000)
                cpu = time.process_time() - cpu
                for task in work:
                    task.cancel()
                await asyncio.sleep(0)
    for kind, what in (
        ("checkpoint", "the checkpoint"),
        ("journal", "the journal"),
        ("namespaces", "GPUUsages"),
    ):
        report.add(
            f"Writes of {what}", f"{writes[kind] / seconds:.2f}/s, {sizes[kind] / seconds / 1e3:.0f} kB/s"
        )
    report.add("Oldest stored figure", f"{oldest:.0f} s", "", "60 s", oldest <= 60)
    report.add("The leader's CPU for usage", f"{cpu / seconds:.0%} of a core")
    _add_turns(report, "in rounds", gaps)
    report.note("Waits are in CPU time, and begin after one full garbage collection of the cluster's cache.")
    text = leader.accountant.counters.text
    report.add("Prometheus series", str(text.count(b"\ngpuslice_")))
    report.add(
        "Plugins that did not answer in time",
        text.partition(b"\ngpuslice_usage_silent_plugins ")[2].split()[0].decode(),
    )


def _feed(informer: Any, kind: kinds.Kind[Any], plain: Plain) -> None:
    informer.observe(decode(msgspec.json.encode(plain), kind.struct))


def _start(leader: Leader, number: int) -> None:
    claim, pod = Slice(number).claim_and_pod()
    _feed(leader.informers.claims, kinds.CLAIMS, claim)
    _feed(leader.informers.pods, kinds.PODS, pod)


async def _fill(client: Client, leader: Leader) -> None:
    view = leader.informers
    for team in range(NAMESPACES):
        view.namespaces.observe(await client.create(kinds.NAMESPACES, {"metadata": {"name": f"team-{team}"}}))
    for queue in range(QUEUES):
        spec = {"namespaces": [f"team-{team}" for team in range(queue, NAMESPACES, QUEUES)], "guarantee": 100}
        _feed(view.queues, kinds.QUEUES, {"metadata": rig.metadata(f"queue-{queue}"), "spec": spec})
    for node in range(NODES):
        metadata = rig.metadata(f"plugin-{node}", namespace=chart.NAMESPACE, labels=_PLUGIN)
        status = {"phase": "Running", "podIP": rig.address_of(node)}
        _feed(
            view.pods,
            kinds.PODS,
            {"metadata": metadata, "spec": {"nodeName": f"node-{node}"}, "status": status},
        )
    for number in range(SLICES):
        _start(leader, number)
    await leader.scheduler.handlers.sync()


async def _churn(leader: Leader) -> None:
    for number in range(SLICES):
        await asyncio.sleep(3600 / PODS_AN_HOUR)
        key = f"{Slice(number).facts()[0].namespace}/pod-{number}"
        for informer in (leader.informers.pods, leader.informers.claims):
            informer.update(key, None, 1 << 62)
        _start(leader, SLICES + number)
        await leader.scheduler.handlers.sync()


async def _history(report: Report, plane: ControlPlane) -> None:
    now = int(time.time() * 1000)
    today = floor(now, DAY)
    async with connect(plane.kubeconfig) as client:
        archive, gaps = Archive(client, {}), list[float]()
        for page in rig.hours(today - DAY, 24):
            gc.freeze()  # What the imports and the rig have made is not the leader's to collect.
            async with _turns() as some:
                await archive.add([page])
            gaps += some
        day, hour = [await _stored(client, p, at) for p, at in (("day", today - DAY), ("hour", today - HOUR))]
        # The worst week to report begins just after midnight, and so needs 23 hours as well as 7 days.
        since = today - 7 * DAY + HOUR
        for start in range(since, since + 23 * HOUR, HOUR):
            await archive.write(msgspec.structs.replace(hour, start=start), NAMED["hour"])
        for start in range(today - 6 * DAY, today + DAY, DAY):
            await archive.write(msgspec.structs.replace(day, start=start), NAMED["day"])
        latest = msgspec.structs.replace(page, start=floor(now, HOUR), through=now)
        await LedgerStore(client).save(Ledger(now), [latest], (), ())
    old, _ = await packed(day, NAMED_LATER, 10**6)
    counts = (
        (hour, KEPT["hour"] // HOUR + 24),
        (day, DETAILED_FOR // DAY),
        (old, (KEPT["day"] - DETAILED_FOR) // DAY),
    )
    sizes = [[times * each for each in await _sizes(page)] for page, times in counts]
    for place, whose in enumerate(("the cluster's records", "the namespaces' copies")):
        parts = ", ".join(f"{each[place] / MB:.0f}" for each in sizes)
        report.add(
            f"Stored after 400 days in {whose}", f"{sum(e[place] for e in sizes) / MB:.0f} MB ({parts})"
        )
    report.note("The stored sizes in brackets are those of the hours, the recent days and the old days.")
    _add_turns(report, "while archiving", gaps)
    for by in ("queue", "namespace", "workload", "label:cost-center"):
        seconds, cpu, rows = min(_timed_report(plane, by, since) for _ in range(3))
        report.add(
            f"A week's report by {by}",
            f"{seconds:.2f} s ({cpu:.2f} s of CPU), {rows} rows",
            "",
            "2 s",
            seconds < 2,
        )


async def _stored(client: Client, period: Any, start: int) -> Page:
    where = location_of(period, start, in_namespace=False)
    return unpack((await client.get(CLUSTER_RECORDS, where.record)).data[where.key], Page)


async def _sizes(page: Page) -> tuple[int, int]:
    """Returns the bytes of a page in the cluster's record, and of its copies in the namespaces' records."""
    most = location_of(page.period, page.start, in_namespace=True).max_bytes
    copies = [(await packed(own, 10**6, most))[1] for own in (await in_turns(by_namespace(page))).values()]
    return len((await packed(page, 10**6, 10**6))[1]), sum(map(len, copies))


def _timed_report(plane: ControlPlane, by: str, since: int) -> tuple[float, float, int]:
    # An installed command has its bytecode. Here the first run makes it, whatever the shell says.
    python = [
        "env",
        "PYTHONDONTWRITEBYTECODE=",
        f"PYTHONPYCACHEPREFIX={plane.directory}/code",
        sys.executable,
    ]
    command = [*python, "-m", "gpuslice", "usage", "-A", "--json", f"--kubeconfig={plane.kubeconfig}"]
    began, before = time.monotonic(), os.times()
    done = subprocess.run(
        [*command, f"--by={by}", f"--since={format_instant(since / 1000)}"], capture_output=True, check=True
    )
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return time.monotonic() - began, cpu, len(json.loads(done.stdout))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GpusliceError as error:
        sys.exit(f"usage: {error}")
