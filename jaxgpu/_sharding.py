"""What an op must do so that JAX's typing of sharded arrays holds across a primitive."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")


def vary_together(operands: T) -> T:
    """Under `shard_map`, makes every operand vary over the mesh axes that any of them does.

    The cast transposes to a sum over devices. Without it a replicated weight would get one
    shard's gradient, and no error.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(operands)))

    def cast(operand: jax.Array) -> Any:
        missing = tuple(sorted(axes - _varying_axes(operand), key=str))
        return lax.pcast(operand, missing, to="varying") if missing else operand

    cast_operands: T = jax.tree.map(cast, operands)
    return cast_operands


def _varying_axes(operand: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(operand).manual_axis_type.varying)


def spec_of(operand: jax.Array) -> tuple[Any, ...]:
    """The explicit mesh axes that each axis of `operand` is sharded over."""
    return tuple(jax.typeof(operand).sharding.spec)


def whole_along(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Forbids XLA to partition these axes, of the array and of its cotangent."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.auto_axes:
        return array
    spec = [None if i in axes else PartitionSpec.UNCONSTRAINED for i in range(array.ndim)]
    whole: jax.Array = lax.with_sharding_constraint(
        array, NamedSharding(mesh, PartitionSpec(*spec))
    )
    return whole


def without_repeats(spec: list[Any]) -> list[Any]:
    """Leaves an axis whole if an earlier one has any of its mesh axes."""
    taken: set[Any] = set()
    kept = []
    for entry in spec:
        names = set(jax.tree.leaves(entry))
        kept.append(None if names & taken else entry)
        taken |= names
    return kept


def partitioned_by_xla(fn: Callable[..., T], result_specs: Any, *args: Any) -> T:
    """`fn(*args)`. On a mesh with explicit axes, XLA partitions it and gives `result_specs`."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*args)
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec),
        result_specs,
        is_leaf=lambda spec: isinstance(spec, PartitionSpec),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        result: T = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)(
            *args
        )
    return result
