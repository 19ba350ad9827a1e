"""Does gpuslice hold on a real GPU, and what does it cost? Needs one GPU and PyTorch, and no cluster."""

import argparse
import faulthandler
import os
import platform
import signal
import sys
import tempfile
import time
from contextlib import closing
from importlib import metadata
from pathlib import Path

from benchmarks.hardware import (
    assumptions,
    calibration,
    cost,
    needs,
    runner,
    server,
    shares,
    suspension,
    unchanged,
)
from benchmarks.hardware.cases import Machine, absent
from benchmarks.hardware.results import Results
from gpuslice import __version__
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.quantity import MIB
from gpuslice.commands.selftest.checks import choose
from gpuslice.commands.selftest.rig import Rig, driver
from gpuslice.gpu.discovery import Gpu, discover
from gpuslice.gpu.usage import process_memory

PARTS = {
    "calibration": calibration.part,
    "assumptions": assumptions.part,
    "unchanged": unchanged.part,
    "cost": cost.part,
    "server": server.part,  # Not last: it is one long case, which a late start would lose whole.
    "shares": shares.part,
    "suspension": suspension.part,  # Last, since a checkpoint can hang the driver.
}
WITHOUT_TORCH = ("calibration", "assumptions")
DEADLINE = 570  # With the build of the shim before it and _LAST_RESORT after, 10 minutes.
_LAST_RESORT = 8


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if no target was missed and no case failed, else 1, or 2 if it could not begin."""
    options = _parser().parse_args(arguments)
    # The runner ends every case by the deadline. This ends the runner, should the driver hang in it.
    faulthandler.dump_traceback_later(options.deadline + _LAST_RESORT, exit=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the cases end too.
    try:
        return _benchmark(options, time.monotonic() + options.deadline)
    except GpusliceError as error:
        print(f"hardware benchmark: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _benchmark(options: argparse.Namespace, deadline: float) -> int:
    names = [name for name in PARTS if name in (options.part or PARTS)]
    spec = options.mock or ("1xH100" if options.cpu else None)
    device = "cpu" if options.cpu else None if spec else "cuda"
    if device and set(names) - set(WITHOUT_TORCH) and absent("torch"):
        raise BadInput(
            f"{sys.executable} has no PyTorch: name a Python that has with PYTHON=..., or run only "
            f"PART={','.join(WITHOUT_TORCH)}"
        )
    with (
        driver(spec, "add OPTIONS=--cpu, which uses the mock") as environment,
        tempfile.TemporaryDirectory(prefix="gpuslice-", ignore_cleanup_errors=True) as scratch,
    ):
        gpu = choose(discover(), options.gpu)
        # Each case's own process inherits these, and so finds the same NVML and leaves no files behind.
        path = filter(None, (str(needs.TOP), os.environ.get("PYTHONPATH")))
        os.environ.update(environment, TMPDIR=scratch, PYTHONPATH=os.pathsep.join(path))
        if options.cpu:
            os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
        results = Results(_facts(gpu, spec, device), options.json)
        bare = Rig(gpu, dict(os.environ), options.seconds)
        parts = [PARTS[name](Machine(gpu, device)) for name in names]
        with closing(runner.run(parts, bare, deadline)) as rows:
            for part, row in rows:
                results.add(part, row)
        return results.finish()


def _facts(gpu: Gpu, mock_spec: str | None, device: str | None) -> dict[str, str]:
    facts = {
        "card": f"{gpu.product_name}, {gpu.memory // MIB} MiB",
        "driver": f"{gpu.driver_version}, CUDA {gpu.cuda_version}",
        "host": f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release()}",
        "software": f"gpuslice {__version__}, Python {platform.python_version()}",
    }
    for library in () if device is None else ("torch", "triton", "jax", "numba"):
        for found in metadata.distributions(name=library):
            facts["software"] += f", {library} {found.version}"
    if mock_spec:
        facts["mock"] = "this is the mock GPU, so the figures say nothing about hardware"
    if others := process_memory(gpu.uuid):
        facts["others"] = f"pid {', '.join(map(str, others))} is on this GPU, and may upset the figures"
    return facts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    add = parser.add_argument
    add("--part", action="extend", type=_parts, help=f"run only these, with commas: {', '.join(PARTS)}")
    add("--json", type=Path, metavar="FILE", help="also keep the results there, from the first on")
    add("--gpu", metavar="INDEX|UUID", help="default: the first idle one")
    add("--deadline", type=_seconds, default=DEADLINE, help=f"seconds for the whole run; default {DEADLINE}")
    add("--seconds", type=_seconds, default=2, help="the unit of every measurement's length; default 2")
    add("--mock", metavar="SPEC", help="use mock GPUs, such as 1xA100; PyTorch's cases need --cpu too")
    add("--cpu", action="store_true", help="try the benchmark out: small models on the CPU, and the mock")
    return parser


def _parts(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    return text.split(",")


def _seconds(text: str) -> float:
    if not 0.05 <= float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is out of range: give from 0.05 to 86400 seconds")
    return float(text)
