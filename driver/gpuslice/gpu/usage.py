"""Who is using a GPU's memory, as the driver counts it."""

import pynvml

from gpuslice.gpu import nvml


def process_memory(gpu_uuid: str) -> dict[int, int]:
    """Bytes held on a GPU by each process, its contexts included; 0 where the driver will not say.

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
