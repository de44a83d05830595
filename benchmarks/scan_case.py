"""The record of one loop that benchmarks/scan.py times, and what such loops are built from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Scan = Callable[..., Any]  # lax.scan, or a function that takes the same arguments.
Arrays = dict[str, Any]
Arguments = tuple[Arrays, Any, Arrays]  # The weights, x, and the inputs that have no gradient.

UNROLL = 8  # Steps in each turn of a tuned lax.scan.


class Draw:
    """Makes seeded NumPy arrays in one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.rng, self.dtype = np.random.default_rng(0), jnp.dtype(dtype)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32).astype(self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(self.dtype)

    def matrix(self, *shape: int) -> np.ndarray:
        bound = shape[-2] ** -0.5
        return self.uniform(-bound, bound, *shape)

    def bias(self, *shape: int) -> np.ndarray:
        return self.uniform(-0.1, 0.1, *shape)

    def gain(self, *shape: int) -> np.ndarray:
        return self.uniform(0.9, 1.1, *shape)

    def flags(self, *shape: int) -> np.ndarray:
        return self.rng.random(shape) < 0.1

    def keys(self, count: int) -> np.ndarray:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)


class Case(NamedTuple):
    name: str
    sizes: Mapping[str, int]  # At least steps, batch, inputs and hidden.
    arguments: Callable[..., Arguments]  # From a Draw, and the sizes by name.
    model: Callable[..., Any]  # As a user writes it. It takes a scan, then the arguments.
    peers: Mapping[str, Callable[..., Any]]  # The same function tuned. "scan" is always here.
    trains: bool = True
    discrete: bool = False  # Rounding may flip a spike or a sample, and with it all later steps.

    def data(self, dtype: Any = "float32", **sizes: int) -> Arguments:
        return self.arguments(Draw(dtype), **{**self.sizes, **sizes})

    def build(
        self, scan: Scan, dtype: Any = "float32", **sizes: int
    ) -> tuple[Callable[..., Any], Arguments]:
        """The model on `scan`, and its arguments. Sizes that are not given are the benchmark's."""
        return lambda *arguments: self.model(scan, *arguments), self.data(dtype, **sizes)


def sizes_of(steps: int, batch: int, inputs: int, hidden: int, **more: int) -> dict[str, int]:
    return {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden, **more}


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    scale = jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-4)
    return (wide * scale).astype(x.dtype) * gain


def layer_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return rms_norm(x - x.mean(-1, keepdims=True), gain)


def lstm_gates(gates: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output gate, and the next c."""
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    return jax.nn.sigmoid(o), jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
