"""A Numba kernel. Numba calls the driver API itself, with no CUDA runtime between."""

import numpy as np

from benchmarks.hardware.programs import serve_programs

# numba-cuda 0.30 compiles nothing without this alias, which NumPy 2.5 has dropped.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402


@cuda.jit
def _square(numbers: np.ndarray) -> None:
    index = cuda.grid(1)
    if index < numbers.size:
        numbers[index] *= numbers[index]


def squares(_: str) -> list[float]:
    numbers = cuda.to_device(np.arange(2, 66, dtype=np.float32))
    _square[2, 32](numbers)
    return numbers.copy_to_host()[::8].tolist()


def total() -> int:
    return int(cuda.current_context().get_memory_info().total)


def allocate(size: int) -> object:
    return cuda.device_array(size, dtype=np.uint8)


if __name__ == "__main__":
    serve_programs([squares], total, allocate)
