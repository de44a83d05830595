"""What an op must do so that JAX's typing of sharded arrays holds across a primitive."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, reshard

from jaxgpu.ffi.call import Arrays

T = TypeVar("T")
Cuts: TypeAlias = dict[str, tuple[Any, ...]]


def vary_together(operands: Arrays, masters: Collection[str] = ()) -> Arrays:
    """Under `shard_map`, makes every operand vary over the mesh axes that any of them does.

    The cast transposes to a sum over devices. Without it a replicated weight would get one
    shard's gradient, and no error. `masters` are widened first, so that their sum is float32.
    """
    axes = frozenset().union(*map(_varying_axes, operands.values()))
    missing = {name: axes - _varying_axes(operand) for name, operand in operands.items()}
    widens = any(missing.get(name) for name in masters)

    def cast(name: str, operand: jax.Array) -> Any:
        if widens and name in masters and operand.dtype.itemsize < 4:
            operand = operand.astype(np.float32)
        return vary_over(operand, axes)

    return {name: cast(name, operand) for name, operand in operands.items()}


def vary_over(operand: jax.Array, axes: Collection[Any]) -> Any:
    missing = tuple(sorted(set(axes) - _varying_axes(operand), key=str))
    return lax.pcast(operand, missing, to="varying") if missing else operand


def _varying_axes(operand: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(operand).manual_axis_type.varying)


def spec_of(operand: jax.Array) -> tuple[Any, ...]:
    """The explicit mesh axes that each axis of `operand` is sharded over."""
    if is_partly_summed(like := jax.typeof(operand)):
        raise ValueError(
            f"jaxgpu takes no reduced or unreduced axes, got {like}. Reshard it first."
        )
    return tuple(like.sharding.spec)


def is_partly_summed(aval: Any) -> bool:
    return bool(aval.sharding.spec.reduced or aval.sharding.spec.unreduced)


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


def batch_labels(count: int) -> str:
    """Labels of batch axes for `by_shards`, which cannot clash with lower-case letters."""
    return "".join(chr(0x100 + axis) for axis in range(count))


def by_shards(fn: Callable[[Cuts, Any], T], operands: Any, labels: Any, result_labels: Any) -> T:
    """`fn(cuts, operands)`, with results that are sharded like the operands over explicit axes.

    Labels are a string for each array, as in einsum, and line up with its last axes. An axis that
    has "." or none cannot be cut. If `fn` is given a shard, `cuts` has the mesh axes of each label
    that is cut, and `fn` must sum over those that the results lack.
    """
    leaves, tree = jax.tree.flatten(operands)
    mesh = _mesh_of(leaves)
    if not mesh.explicit_axes:
        return fn({}, operands)

    given = jax.tree.leaves(jax.tree.broadcast(labels, operands))
    aligned = [
        s.rjust(x.ndim, ".")[::-1][: x.ndim][::-1] for s, x in zip(given, leaves, strict=True)
    ]
    cuts = _cuts(aligned, leaves, first="".join(jax.tree.leaves(result_labels)))

    def spec(label: str, x: jax.Array) -> PartitionSpec:  # An axis of 1 broadcasts.
        axes = zip(label, x.shape, strict=True)
        return PartitionSpec(*(cuts.get(c) if size != 1 else None for c, size in axes))

    def run(cuts: Cuts, leaves: list[jax.Array]) -> Any:
        return fn(cuts, jax.tree.unflatten(tree, leaves))

    specs = list(map(spec, aligned, leaves))
    result_specs = jax.tree.map(lambda label: PartitionSpec(*map(cuts.get, label)), result_labels)
    uncut = set(mesh.explicit_axes).difference(jax.tree.leaves(cuts))
    result: T
    with jax.sharding.use_abstract_mesh(mesh):
        leaves = list(map(_on_the_mesh, leaves))
        # Inside a shard_map, JAX can differentiate neither `auto_axes` nor a nested `shard_map`,
        # which the branches below use. So replicate the operands.
        if mesh.manual_axes:
            result = reshard(run({}, reshard(leaves, PartitionSpec())), result_specs)
        # shard_map forbids vmap to cut a further mesh axis later, and it crashes on empty arrays.
        elif uncut or mesh.auto_axes or any(0 in x.shape for x in leaves):
            options = {"axes": mesh.explicit_axes, "out_sharding": result_specs}
            result = jax.sharding.auto_axes(partial(run, {}), **options)(reshard(leaves, specs))
        else:
            on_a_shard = jax.shard_map(
                partial(run, cuts), in_specs=(specs,), out_specs=result_specs
            )
            result = on_a_shard(reshard(leaves, specs))
    return result


def without_explicit_axes(
    fn: Callable[..., list[Any]], operands: Sequence[Any], likes: Sequence[Any]
) -> list[Any]:
    """`fn(*operands)` with every mesh axis left to XLA. The results have the types in `likes`."""
    mesh = _mesh_of(operands)

    def typed(*operands: Any) -> list[Any]:
        pairs = zip(fn(*operands), likes, strict=True)
        return [vary_over(result, like.manual_axis_type.varying) for result, like in pairs]

    if not mesh.explicit_axes:
        return typed(*operands)
    options = {"axes": mesh.explicit_axes, "out_sharding": [like.sharding.spec for like in likes]}
    with jax.sharding.use_abstract_mesh(mesh):
        results: list[Any] = jax.sharding.auto_axes(typed, **options)(*operands)
    return results


def _mesh_of(arrays: Sequence[Any]) -> Any:
    """The current mesh, or else the first that an array has."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _on_the_mesh(x: jax.Array) -> jax.Array:
    """Puts a constant on the current mesh. If `reshard` did that, `vmap` of its gradient fails."""
    return x[None][0] if jax.typeof(x).sharding.mesh.empty else x


def _cuts(labels: list[str], arrays: list[jax.Array], first: str) -> Cuts:
    """The mesh axes that cut each label.

    A mesh axis goes to one label alone: the earliest in `first`, or else in the arrays.
    """
    wishes = zip("".join(labels), (entry for x in arrays for entry in spec_of(x)), strict=True)
    cuts: Cuts = {}
    for label, entry in sorted(wishes, key=lambda wish: (first + wish[0]).index(wish[0])):
        axes = tuple(jax.tree.leaves(entry))
        if label != "." and axes and set(axes).isdisjoint(jax.tree.leaves(cuts)):
            cuts.setdefault(label, axes)
    return cuts


def laid_out(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """`array`, sharded over the explicit mesh axes as `spec` says."""
    if spec_of(array) == tuple(spec):
        return array
    mesh = jax.typeof(array).sharding.mesh
    moved: jax.Array = reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))
    return moved
