"""Both passes as ordinary loops, whose products have the precision that the kernels' have.

XLA runs a single step of these as it would a user's own. For an LSTM with a projection, the loop
compiler makes a kernel of each, with two chained products. They keep the kernels' residuals.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._rnn import cuda, reference, spec
from jaxgpu._rnn.products import summed_over_tokens, xla_precision
from jaxgpu._rnn.reference import State, select, unpadded
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import d, primal
from jaxgpu.ffi.primitive import Names
from jaxgpu.ffi.rnn import GATES


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    return reference.forward(operands, results, config, _products(operands, config))


def backward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    residuals = spec.residual_names(config)
    fixed = {n: v for n, v in operands.items() if n == primal(n) and n not in residuals}
    given = reference.widened(fixed, fixed, config)
    runs = [
        _direction(operands, reference.of_direction(given, r), r, results, config)
        for r in range(fixed["w_hh"].shape[1])
    ]

    def joined(name: str) -> jax.Array:
        parts, like = [run[name] for run in runs], operands[primal(name)]
        if name == "d_x":
            value = jnp.moveaxis(sum(parts[1:], parts[0]), 0, 1 if config.time_major else 2)
        else:
            value = jnp.stack(parts, 2 if name == "d_w_ih" else 1)
        return value.reshape(like.shape).astype(like.dtype)

    return {name: joined(name) for name in results}


def _products(operands: Arrays, config: spec.Config) -> reference.Products:
    rnn = cuda.recurrence(operands, config)
    return reference.Products(rnn.dtype, xla_precision(rnn))


def _direction(
    operands: Arrays, own: Arrays, r: int, results: Names, config: spec.Config
) -> Arrays:
    """Direction `r`'s gradients, with sequences as [T, N, B, ...] and the gates in one axis."""
    products, parts = _products(operands, config), config.state_parts
    slots, before = reference.recalled(operands, own, r, config)
    reverse, resets = reference.order_of(own, r, config)
    d_y = operands.get("d_y")
    if d_y is not None:
        d_y = jnp.moveaxis(d_y[:, :, :, r], 1 if config.time_major else 2, 0)

    def step(carry: tuple[State, State], of_step: Any) -> tuple[Any, Arrays]:
        (d_state, d_reset), (slots, before, d_y, active, reset) = carry, of_step
        d_h = d_state[0] if d_y is None else d_state[0] + d_y.astype(jnp.float32)
        d_h, *d_rest = (unpadded(active, part) for part in (d_h, *d_state[1:]))
        at = jax.tree.map(lambda a: a.astype(jnp.float32), (slots, before))
        (m, *_), back = jax.vjp(functools.partial(reference.activate, config=config), *at)
        d_m = products.times(d_h, own["w_hr"].mT) if "w_hr" in own else d_h
        d_slots, (d_h_before, *d_rest) = back((d_m, *d_rest))

        kept = dict(zip(("d_from_x", "d_from_h"), _unjoined(d_slots, config), strict=True))
        d_before = d_h_before + products.times(kept["d_from_h"], own["w_hh"].mT), *d_rest
        if active is not None:
            d_before = jax.tree.map(functools.partial(select, active), d_before, d_state)
        if reset is not None:
            d_reset = tuple(a + select(reset, b, 0) for a, b in zip(d_reset, d_before, strict=True))
            d_before = tuple(select(~reset, part, 0) for part in d_before)
        if config.cell != "gru":
            del kept["d_from_h"]
        kept |= {"m": m, "d_h": d_h} if "d_w_hr" in results else {}
        return (d_before, d_reset), {name: v.astype(products.dtype) for name, v in kept.items()}

    zeros = tuple(jnp.zeros_like(own[f"initial_{part}"]) for part in parts)
    finals = (operands.get(f"d_final_{part}") for part in parts)
    last = tuple(z if f is None else f[:, r] for z, f in zip(zeros, finals, strict=True))
    steps = slots, before, d_y, own.get("active"), resets
    (d_initial, d_reset), kept = lax.scan(step, (last, zeros), steps, reverse=not reverse)

    def over_tokens(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x.astype(products.dtype).swapaxes(0, 1) for x in (a, b))
        return summed_over_tokens("k,m->km", a, b, products.precision)

    d_from_x, d_from_h = kept["d_from_x"], kept.get("d_from_h", kept["d_from_x"])
    gradients = {
        "d_x": products.times(d_from_x, own["w_ih"].mT),
        "d_w_ih": over_tokens(own["x"], d_from_x),
        "d_w_hh": over_tokens(before[0], d_from_h),
        "d_b_ih": d_from_x.sum((0, 2), jnp.float32),
        "d_b_hh": d_from_h.sum((0, 2), jnp.float32),
    }
    if "d_w_hr" in results:
        gradients["d_w_hr"] = over_tokens(kept["m"], kept["d_h"])
    for part, *values in zip(parts, d_initial, d_reset, strict=True):
        gradients[d(f"initial_{part}")], gradients[d(f"reset_{part}")] = values
    return gradients


def _unjoined(d_slots: jax.Array, config: spec.Config) -> tuple[jax.Array, jax.Array]:
    """The gradients of the two products that make up the pre-activations."""
    if config.cell != "gru":
        return d_slots, d_slots
    r, z, of_x, of_h = jnp.split(d_slots, GATES["gru"] + 1, axis=-1)
    return jnp.concatenate([r, z, of_x], -1), jnp.concatenate([r, z, of_h], -1)
