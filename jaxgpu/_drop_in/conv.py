"""`conv_general_dilated`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _precision, _sharding
from jaxgpu._checks import Implementation
from jaxgpu._conv.api import convolve
from jaxgpu._drop_in import fallback
from jaxgpu._precision import PrecisionLike


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`lax.conv_general_dilated` on the kernels of `conv2d`, whose keywords these are.

    They take one or two spatial axes, in any layout. Grouped and transposed convolutions, other
    numbers of axes and other dtypes go to lax, at no less than the accuracy asked for.

    >>> flax.linen.Conv(64, (3, 3), conv_general_dilated=conv_general_dilated)  # doctest: +SKIP
    """
    name = "conv_general_dilated"
    mode = _precision.resolve(name, precision, default="highest")
    x, w, preferred_element_type = fallback.operands(name, lhs, rhs, preferred_element_type)
    by_lax = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=fallback.precision_for_lax(mode),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    like = fallback.result_type(name, by_lax, x, w)
    if 0 in like.shape + w.shape:  # There is nothing to multiply.
        return by_lax(x, w)
    lacking = fallback.lacking(x, w, like) | {
        f"{x.ndim - 2} spatial axes": x.ndim not in (3, 4),
        "groups": (feature_group_count, batch_group_count) != (1, 1),
        "lhs_dilation": lhs_dilation is not None and any(d != 1 for d in lhs_dilation),
    }
    if fallback.is_needed(name, implementation, lacking):
        return by_lax(x, w)

    x_axes, w_axes, y_axes = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    w = w.transpose(*w_axes[2:], w_axes[1], w_axes[0])
    is_row = x.ndim == 3  # Then it is an image one pixel high.

    def on_both_axes(values: Any, for_height: Any) -> list[Any]:
        return [for_height] * is_row + list(values)

    y = convolve(
        name,
        x[:, None] if is_row else x,
        w[None] if is_row else w,
        strides=on_both_axes(window_strides, 1),
        padding=padding if isinstance(padding, str) else on_both_axes(padding, (0, 0)),
        dilation=1 if rhs_dilation is None else on_both_axes(rhs_dilation, 1),
        precision=mode,
        preferred_element_type=like.dtype,
        implementation=implementation,
    )
    y = jnp.squeeze(y, 1) if is_row else y
    y = y.transpose(np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]))
    return _sharding.laid_out(y, like.sharding.spec)
