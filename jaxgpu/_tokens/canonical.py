"""Takes checked arguments to the canonical forms, through the ops, and back.

Each function is jitted, which makes an eager call one dispatch.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jaxgpu import _sharding
from jaxgpu._tokens import op, spec
from jaxgpu.ffi.call import Arrays


@functools.partial(jax.jit, static_argnames=("config", "keep_axis"))
def select(operands: Arrays, config: spec.Gather | spec.LayerNorm, keep_axis: bool) -> jax.Array:
    """The chosen tokens of operands["x"], normalized if the config is a LayerNorm."""
    is_copy = isinstance(config, spec.Gather)
    primitive, groups = (op.gather, ()) if is_copy else (op.layer_norm, (1,))

    def run(_: _sharding.Cuts, shard: Arrays) -> jax.Array:
        *batch, tokens, width = shard["x"].shape
        sequences = *groups, math.prod(batch)
        canonical = {name: _one_group(value) for name, value in shard.items()}
        canonical["x"] = shard["x"].reshape(*sequences, tokens, width)
        if "index" in shard:
            canonical["index"] = jnp.broadcast_to(shard["index"], batch).reshape(sequences)
        canonical = _sharding.vary_together(canonical, masters=("scale", "bias"))
        y = primitive(canonical, ["y"], config)["y"]
        return y.reshape(*batch, *y.shape[-2 if keep_axis else -1 :])

    batch, columns = _sharding.batch_labels(operands["x"].ndim - 2), "d" if is_copy else "."
    labels = {name: {"x": f"{batch}.{columns}", "index": batch}.get(name, "") for name in operands}
    y = _sharding.by_shards(run, operands, labels, batch + "." * keep_axis + columns)
    *batch_spec, _, width_spec = _sharding.spec_of(operands["x"])
    return _sharding.laid_out(y, (*batch_spec, *[None] * keep_axis, width_spec))


@functools.partial(jax.jit, static_argnames="config")
def repad(x: jax.Array, lengths: jax.Array, config: spec.Gather) -> jax.Array:
    """Removes the padding, or restores it if the config expands."""

    def run(_: _sharding.Cuts, shard: Arrays) -> jax.Array:
        canonical = _sharding.vary_together({name: _one_group(v) for name, v in shard.items()})
        y = op.gather(canonical, ["y"], config)["y"]
        return y.reshape(y.shape[1:])

    operands, labels = {"x": x, "lengths": lengths}, {"x": "d", "lengths": ""}
    y = _sharding.by_shards(run, operands, labels, "..d" if config.expand else ".d")
    return _sharding.laid_out(y, (*_sharding.spec_of(lengths), None, None)) if config.expand else y


def _one_group(value: jax.Array) -> jax.Array:
    return value.reshape(1, *value.shape)  # Indexing with None would transpose to a sum.
