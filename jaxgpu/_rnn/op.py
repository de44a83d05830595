"""The recurrent op as a primitive, how `vmap` keeps it to one launch, and how it is sharded."""

import functools

import jax
import jax.numpy as jnp

from jaxgpu._rnn import in_turn, reference, routes, spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import ResidualOp, define_derivatives, primal
from jaxgpu.ffi.partition import Factors, Partitioning
from jaxgpu.ffi.primitive import Axes, Names, Op


def _batch(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: spec.Config
) -> tuple[Arrays, Axes]:
    """Folds the mapped axis into the rows if they all share their weights, else into the groups."""
    varying = {name: axis for name, axis in mapped.items() if axis is not None}
    size = next(operands[name].shape[axis] for name, axis in varying.items())
    into: Axes = {name: spec.batch_axis(primal(name), config) for name in (*operands, *results)}
    if any(into[name] is None for name in (*varying, *results)):
        into = dict.fromkeys(into, 0)
    x_shape = [n for axis, n in enumerate(operands["x"].shape) if axis != mapped["x"]]
    inner = x_shape[into["x"] or 0]

    def fold(name: str, value: jax.Array) -> jax.Array:
        if (axis := into[name]) is None:
            return value
        if name in varying:
            value = jnp.moveaxis(value, varying[name], axis)
        else:
            value = jnp.repeat(jnp.expand_dims(value, axis), size, axis)
        return jax.lax.collapse(value, axis, axis + 2)

    def unfold(name: str, value: jax.Array) -> jax.Array:
        axis = into[name] or 0
        return value.reshape(*value.shape[:axis], size, inner, *value.shape[axis + 1 :])

    outputs = op({name: fold(name, value) for name, value in operands.items()}, results, config)
    return {name: unfold(name, value) for name, value in outputs.items()}, into


def _factors(name: str, config: spec.Config) -> Factors:
    rows = spec.batch_axis(primal(name), config)
    return {"groups": 0} if rows is None else {"groups": 0, "rows": rows}


def _adapt(operands: Arrays, config: spec.Config, cut: Factors) -> tuple[Arrays, spec.Config]:
    """If rows are sharded, widens the backward op's weights so their gradients sum in float32."""
    if "rows" not in cut or not any(name != primal(name) for name in operands):
        return operands, config
    masters = {name: operands[name].astype(jnp.float32) for name in spec.weight_names(operands)}
    return operands | masters, config


by_reference = functools.partial(in_turn.forward, reference.forward)
forward = ResidualOp(
    "rnn",
    "forward",
    shapes=spec.result_shapes,
    reference=by_reference,
    off_cuda=by_reference,
    kernel=routes.FORWARD,
    batch=_batch,
    partitioning=Partitioning(_factors, _adapt),
)
define_derivatives(forward, routes.BACKWARD, functools.partial(in_turn.tangent, reference.tangent))
