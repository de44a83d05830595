"""The recurrent op in plain JAX, in float32 (float64 for float64) whatever the precision.

It has two passes. `forward` can also return the residuals that the kernels keep, and `tangent`
finds derivatives from those, without running the recurrence again. Inside both, sequences are
[T, N, B, ...], and the gates lie side by side in one axis, which spares XLA copies in the loops.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._rnn import spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import d, primal, recomputed
from jaxgpu.ffi.primitive import Names
from jaxgpu.ffi.rnn import GATES, SLOTS, pitch_of

State: TypeAlias = tuple[jax.Array, ...]  # (h,) or (h, c)
# (the state before a step, the step's inputs) -> the state after it, what else to keep of it
Cell: TypeAlias = Callable[[State, Any], tuple[State, Arrays]]


class Products(NamedTuple):
    """The dtype and precision in which operands are multiplied. The reference uses `EXACT`."""

    dtype: Any  # What the operands are cast to. None leaves them as they are.
    precision: lax.Precision

    def times(self, rows: jax.Array, weights: jax.Array, wide: bool = True) -> jax.Array:
        """[..., N, B, K] by [N, K, M]. `einsum` would swap the two, at the price of a transpose."""
        groups = rows.ndim - 3
        numbers = (((rows.ndim - 1,), (1,)), ((groups,), (0,)))
        result = None
        if self.dtype is not None:
            rows, weights = rows.astype(self.dtype), weights.astype(self.dtype)
            result = jnp.float32 if wide else self.dtype
        product = lax.dot_general(rows, weights, numbers, self.precision, result)
        return jnp.moveaxis(product, 0, groups)


EXACT = Products(None, lax.Precision.HIGHEST)
_times = EXACT.times


def forward(
    operands: Arrays, results: Names, config: spec.Config, products: Products = EXACT
) -> Arrays:
    """Takes and returns the canonical form of one layer."""
    given, x = widened(operands, operands, config), operands["x"]

    def direction(r: int) -> Arrays:
        own = of_direction(given, r)

        def cell(state: State, from_x: jax.Array) -> tuple[State, Arrays]:
            from_h, wide = products.times(state[0], own["w_hh"], wide=False), state[0].dtype
            slots = _slots(from_x.astype(wide), from_h.astype(wide), own.get("bias"), config)
            values = slots.astype(x.dtype), state[0].astype(x.dtype), *state[1:]
            residuals = zip(spec.residual_names(config), values, strict=True)
            kept = {name: value for name, value in residuals if name in results}
            return _projected(activate(slots, state, config), own.get("w_hr"), products), kept

        return _loop(cell, products.times(own["x"], own["w_ih"], wide=False), own, r, config)

    return _canonical(list(map(direction, range(operands["w_hh"].shape[1]))), operands, config)


def tangent(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    """The tangents of the results, from the operands, the residuals and the operands' tangents.

    It is linear in the tangents, and its transpose is the backward pass. As on CUDA, the weights'
    part is a product over all steps at once, and the loop multiplies only by `w_hh` and `w_hr`.
    """
    names = spec.residual_names(config)
    fixed = {name: v for name, v in operands.items() if name == primal(name) and name not in names}
    tangents = {primal(name): v for name, v in operands.items() if name != primal(name)}
    saved = operands
    if operands["x"].dtype.itemsize < 4:  # 16-bit residuals are too coarse, so recompute them.
        saved = forward(fixed | {"x": fixed["x"].astype(jnp.float32)}, names, config)
    given, moving = widened(fixed, fixed, config), widened(tangents, fixed, config)

    def direction(r: int) -> Arrays:
        own, d_own = of_direction(given, r), of_direction(moving, r)
        slots, before = recalled(saved, own, r, config)

        zero = jnp.zeros_like(slots, shape=(*slots.shape[:3], *own["w_hh"].shape[2:]))
        d_from_x = d_from_h = zero
        if "x" in d_own:
            d_from_x += _times(d_own["x"], own["w_ih"])
        if "w_ih" in d_own:
            d_from_x += _times(own["x"], d_own["w_ih"])
        if "w_hh" in d_own:
            d_from_h = _times(before[0], d_own["w_hh"])
        d_slots = _slots(d_from_x, d_from_h, d_own.get("bias"), config)

        def cell(d_state: State, inputs: Any) -> tuple[State, Arrays]:
            slots, state, d_slots = inputs
            d_from_h = _times(d_state[0], own["w_hh"])
            d_slots += _slots(jnp.zeros_like(d_from_h), d_from_h, None, config)

            def after(slots: jax.Array, state: State, w_hr: jax.Array | None) -> State:
                w_hr = own.get("w_hr") if w_hr is None else w_hr
                return _projected(activate(slots, state, config), w_hr, EXACT)

            at = slots, state, own["w_hr"] if "w_hr" in d_own else None
            return jax.jvp(after, at, (d_slots, d_state, d_own.get("w_hr")))[1], {}

        return _loop(cell, (slots, before, d_slots), d_own, r, config, of_tangents=True)

    outputs = _canonical(list(map(direction, range(fixed["w_hh"].shape[1]))), fixed, config)
    return {d(name): value for name, value in outputs.items()}


def widened(values: Arrays, operands: Arrays, config: spec.Config) -> Arrays:
    """Operands or their tangents as the loop takes them, with every state and the masks."""
    x = operands["x"]
    wide, time_axis = spec.state_dtype(x), 1 if config.time_major else 2
    given = {name: v.astype(wide) for name, v in values.items() if name not in spec.MASKS}
    if biases := [given[name] for name in ("b_ih", "b_hh") if name in given]:
        both = dict.fromkeys(("b_ih", "b_hh"), jnp.zeros_like(biases[0])) | given
        given["bias"] = spec.joined_bias(both | {"x": x}, config)
    for name in [name for name in ("w_ih", "w_hh", "bias") if name in given]:
        given[name] = lax.collapse(given[name], given[name].ndim - 2)
    shapes = spec.result_shapes(operands, config)
    for part in config.state_parts:
        zero = jnp.zeros_like(x, wide, shapes[f"final_{part}"].shape)
        given = {f"initial_{part}": zero, f"reset_{part}": zero} | given

    if "lengths" in operands:
        time = jnp.arange(x.shape[time_axis], dtype=jnp.int32)
        given["active"] = time[:, None, None] < operands["lengths"][None]
    if "resets" in operands:
        given["resets"] = jnp.moveaxis(operands["resets"], time_axis, 0) & given.get("active", True)
    if "x" in given:
        given["x"] = unpadded(given.get("active"), jnp.moveaxis(given["x"], time_axis, 0))
    return given


def of_direction(given: Arrays, r: int) -> Arrays:
    return {
        name: value
        if name in ("x", "active", "resets")
        else lax.index_in_dim(value, r, 2 if name == "w_ih" else 1, keepdims=False)
        for name, value in given.items()
    }


def order_of(own: Arrays, r: int, config: spec.Config) -> tuple[bool, jax.Array | None]:
    """Whether a direction runs in reverse, and the steps before which its state is replaced."""
    reverse, resets = config.reverse or r == 1, own.get("resets")
    if resets is not None and reverse:  # The boundary at t lies before step t - 1.
        resets = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])
    return reverse, resets


def _loop(
    cell: Cell, inputs: Any, own: Arrays, r: int, config: spec.Config, of_tangents: bool = False
) -> Arrays:
    """Runs one direction under its masks, which only select and so also serve for tangents."""
    reverse, resets = order_of(own, r, config)
    initial = tuple(own[f"initial_{part}"] for part in config.state_parts)
    reset_state = tuple(own[f"reset_{part}"] for part in config.state_parts)

    def step(state: State, of_step: Any) -> tuple[State, Arrays]:
        inputs, active, reset = of_step
        if reset is not None:
            state = jax.tree.map(functools.partial(select, reset), reset_state, state)
        after, kept = cell(tuple(unpadded(active, part) for part in state), inputs)
        y = unpadded(active, after[0])
        if active is not None:
            after = jax.tree.map(functools.partial(select, active), after, state)
        return after, kept | {"y": y}

    body = recomputed(step) if of_tangents else step
    steps = inputs, own.get("active"), resets
    is_empty = jax.tree.leaves(inputs)[0].shape[0] == 0
    # With jit disabled, `scan` refuses a sequence of no steps.
    with jax.disable_jit(False) if is_empty else contextlib.nullcontext():
        final, sequences = lax.scan(body, initial, steps, reverse=reverse)
    return sequences | {f"final_{p}": v for p, v in zip(config.state_parts, final, strict=True)}


def _canonical(runs: list[Arrays], operands: Arrays, config: spec.Config) -> Arrays:
    """Joins the directions' results, and lays out the residuals as the kernels do."""
    hidden = operands["w_hh"].shape[-1]
    pitch = pitch_of(hidden)

    def join(name: str) -> jax.Array:
        parts = [run[name] for run in runs]
        if name.startswith("final_"):
            return jnp.stack(parts, axis=1)
        value = jnp.moveaxis(jnp.stack(parts, axis=3), 0, 1 if config.time_major else 2)
        if name == "preactivations":
            value = value.reshape(*value.shape[:-1], SLOTS[config.cell], hidden)
        if name != "y" and (name != "h_before" or "w_hr" not in operands):
            value = jnp.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, pitch - hidden)])
        value = value.swapaxes(-1, -2) if name == "preactivations" else value
        return value if name == "c_before" else value.astype(operands["x"].dtype)

    return {name: join(name) for name in runs[0]}


def recalled(saved: Arrays, own: Arrays, r: int, config: spec.Config) -> tuple[jax.Array, State]:
    """One direction's slots and states before each step, from the residuals."""
    outputs, hidden = own["w_hh"].shape[1], own["w_hh"].shape[2] // GATES[config.cell]

    def recall(name: str) -> jax.Array:
        value = saved[name].swapaxes(-1, -2) if name == "preactivations" else saved[name]
        value = lax.slice_in_dim(value, 0, outputs if name == "h_before" else hidden, axis=-1)
        value = jnp.moveaxis(value, 1 if config.time_major else 2, 0)
        return unpadded(own.get("active"), lax.index_in_dim(value, r, 3, keepdims=False))

    slots, *before = map(recall, spec.residual_names(config))
    return lax.collapse(slots, 3), tuple(before)


def select(mask: jax.Array, chosen: jax.Array, otherwise: jax.Array | int) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, chosen.ndim)), chosen, otherwise)


def unpadded(active: jax.Array | None, value: jax.Array) -> jax.Array:
    """Masking the inputs of a padded step, and not just its results, keeps NaN out of gradients."""
    return value if active is None else select(active, value, 0)


def _slots(
    from_x: jax.Array, from_h: jax.Array, bias: jax.Array | None, config: spec.Config
) -> jax.Array:
    """The pre-activations [..., N, B, S * H]. A GRU keeps the halves of its third gate apart."""
    slots = from_x + from_h
    if config.cell == "gru":
        n = slots.shape[-1] // 3 * 2
        slots = jnp.concatenate([slots[..., :n], from_x[..., n:], from_h[..., n:]], axis=-1)
    return slots if bias is None else slots + jnp.broadcast_to(bias[:, None], slots.shape)


def _projected(state: State, w_hr: jax.Array | None, products: Products) -> State:
    return state if w_hr is None else (products.times(state[0], w_hr), *state[1:])


def activate(slots: jax.Array, state: State, config: spec.Config) -> State:
    """The state after one step of [N, B] rows, before any projection."""
    count = SLOTS[config.cell]
    gates = lax.split(slots, [slots.shape[2] // count] * count, axis=2)
    if config.cell == "tanh":
        return (jnp.tanh(gates[0]),)
    if config.cell == "relu":
        return (jax.nn.relu(gates[0]),)
    if config.cell == "gru":
        r, z = map(jax.nn.sigmoid, gates[:2])
        n = jnp.tanh(gates[2] + r * gates[3])
        return ((1 - z) * n + z * state[0],)

    i, f, g, o = gates
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    if (limit := config.cell_clip) is not None:  # Not `clip`, which halves the gradient at a tie.
        c = jnp.where(c > limit, limit, jnp.where(c < -limit, -limit, c))
    return jax.nn.sigmoid(o) * jnp.tanh(c), c
