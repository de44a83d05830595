"""`dot_general` and `einsum`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision, _sharding
from jaxgpu._checks import Implementation
from jaxgpu._drop_in import fallback
from jaxgpu._gemm import op, spec
from jaxgpu._gemm.broadcast import regroup
from jaxgpu._precision import PrecisionLike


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
    """`lax.dot_general` on the kernels of `matmul`, whose keywords these are.

    Integers, complex numbers and 8-bit floats go to lax, at no less than the accuracy asked for.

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
    mode = _precision.resolve("einsum", precision, default="highest")
    _checks.known_implementation("einsum", implementation)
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


@functools.cache  # jnp.einsum compiles anew for each function that it is given.
def _for_einsum(implementation: Implementation) -> Callable[..., jax.Array]:
    return functools.partial(_dot_general, "einsum", implementation)


def _dot_general(
    name: str,
    implementation: Implementation,
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    mode = _precision.resolve(name, precision, default="highest")
    a, b, preferred_element_type = fallback.operands(name, lhs, rhs, preferred_element_type)
    by_lax = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=fallback.precision_for_lax(mode),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    like = fallback.result_type(name, by_lax, a, b)
    if fallback.is_needed(name, implementation, fallback.lacking(a, b, like)):
        return by_lax(a, b)

    dtype, _ = _checks.promoted(name, a, b, like.dtype)
    config = spec.Config(
        name,
        mode,
        _checks.implementation(name, implementation, dtype),
        float32_result=dtype.itemsize == 2 and like.dtype != dtype,
    )
    axes = tuple(tuple(map(int, side)) for pair in dimension_numbers for side in pair)
    c: jax.Array = _contract(a, b, axes, dtype, like, config)
    return c


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _contract(
    a: jax.Array,
    b: jax.Array,
    axes: tuple[tuple[int, ...], ...],
    dtype: np.dtype[Any],
    like: Any,
    config: spec.Config,
) -> jax.Array:
    a_summed, b_summed, a_batch, b_batch = axes

    def labels(x: jax.Array, batch: Sequence[int], summed: Sequence[int], first: int) -> str:
        """Paired axes are named for their place in a."""
        paired = dict(zip((*batch, *summed), (*a_batch, *a_summed), strict=True))
        return "".join(names[paired.get(axis, first + axis)] for axis in range(x.ndim))

    names = _sharding.batch_labels(a.ndim + b.ndim)
    of_a, of_b = labels(a, a_batch, a_summed, 0), labels(b, b_batch, b_summed, a.ndim)
    of_c = "".join(of_a[axis] for axis in a_batch)
    of_c += "".join(label for label in of_a + of_b if (label in of_a) != (label in of_b))

    def run(cuts: _sharding.Cuts, shard: tuple[jax.Array, jax.Array]) -> jax.Array:
        a, b = shard
        sizes = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
        summed = tuple(axis for label, axes in cuts.items() if label not in of_c for axis in axes)
        a, a_k_last = _as_matrices(a.astype(dtype), a_batch, a_summed, k_last_if_free=True)
        b, b_k_last = _as_matrices(b.astype(dtype), b_batch, b_summed, k_last_if_free=False)
        own = dataclasses.replace(config, transpose_a=not a_k_last, transpose_b=b_k_last)
        factors, own = op.for_a_shard({"a": a, "b": b}, own, {"k": 0} if summed else {})
        c = op.product(_sharding.vary_together(factors), ["c"], own)["c"]
        c = lax.psum(c, summed) if summed else c
        return c.reshape([sizes[label] for label in of_c]).astype(like.dtype)

    return _sharding.laid_out(
        _sharding.by_shards(run, (a, b), (of_a, of_b), of_c), like.sharding.spec
    )


def _as_matrices(
    x: jax.Array, batch: Sequence[int], summed: Sequence[int], k_last_if_free: bool
) -> tuple[jax.Array, bool]:
    """[batch, lines, K] or [batch, K, lines], whichever keeps the last axis last; and which."""
    lines = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    k_last = max(summed) > max(lines) if summed and lines else k_last_if_free
    return regroup(x, batch, *((lines, summed) if k_last else (summed, lines))), k_last
