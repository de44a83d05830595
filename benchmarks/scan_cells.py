"""Recurrent cells in ordinary JAX, each as a user writes it and as a tuned lax.scan."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

import jaxgpu
from scan_case import UNROLL, Arguments, Arrays, Case, Draw, Scan, layer_norm, lstm_gates, sizes_of


class Cell:
    """A step in three parts, of which only `step` needs the state.

    A user has all three in the loop. The tuned peer runs the other two over all steps at once.
    """

    gates = 1
    states = 1

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        """Those besides the input's matrix and bias."""
        return {"w_h": draw.matrix(hidden, self.gates * hidden)}

    def extras(self, draw: Draw, steps: int, batch: int) -> Arrays:
        return {}

    def start(self, w: Arrays, x: jax.Array) -> tuple[jax.Array, ...]:
        return (jnp.zeros((x.shape[1], w["b"].size // self.gates), x.dtype),) * self.states

    def before(self, w: Arrays, x: jax.Array, extras: Arrays) -> Any:
        return x @ w["w_x"] + w["b"]

    def step(self, w: Arrays, state: Any, from_x: Any) -> tuple[Any, jax.Array]:
        raise NotImplementedError

    def after(self, w: Arrays, y: jax.Array) -> jax.Array:
        return y

    def arguments(self, draw: Draw, steps: int, batch: int, inputs: int, hidden: int) -> Arguments:
        columns = self.gates * hidden
        w = {"w_x": draw.matrix(inputs, columns), "b": draw.bias(columns)}
        x = draw.normal(steps, batch, inputs)
        return w | self.weights(draw, hidden), x, self.extras(draw, steps, batch)

    def as_written(self, scan: Scan, w: Arrays, x: jax.Array, extras: Arrays) -> jax.Array:
        def step(state: Any, inputs: Any) -> Any:
            state, y = self.step(w, state, self.before(w, *inputs))
            return state, self.after(w, y)

        return scan(step, self.start(w, x), (x, extras))[1]

    def tuned(self, w: Arrays, x: jax.Array, extras: Arrays) -> jax.Array:
        from_x = jax.vmap(functools.partial(self.before, w))(x, extras)
        step = functools.partial(self.step, w)
        return self.after(w, jax.lax.scan(step, self.start(w, x), from_x, unroll=UNROLL)[1])


class LSTM(Cell):
    gates, states = 4, 2

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        h, c = state
        o, c = lstm_gates(from_x + h @ w["w_h"], c)
        h = o * jnp.tanh(c)
        return (h, c), h


class GRU(Cell):
    gates = 3

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return super().weights(draw, hidden) | {"b_h": draw.bias(3 * hidden)}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        (h,) = state
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(h @ w["w_h"] + w["b_h"], 3, axis=-1)
        z, n = sigmoid(x_z + h_z), jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
        h = (1 - z) * n + z * h
        return (h,), h


class GRUWithResets(GRU):
    """A flag for each row clears the state, as at the start of an episode."""

    def extras(self, draw: Draw, steps: int, batch: int) -> Arrays:
        return {"reset": draw.flags(steps, batch)}

    def before(self, w: Arrays, x: jax.Array, extras: Arrays) -> Any:
        return super().before(w, x, extras), extras["reset"]

    def step(self, w: Arrays, state: Any, from_x: Any) -> Any:
        projection, reset = from_x
        return super().step(w, (jnp.where(reset[:, None], 0, state[0]),), projection)


class ResetFirstGRU(Cell):
    """The reset gate comes before the candidate's product, as in Haiku and RNNoise."""

    gates = 3

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return {"w_rz": draw.matrix(hidden, 2 * hidden), "w_n": draw.matrix(hidden, hidden)}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        (h,) = state
        x_rz, x_n = jnp.split(from_x, [2 * h.shape[-1]], axis=-1)
        r, z = jnp.split(sigmoid(x_rz + h @ w["w_rz"]), 2, axis=-1)
        h = (1 - z) * h + z * jnp.tanh(x_n + (r * h) @ w["w_n"])
        return (h,), h


class LayerNormLSTM(Cell):
    gates, states = 4, 2

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        # At a gain of 1 this cell is chaotic, and no two programs would agree on its gradients.
        norms = {"gain_h": draw.uniform(0.2, 0.3, 4 * hidden), "gain_c": draw.gain(hidden)}
        return super().weights(draw, hidden) | norms | {"b_c": draw.bias(hidden)}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        h, c = state
        o, c = lstm_gates(from_x + layer_norm(h @ w["w_h"], w["gain_h"]), c)
        h = o * jnp.tanh(layer_norm(c, w["gain_c"]) + w["b_c"])
        return (h, c), h


class LayerNormGRU(Cell):
    """One norm spans all three gates, as in DreamerV2."""

    gates = 3

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        norm = {"gain": draw.gain(3 * hidden), "shift": draw.bias(3 * hidden)}
        return super().weights(draw, hidden) | norm

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        (h,) = state
        gates = layer_norm(from_x + h @ w["w_h"], w["gain"]) + w["shift"]
        r, n, z = jnp.split(gates, 3, axis=-1)
        z = sigmoid(z - 1)
        h = z * jnp.tanh(sigmoid(r) * n) + (1 - z) * h
        return (h,), h


class SLSTM(Cell):
    """xLSTM's scalar cell: exponential gates, a normaliser n, a stabiliser m, and four heads."""

    gates, states, heads = 4, 4, 4

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        size = hidden // self.heads
        return {"w_h": draw.matrix(self.heads, size, 4 * size)}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        h, c, n, m = state
        by_head = (len(h), self.heads, -1)
        gates = from_x.reshape(by_head) + jnp.einsum("bhi,hio->bho", h.reshape(by_head), w["w_h"])
        i, f, z, o = (gate.reshape(h.shape) for gate in jnp.split(gates, 4, axis=-1))
        f = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h


class RateNetwork(Cell):
    """Leaky units with noise drawn at each step, and a linear read-out."""

    leak, noise, outputs = 0.2, 0.05, 3

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return super().weights(draw, hidden) | {"w_out": draw.matrix(hidden, self.outputs)}

    def extras(self, draw: Draw, steps: int, batch: int) -> Arrays:
        return {"key": draw.keys(steps)}

    def before(self, w: Arrays, x: jax.Array, extras: Arrays) -> jax.Array:
        drive = super().before(w, x, extras)
        noise = jax.random.normal(extras["key"], drive.shape, jnp.float32)
        return drive + self.noise * noise.astype(x.dtype)

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        (v,) = state
        v += self.leak * (from_x + jnp.tanh(v) @ w["w_h"] - v)
        return (v,), v

    def after(self, w: Arrays, y: jax.Array) -> jax.Array:
        return jnp.tanh(y) @ w["w_out"]


@jax.custom_jvp
def spike(v: jax.Array) -> jax.Array:
    return (v > 0).astype(v.dtype)


@spike.defjvp
def fast_sigmoid_surrogate(primals: Any, tangents: Any) -> Any:
    (v,), (d_v,) = primals, tangents
    return spike(v), d_v / (1 + 10 * jnp.abs(v)) ** 2


class SpikingLayer(Cell):
    """Leaky integrate-and-fire units, each with its own decay. A spike subtracts the threshold."""

    states = 2

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return super().weights(draw, hidden) | {"decay": draw.uniform(0.8, 0.95, hidden)}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        v, spikes = state
        v = w["decay"] * v + from_x + spikes @ w["w_h"] - jax.lax.stop_gradient(spikes)
        spikes = spike(v - 1)
        return (v, spikes), spikes


class PeepholeLSTM(Cell):
    """The gates see c, and h is projected to half of c's width."""

    gates = 4

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return {
            "w_h": draw.matrix(hidden // 2, 4 * hidden),
            "w_p": draw.matrix(hidden, hidden // 2),
            **{name: draw.bias(hidden) for name in ("p_i", "p_f", "p_o")},
        }

    def start(self, w: Arrays, x: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros((x.shape[1], width), x.dtype) for width in w["w_p"].shape[::-1])

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        h, c = state
        i, f, g, o = jnp.split(from_x + h @ w["w_h"], 4, axis=-1)
        c = sigmoid(f + w["p_f"] * c) * c + sigmoid(i + w["p_i"] * c) * jnp.tanh(g)
        h = (sigmoid(o + w["p_o"] * c) * jnp.tanh(c)) @ w["w_p"]
        return (h, c), h


class MinGRU(Cell):
    """The gates do not see the state, so the recurrence is linear."""

    gates = 2

    def weights(self, draw: Draw, hidden: int) -> Arrays:
        return {}

    def step(self, w: Arrays, state: Any, from_x: jax.Array) -> Any:
        z, n = jnp.split(from_x, 2, axis=-1)
        z = sigmoid(z)
        h = (1 - z) * state[0] + z * n
        return (h,), h


def associative_min_gru(w: Arrays, x: jax.Array, extras: Arrays) -> jax.Array:
    def compose(first: Any, second: Any) -> Any:
        return first[0] * second[0], second[0] * first[1] + second[1]

    z, n = jnp.split(x @ w["w_x"] + w["b"], 2, axis=-1)
    z = sigmoid(z)
    return jax.lax.associative_scan(compose, (1 - z, z * n))[1]


def stock_layer(layer: Callable[..., Any], w: Arrays, x: jax.Array, extras: Arrays) -> jax.Array:
    b_h = w.get("b_h", jnp.zeros_like(w["b"]))
    return layer(x, jaxgpu.RNNWeights(w["w_x"], w["w_h"], w["b"], b_h), time_major=True)[0]


def case(name: str, cell: Cell, *sizes: int, **peers: Callable[..., Any]) -> Case:
    peers = {"scan": cell.tuned, **peers}
    return Case(name, sizes_of(*sizes), cell.arguments, cell.as_written, peers)


CELLS = [  # T, B, D, H
    case("gru-resets", GRUWithResets(), 128, 32, 128, 128),
    case("gru-reset-first", ResetFirstGRU(), 256, 32, 256, 256),
    case("layernorm-lstm", LayerNormLSTM(), 256, 32, 256, 256),
    case("layernorm-gru", LayerNormGRU(), 256, 16, 512, 512),
    case("slstm", SLSTM(), 512, 16, 512, 512),
    case("rate-network", RateNetwork(), 500, 64, 20, 200),
    case("spiking", SpikingLayer(), 256, 128, 140, 128)._replace(discrete=True),
    case("peephole-lstm", PeepholeLSTM(), 200, 32, 80, 512),
    case("mingru", MinGRU(), 1024, 16, 256, 512, associative_scan=associative_min_gru),
]
STOCK = [
    *(
        case(name, LSTM(), *sizes, layer=functools.partial(stock_layer, jaxgpu.lstm))
        for name, sizes in {
            "stock-lstm": (256, 32, 256, 256),
            "stock-lstm-wide": (128, 32, 1024, 1024),
            "stock-lstm-batched": (32, 512, 1024, 1024),
            "stock-lstm-widest": (32, 32, 2816, 2816),
        }.items()
    ),
    case("stock-gru", GRU(), 256, 32, 256, 256, layer=functools.partial(stock_layer, jaxgpu.gru)),
]
