"""A Triton kernel, on PyTorch's tensors."""

import torch
import triton
import triton.language as tl

from benchmarks.hardware.programs import serve_programs
from benchmarks.hardware.programs.torch_program import allocate, total


@triton.jit
def _squared_norms(matrix, norms, columns: tl.constexpr):  # Triton takes annotations for its own types.
    row = tl.program_id(0)
    values = tl.load(matrix + row * columns + tl.arange(0, columns))
    tl.store(norms + row, tl.sum(values * values, axis=0))


def norms(device: str) -> list[float]:
    torch.manual_seed(0)
    matrix, result = torch.randn(16, 1024).to(device), torch.zeros(16, device=device)
    _squared_norms[(16,)](matrix, result, columns=1024)
    torch.testing.assert_close(result, matrix.square().sum(1), rtol=1e-3, atol=0)
    return result.tolist()


if __name__ == "__main__":
    serve_programs([norms], total, allocate)
