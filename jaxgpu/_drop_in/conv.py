"""Takes `lax.conv_general_dilated`'s form to the convolution's canonical one.

JAX's own derivatives and `vmap` of a convolution have that form too. They dilate the input, use the
cotangent as a filter, and make groups.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu import _sharding
from jaxgpu._conv import gradients, op, spec
from jaxgpu._drop_in import dot
from jaxgpu._drop_in.cost import Work
from jaxgpu._gemm import spec as gemm_spec
from jaxgpu._versions import release
from jaxgpu.ffi.conv import Sweep

ROLE = op.convolution.role

# cuDNN is no faster with fewer channels than these: in the result of a convolution, in the result
# of a transposed convolution, and in an input.
_CUDNN_CHANNELS, _CUDNN_TRANSPOSED_CHANNELS, _CUDNN_INPUTS = 16, 8, 4
_MISPARTITIONS = release(jax.__version__) < (0, 12)


def lacking(x: Any, params: dict[str, Any]) -> str | None:
    return None if x.ndim in (3, 4, 5) else f"{x.ndim - 2} spatial axes"


def work(x: Any, w: Any, like: Any, params: dict[str, Any]) -> Work:
    """cuDNN's work. It skips the zeros that dilate the input, but pads a small channel count."""
    outputs, channels, *taps = (w.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    sweeps, spacing = _sweeps(like, params), math.prod(params["lhs_dilation"])
    terms = like.size * channels * math.prod(taps) / spacing
    is_forward = spacing == 1 and not _is_like_a_gradient(sweeps, taps)
    has_groups = params["feature_group_count"] * params["batch_group_count"] > 1
    if not has_groups:
        few = channels if is_forward and x.dtype.itemsize == 2 else outputs
        least = _CUDNN_CHANNELS if spacing == 1 else _CUDNN_TRANSPOSED_CHANNELS
        terms *= max(least / few, _CUDNN_INPUTS / channels if is_forward else 1, 1)

    # In a filter's gradient, the output pixels are that filter's taps.
    window = min(math.prod(taps), math.prod(sweep.outputs for sweep in sweeps))
    is_dense = {spacing, *params["window_strides"], *params["rhs_dilation"]} == {1}
    is_transformable = is_dense and len(taps) < 3  # cuDNN has no Winograd or FFT in 3-D.
    product = Work(terms, x.size + w.size, like.size)
    if window == 1 and is_dense:  # XLA may give a dense 1x1 convolution to cuBLAS.
        return product
    return product._replace(
        cudnn_pass="convolution" if is_forward else "gradient",
        transformable_taps=window if is_transformable else 0,
        is_strided=not is_dense and not has_groups,
    )


def _sweeps(like: Any, params: dict[str, Any]) -> list[Sweep]:
    outputs = [like.shape[axis] for axis in params["dimension_numbers"].out_spec[2:]]
    before = [low for low, _ in params["padding"]]
    return list(map(Sweep, outputs, params["window_strides"], params["rhs_dilation"], before))


def _is_like_a_gradient(sweeps: Sequence[Sweep], taps: Sequence[int]) -> bool:
    """In a filter's gradient the window is larger than the area that it moves over."""
    window = math.prod(n * s.dilation for s, n in zip(sweeps, taps, strict=True))
    surplus = window - math.prod(s.outputs * s.stride for s in sweeps)
    return not jax.export.is_symbolic_dim(surplus) and surplus > 0


def by_xla(x: jax.Array, w: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Before JAX 0.12, XLA gets gradients wrong if it partitions a spatial axis."""

    def whole(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return _sharding.whole_along(array, axes[2:]) if _MISPARTITIONS else array

    x_axes, w_axes, y_axes = params["dimension_numbers"]
    y = lax.conv_general_dilated_p.bind(whole(x, x_axes), whole(w, w_axes), **params)
    return whole(y, y_axes)


def by_kernels(
    x: jax.Array, w: jax.Array, like: Any, params: dict[str, Any], config: gemm_spec.Config
) -> jax.Array:
    """x and w have one dtype. The result has the type of `like`."""
    x_axes, w_axes, y_axes = params["dimension_numbers"]
    if _has_one_patch(x, w, params):
        return _as_a_product(x, w, like, params, config)

    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    w = w.transpose(*w_axes[2:], w_axes[1], w_axes[0])
    is_row = x.ndim == 3  # A 1-D input is treated as an image one pixel high.
    if is_row:
        x, w = x[:, None], w[None]
    sweeps = [Sweep(1, 1, 1, 0)] * is_row + _sweeps(like, params)
    spacing = [1] * is_row + list(params["lhs_dilation"])
    of_features, of_images = params["feature_group_count"], params["batch_group_count"]
    groups = of_features * of_images
    of_pixels, of_taps = tuple(range(1, x.ndim - 1)), tuple(range(x.ndim - 2))

    def run(cuts: _sharding.Cuts, shard: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, w = _sharding.whole_along(shard[0], of_pixels), _sharding.whole_along(shard[1], of_taps)
        images = x.shape[0] // of_images
        if x.ndim == 5:
            x, w = _by_planes(x, w, sweeps[0], spacing[0], of_features)
        grouped = {"x": _groups_first(x, 0 if of_images > 1 else 3, groups)}
        grouped = _sharding.vary_together(grouped | {"w": _groups_first(w, 3, groups)})
        in_float32 = config.float32_result or ("c" in cuts and x.dtype.itemsize == 2)
        own = dataclasses.replace(config, float32_result=in_float32)
        if set(spacing[-2:]) == {1}:
            y = _convolve(own, grouped["x"], grouped["w"], sweeps[-2:])
        else:
            y = _convolve_spaced(own, grouped["x"], grouped["w"], sweeps[-2:], spacing[-2:])
        y = jnp.moveaxis(y, 0, 3) if groups > 1 else y
        y = y.reshape(images, *(sweep.outputs for sweep in sweeps), w.shape[3])
        y = lax.psum(y, cuts["c"]) if "c" in cuts else y
        return _sharding.whole_along(y, of_pixels).astype(like.dtype)

    n, whole = "n" if of_images == 1 else ".", "." * len(sweeps)
    c, o = ("c", "o") if groups == 1 else (".", ".")
    y = _sharding.by_shards(run, (x, w), (n + whole + c, whole + c + o), n + whole + o)
    y = jnp.squeeze(y, 1) if is_row else y
    y = y.transpose(np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]))
    return _sharding.laid_out(y, like.sharding.spec)


def _by_planes(
    x: jax.Array, w: jax.Array, sweep: Sweep, spacing: int, groups: int
) -> tuple[jax.Array, jax.Array]:
    """Turns a 3-D convolution's operands into those of a 2-D one.

    Each plane of the result becomes an image, and the planes that it reads become more channels.
    """
    (planes, stride, dilation, before), taps = sweep, w.shape[0]
    images, depth, *pixels, channels = x.shape
    reach = (planes - 1) * stride + (taps - 1) * dilation + 1
    after = reach - before - ((depth - 1) * spacing + 1)
    edges = [(0, 0, 0), (before, after, spacing - 1), *[(0, 0, 0)] * 3]
    x = lax.pad(x, jnp.zeros_like(x, shape=()), edges)

    def every(step: int, start: int, count: int) -> jax.Array:
        return lax.slice_in_dim(x, start, start + (count - 1) * step + 1, step, axis=1)

    if not jax.export.is_symbolic_dim(planes) and planes < taps:  # As in a filter's gradient.
        x = jnp.stack([every(dilation, i * stride, taps) for i in range(planes)], 1)
        x = jnp.moveaxis(x, 2, 4)
    else:
        x = lax.concatenate([every(stride, i * dilation, planes) for i in range(taps)], 4)
    if groups > 1:  # Each group's channels stay together.
        x = x.reshape(*x.shape[:4], taps, groups, channels // groups).swapaxes(4, 5)
    x = x.reshape(images * planes, *pixels, taps * channels)
    return x, lax.collapse(jnp.moveaxis(w, 0, 2), 2, 4)


def _groups_first(a: jax.Array, axis: int, groups: int) -> jax.Array:
    if groups == 1:  # XLA may make a copy even for a transposition that moves nothing.
        return a[None]
    shape = *a.shape[:axis], groups, a.shape[axis] // groups, *a.shape[axis + 1 :]
    return jnp.moveaxis(a.reshape(shape), axis, 0)


def _convolve(
    config: gemm_spec.Config, x: jax.Array, w: jax.Array, sweeps: Sequence[Sweep]
) -> jax.Array:
    down, across = map(spec.simplified, sweeps, w.shape[1:3])
    may_split = _is_like_a_gradient(sweeps, w.shape[1:3])
    own = spec.Config(
        config.op,
        config.precision,
        config.implementation,
        (down, across),
        config.float32_result,
        may_split,
    )
    return op.convolve({"x": x, "w": w}, own)


def _convolve_spaced(
    config: gemm_spec.Config,
    x: jax.Array,
    w: jax.Array,
    sweeps: Sequence[Sweep],
    spacing: Sequence[int],
) -> jax.Array:
    """Convolves a dilated x, as the input gradient of a convolution whose stride is `spacing`."""
    down, across = (
        Sweep(inputs, apart, s.dilation, before=(taps - 1) * s.dilation - s.before)
        for s, inputs, taps, apart in zip(sweeps, x.shape[2:4], w.shape[1:3], spacing, strict=True)
    )
    pixels = tuple((s.outputs - 1) * s.stride + 1 for s in sweeps)
    convolve = functools.partial(_convolve, config)
    y = gradients.of_input(convolve, config, x, jnp.flip(w, (1, 2)).mT, (down, across), pixels)
    if y is None:
        y = jnp.zeros_like(x, shape=(*x.shape[:2], *pixels, w.shape[4]))
    return y[:, :, :: sweeps[0].stride, :: sweeps[1].stride]


def _has_one_patch(x: jax.Array, w: jax.Array, params: dict[str, Any]) -> bool:
    """Whether the filter covers each image exactly, as in the gradient of a 1x1 filter."""
    x_axes, w_axes, _ = params["dimension_numbers"]
    counts = params["feature_group_count"], params["batch_group_count"]
    return (
        [x.shape[axis] for axis in x_axes[2:]] == [w.shape[axis] for axis in w_axes[2:]]
        and {*counts, *params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and {*jax.tree.leaves(params["padding"])} == {0}
    )


def _as_a_product(
    x: jax.Array, w: jax.Array, like: Any, params: dict[str, Any], config: gemm_spec.Config
) -> jax.Array:
    """Runs a convolution with one patch as a matrix product, which needs no operand transposed."""
    x_axes, w_axes, y_axes = params["dimension_numbers"]
    summed = tuple(zip(*sorted(zip(x_axes[1:], w_axes[1:], strict=True)), strict=True))
    whole = like.sharding.spec
    matrix = like.update(
        shape=tuple(like.shape[axis] for axis in y_axes[:2]),
        sharding=like.sharding.update(spec=tuple(whole[axis] for axis in y_axes[:2])),
    )
    c = dot.by_kernels(x, w, matrix, {"dimension_numbers": (summed, ((), ()))}, config)
    return jnp.expand_dims(c, range(2, like.ndim)).transpose(np.argsort(y_axes))
