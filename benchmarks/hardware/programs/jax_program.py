"""Gradient descent in JAX, whose compiler times its kernels to choose among them."""

import os

import jax
from jax import numpy as jnp

from benchmarks.hardware.programs import serve_programs
from gpuslice.selftest import cuda


def descent(_: str) -> list[float]:
    jax.config.update("jax_default_matmul_precision", "highest")
    inputs, targets, weights = jax.random.normal(jax.random.key(0), (3, 512, 512))

    @jax.jit
    def step(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, slope = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(inputs @ w / 32) - targets) ** 2))(
            weights
        )
        return weights - 1e4 * slope, loss

    losses = []
    for _step in range(8):
        weights, loss = step(weights)
        losses.append(float(loss))
    return losses


def total() -> int:
    """JAX tells the size of its pool, which is a known fraction of the memory that it sees."""
    pool = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    if not pool:  # Not every one of its allocators has a pool.
        return cuda.Gpu().memory()[1]
    fraction = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return round(pool / float(fraction or 0.75))


def allocate(size: int) -> jax.Array:
    return jnp.ones(size, jnp.uint8).block_until_ready()


if __name__ == "__main__":
    serve_programs([descent], total, allocate)
