"""Keeps what is needed to find a violation's cause, in a folder that outlasts the sandbox."""

import json
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

from e2e.chaos.api import CLAIMS, JOBS, PODS, SLICES
from e2e.chaos.checker.findings import Violation
from e2e.chaos.checker.shares import rest_of
from e2e.chaos.checker.watch import Event
from gpuslice.sandbox import chart

_MOST_LINES = 80
_SECONDS_BEFORE = 45


class Evidence:
    def __init__(self, folder: Path, sandbox: Path, verbose: bool) -> None:
        """`sandbox` is the folder that has the logs of the nodes and of the control plane."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._sandbox, self._verbose = folder, sandbox, verbose
        self._began = time.monotonic()
        self._wall = time.time() - self._began
        self._open = ExitStack()
        self._journal = self._open.enter_context((folder / "events.jsonl").open("w"))
        self._logs: dict[str, BinaryIO] = {}
        self._said: list[tuple[float, str]] = []
        self._history: list[tuple[float, str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open:
            self.hold_logs()
            for name, log in self._logs.items():
                with (self.folder / name).open("wb") as copy:
                    shutil.copyfileobj(log, copy)
            (self.folder / "history.txt").write_text(self._lines([*self._said, *self._history]))

    def say(self, text: str, *, always: bool = False) -> None:
        self._said.append((time.monotonic(), text))
        if always or self._verbose:
            print(self._lines(self._said[-1:]), flush=True)

    def record(self, event: Event) -> None:
        print(json.dumps(vars(event)), file=self._journal)
        meta = event.object["metadata"]
        state = "gone" if event.deleted else _SUMMARIES[event.resource](event.object)
        dying = ", deleted" * ("deletionTimestamp" in meta)
        self._history.append((event.at, f"{event.revision} {meta['name']} {meta['uid'][:8]}: {state}{dying}"))

    def keep_warnings(self, events: Iterable[dict]) -> None:
        lines = (
            f"{each['metadata']['creationTimestamp']} {each['involvedObject']['name']} "
            f"x{each.get('count', 1)} {each['reason']}: {each.get('message')}"
            for each in events
        )
        (self.folder / "warnings.txt").write_text("\n".join(sorted(lines)))

    def hold_logs(self) -> None:
        """Kubelet deletes a container's log after two restarts. An open file can still be read."""
        private = self._sandbox
        pods = private.glob(f"node-*/log/pods/{chart.NAMESPACE}_*/*/*.log")
        local = (*private.glob("logs/kube-*.log"), *private.glob(f"logs/{chart.CONTROLLER}.log"))
        for log in (*pods, *private.glob("node-*/log/*.log"), *local):
            parts = log.relative_to(private).parts
            name = "-".join((parts[0], parts[3][-4:], *parts[4:]) if parts[4:] else (parts[0], log.name))
            if name not in self._logs:
                with suppress(FileNotFoundError):
                    self._logs[name] = self._open.enter_context(log.open("rb"))

    def controllers_logs(self) -> str:
        self.hold_logs()
        logs = [
            log.fileno() for name, log in self._logs.items() if "controller" in name and "kube-" not in name
        ]
        return "\n".join(os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace") for log in logs)

    def explain(self, violation: Violation) -> str:
        """The history of those involved, among the faults that led up to it."""
        marks = [mark for name in violation.involved for mark in (f" {name} ", f" {name}-", f" {name[:8]}:")]
        history = [line for line in self._history if any(mark in line[1] for mark in marks)]
        history = [line for line in history if line[0] <= violation.at + 5][-_MOST_LINES:]
        since = max(history[0][0] if history else 0, violation.at - _SECONDS_BEFORE) - _SECONDS_BEFORE
        faults = [line for line in self._said if since <= line[0] <= violation.at]
        return f"{violation}\n{self._lines([*history, *faults])}"

    def _lines(self, lines: Iterable[tuple[float, str]]) -> str:
        """With the time of day in UTC, as the logs have it."""
        return "\n".join(
            f"{time.strftime('%H:%M:%S', time.gmtime(at + self._wall))} {at - self._began:7.2f}  {text}"
            for at, text in sorted(lines, key=lambda line: line[0])
        )


def _pod(pod: dict) -> str:
    spec, status = pod["spec"], pod.get("status", {})
    parts = [status.get("phase"), spec.get("schedulingGates") and "gated", spec.get("nodeName")]
    parts.append(status.get("nominatedNodeName") and f"nominated to {status['nominatedNodeName']}")
    for each in status.get("conditions", ()):
        if (each["type"], each["status"]) in (("PodScheduled", "False"), ("DisruptionTarget", "True")):
            parts.append(f"{each.get('reason')} ({each.get('message', '')[:160]})")
    parts += [json.dumps(each["state"])[:160] for each in status.get("containerStatuses", ())]
    return ", ".join(filter(None, parts))


def _claim(claim: dict) -> str:
    status = claim.get("status", {})
    results = status.get("allocation", {}).get("devices", {}).get("results", ())
    parts = [f"{each['pool']}/{each['device']} {each.get('consumedCapacity')}" for each in results]
    parts += [f"for {each['name']}" for each in status.get("reservedFor", ())]
    for each in status.get("devices", ()):
        grant = each.get("data", {})
        answers = [
            f"{c['type']} {c.get('observedGeneration')} {c['reason']}" for c in each.get("conditions") or ()
        ]
        parts.append(f"grant {grant.get('generation')} of {grant.get('figures')} {answers}")
        rest, activity = rest_of(claim), grant.get("activity") or {}
        parts += [f"to be {rest.asked}"] * bool(rest.asked) + [f"is {rest.cause}"] * bool(rest.cause)
        parts += [name for name in ("suspended", "idleSince", "waitingSince") if activity.get(name)]
        parts += filter(None, [activity.get("obstacle")])
    return ", ".join(parts) or "not allocated"


def _job(job: dict) -> str:
    status = job.get("status", {})
    parts = [f"{status[name]} {name}" for name in ("active", "succeeded", "failed") if name in status]
    return ", ".join([*parts, *(each["reason"] for each in status.get("conditions", ()))])


def _slice(offer: dict) -> str:
    return ", ".join(f"{e['name']} {e.get('taints', '')}".strip() for e in offer["spec"].get("devices", ()))


_SUMMARIES = {PODS: _pod, CLAIMS: _claim, JOBS: _job, SLICES: _slice}
