"""Runs probes on one GPU, bare or in slices of an agent of our own, by the commands a user would type."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from gpuslice.api.errors import GpusliceError
from gpuslice.api.quantity import MIB
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.usage import process_memory
from gpuslice.selftest.probe import Result

_GPUSLICE = (sys.executable, "-m", "gpuslice")
_PATIENCE = 120  # seconds, on top of what a probe measures for; a cold PyTorch is slow to import


class ProbeFailed(GpusliceError):
    """A probe died or hung. That fails its check, and the others go on."""


class Job(Struct, frozen=True):
    """A probe, as module and arguments, and the slice to run it in if there is an agent."""

    module: str
    arguments: tuple[object, ...]
    compute: int = 50
    limit: int | None = None
    memory: int | None = None  # By default, half of the GPU's.
    environment: Mapping[str, str] = {}


class Rig(Struct, frozen=True):
    gpu: Gpu
    environment: Mapping[str, str]
    seconds: float
    agent_dir: Path | None = None

    @contextmanager
    def with_agent(self, policy: str) -> Iterator["Rig"]:
        with tempfile.TemporaryDirectory(prefix="gpuslice-selftest-") as directory:
            command = [*_GPUSLICE, "agent", "--standalone", "--state-dir", directory, "--policy", policy]
            with _Child(command, self.environment) as agent:
                probe = [*_GPUSLICE, "agent", "--state-dir", directory, "--probe"]
                while subprocess.run(probe, capture_output=True, check=False).returncode:
                    if agent.process.poll() is not None:
                        raise GpusliceError(f"the agent did not start: {agent.last_words()}")
                yield Rig(self.gpu, self.environment, self.seconds, Path(directory))

    def run(self, *jobs: Job) -> list[Result]:
        """Runs the jobs together. To each result it adds `held`, if NVML shows the process's memory."""
        with ExitStack() as stack:
            children = [stack.enter_context(self._start(job)) for job in jobs]
            for child in children:
                child.expect("ready", _PATIENCE)
            for child in children:
                child.go()
            results = [child.expect("result", _PATIENCE + self.seconds) for child in children]
            held = process_memory(self.gpu.uuid)
            return [
                result | ({"held": held[child.process.pid]} if child.process.pid in held else {})
                for result, child in zip(results, children, strict=True)
            ]

    def _start(self, job: Job) -> "_Child":
        command = [sys.executable, "-m", f"gpuslice.selftest.{job.module}", *job.arguments]
        if self.agent_dir:
            memory = job.memory or self.gpu.memory // 2 // MIB * MIB
            share = ["--gpu", self.gpu.uuid, "--memory", memory, "--compute", job.compute]
            limit = ["--limit", job.limit] if job.limit else []
            command = [*_GPUSLICE, "run", "--state-dir", self.agent_dir, *share, *limit, "--", *command]
        return _Child(command, {**self.environment, **job.environment, "CUDA_VISIBLE_DEVICES": self.gpu.uuid})


class _Child:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str]) -> None:
        self._errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )

    def __enter__(self) -> "_Child":
        return self

    def __exit__(self, *_: object) -> None:
        with self._errors, self.process:
            self.process.kill()

    def go(self) -> None:
        assert self.process.stdin is not None
        try:
            self.process.stdin.write(b"\n")
        except BrokenPipeError:
            raise ProbeFailed(f"the probe died: {self.last_words()}") from None

    def expect(self, event: str, seconds: float) -> Any:
        """Lines that are not ours, which libraries print, are passed over."""
        assert self.process.stdout is not None
        while select.select([self.process.stdout], [], [], seconds)[0]:
            line = self.process.stdout.readline()
            if not line:
                raise ProbeFailed(f"the probe died: {self.last_words()}")
            if line.startswith(f'{{"event": "{event}"'.encode()):
                return {name: value for name, value in json.loads(line).items() if name != "event"}
        raise ProbeFailed(f"the probe hung for {seconds:.0f} s before its {event!r}")

    def last_words(self) -> str:
        status = self.process.wait()
        size = self._errors.seek(0, os.SEEK_END)
        self._errors.seek(max(0, size - 600))
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {status}"
