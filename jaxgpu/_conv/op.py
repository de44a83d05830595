"""The convolution as a primitive: its kernel, derivatives and vmap."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxgpu import _precision
from jaxgpu._conv import gradients, reference, spec
from jaxgpu._gemm import spec as gemm_spec
from jaxgpu._gemm.op import bilinear_jvp, mapped_into_batch, product, unprepared
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.conv import Sweep
from jaxgpu.ffi.partition import Factors, Partitioning
from jaxgpu.ffi.primitive import Axes, Kernel, Names, Op, named


def _batch(
    op: Op, operands: Arrays, mapped: Axes, results: Names, config: spec.Config
) -> tuple[Arrays, Axes]:
    """Mapped images join the batch if they share the filter. Otherwise there are more groups."""
    axis = mapped["x"]
    if axis is None or any(a is not None for name, a in mapped.items() if name != "x"):
        return mapped_into_batch(op, ("x", "w"), operands, mapped, results, config)
    x = jnp.moveaxis(operands["x"], axis, 1)
    y = op(operands | {"x": lax.collapse(x, 1, 3)}, results, config)["y"]
    return {"y": y.reshape(y.shape[0], *x.shape[1:3], *y.shape[2:])}, {"y": 1}


def _factors(name: str, config: spec.Config) -> Factors:
    own = {
        "x": {"images": 1, "inputs": 4},
        "w": {"inputs": 3, "outputs": 4},
        "y": {"images": 1, "outputs": 4},
    }
    return {"groups": 0} | own.get(name, {})


def _adapt(operands: Arrays, config: spec.Config, cut: Factors) -> tuple[Arrays, spec.Config]:
    if "inputs" in cut:
        config = dataclasses.replace(config, float32_result=operands["x"].dtype.itemsize == 2)
    return unprepared(operands) if "inputs" in cut or "outputs" in cut else operands, config


convolution = Op(
    "conv",
    "convolution",
    shapes=spec.shapes,
    reference=reference.convolution,
    kernel=Kernel(
        run=lambda operands, results, config: spec.run(operands, config),
        explain=lambda operands, config, device: spec.call(operands, config).explain(device),
        workspace_bytes=lambda operands, config: spec.call(operands, config).workspace_bytes(),
    ),
    batch=_batch,
    partitioning=Partitioning(_factors, _adapt),
)


def _merge_columns(operands: Arrays, config: spec.Config) -> tuple[Arrays, spec.Config]:
    """Treats pixels that are always read together as one with more channels. Nothing moves.

    A patch embedding of three channels then loads whole vectors, not single values.
    """
    down, across = config.sweeps
    widths = [operands[name].shape[-2 if name == "x" else -3] for name in "xw"]
    if across.dilation != 1 or any(map(jax.export.is_symbolic_dim, widths)):
        return operands, config
    run = math.gcd(*widths, across.stride, across.before)
    (*images, width, channels), (*rows, taps, _, outputs) = operands["x"].shape, operands["w"].shape
    merged = {
        "x": operands["x"].reshape(*images, width // run, run * channels),
        "w": operands["w"].reshape(*rows, taps // run, run * channels, outputs),
    }
    across = across._replace(stride=across.stride // run, before=across.before // run)
    return operands | merged, dataclasses.replace(config, sweeps=(down, across))


def convolve(operands: Arrays, config: spec.Config) -> jax.Array:
    """Binds the canonical form in whichever way the kernels read fastest."""
    operands, config = _merge_columns(operands, config)
    x, w = operands["x"], operands["w"]
    if w.shape[1:3] != (1, 1) or config.sweeps != tuple(Sweep(n, 1, 1, 0) for n in x.shape[2:4]):
        # x goes first, so that its images stay sharded if w wants the same mesh axis.
        return convolution({"x": x} | operands, ["y"], config)["y"]

    # Each patch is one pixel, so x is already the matrix that would be gathered.
    factors = {"a": lax.collapse(x, 1, 4), "b": lax.collapse(w, 1, 4)}
    factors |= {name: a for name, a in operands.items() if name not in ("x", "w")}
    own = gemm_spec.Config(
        config.op, config.precision, config.implementation, float32_result=config.float32_result
    )
    return product(factors, ["c"], own)["c"].reshape(*x.shape[:4], w.shape[4])


def _transpose(
    cotangents: Sequence[Any], *args: Any, operands: Names, results: Names, config: spec.Config
) -> list[Any]:
    given = named(operands, args)
    (d_y,) = cotangents
    if isinstance(d_y, ad.Zero):
        return [None] * len(operands)
    wanted, other = ("x", given["w"]) if ad.is_undefined_primal(given["x"]) else ("w", given["x"])
    like = given[wanted].aval
    shared = like.shape[0] != d_y.shape[0]  # Then the groups' gradients are summed.
    backward = dataclasses.replace(
        config,
        precision=_precision.of_gradients(config.precision, widened=d_y.dtype != other.dtype),
        float32_result=shared and d_y.dtype.itemsize == 2,
        may_split=wanted == "w",
    )

    def run(x: jax.Array, w: jax.Array, sweeps: gradients.Sweeps) -> jax.Array:
        step = dataclasses.replace(backward, sweeps=sweeps)
        return convolution({"x": x, "w": w}, results, step)["y"]

    other = other.astype(d_y.dtype)
    if wanted == "x":
        if "ready" in given:
            other = jnp.where(jnp.expand_dims(given["ready"], range(1, 5)), other, jnp.nan)
        plain = gemm_spec.Config(config.op, backward.precision, config.implementation)
        gradient = gradients.of_input(run, plain, d_y, other, config.sweeps, like.shape[2:4])
    else:
        gradient = gradients.of_filter(run, other, d_y, config.sweeps, like.shape[1:3])
    if gradient is not None:
        gradient = (gradient.sum(0, keepdims=True) if shared else gradient).astype(like.dtype)
    return [gradient if name == wanted else None for name in operands]


ad.primitive_jvps[convolution] = functools.partial(bilinear_jvp, convolution, ("x", "w"))
ad.primitive_transposes[convolution] = _transpose
