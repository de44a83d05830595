"""Lets XLA's partitioner run an op shard by shard. Left alone, it gathers a custom call's operands.

An op names its *factors*: the axes that can be cut, such as the rows. Each device runs the op on
its own part of every factor, and a result that lacks a factor is summed over it. If two
factors want one mesh axis, that of the earlier operand gets it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxgpu.ffi.call import Arrays

Factors: TypeAlias = dict[str, int]  # For each factor, its axis in an array.
MeshAxes: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Partitioning:
    # (name of an operand or result, config) -> its factors
    factors: Callable[[str, Any], Factors]
    # (a shard's operands, config, the whole size of each factor that is cut) -> what to run. Here
    # an op asks for float32 parts of a sum.
    adapt: Callable[[Arrays, Any, dict[str, int]], tuple[Arrays, Any]] = (
        lambda operands, config, cut: (operands, config)
    )


def with_devices(context: mlir.LoweringRuleContext) -> Any:
    """A context that `partitioned` can be lowered in, or None if there is nothing to partition.

    `custom_partitioning` needs devices, though only their number matters. JAX would supply them,
    but then it refuses any program that has two meshes or an abstract one.
    """
    module = context.module_context
    axes: Any = module.axis_context
    count = getattr(axes, "num_devices", 1)  # Under shard_map the context has no such field.
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return None
    if count == 1 or module.backend is None or module.lowering_parameters.for_export:
        return None  # An exported program cannot call back into Python.
    devices = tuple(module.backend.devices()[:count])
    if len(devices) < count:
        return None
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


def partitioned(
    compute: Callable[[Arrays, tuple[str, ...], Any], Arrays],
    rule: Partitioning,
    context: Any,
    operands: Arrays,
    results: Mapping[str, Any],
    config: Any,
) -> list[jax.Array]:
    """Runs `compute`, for arrays like those in `results`. `context` is from `with_devices`."""
    devices = context.module_context.axis_context.device_assignment
    names = tuple(operands)  # The callbacks outlive the tracers.
    arrays = [*operands.items(), *results.items()]
    shapes = [array.shape for _, array in arrays]
    # An axis of 1 may be one that broadcasts.
    factors = [
        {f: axis % a.ndim for f, axis in rule.factors(name, config).items() if a.shape[axis] > 1}
        for name, a in arrays
    ]
    sizes = {f: s[axis] for own, s in zip(factors, shapes, strict=True) for f, axis in own.items()}
    of_results = factors[len(operands) :]

    def on_a_shard(cuts: Mapping[str, MeshAxes], *args: jax.Array) -> list[jax.Array]:
        given = dict(zip(names, args, strict=True))
        own, own_config = rule.adapt(given, config, {f: sizes[f] for f in cuts})
        outputs = compute(own, tuple(results), own_config)

        def total(name: str, own: Factors) -> jax.Array:
            axes = tuple(axis for f, axes in cuts.items() if f not in own for axis in axes)
            value: jax.Array = lax.psum(outputs[name], axes) if axes else outputs[name]
            return value.astype(results[name].dtype)

        return list(map(total, results, of_results))

    def partition(_: Mesh, proposed_operands: Any, proposed_results: Any) -> Any:
        proposed = [array.sharding for array in (*proposed_operands, *proposed_results)]
        wishes = [
            (f, _parts(sharding, len(shape), axis, devices))
            for own, shape, sharding in zip(factors, shapes, proposed, strict=True)
            for f, axis in own.items()
        ]
        even = [(f, parts) for f, parts in wishes if sizes[f] % (parts.max() + 1) == 0]
        primes, chosen_axes = best_cuts(len(devices), even)
        mesh = Mesh(np.reshape(devices, primes), [f"jaxgpu_{i}" for i in range(len(primes))])
        cuts = {f: tuple(mesh.axis_names[i] for i in axes) for f, axes in chosen_axes.items()}

        def sharding(own: Factors, shape: tuple[int, ...]) -> NamedSharding:
            by_axis = {axis: cuts.get(f) for f, axis in own.items()}
            return NamedSharding(mesh, PartitionSpec(*map(by_axis.get, range(len(shape)))))

        chosen = list(map(sharding, factors, shapes))

        # The compiler calls back under whatever mesh its caller has set.
        def run(*args: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return on_a_shard(cuts, *args)

        return mesh, run, chosen[len(names) :], tuple(chosen[: len(names)])

    call = custom_partitioning(lambda *args: on_a_shard({}, *args))
    call.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=_shardy_rule(factors, shapes, len(operands)),
    )
    outputs: list[jax.Array] = call(*operands.values())
    return outputs


def _shardy_rule(
    factors: list[Factors], shapes: list[tuple[int, ...]], operands: int
) -> SdyShardingRule:
    """The op's rule for Shardy. An axis with no factor gets its own, which must stay whole."""
    named = {f for own in factors for f in own}
    labels = [
        [{a: f for f, a in own.items()}.get(axis, f"whole{i}_{axis}") for axis in range(len(shape))]
        for i, (own, shape) in enumerate(zip(factors, shapes, strict=True))
    ]
    mappings = tuple(ArrayMapping(*own) for own in labels)
    return SdyShardingRule(
        mappings[:operands],
        mappings[operands:],
        reduction_factors=tuple(sorted(named.difference(*factors[operands:]))),
        need_replication_factors=tuple(f for own in labels for f in own if f not in named),
    )


def _parts(sharding: Any, rank: int, axis: int, devices: Sequence[Any]) -> np.ndarray:
    """Which part of an axis each device holds."""
    # Any cut divides an axis whose size is the number of devices.
    slices = sharding.devices_indices_map((len(devices),) * rank)
    return np.unique([slices[d][axis].start or 0 for d in devices], return_inverse=True)[1]


def best_cuts(
    devices: int, wishes: list[tuple[str, np.ndarray]]
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """A mesh's shape, and its axes for each factor that is cut. Of two wishes the first wins.

    The partitioner does not say what the program's mesh is. But each of its axes is a run of axes
    in some mesh whose sizes are all prime.
    """

    def grant(shape: tuple[int, ...]) -> tuple[list[bool], Any, Any]:
        cuts: dict[str, tuple[int, ...]] = {}
        granted = []
        for factor, parts in wishes:
            axes = _axes_that_give(parts, shape)
            is_free = not any(axis in taken for axis in axes for taken in cuts.values())
            granted.append(bool(axes) and is_free and factor not in cuts)
            if granted[-1]:
                cuts[factor] = axes
        return granted, shape, cuts

    return max(map(grant, _factorizations(devices)), key=lambda found: found[0])[1:]


def _axes_that_give(parts: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The mesh axes, major first, that deal out these parts, or () if this mesh cannot."""
    weights = [parts[math.prod(shape[axis + 1 :])] for axis in range(len(shape))]
    axes = sorted((axis for axis, w in enumerate(weights) if w), key=lambda axis: -weights[axis])
    dealt = np.zeros(shape, int)
    for axis in axes:
        dealt = dealt * shape[axis] + np.indices(shape)[axis]
    return tuple(axes) if np.array_equal(dealt.ravel(), parts) else ()


def _factorizations(n: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `n` as a product of primes, in every order."""
    if n == 1:
        yield ()
    for p in range(2, n + 1):
        if n % p == 0 and all(p % q for q in range(2, p)):
            yield from ((p, *rest) for rest in _factorizations(n // p))
