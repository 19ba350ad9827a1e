"""Whether the controller leaks memory, over many thousands of pods on hollow nodes.

One process leads throughout, and serves the chaos run's workloads in rounds. Each round has new namespaces
and queues, pods that fail, and a GPU that is lost. It ends with the cluster empty, so that what the
controller holds after one round can be compared with what it holds after the next.
"""

import asyncio
import json
import os
import random
import re
import shlex
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.report import Report
from e2e.chaos import jobs
from e2e.chaos.api import PODS, SLICES, Api, path
from e2e.chaos.checker.findings import Kind
from e2e.chaos.checker.pods import JOB_LABEL
from e2e.chaos.checker.watch import Event
from e2e.chaos.checker.whole import Checker
from e2e.chaos.connection import connect
from e2e.chaos.evidence import Evidence
from e2e.chaos.run import Script
from e2e.chaos.trial import Trial
from e2e.chaos.users import until
from gpuslice.api.errors import GpusliceError
from gpuslice.sandbox import lifecycle
from gpuslice.sandbox.chart import CONTROLLER, local_controller
from gpuslice.sandbox.control_plane import Options, control_plane
from gpuslice.sandbox.hollow import Hollow, hollow_nodes

SERVED, ROUNDS = 12_000, 6
NODES, USERS = 4, 64
MOST_ENTRIES, MOST_OBJECTS, MOST_BYTES = 20, 500, 500_000
"""For a thousand pods. One object that is kept for each pod is twice too many."""
FEWEST_PODS = 8000
"""Open connections move the totals by some 3,000 objects and 3 MB, so fewer pods cannot be judged."""
_JUDGED = (Kind.IN_VAIN, Kind.GUARANTEE_UNMET, Kind.JOB_FAILED, Kind.OVERBOOKED_IN_API, Kind.OVER_QUOTA)
"""The others need real nodes, or pods that never fail by themselves."""
_FAILING = 0.15


@dataclass(frozen=True)
class Census:
    pods: int
    resident: int
    caches: dict[str, int]
    """The objects in each bounded cache."""
    objects: int
    heap: int
    """These two leave out the caches. The heap has the bytes of large objects and of C libraries."""
    holders: dict[str, int]
    """The objects of each type, and the entries in each `Class.collection`."""


def measure(report: Report, seed: int, pods: int, output: Path) -> None:
    os.environ.setdefault("GOGC", "400")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-soak-")))
        plane = stack.enter_context(control_plane(directory, Options(scheduler_qps=500)))
        stack.enter_context(
            hollow_nodes(plane, Hollow(count=NODES, gpus=lifecycle.Shape().gpus), delete=False)
        )
        file, python = directory / "census.json", directory / "python"
        command = [
            sys.executable,
            Path(__file__).with_name("chaos_census.py"),
            file,
        ]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        python.chmod(0o755)
        controller = stack.enter_context(local_controller(plane, settings=jobs.SETTINGS, python=str(python)))
        checkers: list[Checker] = []
        counts: list[Census] = []

        async def count(checker: Checker) -> None:
            checkers.append(checker)
            served = sum(len(each.pods.lives) for each in checkers)
            counts.append(await _census(controller.pid(CONTROLLER), file, served))
            (output / "counts.json").write_text(json.dumps(counts, default=vars))
            print(f"{served} pods served, {counts[-1].objects} objects outside caches", flush=True)

        async def soak() -> None:
            async with connect(plane.kubeconfig, directory / "pki") as api:
                for number in range(ROUNDS):
                    with Evidence(output / str(number), directory, verbose=False) as evidence:
                        await _round(api, seed * ROUNDS + number, pods // ROUNDS, evidence, count)

        asyncio.run(soak())
        controller.check()
    _add_rows(report, checkers, counts)


async def _round(
    api: Api, seed: int, pods: int, evidence: Evidence, at_rest: Callable[[Checker], Awaitable[None]]
) -> None:
    slices, dice = (await api.insist("GET", path(SLICES)))["items"], random.Random(seed)
    # A hollow node would start a pod that is created there before it has its GPU.
    work = [replace(job, pinned=False) for job in jobs.draw(seed, pods, Hollow(count=NODES).names)]
    finishing = {job.name: job for job in work if job.fate is jobs.Fate.FINISHES}
    started: set[str] = set()

    async def end(meta: dict, job: jobs.Job) -> None:
        await asyncio.sleep(job.seconds)
        change = {
            "status": {"phase": "Failed" if not job.owner and dice.random() < _FAILING else "Succeeded"}
        }
        where = path(PODS, meta["namespace"], f"{meta['name']}/status")
        await api.insist("PATCH", where, change, accept=(404, 422))

    def hear(event: Event) -> None:
        meta = event.object["metadata"]
        if event.object.get("status", {}).get("phase") == "Running" and meta["name"] not in started:
            started.add(meta["name"])
            if job := finishing.get(meta.get("labels", {}).get(JOB_LABEL) or meta["name"].rpartition("-")[0]):
                tasks.create_task(end(meta, job))

    trial = Trial(api, slices, Script.patience, evidence, hear, _JUDGED)
    async with trial.running() as tasks:
        churn = tasks.create_task(trial.users.churn(work, USERS))
        await until(lambda: trial.users.submitted > pods * 0.9 or churn.done())
        await _lose_a_gpu(api, dice.choice(slices))
        await churn
        await trial.users.clear_up()
        await until(lambda: trial.watch.flush(float("inf")) and not trial.checker.claims.allocated, 60)
        await trial.finish()
        await at_rest(trial.checker)
    if explanation := trial.explanation():
        print(explanation, flush=True)


async def _lose_a_gpu(api: Api, offer: dict) -> None:
    where, devices = path(SLICES, name=offer["metadata"]["name"]), offer["spec"]["devices"]
    await api.insist("PATCH", where, {"spec": {"devices": devices[1:]}})
    await asyncio.sleep(2)
    await api.insist("PATCH", where, {"spec": {"devices": devices}})


async def _census(pid: int, file: Path, pods: int) -> Census:
    file.unlink(missing_ok=True)
    resident = re.search(r"RssAnon:\s*([0-9]+) kB", Path(f"/proc/{pid}/status").read_text())
    os.kill(pid, signal.SIGUSR1)
    if not (resident and await until(file.exists, 60)):
        raise GpusliceError("the controller's memory could not be counted: that needs glibc 2.33")
    return Census(pods, int(resident[1]) << 10, **json.loads(file.read_text()))


def add_evictions(report: Report, reasons: Mapping[str, int], results: Mapping[str, int]) -> None:
    report.add("Evictions, by reason", ", ".join(f"{count} {name}" for name, count in reasons.items()))
    report.add("  of those that made room", ", ".join(f"{count} {name}" for name, count in results.items()))


def _add_rows(report: Report, checkers: list[Checker], counts: list[Census]) -> None:
    """The first round warms the controller up, so the first count is the baseline."""
    first, last = counts[0], counts[-1]

    def series(read: Callable[[Census], float], unit: float = 1, digits: int = 0) -> str:
        return ", ".join(f"{read(each) / unit:.{digits}f}" for each in counts)

    def add_trend(measure: str, read: Callable[[Census], int], most: int) -> None:
        growth = 1000 * (read(last) - read(first)) / (last.pods - first.pods)
        met = growth < most if last.pods >= FEWEST_PODS else None
        rounds = series(lambda each: read(each) - read(first))
        report.add(f"{measure}, for 1,000 pods", f"{growth:+.0f}", rounds, f"under +{most}", met)

    report.add("Soak: pods served, at each count", series(lambda each: each.pods))
    evictions = [each.evictions for each in checkers]
    add_evictions(
        report, *(sum((getattr(e, n) for e in evictions), Counter()) for n in ("reasons", "results"))
    )
    found = Counter(each.kind for checker in checkers for each in checker.findings.violations)
    for kind in _JUDGED:
        report.add(f"Violations: {kind}", str(found[kind]), target="0", met=not found[kind])
    grown = Counter(last.holders) - Counter(first.holders)
    most = max((name for name in last.holders if "." in name), key=grown.__getitem__)
    add_trend(f"Entries in {most}, which grew most", lambda each: each.holders.get(most, 0), MOST_ENTRIES)
    add_trend("Live objects outside bounded caches", lambda each: each.objects, MOST_OBJECTS)
    add_trend("Bytes of heap outside them", lambda each: each.heap, MOST_BYTES)
    for name in first.caches:
        report.add(f"Objects in the cache of {name}", series(lambda each, name=name: each.caches[name]))
    report.add("Resident, in MB", series(lambda each: each.resident, 1e6, 1))
    report.note(
        f"Soak: what grew most was {', '.join(f'{name} ({more:+})' for name, more in grown.most_common(8))}."
    )
    report.note(
        "Soak: a trend runs from the first count to the last. Its baseline is the rise at each count."
    )
