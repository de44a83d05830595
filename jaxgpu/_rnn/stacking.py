"""Runs a sequence or a step through a stack of layers, whose states lie on a leading axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpu import _checks
from jaxgpu._rnn import checks, layer
from jaxgpu._rnn.spec import Config
from jaxgpu._rnn.weights import Layers, LSTMState

Between = Callable[[jax.Array], jax.Array]


def run(
    config: Config,
    x: jax.Array,
    layers: Layers,
    state: Any,
    reset_state: Any,
    lengths: Any,
    resets: Any,
    between: Between | None = None,
) -> layer.Outputs:
    """Each state array is [layers * directions, *batch, H], as in PyTorch.

    `between` is a dropout: it multiplies each value by a factor that does not depend on it.
    """
    op = config.op
    first = checks.sequence(config, x, layers[0], None, None, lengths, resets)
    ways, (batch, _) = len(first.weights), checks.batch_and_steps(x.shape, config)
    split = functools.partial(_for_each_layer, config, len(layers), ways, batch)
    starts, restarts = split("state", state), split("reset_state", reset_state)
    checks.reset_state_needs(op, "resets", resets, reset_state)

    y = jax.ShapeDtypeStruct((*x.shape[:-1], ways * first.weights[0].w_hh.shape[0]), x.dtype)
    each = [
        checks.next_layer(config, first, y if index else x, weights, start, restart, index)
        for index, (weights, start, restart) in enumerate(
            zip(layers, starts, restarts, strict=True)
        )
    ]
    finals, depth = [], layer.most_layers(first, config)
    for index in range(0, len(each), depth):
        lowest, *above = each[index : index + depth]
        x = _checks.as_dtype(between(x), x.dtype) if between and index else x
        if between:
            above = [own._replace(dropout=_factors(between, x, y)) for own in above]
        x, states = layer.recurrent_layers((lowest._replace(x=x), *above), config)
        finals += states
    return x, _joined(finals, ways=ways)


def _factors(between: Between, x: jax.Array, y: jax.ShapeDtypeStruct) -> jax.Array | None:
    """The dropout's factor for each value of y, or None if `between` returns its argument as is."""
    ones = jnp.ones_like(x, shape=y.shape)
    return None if (factors := between(ones)) is ones else _checks.as_dtype(factors, x.dtype)


def _for_each_layer(
    config: Config, layers: int, ways: int, batch: tuple[int, ...], name: str, state: Any
) -> list[Any]:
    if state is None:
        return [None] * layers
    op, is_lstm = config.op, config.cell == "lstm"
    if isinstance(state, tuple | list) != is_lstm or (is_lstm and len(state) != 2):
        wanted = "an LSTMState(h, c)" if is_lstm else "one array"
        raise ValueError(f"{op}: {name} must be {wanted}, got {type(state).__name__}.")
    count = layers * ways

    def split(part: Any) -> list[jax.Array]:
        part = _checks.floats(op, name, part)
        full = (count, *batch, *part.shape[-1:])
        is_of_a_cell = count == 1 and part.ndim == len(batch) + 1
        if part.ndim == 1 or is_of_a_cell:
            return [part] * layers
        if part.ndim != len(full) or part.shape[0] != count:
            raise ValueError(
                f"{op}: each array of {name} must be [layers * directions, *batch, H] = {full}, "
                f"{'[*batch, H] ' * (count == 1)}or [H], got {part.shape}."
            )
        each: list[jax.Array] = _split(part, ways=ways)
        return each

    return list(map(LSTMState, *map(split, state))) if is_lstm else split(state)


# The jits make each of these one dispatch in an eager call.
@functools.partial(jax.jit, static_argnames="ways")
def _split(part: jax.Array, ways: int) -> list[jax.Array]:
    return list(jnp.unstack(part)) if ways == 1 else jnp.split(part, part.shape[0] // ways)


@functools.partial(jax.jit, static_argnames="ways")
def _joined(finals: list[Any], ways: int) -> Any:
    return jax.tree.map(
        lambda *parts: (jnp.stack if ways == 1 else jnp.concatenate)(parts), *finals
    )
