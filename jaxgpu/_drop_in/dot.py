"""Takes `lax.dot_general`'s form to the product's canonical one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpu import _sharding
from jaxgpu._drop_in.cost import Work
from jaxgpu._gemm import op, parts, spec
from jaxgpu._gemm.broadcast import regroup

ROLE = op.product.role

# If two matrices have fewer values than this in all, XLA thinks them too small for cuBLAS.
_FEW_VALUES = 100


def lacking(a: Any, params: dict[str, Any]) -> str | None:
    """The kernels take every arrangement of axes."""
    return None


def work(a: Any, b: Any, like: Any, params: dict[str, Any]) -> Work:
    """Counts real numbers: a complex value is two, and a complex multiply-add is four."""
    (summed, _), _ = params["dimension_numbers"]
    each = 2 if parts.is_complex(like) else 1
    terms = like.size * math.prod(a.shape[axis] for axis in summed)
    return Work(each**2 * terms, each * (a.size + b.size), each * like.size)


def by_xla(a: jax.Array, b: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Where XLA multiplies element by element, it rounds each term to the result's dtype."""
    if params["preferred_element_type"].itemsize == 2 and _may_be_elementwise(a, b, params):
        params = params | {"preferred_element_type": np.dtype(np.float32)}
    c: jax.Array = lax.dot_general_p.bind(a, b, **params)
    return c


def _may_be_elementwise(a: Any, b: Any, params: dict[str, Any]) -> bool:
    (summed, _), (batch, _) = params["dimension_numbers"]
    k, matrices = (math.prod(a.shape[axis] for axis in axes) for axes in (summed, batch))
    if any(map(jax.export.is_symbolic_dim, a.shape + b.shape)):
        return True
    has_a_vector = min(a.size, b.size) <= matrices * k
    return bool(has_a_vector or a.size + b.size < _FEW_VALUES * matrices)


def by_kernels(
    a: jax.Array, b: jax.Array, like: Any, params: dict[str, Any], config: spec.Config
) -> jax.Array:
    """a and b have one dtype. The result has the type of `like`."""
    (a_summed, b_summed), (a_batch, b_batch) = params["dimension_numbers"]

    def labels(x: jax.Array, batch: Sequence[int], summed: Sequence[int], first: int) -> str:
        """A letter for each axis of x. A batch or summed axis shares that of its match in a."""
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
        a, a_k_last = _as_matrices(a, a_batch, a_summed, k_last_if_free=True)
        b, b_k_last = _as_matrices(b, b_batch, b_summed, k_last_if_free=False)
        if is_complex := parts.is_complex(a):
            a, b = parts.left(a, a_k_last), parts.right(b, b_k_last)
        own = dataclasses.replace(config, transpose_a=not a_k_last, transpose_b=b_k_last)
        factors, own = op.for_a_shard({"a": a, "b": b}, own, {"k": 0} if summed else {})
        c = op.product(_sharding.vary_together(factors), ["c"], own)["c"]
        c = lax.psum(c, summed) if summed else c
        c = parts.result(c, of_a_vector=False) if is_complex else c
        return c.reshape([sizes[label] for label in of_c]).astype(like.dtype)

    return _sharding.laid_out(
        _sharding.by_shards(run, (a, b), (of_a, of_b), of_c), like.sharding.spec
    )


def _as_matrices(
    x: jax.Array, batch: Sequence[int], summed: Sequence[int], k_last_if_free: bool
) -> tuple[jax.Array, bool]:
    """x as [batch, lines, K] or [batch, K, lines], and whether K is last.

    The form is whichever keeps x's last axis last.
    """
    lines = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    k_last = max(summed) > max(lines) if summed and lines else k_last_if_free
    return regroup(x, batch, *((lines, summed) if k_last else (summed, lines))), k_last
