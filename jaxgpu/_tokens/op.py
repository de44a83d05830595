"""Gathering rows and LayerNorm as primitives: their kernels, derivatives and vmap."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxgpu._tokens import reference, spec
from jaxgpu.ffi import tokens
from jaxgpu.ffi.batching import mapped_first, merge
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import define_derivatives, primal
from jaxgpu.ffi.partition import Factors, Partitioning
from jaxgpu.ffi.primitive import Axes, Kernel, Names, Op, named


def _batch_leading(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: Any
) -> tuple[Arrays, Axes]:
    """Folds the mapped axis into the first one, which all operands and results share."""
    size, leading = mapped_first(operands, mapped)
    inner = leading["x"].shape[1]
    outputs = op({name: merge(v, size, inner) for name, v in leading.items()}, results, config)
    unfolded = {name: v.reshape(size, inner, *v.shape[1:]) for name, v in outputs.items()}
    return unfolded, dict.fromkeys(results, 0)


def _batch_layer_norm(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: spec.LayerNorm
) -> tuple[Arrays, Axes]:
    """Folds the mapped axis into the sequences if they share scale and bias, else into groups."""
    shared = [name for name in (*operands, *results) if primal(name) in ("scale", "bias")]
    if any(name in results or mapped[name] is not None for name in shared):
        return _batch_leading(op, operands, mapped, results, config)

    size, leading = mapped_first(operands, {n: a for n, a in mapped.items() if n not in shared})
    groups, batch = leading["x"].shape[1:3]

    def fold(value: jax.Array) -> jax.Array:
        return lax.collapse(jnp.broadcast_to(value, (size, *value.shape[1:])).swapaxes(0, 1), 1, 3)

    outputs = op(operands | {name: fold(v) for name, v in leading.items()}, results, config)
    unfolded = {name: v.reshape(groups, size, batch, *v.shape[2:]) for name, v in outputs.items()}
    return unfolded, dict.fromkeys(results, 1)


def _gather_factors(name: str, config: spec.Gather) -> Factors:
    return {"leading": 0} | ({"columns": -1} if name in ("x", "y") else {})


def _layer_norm_factors(name: str, config: spec.LayerNorm) -> Factors:
    return {"groups": 0} | ({} if primal(name) in ("scale", "bias") else {"sequences": 1})


def _adapt_layer_norm(operands: Arrays, config: Any, cut: Factors) -> tuple[Arrays, Any]:
    """If sequences are sharded, widens scale and bias so that their gradients sum in float32."""
    widened = ("scale", "bias") if "sequences" in cut and "d_y" in operands else ()
    return operands | {name: operands[name].astype(jnp.float32) for name in widened}, config


def _run_gather(operands: Arrays, results: Names, config: spec.Gather) -> Arrays:
    shapes = spec.gather_shapes(operands, config)
    for shape in operands["x"].shape, shapes["y"].shape:
        spec.check_size(config.op, shape)
    return tokens.gather(config.rows, config.expand, operands, shapes)


def _gather_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, operands: Names, results: Names, config: Any
) -> tuple[list[Any], list[Any]]:
    given, d_x = named(operands, primals), named(operands, tangents)["x"]
    y = gather(given, results, config)["y"]
    if isinstance(d_x, ad.Zero):
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
    return [y], [gather(given | {"x": d_x}, results, config)["y"]]


def _gather_transpose(
    cotangents: Sequence[Any], *args: Any, operands: Names, results: Names, config: spec.Gather
) -> list[Any]:
    (d_y,) = cotangents
    if isinstance(d_y, ad.Zero):
        return [None] * len(operands)
    back = dataclasses.replace(config, expand=not config.expand)
    d_x = gather(named(operands, args) | {"x": d_y}, results, back)["y"]
    return [d_x if name == "x" else None for name in operands]


gather = Op(
    "tokens",
    "gather",
    shapes=spec.gather_shapes,
    reference=reference.gather,
    kernel=Kernel(
        run=_run_gather,
        explain=lambda *_: "row-gather kernel",
        workspace_bytes=lambda operands, config: tokens.gather_workspace_bytes(operands),
    ),
    batch=_batch_leading,
    partitioning=Partitioning(_gather_factors),
)
ad.primitive_jvps[gather] = _gather_jvp
ad.primitive_transposes[gather] = _gather_transpose


def _run_layer_norm(operands: Arrays, results: Names, config: spec.LayerNorm) -> Arrays:
    spec.check_size(config.op, operands["x"].shape)
    shapes = spec.layer_norm_shapes(operands, config)
    return tokens.layer_norm(config.rows, config.epsilon, operands, shapes)


def _run_backward(operands: Arrays, results: Names, config: spec.LayerNorm) -> Arrays:
    spec.check_size(config.op, operands["x"].shape)
    like = {name: operands[primal(name)] for name in results}
    shapes = {name: jax.ShapeDtypeStruct(v.shape, v.dtype) for name, v in like.items()}
    return tokens.layer_norm_backward(config.rows, config.epsilon, operands, shapes)


layer_norm = Op(
    "layer_norm",
    "forward",
    shapes=spec.layer_norm_shapes,
    reference=reference.layer_norm,
    kernel=Kernel(run=_run_layer_norm, explain=lambda *_: "LayerNorm kernel"),
    batch=_batch_layer_norm,
    partitioning=Partitioning(_layer_norm_factors, _adapt_layer_norm),
)
define_derivatives(
    layer_norm,
    Kernel(
        run=_run_backward,
        explain=lambda *_: "LayerNorm kernel",
        workspace_bytes=lambda operands, _: tokens.backward_workspace_bytes(operands["d_y"].shape),
    ),
)
