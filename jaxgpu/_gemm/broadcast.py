"""Takes jnp.matmul's shapes to the canonical form, through the product, and back."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu import _checks, _sharding
from jaxgpu._gemm import op, parts, spec
from jaxgpu.ffi.call import Arrays


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnames=("dtype", "result_dtype", "config"))
def matmul(
    operands: Arrays, dtype: np.dtype[Any], result_dtype: np.dtype[Any], config: spec.Config
) -> jax.Array:
    """`operands` has a and b, and for a prepared b also `ready`, and `prepared` if it is usable."""
    a, b = operands["a"], operands["b"]
    if dtype == _checks.COMPLEX:
        real = {"a": parts.left(a.astype(dtype)), "b": parts.right(b.astype(dtype))}
        float32 = np.dtype(np.float32)
        return parts.result(matmul(operands | real, float32, float32, config), b.ndim == 1)

    batch = _sharding.batch_labels(max(a.ndim, b.ndim, 2) - 2)
    m, n = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    of_b = batch[len(batch) + 2 - b.ndim :]
    labels = {"a": batch + m + "k", "b": batch + "k" + n, "prepared": of_b + "."}
    if "ready" in operands:
        labels["ready"] = of_b[: operands["ready"].ndim]

    def run(cuts: _sharding.Cuts, shard: Arrays) -> jax.Array:
        sizes = {label: b.shape[-1] if label == "n" else 0 for label in cuts}
        shard, own = op.for_a_shard(shard, config, sizes)
        c = _run(own, shard)
        total: jax.Array = lax.psum(c, cuts["k"]) if "k" in cuts else c
        return total.astype(result_dtype)

    operands = operands | {"a": a.astype(dtype), "b": b.astype(dtype)}
    return _sharding.by_shards(
        run, operands, {name: labels[name] for name in operands}, batch + m + n
    )


def _run(config: spec.Config, operands: Arrays) -> jax.Array:
    given_a, given_b = operands["a"], operands["b"]
    a = given_a[None] if given_a.ndim == 1 else given_a
    b = given_b[:, None] if given_b.ndim == 1 else given_b
    m, n = a.shape[-2], b.shape[-1]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.expand_dims(x, range(len(batch) + 2 - x.ndim)) for x in (a, b))

    # Nothing is broadcast in memory, so no gradient is summed from narrow parts. Batch axes that b
    # lacks become more rows of a, and those that a lacks more columns of b. But a single a can
    # serve a batch of b as it lies, which is better unless its matrices are thin.
    rows = [axis for axis in range(len(batch)) if b.shape[axis] == 1]
    columns = [axis for axis in range(len(batch)) if a.shape[axis] == 1 != b.shape[axis]]
    stacked = [axis for axis in range(len(batch)) if axis not in rows + columns]
    if not stacked and ("prepared" in operands or not spec.fills_no_tile(n)):
        stacked, columns = columns, []
    if columns:
        config = spec.side_by_side(config, n)
    down, across = len(batch), len(batch) + 1

    canonical = {}
    if "ready" in operands:
        ready = per_matrix(operands["ready"], b.shape[:-2])
        if columns:  # b is regrouped below, so the flags would not line up. Apply them here.
            b = b * jnp.where(ready, 1, jnp.nan).astype(b.dtype).reshape(*b.shape[:-2], 1, 1)
        else:
            canonical["ready"] = ready
    if "prepared" in operands and not columns:
        packed = operands["prepared"]
        canonical["prepared"] = packed.reshape(ready.shape[0], packed.shape[-1])
    factors = {
        "a": regroup(a, stacked + columns, [*rows, down], [across]),
        "b": regroup(b, stacked + rows, [down], [*columns, across]),
    }
    c = op.product(_sharding.vary_together(factors | canonical), ["c"], config)["c"]

    order = [*stacked, *rows, down, *columns, across]
    c = c.reshape([(*batch, m, n)[axis] for axis in order]).transpose(np.argsort(order))
    shape = (*batch, *given_a.shape[-2:-1], *given_b.shape[1:][-1:])
    return c.reshape(shape)


def regroup(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """Merges each group of axes into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def per_matrix(ready: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """One flag for each matrix. A stack of Prepareds from `vmap` has flags on the leading axes."""
    ready = jnp.expand_dims(ready, range(ready.ndim, len(batch)))
    return jnp.broadcast_to(ready, batch).reshape(math.prod(batch))
