"""Measures a GPU through PyTorch, inside slices. It follows the protocol of `probe`."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gpuslice.commands.selftest.probe import CHUNK, Result, fill, repeat, serve
from gpuslice.selftest import cuda

DEVICE = "cuda"
WIDTH, TOKENS = 512, 128


def _model(device: str = DEVICE) -> Any:
    """Returns a model of four transformer layers, with 13 million parameters."""
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 8, dropout=0.0, batch_first=True) for _ in range(4)]
    return torch.nn.Sequential(*layers).to(device)


def _timed(step: Callable[[], object], seconds: str) -> Callable[[], Result]:
    for _ in range(3):  # libraries load their kernels on first use
        step()
    return lambda: repeat(step, float(seconds))


def memory(most: str) -> Callable[[], Result]:
    """Fills the GPU twice, to show that freed memory returns. PYTORCH_CUDA_ALLOC_CONF picks the allocator."""
    offered = torch.cuda.mem_get_info()[0]  # It makes the context, and nothing else.
    tensors = []

    def allocate() -> bool:
        try:
            tensors.append(torch.empty(CHUNK, dtype=torch.uint8, device=DEVICE))
        except torch.cuda.OutOfMemoryError:
            return False
        return True

    def measure() -> Result:
        fill(allocate, int(most))
        tensors.clear()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return {"offered": offered} | fill(allocate, int(most))

    return measure


def training(seconds: str) -> Callable[[], Result]:
    model, batch = _model(), torch.randn(32, TOKENS, WIDTH, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> object:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return _timed(step, seconds)


def inference(seconds: str) -> Callable[[], Result]:
    torch.set_grad_enabled(False)
    model, request = _model().eval(), torch.randn(4, TOKENS, WIDTH, device=DEVICE)
    return _timed(lambda: model(request).sum().item(), seconds)


def capture(work: Callable[[], Any]) -> tuple[Callable[[], object], Any]:
    """Returns a function that replays `work` as a CUDA graph, and the tensor that holds its answer.

    `work` first runs three times on another stream, so that libraries set themselves up outside the capture.
    """
    aside = torch.cuda.Stream()
    aside.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(aside):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(aside)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        answer = work()

    def replay() -> object:
        captured.replay()
        return work  # The graph reads the tensors that `work` refers to, so they must not be freed.

    return replay, answer


def graph(seconds: str) -> Callable[[], Result]:
    """Captures the model, checks the graph's answer, and then replays it."""
    torch.set_grad_enabled(False)
    model, batch = _model().eval(), torch.randn(64, TOKENS, WIDTH, device=DEVICE)
    expected = model(batch)
    replay, answer = capture(lambda: model(batch))

    def step() -> None:
        for _ in range(4):
            replay()
        torch.cuda.synchronize()

    step()
    torch.testing.assert_close(answer, expected, rtol=1e-2, atol=1e-2)
    return _timed(step, seconds)


def state(size: str, device: str) -> Callable[..., Result]:
    """Keeps `size` bytes of tensors, a model, a graph and pinned memory, for a suspension to preserve.

    It measures how long the `first` call takes, by default a kernel and its result, and then compares every
    byte and every answer. On the CPU, a context on the mock stands in for PyTorch's.
    """
    torch.set_grad_enabled(False)
    stand_in = cuda.Gpu() if device == "cpu" else None
    model, batch = _model(device).eval(), torch.randn(4, TOKENS, WIDTH, device=device)

    def block(seed: int) -> Any:
        generator = torch.Generator(device).manual_seed(seed)
        return torch.randint(1 << 62, (CHUNK // 8,), generator=generator, device=device)

    counter, pinned = torch.zeros(1, device=device), batch.cpu()
    replay, answer = (lambda: None, model(batch)) if stand_in else capture(lambda: model(batch))
    if not stand_in:
        pinned = pinned.pin_memory()

    def outputs() -> list[Any]:
        if not stand_in:
            answer.zero_()
        replay()
        return [model(pinned.to(device, non_blocking=True)).cpu(), answer.cpu()]

    def step() -> object:
        return counter.add_(1).item()

    def allocate() -> None:
        torch.empty(4 * CHUNK, dtype=torch.uint8, device=device)  # More than any block that is cached.
        torch.cuda.empty_cache()

    def in_new_thread() -> None:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()

    calls: dict[str, Callable[[], object]] = {
        "": step,
        "cudaGetDevice": torch.cuda.current_device,
        "cudaDeviceSynchronize": torch.cuda.synchronize,
        "cudaStreamQuery": lambda: torch.cuda.current_stream().query(),
        "cudaMemGetInfo": torch.cuda.mem_get_info,
        "cudaPointerGetAttributes": pinned.is_pinned,
        "cudaMalloc": allocate,
        "cudaGraphLaunch": replay,
        "threading.Thread": in_new_thread,
    }

    def measure(first: str = "") -> Result:
        began = time.monotonic()
        stand_in.synchronize() if stand_in else calls[first]()
        waited = time.monotonic() - began
        kept = all(torch.equal(tensor, block(seed)) for seed, tensor in enumerate(blocks))
        return {"waited": waited, "intact": kept and all(map(torch.equal, outputs(), expected))}

    outputs()  # Libraries choose their kernels on first use.
    expected = outputs()
    blocks = [block(seed) for seed in range(int(size) // CHUNK)]
    if not measure()["intact"]:
        raise RuntimeError("PyTorch's answers differ between runs even with no suspension")
    return measure


if __name__ == "__main__":
    serve({"memory": memory, "training": training, "inference": inference, "graph": graph, "state": state})
