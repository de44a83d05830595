"""The character model's two kinds of layer: jaxgpu's own LSTM, and any cell under jaxgpu.scan.

Both have the same methods. `run` maps x [T, B, D] to [T, B, H], and `run_on_lax_scan` does the same
as one would tune it in plain JAX: with one input product, and an unrolled loop. `start`, `step` and
`scan` write text, one character [D] at a time. Weights are float32, and are cast to x's dtype.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpu
from cells import CELLS, State, Weights, matrix


def best_unroll() -> int:
    return 1 if jax.default_backend() == "cpu" else 8


def cast(weights: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype), weights)


@dataclasses.dataclass(frozen=True)
class StockLSTM:
    implementation: Any
    name = "LSTM"

    def init(self, key: jax.Array, inputs: int, hidden: int) -> jaxgpu.RNNWeights:
        return jaxgpu.RNNWeights.init(key, "lstm", inputs, hidden)

    def run(self, x: jax.Array, weights: jaxgpu.RNNWeights) -> jax.Array:
        return jaxgpu.lstm(x, weights, time_major=True, implementation=self.implementation)[0]

    def run_on_lax_scan(self, x: jax.Array, weights: jaxgpu.RNNWeights) -> jax.Array:
        w = cast(weights, x.dtype)

        def step(state: Any, projection: jax.Array) -> Any:
            h, c = state
            i, f, g, o = jnp.split(projection + h @ w.w_hh, 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zero = jnp.zeros((x.shape[1], w.w_hh.shape[0]), x.dtype)
        projections = x @ w.w_ih + (w.b_ih + w.b_hh)[None, None]
        return jax.lax.scan(step, (zero, zero), projections, unroll=best_unroll())[1]

    def start(self, weights: jaxgpu.RNNWeights, dtype: Any) -> Any:
        return weights.zero_state(())

    def step(self, x: jax.Array, weights: jaxgpu.RNNWeights, state: Any) -> tuple[jax.Array, Any]:
        return jaxgpu.lstm_step(x, weights, state, implementation=self.implementation)

    def scan(self, step: Callable[..., Any], init: Any, xs: Any) -> Any:
        return jax.lax.scan(step, init, xs)


@dataclasses.dataclass(frozen=True)
class ScannedCell:
    """One of CELLS. Its two ways to run differ in nothing but the scan."""

    name: str
    implementation: Any

    def init(self, key: jax.Array, inputs: int, hidden: int) -> Weights:
        cell, keys = CELLS[self.name], jax.random.split(key)
        columns = cell.gates * hidden
        own = cell.init(keys[0], hidden)
        return own | {"w_x": matrix(keys[1], inputs, columns), "b": jnp.zeros(columns)}

    def run(self, x: jax.Array, weights: Weights) -> jax.Array:
        return self.run_on(self.scan, x, weights)

    def run_on_lax_scan(self, x: jax.Array, weights: Weights) -> jax.Array:
        return self.run_on(jax.lax.scan, x, weights)

    def run_on(self, scan: Callable[..., Any], x: jax.Array, weights: Weights) -> jax.Array:
        w = cast(weights, x.dtype)

        def step(state: State, from_x: jax.Array) -> tuple[State, jax.Array]:
            state = CELLS[self.name].step(w, state, from_x)
            return state, state[0]

        start = self.start(w, x.dtype, batch=x.shape[1])
        return scan(step, start, x @ w["w_x"] + w["b"], unroll=best_unroll())[1]

    def start(self, weights: Weights, dtype: Any, batch: int = 1) -> State:
        cell = CELLS[self.name]
        shape = batch, len(weights["b"]) // cell.gates
        return tuple(jnp.full(shape, value, dtype) for value in cell.start)

    def step(self, x: jax.Array, weights: Weights, state: State) -> tuple[jax.Array, State]:
        w = cast(weights, x.dtype)
        state = CELLS[self.name].step(w, state, x[None] @ w["w_x"] + w["b"])
        return state[0][0], state

    def scan(self, step: Callable[..., Any], init: Any, xs: Any, unroll: int = 1) -> Any:
        return jaxgpu.scan(step, init, xs, unroll=unroll, implementation=self.implementation)


Layers = StockLSTM | ScannedCell
