"""Runs a pass over an op's stack of layers, a few layers at a time. `spec.py` has the names."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgpu._rnn import spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import d, primal
from jaxgpu.ffi.primitive import Avals, Compute, Names
from jaxgpu.ffi.rnn import layer_of, named_for, of_layer


def renumbered(values: Avals, first: int, depth: int) -> dict[str, Any]:
    """The values of `depth` layers from `first` on, renamed as if `first` were layer 0.

    The masks, which all layers share, are included.
    """
    found = {name: values[name] for name in spec.MASKS if name in values}
    for layer in range(depth):
        found |= named_for(of_layer(values, first + layer), layer)
    return {name: v for name, v in found.items() if name not in ("y", "d_y", "below", "dropout")}


def own(operands: Arrays, first: int, depth: int = 1) -> Arrays:
    """The operands of an op of `depth` layers from `first` on. Above layer 0, x is from `below`."""
    found = renumbered(operands, first, depth)
    if first:
        found["x"] = _as_input(of_layer(operands, first)["below"], operands, first)
    return found


def wanted(results: Names, first: int, depth: int = 1) -> Names:
    return tuple(renumbered(dict.fromkeys(results), first, depth))


def forward(
    compute: Compute, operands: Arrays, results: Names, config: spec.Config, depth: int = 1
) -> Arrays:
    outputs: Arrays = {}
    for first in range(0, spec.depth(operands), depth):
        below = named_for({"below": outputs.pop("y")}, first) if first else {}
        names = (*wanted(results, first, depth), "y")
        got = compute(own(operands | below, first, depth), names, config)
        outputs |= below | {"y": got.pop("y")} | _moved_up(got, first)
    return outputs


def tangent(compute: Compute, operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    lowest = min((layer_of(name) for name in operands if name != primal(name)), default=0)
    shapes = spec.result_shapes(operands, config)
    outputs = {d(n): jnp.zeros_like(operands["x"], s.dtype, s.shape) for n, s in shapes.items()}
    for layer in range(lowest, spec.depth(operands)):
        d_x = {"d_x": _as_input(outputs["d_y"], operands, layer)} if layer > lowest else {}
        got = compute(own(operands, layer) | d_x, (), config)
        outputs |= {"d_y": got.pop("d_y")} | _moved_up(got, layer)
    return outputs


def backward(
    compute: Compute, operands: Arrays, results: Names, config: spec.Config, depth: int = 1
) -> Arrays:
    gradients: Arrays = {}
    arrived = {name: value for name, value in operands.items() if name == "d_y"}
    lowest = min(map(layer_of, results)) // depth * depth
    for first in reversed(range(lowest, spec.depth(operands), depth)):
        names = wanted(results, first, depth) + ("d_x",) * (first > lowest)
        got = compute(own(operands, first, depth) | arrived, names, config)
        if first > lowest:
            arrived = {"d_y": _as_input(got.pop("d_x"), operands, first)[..., None, :]}
        gradients |= _moved_up(got, first)
    return gradients


def _as_input(y: jax.Array, operands: Arrays, layer: int) -> jax.Array:
    """The `y` below a layer, after its dropout. This map is linear, and its own transpose."""
    y = y.reshape(*y.shape[:3], y.shape[-1])
    if (factors := of_layer(operands, layer).get("dropout")) is None:
        return y
    factors = factors.reshape(y.shape).astype(y.dtype)
    return jnp.where(factors == 0, 0, y * factors)


def _moved_up(values: Arrays, first: int) -> Arrays:
    layers = set(map(layer_of, values))
    moved = (named_for(of_layer(values, layer), first + layer) for layer in sorted(layers))
    return {name: value for own in moved for name, value in own.items()}
