"""The recurrent op in plain JAX, in float32 (float64 for float64) whatever the precision."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._rnn import spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Names

State: TypeAlias = tuple[jax.Array, ...]  # (h,) or (h, c)

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    """Takes and returns the canonical form."""
    x = operands["x"]
    wide = spec.state_dtype(x)
    given = {
        name: value if name in ("lengths", "resets") else value.astype(wide)
        for name, value in operands.items()
    }
    if "b_ih" in operands:
        given["bias"] = spec.joined_bias(operands, config)
    shapes = spec.result_shapes(operands, config)
    for part in config.state_parts:
        zero = jnp.zeros_like(given["x"], shape=shapes[f"final_{part}"].shape)
        given = {f"initial_{part}": zero, f"reset_{part}": zero} | given

    runs = [_direction(given, r, config) for r in range(operands["w_hh"].shape[1])]
    outputs = {"y": jnp.stack([y for y, _ in runs], axis=3).astype(x.dtype)}
    for i, part in enumerate(config.state_parts):
        outputs[f"final_{part}"] = jnp.stack([state[i] for _, state in runs], axis=1)
    return outputs


def _direction(given: Arrays, r: int, config: spec.Config) -> tuple[jax.Array, State]:
    """Runs one direction. In here, sequences are [T, N, B, ...]."""
    time_axis = 1 if config.time_major else 2
    reverse = config.reverse or r == 1
    x = jnp.moveaxis(given["x"], time_axis, 0)
    steps = x.shape[0]

    # Masking the inputs of a padded step, and not just its results, keeps NaN out of gradients.
    active = None
    if "lengths" in given:
        active = jnp.arange(steps, dtype=jnp.int32)[:, None, None] < given["lengths"][None]
        x = _select(active, x, 0)

    resets = None
    if "resets" in given:
        resets = jnp.moveaxis(given["resets"], time_axis, 0)
        if active is not None:
            resets &= active
        if reverse:  # The boundary at t lies before step t - 1.
            resets = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])

    weights: Arrays = {
        name: given[name][:, r] for name in ("w_hh", "w_hr", "bias") if name in given
    }
    initial = tuple(given[f"initial_{part}"][:, r] for part in config.state_parts)
    reset_state = tuple(given[f"reset_{part}"][:, r] for part in config.state_parts)

    def step(
        state: State, inputs: tuple[jax.Array, jax.Array | None, jax.Array | None]
    ) -> tuple[State, jax.Array]:
        projection, active, reset = inputs
        if reset is not None:
            state = jax.tree.map(functools.partial(_select, reset), reset_state, state)
        if active is None:
            after = _cell(projection, state, weights, config)
            return after, after[0]
        after = _cell(projection, tuple(_select(active, s, 0) for s in state), weights, config)
        held = jax.tree.map(functools.partial(_select, active), after, state)
        return held, _select(active, after[0], 0)

    projections = _einsum("tnbd,ndgh->tnbgh", x, given["w_ih"][:, :, r])
    if steps == 0:  # Which `scan` refuses under `disable_jit`.
        final, y = initial, jnp.zeros_like(x, shape=(0, *initial[0].shape))
    else:
        final, y = lax.scan(step, initial, (projections, active, resets), reverse=reverse)
    return jnp.moveaxis(y, 0, time_axis), final


def _select(mask: jax.Array, chosen: jax.Array, otherwise: jax.Array | int) -> jax.Array:
    return jnp.where(mask[..., None], chosen, otherwise)


def _cell(projection: jax.Array, state: State, weights: Arrays, config: spec.Config) -> State:
    """One step of [N, B] rows."""
    from_x = jnp.unstack(projection, axis=2)
    from_h = jnp.unstack(_einsum("nbp,npgh->nbgh", state[0], weights["w_hh"]), axis=2)
    if config.cell == "gru":
        slots = [from_x[0] + from_h[0], from_x[1] + from_h[1], from_x[2], from_h[2]]
    else:
        slots = [a + b for a, b in zip(from_x, from_h, strict=True)]
    if "bias" in weights:
        slots = [slot + weights["bias"][:, None, s] for s, slot in enumerate(slots)]

    if config.cell == "tanh":
        return (jnp.tanh(slots[0]),)
    if config.cell == "relu":
        return (jax.nn.relu(slots[0]),)
    if config.cell == "gru":
        r, z = map(jax.nn.sigmoid, slots[:2])
        n = jnp.tanh(slots[2] + r * slots[3])
        return ((1 - z) * n + z * state[0],)

    i, f, g, o = slots
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    if (limit := config.cell_clip) is not None:  # Not `clip`, which halves the gradient at a tie.
        c = jnp.where(c > limit, limit, jnp.where(c < -limit, -limit, c))
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    if "w_hr" in weights:
        h = _einsum("nbh,nhp->nbp", h, weights["w_hr"])
    return h, c
