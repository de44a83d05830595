"""A small LSTM with a projection, as a plain LSTM that has one product a step.

Its output is h = m @ w_hr, where m is what a plain LSTM would put out. So h @ w_hh equals
m @ (w_hr @ w_hh): the loop can carry m, with one product a step, and h follows afterwards. A state
that the caller gives is no m's projection. It joins the input instead, at the step that reads it.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import max_dim
from jax.custom_derivatives import SymbolicZero

from jaxgpu import _precision
from jaxgpu._gemm.api import matmul
from jaxgpu._rnn import op, reference, spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import RESIDUALS, d, recomputed
from jaxgpu.ffi.primitive import Names

# The most units whose weights fit in a cluster, and the most whose weights fit in L2.
_MOST_UNITS, _MOST_STREAMED_UNITS = 512, 2560
# The axis of directions in each operand, or None if it has none. For those not listed it is 1.
_AXIS_OF_DIRECTIONS = {"w_ih": 2, "x": None, "lengths": None, "resets": None}


def is_quicker(operands: Arrays, config: spec.Config) -> bool:
    """Whether folding `w_hr` into `w_hh` beats the op's own two chained products a step."""
    hidden, outputs = operands["w_hr"].shape[2:]
    steps, rows = operands["x"].shape[1:3][:: 1 if config.time_major else -1]
    if any(map(jax.export.is_symbolic_dim, (*operands["x"].shape, hidden, outputs))):
        return True
    if steps == 1:
        return config.implementation is not None
    most_units = _MOST_UNITS if rows <= spec.MOST_CHAINED_ROWS else _MOST_STREAMED_UNITS
    return bool(steps == 0 or hidden <= most_units or 2 * outputs > hidden)


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    """Takes and returns the canonical form, with one group."""
    return _by_direction(_one_direction, operands, results, config)


def off_cuda(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    """The reference, which keeps for its derivatives just what `forward` does.

    Outside jit, a program holds the residuals of the branches for all back ends. JAX gives those
    of one shape and dtype the same array, so these cost a GPU no memory.
    """
    return _by_direction(_by_reference, operands, results, config)


def _by_direction(
    run: Callable[[Arrays, spec.Config], Arrays],
    operands: Arrays,
    results: Names,
    config: spec.Config,
) -> Arrays:
    def direction(r: int) -> Arrays:
        own = {}
        for name, value in operands.items():
            axis = _AXIS_OF_DIRECTIONS.get(name, 1)
            own[name] = value if axis is None else lax.slice_in_dim(value, r, r + 1, axis=axis)
        return run(own, dataclasses.replace(config, reverse=config.reverse or r == 1))

    runs = [direction(r) for r in range(operands["w_hh"].shape[1])]
    return {
        name: jnp.concatenate([run[name] for run in runs], 3 if name == "y" else 1)
        for name in results
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _by_reference(given: Arrays, config: spec.Config) -> Arrays:
    return reference.forward(given, (), config)


@functools.partial(_by_reference.defjvp, symbolic_zeros=True)
def _by_reference_jvp(
    config: spec.Config, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[Arrays, Arrays]:
    (given,), names = primals, spec.residual_names(config)
    outputs = reference.forward(given, names, config)
    h, c = outputs["h_before"], outputs["c_before"]  # `forward` keeps an h that is as wide as c.
    more = max_dim(c.shape[-1] - h.shape[-1], 0)
    outputs["h_before"] = jnp.pad(h, [(0, 0)] * (h.ndim - 1) + [(0, more)])
    saved = {name: checkpoint_name(outputs.pop(name), RESIDUALS) for name in names}
    moving = {
        d(name): tangent
        for name, tangent in tangents[0].items()
        if name not in spec.MASKS and not isinstance(tangent, SymbolicZero)
    }
    # Without `recomputed`, JAX would store values derived from the residuals in place of them.
    d_outputs = recomputed(lambda some: reference.tangent(some, (), config))(given | saved | moving)
    return outputs, {name: d_outputs[d(name)] for name in outputs}


def _one_direction(given: Arrays, config: spec.Config) -> Arrays:
    x, w_hr, w_hh = given["x"], given["w_hr"][0, 0], given["w_hh"][0, 0].astype(jnp.float32)
    outputs, gates, hidden = w_hh.shape
    steps = x.shape[1 if config.time_major else 2]
    exact = config.precision if config.precision in _precision.ACCURATE_MODES else "highest"

    def times(a: jax.Array, b: jax.Array, precision: str) -> jax.Array:
        if a.dtype != b.dtype:  # Widen both: narrowing a float32 weight would narrow its gradient.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        # Our matmul needs a known K, and these rows are the K of b's gradient.
        if any(map(jax.export.is_symbolic_dim, a.shape)):
            return jnp.matmul(a, b, precision="default" if precision == "tf32" else "highest")
        return matmul(a, b, precision=precision, implementation=config.implementation)

    plain = {name: v for name, v in given.items() if name not in ("w_hr", "initial_h", "reset_h")}
    if steps == 1:  # A single step never feeds an m back, so the folded weights are not needed.
        folded = jnp.zeros_like(w_hh, shape=(hidden, gates * hidden))
    else:
        folded = times(w_hr, w_hh.reshape(outputs, gates * hidden), exact)
    plain["w_hh"] = folded.reshape(1, 1, hidden, gates, hidden)
    if "initial_h" in given or "reset_h" in given:
        plain["x"] = jnp.concatenate([x, _states_given(given, config).astype(x.dtype)], axis=-1)
        plain["w_ih"] = jnp.concatenate(
            [given["w_ih"].astype(jnp.float32), w_hh[None, :, None]], axis=1
        )
    ran = op.forward(plain, ("y", "final_h", "final_c"), config)

    is_exact = x.dtype == jnp.float32 and exact == config.precision
    y = times(ran["y"], w_hr, exact if is_exact else "tf32").astype(x.dtype)
    if "lengths" in given:  # y is already zero past each length, but its cotangent may be NaN.
        y = jnp.where(jnp.less(*_times_and_lengths(given, config))[..., None, None], y, 0)
    h = times(ran["final_h"], w_hr, exact)
    if "initial_h" in given:
        h = jnp.where(_lengths(given, config)[:, None, :, None] > 0, h, given["initial_h"])
    return ran | {"y": y, "final_h": h}


def _lengths(given: Arrays, config: spec.Config) -> jax.Array:
    """The number of valid steps in each row, as [1, B]."""
    _, *tokens, _ = given["x"].shape
    steps, rows = tokens if config.time_major else tokens[::-1]
    full = jnp.full((1, rows), steps, jnp.int32)
    return jnp.minimum(given["lengths"], full) if "lengths" in given else full


def _times_and_lengths(given: Arrays, config: spec.Config) -> tuple[jax.Array, jax.Array]:
    """Each token's time and its row's length. Both broadcast to x's shape less its last axis."""
    time_axis = 1 if config.time_major else 2
    time = lax.broadcasted_iota(jnp.int32, given["x"].shape[:3], time_axis)
    return time, jnp.expand_dims(_lengths(given, config), time_axis)


def _states_given(given: Arrays, config: spec.Config) -> jax.Array:
    """[..., P]: the h that a step starts from, where that is the caller's, and otherwise zero."""
    time_axis = 1 if config.time_major else 2
    time, lengths = _times_and_lengths(given, config)

    def where(mask: jax.Array, name: str, otherwise: jax.Array | int) -> jax.Array:
        state = jnp.expand_dims(given[name][:, 0], time_axis) if name in given else 0
        return jnp.where(mask[..., None], state, otherwise)

    states = where(time == (lengths - 1 if config.reverse else 0), "initial_h", 0)
    if "resets" not in given:
        return states
    resets = given["resets"]
    if config.reverse:  # The boundary at t lies before step t - 1.
        resets = jnp.roll(resets, -1, time_axis) & (time + 1 < lengths)
    return where(resets, "reset_h", states)
