"""CuPy, with cuBLAS, cuFFT and kernels that it compiles as it runs."""

import cupy
import numpy as np

from benchmarks.hardware.programs import serve_programs


def algebra(_: str) -> list[float]:
    matrix = cupy.asarray(np.random.default_rng(0).random((512, 512), dtype=np.float32))
    spectrum = cupy.abs(cupy.fft.rfft(matrix @ matrix.T))
    return spectrum.sum(axis=0)[:8].tolist()


def total() -> int:
    return cupy.cuda.runtime.memGetInfo()[1]


def allocate(size: int) -> object:
    return cupy.ones(size, dtype=cupy.uint8)


if __name__ == "__main__":
    serve_programs([algebra], total, allocate)
