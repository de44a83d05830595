"""The convolution in plain JAX. It rounds operands as each mode says, on any back end."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._conv import spec
from jaxgpu._gemm.reference import rounded
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Names


def convolution(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    result = spec.shapes(operands, config)["y"]
    wide = jnp.float64 if result.dtype == jnp.float64 else jnp.float32
    x, w = (rounded(operands[name], config.precision).astype(wide) for name in "xw")
    if 0 in x.shape + w.shape + result.shape:
        y = jnp.zeros_like(x, shape=result.shape)
    elif x.shape[0] == 1 == w.shape[0]:
        y = _convolve(x[0], w[0], config)[None]
    else:
        axes = [None if a.shape[0] == 1 else 0 for a in (x, w)]
        x, w = (a[0] if axis is None else a for a, axis in zip((x, w), axes, strict=True))
        y = jax.vmap(_convolve, (*axes, None))(x, w, config)
    if "ready" in operands:
        y = jnp.where(jnp.expand_dims(operands["ready"], range(1, 5)), y, jnp.nan)
    return {"y": y.astype(result.dtype)}


def _convolve(x: jax.Array, w: jax.Array, config: spec.Config) -> jax.Array:
    edges = []
    for sweep, inputs, taps in zip(config.sweeps, x.shape[1:3], w.shape[:2], strict=True):
        reach = (sweep.outputs - 1) * sweep.stride + (taps - 1) * sweep.dilation + 1
        edges.append((sweep.before, reach - sweep.before - inputs, 0))
    # Explicit zeros, since back ends differ on whether padding times inf is NaN.
    padded = lax.pad(x, jnp.zeros_like(x, shape=()), [(0, 0, 0), *edges, (0, 0, 0)])
    return lax.conv_general_dilated(
        padded,
        w,
        window_strides=[sweep.stride for sweep in config.sweeps],
        padding="VALID",
        rhs_dilation=[sweep.dilation for sweep in config.sweeps],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=lax.Precision.HIGHEST,
    )
