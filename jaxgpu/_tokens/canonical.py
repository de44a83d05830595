"""Takes checked arguments to the canonical forms, through the ops, and back.

Each function is jitted, which makes an eager call one dispatch.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgpu import _sharding
from jaxgpu._tokens import op, spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Op


@functools.partial(jax.jit, static_argnames=("config", "keep_axis"))
def select(operands: Arrays, config: spec.Gather | spec.LayerNorm, keep_axis: bool) -> jax.Array:
    """The chosen tokens of operands["x"], normalized if the config is a LayerNorm."""
    *batch, tokens, width = operands["x"].shape
    primitive, groups = (
        (op.gather, ()) if isinstance(config, spec.Gather) else (op.layer_norm, (1,))
    )
    sequences = *groups, math.prod(batch)

    def reshape(name: str, value: jax.Array) -> jax.Array:
        if name == "index":
            return jnp.broadcast_to(value, batch).reshape(sequences)
        return value.reshape(*sequences, tokens, width) if name == "x" else _one_group(name, value)

    def restore(y: jax.Array) -> jax.Array:
        return y.reshape(*batch, *y.shape[-2 if keep_axis else -1 :])

    *batch_spec, _, width_spec = _sharding.spec_of(operands["x"])
    y_spec = PartitionSpec(*batch_spec, *[None] * keep_axis, width_spec)
    return _run(primitive, operands, config, reshape, restore, y_spec)


@functools.partial(jax.jit, static_argnames="config")
def repad(x: jax.Array, lengths: jax.Array, config: spec.Gather) -> jax.Array:
    """Removes the padding, or restores it if the config expands."""
    if config.expand:
        y_spec = PartitionSpec(*_sharding.spec_of(lengths), None, None)
    else:
        y_spec = PartitionSpec(None, _sharding.spec_of(x)[-1])
    operands = {"x": x, "lengths": lengths}
    return _run(op.gather, operands, config, _one_group, lambda y: y.reshape(y.shape[1:]), y_spec)


def _one_group(name: str, value: jax.Array) -> jax.Array:
    return value.reshape(1, *value.shape)  # Indexing with None would transpose to a sum.


def _run(
    primitive: Op,
    operands: Arrays,
    config: spec.Gather | spec.LayerNorm,
    reshape: Callable[[str, jax.Array], jax.Array],
    restore: Callable[[jax.Array], jax.Array],
    y_spec: PartitionSpec,
) -> jax.Array:
    def run(operands: Arrays) -> jax.Array:
        canonical = {name: reshape(name, value) for name, value in operands.items()}
        return restore(primitive(_sharding.vary_together(canonical), ["y"], config)["y"])

    return _sharding.partitioned_by_xla(run, y_spec, operands)
