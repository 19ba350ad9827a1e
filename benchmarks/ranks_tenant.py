"""The programs of the ranks benchmark. They run on MPI's own Python, and need nothing but mpi4py.

ranks_tenant.py rank COUNTER|- STEPS:MS,MS,...[:LATE] ...
ranks_tenant.py neighbour SEED|idle

A rank runs phases of so many steps, with each rank's GPU time in a step. Given a file to count in, it ends
each step with a kernel that spins until its peers' have begun, as NCCL's do. The last rank begins a
phase LATE seconds after the others.

Rank 0 prints the monotonic time at which the job began, and then at which each step ended. Both stay
until they are terminated, so that their slices can still be read.
"""

import ctypes
import mmap
import random
import signal
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path

from gpuslice.selftest.cuda import Gpu, call, handle

_KERNEL = 0.001
_NEIGHBOURS_KERNELS = 0.0005, 0.005
_NAP = 0.0005


def _collective(path: Path, ranks: int) -> Callable[[], None]:
    with path.open("r+b") as file:
        counter = ctypes.c_uint32.from_buffer(mmap.mmap(file.fileno(), 0))
    kernel = handle(
        "cuModuleGetFunction", handle("cuModuleLoadData", b"the mock loads anything"), b"ncclMeet"
    )
    target = ctypes.c_uint32()
    values = ctypes.c_uint64(10_000), ctypes.pointer(counter), target

    def launch() -> None:
        target.value += ranks
        parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)

    return launch


def rank(counter: str, phases: list[str]) -> None:
    from mpi4py import MPI

    world, gpu = MPI.COMM_WORLD, Gpu()
    collective = None if counter == "-" else _collective(Path(counter), world.size)

    def allreduce() -> None:
        """MPI's own wait would spin."""
        ranks = array("i", [0])
        request = world.Iallreduce(array("i", [1]), ranks)
        while not request.Test():
            time.sleep(_NAP)
        assert ranks[0] == world.size
        if world.rank == 0:
            print(time.monotonic(), flush=True)

    allreduce()
    for phase in phases:
        steps, loads, *late = phase.split(":")
        if late and world.rank == world.size - 1:
            time.sleep(float(late[0]))
        kernels = round(float(loads.split(",")[world.rank]) / 1000 / _KERNEL)
        for _ in range(int(steps)):
            for _ in range(kernels):
                gpu.spin(_KERNEL)
            if collective:
                collective()
            gpu.synchronize()
            allreduce()
    signal.pause()


def neighbour(seed: str) -> None:
    chance, gpu = random.Random(seed), Gpu()
    print("ready", flush=True)
    if seed == "idle":
        signal.pause()
    while True:
        for _ in range(40):
            gpu.spin(chance.uniform(*_NEIGHBOURS_KERNELS))
        gpu.synchronize()


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        rank(sys.argv[2], sys.argv[3:])
    else:
        neighbour(sys.argv[2])
