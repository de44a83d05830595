"""`with_precision`, and the three functions with JAX's own signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision
from jaxgpu._checks import Implementation
from jaxgpu._drop_in.routing import Products
from jaxgpu._precision import PrecisionLike

P = ParamSpec("P")
R = TypeVar("R")


def with_precision(
    fn: Callable[P, R],
    precision: PrecisionLike = "highest",
    *,
    implementation: Implementation = None,
) -> Callable[P, R]:
    """`fn`, with all its dots and convolutions, and those of its derivatives, at `precision`.

    Each product goes to the kernels where they are faster than XLA, and `explain` says which do.
    `fn` is traced, and means what it would under `jit`. But leaves that are not arrays, among its
    arguments and results, stay as they are.

    >>> accurate = with_precision(lambda x, w: jnp.tanh(x @ w))
    >>> accurate(jnp.ones((8, 64)), jnp.ones((64, 3))).shape
    (8, 3)

    Args:
        precision: As in `matmul`. It overrides what each product asked of lax.
        implementation: None for the faster of the kernels and XLA. "cuda" or "portable" gives every
            product to the kernels or raises an error, and "jax" gives it to their reference.
    """
    return rewriter_for(fn, precision, implementation).wrap_users(fn)


def rewriter_for(fn: object, precision: PrecisionLike, implementation: Implementation) -> Products:
    """Checks the arguments of a `with_precision`."""
    _checks.function("with_precision", "fn", fn)
    return _products("with_precision", precision, implementation)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`lax.dot_general` at one of jaxgpu's modes, on the kernels of `matmul` where they are faster.

    `precision` is as in `matmul`, and `implementation` as in `with_precision`.

    >>> flax.linen.Dense(64, dot_general=dot_general)  # doctest: +SKIP
    """
    arguments = lhs, rhs, dimension_numbers, precision, preferred_element_type
    return _dot_general("dot_general", implementation, *arguments, out_sharding=out_sharding)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`jnp.einsum`, with each of its products taken by `dot_general`.

    >>> einsum("bqd,bkd->bqk", jnp.ones((2, 5, 64)), jnp.ones((2, 7, 64))).shape
    (2, 5, 7)
    """
    mode = _products("einsum", precision, implementation).mode
    try:
        return jnp.einsum(
            subscripts,
            *operands,
            out=out,
            optimize=optimize,
            precision=mode,
            preferred_element_type=preferred_element_type,
            out_sharding=out_sharding,
            _dot_general=_for_einsum(implementation),
        )
    except ValueError as error:
        raise ValueError(f"einsum: {str(error).removeprefix('einsum: ')}") from None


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
    """`lax.conv_general_dilated` at one of jaxgpu's modes, on the kernels where they are faster.

    They take up to three spatial axes, in any layout. `precision` is as in `matmul`, and
    `implementation` as in `with_precision`.

    >>> flax.linen.Conv(64, (3, 3), conv_general_dilated=conv_general_dilated)  # doctest: +SKIP
    """
    return _multiply(
        _products("conv_general_dilated", precision, implementation),
        lax.conv_general_dilated,
        lhs,
        rhs,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )


def _products(op: str, precision: PrecisionLike, implementation: Implementation) -> Products:
    _checks.known_implementation(op, implementation)
    return Products(op, _precision.resolve(op, precision, default="highest"), implementation)


@functools.cache  # jnp.einsum compiles anew for each function that it is given.
def _for_einsum(implementation: Implementation) -> Callable[..., jax.Array]:
    return functools.partial(_dot_general, "einsum", implementation)


def _dot_general(
    op: str,
    implementation: Implementation,
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    return _multiply(
        _products(op, precision, implementation),
        lax.dot_general,
        lhs,
        rhs,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )


def _multiply(
    products: Products, by_lax: Callable[..., jax.Array], lhs: Any, rhs: Any, **options: Any
) -> jax.Array:
    """Runs `by_lax` under the rewriter. lax's TypeError for wrong shapes becomes a ValueError."""
    op = products.name
    a, b = (
        x if isinstance(x, int | float) else _checks.array(op, name, x)
        for name, x in (("lhs", lhs), ("rhs", rhs))
    )
    try:
        result: jax.Array = _rewritten(products, by_lax, _hashable([*options.items()]), a, b)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: {str(error).removeprefix(op).lstrip(': ')}") from None
    return result


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _rewritten(products: Products, by_lax: Any, items: Any, lhs: Any, rhs: Any) -> Any:
    a, b, options = jnp.asarray(lhs), jnp.asarray(rhs), dict(items)
    if a.dtype != b.dtype and a.dtype in _checks.FLOATS and b.dtype in _checks.FLOATS:
        if options["preferred_element_type"] is None:
            options["preferred_element_type"] = jnp.result_type(a, b)
        # lax narrows neither operand, not even a weakly typed one.
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.promote_types(a.dtype, b.dtype)
        a, b = a.astype(dtype), b.astype(dtype)
    return products.call(by_lax, a, b, **options)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value
