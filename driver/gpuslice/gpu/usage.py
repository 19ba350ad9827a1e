"""Reads who is using a GPU's memory and time, as the driver counts them."""

import time
from collections import Counter
from itertools import pairwise

import pynvml
from msgspec import Struct

from gpuslice.gpu import nvml


def process_memory(gpu_uuid: str) -> dict[int, int]:
    """Returns the bytes held on a GPU by each process, with its contexts; 0 where the driver will not say.

    The pids are the host's, so only a caller in the host's pid namespace can make use of them.
    It blocks, and raises `nvml.NvmlError`.
    """
    held: dict[int, int] = {}
    with nvml.opened():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
        # A process that both computes and draws is in both lists, with the same figure.
        for query in (
            pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
        ):
            for process in nvml.optional(query, handle) or ():
                held[process.pid] = max(held.get(process.pid, 0), process.usedGpuMemory or 0)
    return held


class Memory(Struct, frozen=True):
    free: int
    by_pid: dict[int, int]


def memory_of(gpu_uuid: str) -> Memory:
    """Returns a GPU's free bytes, and who holds the others. It blocks, and raises `nvml.NvmlError`.

    The free bytes are read last, so what is allocated meanwhile is missing from them.
    """
    with nvml.opened():
        by_pid, handle = process_memory(gpu_uuid), pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
        return Memory(pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).free, by_pid)


class Utilisation(Struct, frozen=True):
    """Holds each pid's use, in percent of the time since the last reading.

    Both are empty where the driver will not say.
    """

    compute: dict[int, int]  # Kernels and graphics.
    video: dict[int, int]  # The encoders or the decoders, whichever it used more.
    whole: int | None = None  # The whole GPU's, over the last second or so, if the driver will say.


class UtilisationReader:
    """Turns NVML's samples into percentages.

    NVML gives a sample for each period in which a process ran, and does not say how long a period is.
    """

    def __init__(self, gpu_uuid: str) -> None:
        self._uuid = gpu_uuid
        self._read_at = self._last_seen = time.time_ns() // 1000  # NVML's clock: microseconds of wall time.
        self._period = 1_000_000  # The shortest time seen between two samples of one process.

    def read(self) -> Utilisation:
        """Returns the use since the last call. It blocks, and raises `nvml.NvmlError`."""
        with nvml.opened():
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            samples = nvml.incidental(pynvml.nvmlDeviceGetProcessUtilization, handle, self._last_seen) or []
            rates = nvml.incidental(pynvml.nvmlDeviceGetUtilizationRates, handle)
        now = time.time_ns() // 1000
        elapsed, self._read_at = max(now - self._read_at, 1), now
        samples = [sample for sample in samples if sample.timeStamp > self._last_seen]
        self._last_seen = min(max((sample.timeStamp for sample in samples), default=self._last_seen), now)
        stamps = sorted({(sample.pid, sample.timeStamp) for sample in samples})
        gaps = (later - earlier for (one, earlier), (other, later) in pairwise(stamps) if one == other)
        self._period = min(self._period, min(gaps, default=self._period))

        compute: Counter[int] = Counter()
        video: Counter[int] = Counter()
        for sample in samples:
            compute[sample.pid] += min(sample.smUtil, 100)
            video[sample.pid] += min(max(sample.encUtil, sample.decUtil), 100)
        periods = max(elapsed / self._period, *Counter(pid for pid, _ in stamps).values(), 1)
        # Processes take turns, so together they cannot have had more than all of the time.
        whole = max(periods, compute.total() / 100)
        return Utilisation(
            {pid: round(total / whole) for pid, total in compute.items()},
            {pid: round(total / periods) for pid, total in video.items()},
            None if rates is None else rates.gpu,
        )
