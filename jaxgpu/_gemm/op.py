"""The product and the preparing of a weight as primitives: their kernels, derivatives and vmap."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxgpu import _precision
from jaxgpu._gemm import reference, spec
from jaxgpu.ffi import gemm
from jaxgpu.ffi.batching import mapped_first, merge
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import nonzero
from jaxgpu.ffi.partition import Factors, Partitioning
from jaxgpu.ffi.primitive import Avals, Axes, Kernel, Names, Op, named


def _batch_product(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: spec.Config
) -> tuple[Arrays, Axes]:
    """Folds the mapped axis into a's rows or b's columns where that pays, else into the batch."""
    size, leading = mapped_first(operands, mapped)
    members = {name: jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for name, v in leading.items()}
    batch, m, n = spec.product(members, config).result.shape
    shares_b = all(axis is None for name, axis in mapped.items() if name != "a")
    if shares_b and not config.transpose_a:
        a = lax.collapse(jnp.moveaxis(leading["a"], 0, 1), 1, 3)
        c = op(operands | {"a": a}, results, config)["c"]
        return {"c": c.reshape(batch, size, m, n)}, {"c": 1}

    if mapped["a"] is None and "ready" not in operands and (spec.fills_no_tile(n) or batch != 1):
        b = leading["b"] if config.transpose_b else leading["b"].mT
        b = lax.collapse(jnp.moveaxis(b, 0, 1), 1, 3)
        wide = dataclasses.replace(spec.side_by_side(config, n), transpose_b=True)
        c = op(operands | {"b": b}, results, wide)["c"]
        return {"c": c.reshape(batch, m, size, n)}, {"c": 2}

    return mapped_into_batch(op, ("a", "b"), operands, mapped, results, config)


def mapped_into_batch(
    op: Op, factors: Names, operands: Arrays, mapped: Axes, results: Names, config: Any
) -> tuple[Arrays, Axes]:
    """Folds the mapped axis into the batch axis. A factor shared by all stays a single matrix."""
    size, leading = mapped_first(operands, mapped)
    left, right = factors
    batch = leading[right if leading[left].shape[1] == 1 else left].shape[1]
    shares_right = all(axis is None for name, axis in mapped.items() if name != left)

    def fold(name: str, value: jax.Array) -> jax.Array:
        shared = mapped[left] is None if name == left else shares_right
        return value[0] if shared and value.shape[1] == 1 else merge(value, size, batch)

    outputs = op({name: fold(name, value) for name, value in leading.items()}, results, config)
    unfolded = {name: v.reshape(size, batch, *v.shape[1:]) for name, v in outputs.items()}
    return unfolded, dict.fromkeys(results, 0)


def _batch_prepare(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: spec.Config
) -> tuple[Arrays, Axes]:
    size, leading = mapped_first(operands, mapped)
    matrices = leading["w"].shape[1]
    outputs = op({name: merge(v, size, matrices) for name, v in leading.items()}, results, config)
    unfolded = {name: v.reshape(size, matrices, *v.shape[1:]) for name, v in outputs.items()}
    return unfolded, dict.fromkeys(results, 0)


def _factors(name: str, config: spec.Config) -> Factors:
    matrix = {
        "a": "km" if config.transpose_a else "mk",
        "b": "nk" if config.transpose_b else "kn",
        "c": "mn",
    }
    return {"batch": 0} | {factor: 1 + i for i, factor in enumerate(matrix.get(name, ""))}


def for_a_shard(operands: Arrays, config: spec.Config, cut: Factors) -> tuple[Arrays, spec.Config]:
    if "n" in cut:  # A shard of the columns adds in the same order as the whole product.
        config = spec.side_by_side(config, cut["n"])
    if "k" in cut:
        config = dataclasses.replace(config, float32_result=operands["a"].dtype.itemsize == 2)
    return unprepared(operands) if "n" in cut or "k" in cut else operands, config


def unprepared(operands: Arrays) -> Arrays:
    return {name: value for name, value in operands.items() if name != "prepared"}


def _run_product(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    call = spec.product(operands, config)
    spec.check_sizes(config.op, call.b)
    spec.check_sizes(config.op, call.a, is_a=True)
    return call.run(operands)


product = Op(
    "gemm",
    "product",
    shapes=spec.product_shapes,
    reference=reference.product,
    kernel=Kernel(
        run=_run_product,
        explain=lambda operands, config, device: spec.product(operands, config).explain(device),
        workspace_bytes=lambda operands, config: spec.product(operands, config).workspace_bytes(),
    ),
    batch=_batch_product,
    partitioning=Partitioning(_factors, for_a_shard),
)


def _run_prepare(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    (result,) = results
    return gemm.prepare(spec.weight(operands, config), operands, result)


def _prepare_workspace_bytes(operands: Avals, config: spec.Config) -> int:
    return 0 if "old_kept" in operands else spec.weight(operands, config).survey_bytes()


prepare = Op(
    "gemm",
    "packing",
    shapes=spec.prepared_shapes,
    reference=reference.prepare,
    kernel=Kernel(
        run=_run_prepare,
        explain=lambda operands, config, _: f"for {spec.weight(operands, config).mode}",
        workspace_bytes=_prepare_workspace_bytes,
    ),
    batch=_batch_prepare,
    partitioning=Partitioning(lambda name, config: {"batch": 0}),
)


def bilinear_jvp(
    op: Op,
    factors: Names,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    operands: Names,
    results: Names,
    config: Any,
) -> tuple[list[Any], list[Any]]:
    """The JVP rule of an op that is linear in each of two factors. The second may be prepared."""
    given, moving = named(operands, primals), nonzero(operands, tangents)
    left, right = factors
    (output,) = op(given, results, config).values()
    terms = [
        op(rest | {name: moving[name]}, results, config)[results[0]]
        for name, rest in ((left, given), (right, unprepared(given)))
        if name in moving
    ]
    zero = ad.Zero(jax.typeof(output).to_tangent_aval())
    return [output], [functools.reduce(operator.add, terms) if terms else zero]


def _product_transpose(
    cotangents: Sequence[Any], *args: Any, operands: Names, results: Names, config: spec.Config
) -> list[Any]:
    given = named(operands, args)
    (d_c,) = cotangents
    wanted, other = ("a", given["b"]) if ad.is_undefined_primal(given["a"]) else ("b", given["a"])
    if isinstance(d_c, ad.Zero):
        return [None] * len(operands)
    like = given[wanted].aval

    precision = _precision.of_gradients(config.precision, widened=d_c.dtype != other.dtype)
    other = other.astype(d_c.dtype)

    # Each gradient is a product of the other two, read where they lie.
    t_a, t_b = config.transpose_a, config.transpose_b
    if wanted == "a":
        a, b, t_a, t_b = (other, d_c, t_b, True) if t_a else (d_c, other, False, not t_b)
    else:
        a, b, t_a, t_b = (d_c, other, True, t_a) if t_b else (other, d_c, not t_a, False)
    factors = {"a": a, "b": b}
    if "ready" in given and wanted == "a":
        factors["ready"] = jnp.broadcast_to(given["ready"], b.shape[:1])

    # An operand that the batch shares gets a sum over it. If the terms would be larger than the
    # factors, the batch becomes part of K instead.
    shared = like.shape[0] != d_c.shape[0]
    if shared and _size(like) > _size(a) + _size(b):
        shared = False
        factors["a"] = lax.collapse(a if t_a else a.mT, 0, 2)[None]
        factors["b"] = lax.collapse(b.mT if t_b else b, 0, 2)[None]
        t_a, t_b = True, False
        if "ready" in factors:
            factors["ready"] = factors["ready"].all(keepdims=True)
    backward = dataclasses.replace(
        config,
        precision=precision,
        transpose_a=t_a,
        transpose_b=t_b,
        split_columns=None,
        float32_result=shared and d_c.dtype.itemsize == 2,
    )
    gradient = product(factors, results, backward)["c"]
    gradient = gradient.sum(0, keepdims=True) if shared else gradient
    return [gradient.astype(like.dtype) if name == wanted else None for name in operands]


def _size(matrices: Any) -> int:
    """The number of values in one matrix of a batch. A symbolic size counts as 1."""
    return math.prod(1 if jax.export.is_symbolic_dim(n) else n for n in matrices.shape[1:])


def _prepare_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, operands: Names, results: Names, config: Any
) -> tuple[list[Any], list[Any]]:
    if "ready" in operands and nonzero(operands, tangents):
        raise ValueError(
            f"{config.op}: w cannot be differentiated through cache=, since a cache that is ready "
            "keeps its old w. Use prepare(w) alone, or jax.lax.stop_gradient(w)."
        )
    outputs = list(prepare(named(operands, primals), results, config).values())
    return outputs, [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]


ad.primitive_jvps[product] = functools.partial(bilinear_jvp, product, ("a", "b"))
ad.primitive_transposes[product] = _product_transpose
ad.primitive_jvps[prepare] = _prepare_jvp
