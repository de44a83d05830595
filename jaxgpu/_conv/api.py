"""The public convolution."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision, _sharding
from jaxgpu._checks import Implementation
from jaxgpu._conv import geometry, op, spec
from jaxgpu._gemm import op as gemm_op
from jaxgpu._gemm import prepared
from jaxgpu._gemm.prepared import Prepared
from jaxgpu._precision import PrecisionLike
from jaxgpu.ffi.call import Arrays


def conv2d(
    x: ArrayLike,
    w: ArrayLike | Prepared,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Convolves images as `lax` does, by default with float32's accuracy on tensor cores.

    With the kernels, an image's bits do not depend on the other images, `prepare` or the run.

    >>> conv2d(jnp.ones((2, 32, 32, 3)), jnp.ones((5, 5, 3, 16)), strides=2).shape
    (2, 16, 16, 16)

    Args:
        x: [N, H, W, C].
        w: [KH, KW, C, O], or a `Prepared` of it.
        strides: One int, or one for H and one for W.
        padding: "SAME", "SAME_LOWER", "VALID", one int for every edge, or
            ((top, bottom), (left, right)). A negative amount crops.
        dilation: The distance between the filter's taps. One int, or one for H and one for W.
        precision: As in `matmul`.
        preferred_element_type: The result's dtype. By default that of the promoted operands.
        implementation: As in `matmul`.
    """
    name = "conv2d"
    if isinstance(x, Prepared):
        raise ValueError(f"{name}: only w may be a Prepared, got one for x. Pass x.w instead.")
    operands = {"x": _checks.floats(name, "x", x)}
    if isinstance(w, Prepared):
        mode = prepared.check(name, "w", w, precision, filter_too=True)
        operands |= {"w": _checks.floats(name, "w.w", w.w), "ready": w.ready}
    else:
        mode = _precision.resolve(name, precision, default="highest")
        operands["w"] = _checks.floats(name, "w", w)
    shapes = operands["x"].shape, operands["w"].shape
    sweeps = geometry.sweeps(name, *shapes, strides, padding, dilation)

    dtype, result_dtype = _checks.promoted(
        name, operands["x"], operands["w"], preferred_element_type
    )
    if isinstance(w, Prepared) and w.packed_filter is not None and w.dtype == dtype:
        operands["prepared"] = w.packed_filter
    config = spec.Config(
        name,
        mode,
        _checks.implementation(name, implementation, dtype),
        sweeps,
        float32_result=dtype.itemsize == 2 and result_dtype != dtype,
    )
    y: jax.Array = _conv2d(operands, dtype, result_dtype, config)
    return y


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnames=("dtype", "result_dtype", "config"))
def _conv2d(
    operands: Arrays, dtype: np.dtype[Any], result_dtype: np.dtype[Any], config: spec.Config
) -> jax.Array:
    # XLA in JAX 0.11 gets the reference's gradients wrong if it partitions H or W.
    def run(cuts: _sharding.Cuts, operands: Arrays) -> jax.Array:
        operands = gemm_op.unprepared(operands) if "o" in cuts else operands
        canonical = operands | {
            name: _sharding.whole_along(operands[name].astype(dtype), axes)
            for name, axes in (("x", (1, 2)), ("w", (0, 1)))
        }
        if "ready" in operands:
            canonical["ready"] = jnp.all(operands["ready"])
        canonical = _sharding.vary_together({name: a[None] for name, a in canonical.items()})
        y = op.convolve(canonical, config)[0]
        return _sharding.whole_along(y, (1, 2)).astype(result_dtype)

    labels = {name: {"x": "n...", "w": "...o"}.get(name, "") for name in operands}
    return _sharding.by_shards(run, operands, labels, "n..o")
