"""A small GPU workload for trying slices, on the mock or on hardware. It needs only the standard library.

    python -m gpuslice.selftest.workload info
    python -m gpuslice.selftest.workload allocate 2Gi 4Gi --hold inf
    python -m gpuslice.selftest.workload busy --seconds 10 --kernel-ms 2
    python -m gpuslice.selftest.workload notebook 20Gi --every 60

It prints what it sees as JSON, one object a line, each with an `event`. It exits with 1 if it was refused
memory, its data changed or the driver failed, and with 0 on SIGTERM.
"""

import argparse
import json
import math
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator

from gpuslice.selftest import cuda
from gpuslice.selftest.notebook import Notebook

_UNITS = {"": 1, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}


def report(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


def open_gpu(ordinal: int) -> cuda.Gpu:
    gpu = cuda.Gpu(ordinal)
    free, total = gpu.memory()
    report("device", ordinal=ordinal, name=gpu.name, uuid=gpu.uuid, total=total, free=free)
    return gpu


def allocate(gpu: cuda.Gpu, sizes: list[int]) -> bool:
    """Tries each size in turn, and keeps what it gets. True if it got them all."""
    refused = 0
    for size in sizes:
        try:
            gpu.allocate(size)
            report("allocated", bytes=size, free=gpu.memory()[0])
        except cuda.CudaError as error:
            if error.code != cuda.OUT_OF_MEMORY:
                raise
            report("refused", bytes=size, free=gpu.memory()[0], error=error.name)
            refused += 1
    return not refused


def hold(seconds: float) -> None:
    report("holding")
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 3600))


def keep_busy(gpu: cuda.Gpu, seconds: float, kernel: float, work: float, gap: float) -> None:
    """Runs steps of `work` seconds in kernels of `kernel`, and reports once a second the percent that it got.

    With a `gap`, it waits for each step and then rests, as training that loads data does. Without, the next
    step is queued before the last has ended, so the GPU never waits for this process.
    """
    kernels = max(1, round(work / kernel))
    events = [cuda.handle("cuEventCreate", 1) for _ in range(1 if gap else 2)]  # 1: wait without spinning
    start = last = time.monotonic()
    report("busy", time=start)
    steps = reported = 0
    while (now := time.monotonic()) < start + seconds:
        if now >= last + 1:
            percent = 100 * (steps - reported) * kernels * kernel / (now - last)
            report("progress", time=now, steps=steps, percent=round(percent, 1))
            last, reported = now, steps
        for _ in range(kernels):
            gpu.spin(kernel)
        cuda.call("cuEventRecord", events[steps % len(events)], None)
        steps += 1
        cuda.call("cuEventSynchronize", events[steps % len(events)])
        if gap:
            time.sleep(gap)
    gpu.synchronize()
    end = time.monotonic()
    report("done", time=end, steps=steps, percent=round(100 * steps * kernels * kernel / (end - start), 1))


def cues(from_input: bool) -> "queue.SimpleQueue[bool]":
    """Returns a queue that gets True for each SIGUSR1 or line of input, and False when the input ends.

    A thread takes the signals, so that SIGTERM also ends a process whose CUDA call is waiting. Call this
    before the driver starts threads of its own.
    """
    cued: queue.SimpleQueue[bool] = queue.SimpleQueue()
    signals = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT}

    def take_signals() -> None:
        while signal.sigwait(signals) == signal.SIGUSR1:
            cued.put(True)
        os._exit(0)

    def take_lines() -> None:
        for _ in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
            cued.put(True)
        cued.put(False)

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    for take in (take_signals, take_lines) if from_input else (take_signals,):
        threading.Thread(target=take, daemon=True).start()
    return cued


def _due(cued: "queue.SimpleQueue[bool]", every: float | None) -> Iterator[None]:
    """Yields for each cue, and whenever none has come for `every` seconds."""
    while True:
        try:
            if not cued.get(timeout=every):
                return
        except queue.Empty:
            pass
        yield


def run_notebook(options: argparse.Namespace) -> bool:
    """Works in bursts until they end. False as soon as one finds that the data has changed."""
    cued = cues(options.input)
    notebook = Notebook(open_gpu(options.device), options.size, options.fill, options.seed)
    report("ready", time=time.monotonic(), pid=os.getpid(), bytes=options.size)
    for _ in _due(cued, options.every):
        report("starting", time=time.monotonic(), count=notebook.bursts + 1)
        waited, intact = notebook.burst(options.work)
        report(
            "burst" if intact else "corrupted", time=time.monotonic(), count=notebook.bursts, waited=waited
        )
        if not intact or notebook.bursts == options.bursts:
            return intact
    return True


def size(text: str) -> int:
    form = re.fullmatch(r"([1-9][0-9]{0,15})([KMGT]i)?", text)
    if form is None or int(form[1]) * _UNITS[form[2] or ""] >= 1 << 63:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size: write a whole number, such as 512Mi or 2Gi"
        )
    return int(form[1]) * _UNITS[form[2] or ""]


def milliseconds(text: str) -> float:
    if not 0 < float(text) <= 3_600_000:
        raise argparse.ArgumentTypeError(f"{text} ms is out of range: give more than 0, and an hour at most")
    return float(text) / 1000


def pause(text: str) -> float:
    if not 0 <= float(text) <= 86_400:
        raise argparse.ArgumentTypeError(f"{text} s is out of range: give from 0 to a day")
    return float(text)


def _add_notebook_options(notebook: argparse.ArgumentParser) -> None:
    notebook.add_argument("size", type=size, help="allocate this much memory")
    notebook.add_argument("--fill", type=size, default="2Mi", help="write and check this much (default: 2Mi)")
    notebook.add_argument("--seed", type=int, default=0, help="choose the pattern that is written")
    notebook.add_argument("--every", type=pause, help="also start a burst after this many idle seconds")
    notebook.add_argument(
        "--input", action="store_true", help="also start a burst for each line of input, and exit at its end"
    )
    notebook.add_argument("--bursts", type=int, help="exit after this many bursts")
    notebook.add_argument(
        "--work-ms", dest="work", type=milliseconds, default=0.01, help="a burst's GPU time (default: 10)"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show every visible GPU, with its memory")
    memory = commands.add_parser("allocate", help="try each size in turn, and keep what is granted")
    memory.add_argument("sizes", nargs="+", type=size)
    busy = commands.add_parser("busy", help="keep a GPU busy")
    busy.add_argument(
        "--memory",
        dest="sizes",
        type=size,
        action="append",
        default=[],
        help="allocate this much memory first",
    )
    busy.add_argument(
        "--seconds", type=float, default=math.inf, help="stay busy for this long (default: until stopped)"
    )
    busy.add_argument(
        "--kernel-ms",
        dest="kernel",
        type=milliseconds,
        default=0.002,
        help="the length of one kernel (default: 2)",
    )
    busy.add_argument(
        "--work-ms",
        dest="work",
        type=milliseconds,
        default=0.04,
        help="the GPU time of one step (default: 40)",
    )
    busy.add_argument(
        "--gap-ms", dest="gap", type=milliseconds, default=0, help="pause for this long after each step"
    )
    notebook = commands.add_parser(
        "notebook", help="keep data on a GPU, and check it and work on each SIGUSR1"
    )
    _add_notebook_options(notebook)
    for command in (info, memory):
        command.add_argument(
            "--hold", type=float, default=0, help="then stay alive for this many seconds, or inf"
        )
    for command in (memory, busy, notebook):
        command.add_argument("--device", type=int, default=0, help="the GPU to use, by its CUDA ordinal")
    return parser


def run(options: argparse.Namespace) -> bool:
    if options.command == "notebook":
        return run_notebook(options)
    if options.command == "info":
        for ordinal in range(cuda.device_count()):
            open_gpu(ordinal)
        granted = True
    else:
        gpu = open_gpu(options.device)
        granted = allocate(gpu, options.sizes)
        if options.command == "busy" and granted:
            keep_busy(gpu, options.seconds, options.kernel, options.work, options.gap)
    if options.command != "busy" and options.hold:
        hold(options.hold)
    return granted


def main() -> None:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a container's first process ignores it otherwise
    try:
        sys.exit(0 if run(options) else 1)
    except (cuda.CudaError, OSError) as error:
        report("failed", error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
