"""JAX's program. Its compiler times the candidates for each convolution and product."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from vcuda.kit.programs import Program
from vcuda.kit.programs.harness import profiled

# JAX takes three quarters of the card as it starts, and a step runs two such processes.
os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.4"
os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # its older name: both together are refused
jax.config.update("jax_default_matmul_precision", "highest")


def sees_a_card() -> bool:
    return bool(jax.default_backend() == "gpu")


def convolutions(device: str) -> Program:
    # Where its plugin fails, JAX carries on with the CPU. Naming the device makes that an error.
    place = jax.devices(device)[0]
    batch, side = (32, 64) if device == "cuda" else (2, 8)
    keys = iter(jax.random.split(jax.random.key(0), 6))
    images = jax.random.normal(next(keys), (batch, 32, side, side))
    shapes = [(64, 32, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3), (128, 128, 3, 3), (128, 256)]
    weights = [0.05 * jax.random.normal(next(keys), shape) for shape in shapes]

    def loss_of(weights: Any, images: Any) -> Any:
        for kernel in weights[:-1]:
            images = jnp.tanh(jax.lax.conv(images, kernel, (1, 1), "SAME"))
        return jnp.mean((jnp.tanh(images.mean((2, 3)) @ weights[-1]) - 0.5) ** 2)

    def step(weights: Any, images: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, images)
        return loss, [old - 0.1 * slope for old, slope in zip(weights, gradients, strict=True)]

    compiled_step = jax.jit(step)

    def run() -> float:
        loss, weights[:] = compiled_step(weights, images)
        return float(loss)

    return Program(run, lambda: place.memory_stats()["bytes_limit"], profiled(run, sync=True))
