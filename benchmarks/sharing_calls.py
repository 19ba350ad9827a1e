"""What being ready to suspend costs a slice that never sleeps, on each CUDA call."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.report import Report
from benchmarks.sharing_rig import OURS, ROOT, Tenant, rigs
from gpuslice.gpu import mock_files

BEFORE_SUSPENSION = "922d652"
PROCESSES, ROUNDS = 7, 150
_SHOW_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"


def never_sleeping(report: Report) -> None:
    """The cost is measurable if every process under today's shim is slower than every one under the old."""
    with tempfile.TemporaryDirectory() as temporary, rigs([OURS], []) as (rig,):
        program = Path(temporary, "calls")
        source, driver = Path(__file__).with_suffix(".c"), mock_files.library("libcuda.so.1")
        subprocess.run(["cc", "-O2", source, driver, "-o", program], check=True)
        holder = rig.in_slice(Tenant("timer", 100), sys.executable, "-c", _SHOW_ENVIRONMENT)
        environment = json.loads(holder.stdout.readline())
        shims = {"bare": "", "now": environment["LD_PRELOAD"]}
        if old := _build_old_shim(Path(temporary)):
            shims["before"] = str(old)
        environments = [environment | {"LD_PRELOAD": shim} for shim in shims.values()]
        times = np.array([_time_together(program, environments) for _ in range(PROCESSES)])

    for column, name in enumerate(("a launch", "cuCtxGetCurrent, the cheapest call")):
        each = dict(zip(shims, times[:, :, column].T, strict=True))
        figures = {
            shim: f"{np.median(ns):.1f} ({ns.min():.1f} to {ns.max():.1f})" for shim, ns in each.items()
        }
        baseline = f"without suspension {figures.get('before', 'not built')}; no shim {figures['bare']}"
        met = bool(each["now"].min() <= each["before"].max()) if old else None
        measure = f"Cost to a slice that never sleeps, {name}: ns"
        report.add(measure, figures["now"], baseline, "none measurable", met)
        if old:
            report.add(
                "  more than without suspension: ns", f"{np.median(each['now'] - each['before']):+.1f}"
            )
    report.note(
        f"A call's cost is CPU time on the mock: the median and range of {PROCESSES} processes. "
        f"The shim without suspension is built from commit {BEFORE_SUSPENSION}, if git has it."
    )


def _build_old_shim(directory: Path) -> Path | None:
    sources = subprocess.run(
        ["git", "-C", ROOT, "archive", BEFORE_SUSPENSION, "driver/native"], capture_output=True
    )
    if sources.returncode:
        return None
    subprocess.run(["tar", "-xC", directory], input=sources.stdout, check=True)
    shim = directory / "libgpuslice.so"
    subprocess.run(["make", "-sC", directory / "driver/native/shim", f"OUT={directory}", shim], check=True)
    return shim


def _time_together(program: Path, environments: list[dict[str, str]]) -> np.ndarray:
    """One process in each environment. They take rounds in turn, so that all see the same machine noise."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([program], env=env, **pipes)) for env in environments
        ]
        return np.median([[_round(process) for process in processes] for _ in range(ROUNDS)], axis=0)


def _round(process: subprocess.Popen[bytes]) -> list[float]:
    process.stdin.write(b"\n")
    return [float(figure) for figure in process.stdout.read(100).split()]
