"""Reads a node's files and its mock GPUs' record from outside, so no fault gets in the way."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from e2e.chaos.checker.nodes import Booking, NodeRecords, Use
from e2e.chaos.checker.shares import DRIVER, Amount, Gpu
from gpuslice.gpu import mock_record


class Probe:
    def __init__(self, node: str, root: Path, gpus: dict[str, Gpu]) -> None:
        """`root` is the node's file system, and `gpus` are by UUID."""
        self._node, self._root, self._gpus = node, root, gpus
        self._plugin = root / "var/lib/kubelet/plugins" / DRIVER
        self._read_until = {gpu: time.monotonic() for gpu in gpus.values() if gpu.node == node}
        self.held: Counter[str] = Counter()
        """The GPU memory of each pod, when `uses` last looked."""

    def records(self) -> NodeRecords:
        """Read until twice the same, since the agent has a file for each slice."""
        last = None
        while True:
            with suppress(FileNotFoundError):
                if last == (last := self._records()):
                    return last

    def uses(self) -> Iterator[Use]:
        """Every kernel since the last call, with the memory that its process holds now."""
        self.held.clear()
        for gpu, since in self._read_until.items():
            record = mock_record.read(self._root / "run/gpuslice-mock", int(gpu.device.removeprefix("gpu-")))
            self._read_until[gpu] = max(since, record.until)
            for client in record.clients:
                self.held[client.tag] += client.memory if client.alive else 0
            for turn in record.between(min(since, record.until), record.until):
                yield Use(turn.client.tag, gpu, turn.start, turn.end, turn.client.memory)

    def _records(self) -> NodeRecords:
        checkpoint, agent = self._plugin / "checkpoint.json", self._plugin / "agent"
        claims = json.loads(checkpoint.read_bytes())["data"]["claims"] if checkpoint.exists() else ()
        slices = [json.loads(file.read_bytes())["slice"] for file in agent.glob("records/[!.]*.json")]
        files = (*self._root.glob("run/cdi/*"), *agent.glob("slices/*"), *agent.glob("records/*-*.*"))
        intents = (json.loads(file.read_bytes()) for file in agent.glob("records/[!.]*.suspension"))
        ids = [name for each in intents if each["phase"] == "suspended" for name in each["ids"]]
        suspended = {("agent", name.rpartition("-")[0]) for name in ids}
        suspended |= {("checkpoint", each["uid"]) for each in claims if each.get("phase") == "suspended"}
        return NodeRecords(
            self._node,
            frozenset(self._booking(each, "uuid") for claim in claims for each in claim["holdings"]),
            frozenset(self._booking(each, "gpu") for each in slices),
            frozenset(str(file.relative_to(self._root)) for file in files),
            frozenset(suspended),
        )

    def _booking(self, stored: dict, gpu_key: str) -> Booking:
        claim = stored["id"].rpartition("-")[0]
        return Booking(claim, self._gpus[stored[gpu_key]], Amount(stored["memory"], stored["compute"]))
