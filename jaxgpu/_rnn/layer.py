"""Takes checked arguments to the canonical form, through the op, and back."""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxgpu import _sharding
from jaxgpu._rnn import op, overlap, projected, reference, spec
from jaxgpu._rnn.checks import Arguments, batch_and_steps
from jaxgpu._rnn.weights import RNNWeights
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Names
from jaxgpu.ffi.rnn import GATES, named_for, of_layer

State: TypeAlias = tuple[jax.Array, ...]  # (h,) or (h, c)
Outputs: TypeAlias = tuple[jax.Array, State]  # y and the final state


def recurrent_layer(arguments: Arguments, config: spec.Config) -> Outputs:
    y, (final,) = recurrent_layers((arguments,), config)
    return y, final


def most_layers(first: Arguments, config: spec.Config) -> int:
    """How many layers `recurrent_layers` may take at once, of the stack that starts at `first`."""
    (weights, *others), (batch, steps) = first.weights, batch_and_steps(first.x.shape, config)
    if others or weights.w_hr is not None or config.implementation == "jax":
        return 1
    return overlap.most_layers(GATES[config.cell], steps, math.prod(batch), len(weights.w_hh))


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnames="config")
def recurrent_layers(
    layers: tuple[Arguments, ...], config: spec.Config
) -> tuple[jax.Array, list[State]]:
    """The top layer's y, and each layer's final state. Only the first layer has an `x`."""
    x, weights = layers[0][:2]
    batch = _sharding.batch_labels(x.ndim - 2)
    tokens = "." + batch if config.time_major else batch + "."
    labels: Any = tokens + ".", "", batch + ".", batch + ".", batch, tokens, tokens + "."
    states = ("." * (len(weights) - 1) + batch + ".",) * len(config.state_parts)
    y, finals = _sharding.by_shards(
        lambda _, shard: _run(config, shard),
        layers,
        (Arguments(*labels),) * len(layers),
        (tokens + ".", [states] * len(layers)),
    )
    return _sharding.laid_out(y, (*_sharding.spec_of(x)[:-1], None)), finals


@functools.partial(jax.jit, static_argnames="config")
def recurrent_step(arguments: Arguments, config: spec.Config) -> Outputs:
    """Runs one step, as a time-major sequence of length one."""
    x, resets = jax.tree.map(lambda a: a[None], (arguments.x, arguments.resets))
    y, state = recurrent_layer(arguments._replace(x=x, resets=resets), config)
    return y[0], state


def _run(config: spec.Config, layers: tuple[Arguments, ...]) -> tuple[jax.Array, list[State]]:
    first = layers[0]
    operands = _canonical(first, config)
    for index, own in enumerate(layers[1:], 1):
        given = _canonical(own._replace(x=first.x), config)
        given = {name: value for name, value in given.items() if name not in ("x", *spec.MASKS)}
        if own.dropout is not None:
            shape = spec.result_shapes(operands, config)["y"].shape
            given["dropout"] = jax.lax.stop_gradient(own.dropout).reshape(shape)
        operands |= named_for(given, index)
    operands = _sharding.vary_together(operands, masters=spec.weight_names(operands))
    outputs = _compute(operands, tuple(spec.result_shapes(operands, config)), config)

    def final(own: Arrays) -> State:
        states = (own[f"final_{part}"] for part in config.state_parts)
        return tuple(s.reshape(*_state_axes(first, config), s.shape[-1]) for s in states)

    y = outputs["y"]
    y = y.reshape(*first.x.shape[:-1], math.prod(y.shape[-2:]))
    return y, [final(of_layer(outputs, index)) for index in range(len(layers))]


def _compute(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    if config.implementation == "jax":
        return reference.forward(operands, results, config)
    if "w_hr" not in operands or not projected.is_quicker(operands, config):
        return op.forward(operands, results, config)
    if config.implementation is not None:
        return projected.forward(operands, results, config)
    outputs: Arrays = jax.lax.platform_dependent(
        operands,
        cuda=lambda operands: projected.forward(operands, results, config),
        default=lambda operands: projected.off_cuda(operands, results, config),
    )
    return outputs


def _state_axes(arguments: Arguments, config: spec.Config) -> tuple[int, ...]:
    batch, _ = batch_and_steps(arguments.x.shape, config)
    return batch if len(arguments.weights) == 1 else (2, *batch)


def _canonical(arguments: Arguments, config: spec.Config) -> Arrays:
    x, weights, state, reset_state, lengths, resets, _ = arguments
    batch, steps = batch_and_steps(x.shape, config)
    rows = math.prod(batch)
    tokens = (1, steps, rows) if config.time_major else (1, rows, steps)
    wide = spec.state_dtype(x)

    operands = {"x": x.reshape(*tokens, x.shape[-1])}
    operands |= _canonical_weights(weights, config, wide)
    if lengths is not None:
        operands["lengths"] = jnp.maximum(lengths, 0).reshape(1, rows)
    if resets is not None:
        operands["resets"] = resets.reshape(tokens)

    shapes = spec.result_shapes(operands, config)
    for stem, given in ("initial", state), ("reset", None if resets is None else reset_state):
        for part, value in zip(config.state_parts, given or (), strict=False):
            shape = shapes[f"final_{part}"].shape
            full = jnp.broadcast_to(
                value.astype(wide), (*_state_axes(arguments, config), shape[-1])
            )
            operands[f"{stem}_{part}"] = full.reshape(shape)
    return operands


def _canonical_weights(
    weights: tuple[RNNWeights, ...], config: spec.Config, wide: jnp.dtype
) -> Arrays:
    gates = GATES[config.cell]
    hidden = weights[0].w_hh.shape[1] // gates

    def stack(name: str, axis: int = 0) -> jax.Array:
        arrays = [getattr(w, name) for w in weights]
        dtypes = {a.dtype for a in arrays if a is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else wide
        zero = jnp.zeros(gates * hidden, dtype)  # Only a bias may be missing.
        return jnp.stack([zero if a is None else a.astype(dtype) for a in arrays], axis)[None]

    def by_gate(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], gates, hidden)

    operands = {"w_ih": by_gate(stack("w_ih", 1)), "w_hh": by_gate(stack("w_hh"))}
    if weights[0].w_hr is not None:
        operands["w_hr"] = stack("w_hr")
    if any(w.b_ih is not None or w.b_hh is not None for w in weights):
        operands |= {name: by_gate(stack(name)) for name in ("b_ih", "b_hh")}
    return operands
