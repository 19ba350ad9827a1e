"""Keeps data on a GPU and works in bursts, as a notebook does, so that a suspension has something to lose."""

import ctypes
import random
import time
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

from gpuslice.selftest import cuda

_BLOCK = 1 << 20
_KERNEL = 0.002


class Notebook:
    """Allocates `size` bytes, and writes a pattern to `fill` of them, in blocks that are spread over all.

    Only what is written takes the host's memory on the mock. A count of the bursts is kept on the GPU too.
    """

    def __init__(self, gpu: cuda.Gpu, size: int, fill: int, seed: int = 0) -> None:
        self._gpu = gpu
        self._size, self._fill = size, min(fill, size)
        self._pattern = random.Random(seed).randbytes(min(self._fill, _BLOCK))
        self._data = gpu.allocate(size).value or 0
        self._counter = gpu.allocate(8)
        self.bursts = 0
        for address, block in self._blocks():
            cuda.call("cuMemcpyHtoD", address, block, c_size_t(len(block)))
        self._store_count()

    def burst(self, seconds: float) -> tuple[float, bool]:
        """Checks the data, and works for so long.

        Returns the seconds that its first call took, and whether the data and the count were as it left them.
        """
        count, start = c_uint64(), time.monotonic()
        cuda.call("cuMemcpyDtoH", byref(count), self._counter, c_size_t(8))
        waited = time.monotonic() - start
        intact = count.value == self.bursts and all(_holds(*block) for block in self._blocks())
        kernels = max(1, round(seconds / _KERNEL))
        for _ in range(kernels):
            self._gpu.spin(seconds / kernels)
        self.bursts += 1
        self._store_count()
        return waited, intact

    def _blocks(self) -> Iterator[tuple[c_void_p, bytes]]:
        """Yields each block's address and contents. No two are alike, so blocks that change places show."""
        length = len(self._pattern)
        count = self._fill // length
        for index in range(count):
            offset = (self._size - length) * index // max(count - 1, 1)
            turn = index % length
            yield c_void_p(self._data + offset), self._pattern[turn:] + self._pattern[:turn]

    def _store_count(self) -> None:
        cuda.call("cuMemcpyHtoD", self._counter, byref(c_uint64(self.bursts)), c_size_t(8))
        self._gpu.synchronize()


def _holds(address: c_void_p, block: bytes) -> bool:
    found = ctypes.create_string_buffer(len(block))
    cuda.call("cuMemcpyDtoH", found, address, c_size_t(len(block)))
    return found.raw == block
