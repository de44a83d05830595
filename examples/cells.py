"""Recurrent cells in plain JAX, for `char_lstm.py --cell`. Nothing here knows of jaxgpu.

To try a cell of your own, write its two functions and add it to CELLS.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid

Weights = dict[str, jax.Array]
State = tuple[jax.Array, ...]  # Each is [B, H]. The first is the cell's output.


class Cell(NamedTuple):
    gates: int  # A step receives x @ w_x + b, which is this many times H wide.
    start: tuple[float, ...]  # What each state is filled with at first.
    init: Callable[[jax.Array, int], Weights]  # From a key and H. It leaves out w_x and b.
    step: Callable[[Weights, State, jax.Array], State]


def matrix(key: jax.Array, *shape: int) -> jax.Array:
    bound = shape[-2] ** -0.5
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


def layer_norm(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide -= wide.mean(-1, keepdims=True)
    wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * gain + shift


def init_layer_norm_lstm(key: jax.Array, hidden: int) -> Weights:
    return {
        "w_h": matrix(key, hidden, 4 * hidden),
        "gain": jnp.ones(4 * hidden),
        "shift": jnp.zeros(4 * hidden),
        "c_gain": jnp.ones(hidden),
        "c_shift": jnp.zeros(hidden),
    }


def layer_norm_lstm(w: Weights, state: State, from_x: jax.Array) -> State:
    """An LSTM with one norm over its gates, and one over c."""
    h, c = state
    i, f, g, o = jnp.split(layer_norm(from_x + h @ w["w_h"], w["gain"], w["shift"]), 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(layer_norm(c, w["c_gain"], w["c_shift"])), c


def init_slstm(key: jax.Array, hidden: int) -> Weights:
    heads = math.gcd(hidden, 4)
    return {"w_h": matrix(key, heads, hidden // heads, 4 * hidden // heads)}


def slstm(w: Weights, state: State, from_x: jax.Array) -> State:
    """xLSTM's scalar cell: heads, and exponential gates with a normaliser n and a stabiliser m.

    n starts at 1, and then never falls below it.
    """
    h, c, n, m = state
    by_head = (len(h), len(w["w_h"]), -1)
    gates = from_x.reshape(by_head) + jnp.einsum("bki,kio->bko", h.reshape(by_head), w["w_h"])
    i, f, z, o = (gate.reshape(h.shape) for gate in jnp.split(gates, 4, axis=-1))
    f = log_sigmoid(f) + m
    m = jnp.maximum(f, i)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    return sigmoid(o) * c / n, c, n, m


def init_reset_first_gru(key: jax.Array, hidden: int) -> Weights:
    keys = jax.random.split(key)
    return {"w_rz": matrix(keys[0], hidden, 2 * hidden), "w_n": matrix(keys[1], hidden, hidden)}


def reset_first_gru(w: Weights, state: State, from_x: jax.Array) -> State:
    """The GRU of Haiku and RNNoise, whose reset gate comes before the candidate's product."""
    (h,) = state
    x_rz, x_n = jnp.split(from_x, [2 * h.shape[-1]], axis=-1)
    r, z = jnp.split(sigmoid(x_rz + h @ w["w_rz"]), 2, axis=-1)
    return ((1 - z) * h + z * jnp.tanh(x_n + (r * h) @ w["w_n"]),)


CELLS = {
    "layer-norm-lstm": Cell(4, (0, 0), init_layer_norm_lstm, layer_norm_lstm),
    "slstm": Cell(4, (0, 0, 1, 0), init_slstm, slstm),
    "reset-first-gru": Cell(3, (0,), init_reset_first_gru, reset_first_gru),
}
