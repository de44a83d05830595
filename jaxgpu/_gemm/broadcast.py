"""Takes jnp.matmul's shapes to the canonical form, through the product, and back."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxgpu import _sharding
from jaxgpu._gemm import op, spec
from jaxgpu.ffi.call import Arrays


# The jit makes an eager call one dispatch.
@functools.partial(jax.jit, static_argnames=("dtype", "result_dtype", "config"))
def matmul(
    operands: Arrays, dtype: np.dtype[Any], result_dtype: np.dtype[Any], config: spec.Config
) -> jax.Array:
    """`operands` has a and b, and for a prepared b also `ready`, and `prepared` if it is usable."""
    run = functools.partial(_run, dtype, result_dtype, config)
    return _sharding.partitioned_by_xla(run, _result_spec(operands["a"], operands["b"]), operands)


def _result_spec(a: jax.Array, b: jax.Array) -> PartitionSpec:
    """Each axis is sharded as in a or else as in b, unless an earlier one has its mesh axes."""
    a_spec, b_spec = _sharding.spec_of(a), _sharding.spec_of(b)
    rank = max(a.ndim, b.ndim, 2) - 2
    batches = [(None,) * (rank - len(s[:-2])) + s[:-2] for s in (a_spec, b_spec)]
    wanted = [x or y for x, y in zip(*batches, strict=True)]
    wanted += [*a_spec[-2:-1], *b_spec[1:][-1:]]
    taken: set[Any] = set()
    for i, entry in enumerate(wanted):
        names = set(jax.tree.leaves(entry))
        wanted[i] = None if names & taken else entry
        taken |= names
    return PartitionSpec(*wanted)


def _run(
    dtype: np.dtype[Any], result_dtype: np.dtype[Any], config: spec.Config, operands: Arrays
) -> jax.Array:
    given_a, given_b = operands["a"], operands["b"]
    a = (given_a[None] if given_a.ndim == 1 else given_a).astype(dtype)
    b = (given_b[:, None] if given_b.ndim == 1 else given_b).astype(dtype)
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = jnp.expand_dims(a, range(len(batch) + 2 - a.ndim))
    b_batch = (1,) * (len(batch) + 2 - b.ndim) + b.shape[:-2]

    # Batch axes that b lacks become more rows of a, so b is read once and its gradient is one
    # product. The others stay a batch, which a single a may serve.
    rows = [axis for axis, size in enumerate(b_batch) if size == 1]
    stacked = [axis for axis in range(len(batch)) if axis not in rows]
    order = [*stacked, *rows, len(batch), len(batch) + 1]
    matrices = math.prod(b_batch)
    a_is_shared = all(a.shape[axis] == 1 for axis in stacked)
    a = (a if a_is_shared else jnp.broadcast_to(a, (*batch, m, k))).transpose(order)

    canonical = {
        "a": a.reshape(1 if a_is_shared else matrices, math.prod(a.shape[len(stacked) : -1]), k),
        "b": b.reshape(matrices, k, n),
    }
    if "ready" in operands:
        canonical["ready"] = per_matrix(operands["ready"], b.shape[:-2])
    if "prepared" in operands:
        canonical["prepared"] = operands["prepared"].reshape(
            matrices, operands["prepared"].shape[-1]
        )
    c = op.product(_sharding.vary_together(canonical), ["c"], config)["c"]

    c = c.reshape([(*batch, m, n)[axis] for axis in order]).transpose(np.argsort(order))
    shape = (*batch, *given_a.shape[-2:-1], *given_b.shape[1:][-1:])
    return c.reshape(shape).astype(result_dtype)


def per_matrix(ready: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """One flag for each matrix. A stack of Prepareds from `vmap` has flags on the leading axes."""
    ready = jnp.expand_dims(ready, range(ready.ndim, len(batch)))
    return jnp.broadcast_to(ready, batch).reshape(math.prod(batch))
