"""The cases of the recurrent layers and of their single steps."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

import jaxgpu
from jaxgpu._selftest.case import (
    Case,
    Input,
    Setting,
    dtype_and_mode,
    integers,
    lax_precision,
    uniform,
)

State: TypeAlias = Any  # An LSTMState, or the one array h.

_GATES = {"lstm": 4, "gru": 3, "elman": 1}
# The error limits for results and for gradients, as in docs/rnn.md.
LIMITS = {
    "float16": (6e-4, 1e-3),
    "bfloat16": (4.8e-3, 8e-3),
    "tf32": (6e-4, 1e-3),
    "highest": (2e-6, 5e-6),
}


def cases(setting: Setting) -> list[Case]:
    """The widths and batches reach each kind of kernel, on the cards that have it."""
    return [
        _layer(setting, "gru", "tf32", steps=256, batch=16, hidden=24, masks="lengths resets"),
        _layer(setting, "lstm", "float16", steps=128, batch=64, hidden=128),
        _layer(setting, "lstm", "highest", steps=24, batch=512, hidden=128, masks="resets"),
        _layer(setting, "gru", "bfloat16", steps=128, batch=64, hidden=256, masks="lengths"),
        _layer(setting, "elman", "tf32", steps=128, batch=32, hidden=512),
        _layer(setting, "lstm", "float16", steps=64, batch=16, hidden=1024, masks="lengths"),
        _layer(setting, "gru", "highest", steps=32, batch=32, hidden=1024),
        _layer(setting, "lstm", "bfloat16", steps=12, batch=1024, hidden=768),
        _stack(_layer(setting, "gru", "highest", steps=128, batch=16, hidden=128, masks="lengths")),
        _steps(setting, "lstm", "float16", steps=32, batch=64, hidden=256),
        _steps(setting, "gru", "tf32", steps=32, batch=256, hidden=128),
        _steps(setting, "elman", "bfloat16", steps=32, batch=64, hidden=1024),
    ]


def _layer(
    setting: Setting, cell: str, kind: str, steps: int, batch: int, hidden: int, masks: str = ""
) -> Case:
    name = f"{cell} {kind} T{steps} B{batch} H{hidden} {masks}".strip()
    if setting.small:
        steps, batch, hidden = 2, 8, 24
    dtype, mode = dtype_and_mode(kind)
    precision = lax_precision(mode)

    def ours(**inputs: Any) -> dict[str, Any]:
        y, final = getattr(jaxgpu, cell)(
            **inputs, time_major=True, precision=mode, implementation=setting.implementation
        )
        return {"y": y, "final": final}

    def plain(
        x: jax.Array,
        weights: jaxgpu.RNNWeights,
        state: State,
        lengths: jax.Array | None = None,
        resets: jax.Array | None = None,
    ) -> dict[str, Any]:
        def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
            from_x, is_valid, reset = inputs
            start = state if reset is None else _where(reset, _zeros(state), state)
            after, y = _cell(cell, from_x, weights, start, precision)
            if is_valid is None:
                return after, y
            return _where(is_valid, after, state), _where(is_valid, y, _zeros(y))

        valid = (
            None if lengths is None else jnp.arange(steps, dtype="int32")[:, None] < lengths[None]
        )
        from_x = _project(cell, x, weights, precision)
        final, y = _scan(step, _cast(state, x.dtype), (from_x, valid, resets), x.dtype)
        return {"y": y, "final": final}

    indices = {
        "lengths": Input((batch,), "int32", integers(0, steps)),
        "resets": _resets(steps, batch),
    }
    arguments = _arguments(cell, dtype, dtype, steps, batch, hidden)
    return Case(name, ours, plain, arguments, {m: indices[m] for m in masks.split()}, *LIMITS[kind])


def _stack(layer: Case) -> Case:
    """The layer twice over, with the same weights and the same first state."""

    def ours(weights: Any, state: State, **inputs: Any) -> dict[str, Any]:
        both = jax.tree.map(lambda part: jnp.stack([part, part]), state)
        return layer.ours(weights=jaxgpu.Layers([weights] * 2), state=both, **inputs)

    def plain(x: jax.Array, **inputs: Any) -> dict[str, Any]:
        lower = layer.plain(x=x, **inputs)
        upper = layer.plain(x=lower["y"], **inputs)
        final = jax.tree.map(lambda *parts: jnp.stack(parts), lower["final"], upper["final"])
        return {"y": upper["y"], "final": final}

    return dataclasses.replace(layer, name=f"{layer.name} stack", ours=ours, plain=plain)


def _steps(setting: Setting, cell: str, kind: str, steps: int, batch: int, hidden: int) -> Case:
    """A loop of single steps, since one alone is quicker than JAX's dispatch.

    Neither side hoists the input's product: a caller of steps gets its inputs one at a time.
    """
    name = f"{cell}_step {kind} T{steps} B{batch} H{hidden} resets"
    if setting.small:
        steps, batch, hidden = 2, 8, 24
    dtype, mode = dtype_and_mode(kind)
    precision = lax_precision(mode)
    options = {"precision": mode, "implementation": setting.implementation}

    def ours(x: jax.Array, weights: Any, state: State, resets: jax.Array) -> dict[str, Any]:
        def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
            x, reset = inputs
            y, state = getattr(jaxgpu, f"{cell}_step")(x, weights, state, reset=reset, **options)
            return state, y

        final, y = _scan(step, state, (x, resets), x.dtype)
        return {"y": y, "final": final}

    def plain(x: jax.Array, weights: Any, state: State, resets: jax.Array) -> dict[str, Any]:
        def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
            x, reset = inputs
            narrow = _cast(weights, x.dtype)  # In the loop, so that gradients add up in float32.
            start = _where(reset, _zeros(state), state)
            return _cell(cell, _project(cell, x, narrow, precision), narrow, start, precision)

        final, y = _scan(step, _cast(state, x.dtype), (x, resets), x.dtype)
        return {"y": y, "final": final}

    # The loop sums the weights' gradients in their own dtype, and 16 bits would miss the limits.
    arguments = _arguments(cell, dtype, "float32", steps, batch, hidden)
    return Case(name, ours, plain, arguments, {"resets": _resets(steps, batch)}, *LIMITS[kind])


def _arguments(
    cell: str, dtype: str, weight_dtype: str, steps: int, batch: int, hidden: int
) -> dict[str, Any]:
    features, columns = min(hidden, 256), _GATES[cell] * hidden
    shapes = (features, columns), (hidden, columns), (columns,), (columns,)
    weights: list[Any] = [Input(shape, weight_dtype, uniform(hidden**-0.5)) for shape in shapes]
    h: Any = Input((batch, hidden), "float32", uniform(1))
    return {
        "x": Input((steps, batch, features), dtype),
        "weights": jaxgpu.RNNWeights(*weights),
        "state": jaxgpu.LSTMState(h, h) if cell == "lstm" else h,
    }


def _resets(steps: int, batch: int) -> Input:
    return Input((steps, batch), "bool", lambda rng, shape: rng.random(shape) < 0.2)


def _scan(step: Any, state: State, inputs: Any, dtype: Any) -> tuple[State, jax.Array]:
    """`lax.scan`, unrolled except for the float64 reference: untimed, it need only compile fast."""
    return lax.scan(step, state, inputs, unroll=1 if dtype == jnp.float64 else 8)


def _project(cell: str, x: jax.Array, weights: Any, precision: str) -> jax.Array:
    """The input's share of the gates, with every bias that can be added beforehand."""
    bias = weights.b_ih if cell == "gru" else weights.b_ih + weights.b_hh
    product = jnp.matmul(x, weights.w_ih, precision=precision)
    return product + jnp.broadcast_to(bias, product.shape)


def _cell(
    cell: str, from_x: jax.Array, weights: Any, state: State, precision: str
) -> tuple[State, jax.Array]:
    """The next state, and the step's output."""
    h = state.h if cell == "lstm" else state
    from_h = jnp.matmul(h, weights.w_hh, precision=precision)
    if cell == "lstm":
        i, f, g, o = jnp.split(from_x + from_h, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state.c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return jaxgpu.LSTMState(h, c), h
    if cell == "gru":
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(from_h + weights.b_hh[None], 3, axis=-1)
        n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
        h = n + jax.nn.sigmoid(x_z + h_z) * (h - n)
    else:
        h = jnp.tanh(from_x + from_h)
    return h, h


def _where(rows: jax.Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(rows[:, None], a, b), chosen, otherwise)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), tree)
