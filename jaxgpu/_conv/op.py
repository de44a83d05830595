"""The convolution as a primitive: its kernel, derivatives and vmap."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxgpu import _precision
from jaxgpu._conv import gradients, reference, spec
from jaxgpu._gemm.op import bilinear_jvp, mapped_into_batch, unprepared
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.partition import Factors, Partitioning
from jaxgpu.ffi.primitive import Avals, Axes, Kernel, Names, Op, named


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


def _run(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    spec.check_sizes(operands, config)
    return spec.convolution(operands, config).run(operands)


def _workspace_bytes(operands: Avals, config: spec.Config) -> int:
    return spec.convolution(operands, config).workspace_bytes()


convolution = Op(
    "conv",
    "convolution",
    shapes=spec.shapes,
    reference=reference.convolution,
    kernel=Kernel(
        run=_run,
        explain=lambda operands, config, device: spec.convolution(operands, config).explain(device),
        workspace_bytes=_workspace_bytes,
    ),
    batch=_batch,
    partitioning=Partitioning(_factors, _adapt),
)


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
    ready = {"ready": given["ready"]} if "ready" in given and wanted == "x" else {}

    def convolve(x: jax.Array, w: jax.Array, sweeps: gradients.Sweeps) -> jax.Array:
        step = dataclasses.replace(backward, sweeps=sweeps)
        return convolution({"x": x, "w": w} | ready, results, step)["y"]

    other = other.astype(d_y.dtype)
    if wanted == "x":
        gradient = gradients.of_input(convolve, d_y, other, config.sweeps, like.shape[2:4])
    else:
        gradient = gradients.of_filter(convolve, other, d_y, config.sweeps, like.shape[1:3])
    if gradient is not None:
        gradient = (gradient.sum(0, keepdims=True) if shared else gradient).astype(like.dtype)
    return [gradient if name == wanted else None for name in operands]


ad.primitive_jvps[convolution] = functools.partial(bilinear_jvp, convolution, ("x", "w"))
ad.primitive_transposes[convolution] = _transpose
