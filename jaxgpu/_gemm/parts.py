"""A complex product as one real product of twice the depth and twice the width.

A value of a becomes the row (re, im), and a value of b the matrix ((re, im), (-im, re)). Their
product is the row of the result's two parts. So every mode keeps its bound, for 2K terms.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._checks import COMPLEX


def is_complex(x: Any) -> bool:
    return bool(x.dtype == COMPLEX)


def left(a: jax.Array, k_last: bool = True) -> jax.Array:
    """From [..., K] to [..., 2K], or from [..., K, M] to [..., 2K, M]."""
    return _expanded(a, np.array([0, 1] if k_last else [[0], [1]]))


def right(b: jax.Array, k_last: bool = False) -> jax.Array:
    """From [..., K, N] to [..., 2K, 2N], or from [..., N, K] to [..., 2N, 2K].

    A vector is one column.
    """
    block = np.array([[0, 1], [2, 0]])
    return _expanded(b[:, None] if b.ndim == 1 else b, block.T if k_last else block)


def _expanded(z: jax.Array, block: np.ndarray) -> jax.Array:
    """Replaces each value with a block, in which 0 stands for re, 1 for im and 2 for -im.

    It only broadcasts and selects, so XLA has nothing to transpose.
    """
    whole = z.ndim - block.ndim
    within = range(whole + 1, z.ndim + block.ndim, 2)
    choice = np.expand_dims(block, [*range(whole), *(axis - 1 for axis in within)])
    cases = [z.real, z.imag] + ([-z.imag] if 2 in block else [])
    cases = [jnp.expand_dims(case, within) for case in cases]
    blocks = lax.select_n(*jnp.broadcast_arrays(np.int32(choice), *cases))
    for axis in reversed(within):  # JAX can follow a sharding through one merger at a time.
        blocks = lax.collapse(blocks, axis - 1, axis + 1)
    return blocks


def right_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, k, n = (*shape, 1) if len(shape) == 1 else shape
    return *batch, 2 * k, 2 * n


def result(c: jax.Array, of_a_vector: bool) -> jax.Array:
    """From [..., 2N] to [..., N], or to [...] if b was a vector."""
    pairs = c if of_a_vector else c.reshape(*c.shape[:-1], c.shape[-1] // 2, 2)
    return lax.complex(pairs[..., 0], pairs[..., 1])


def from_right(b: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `right`."""
    return result(b[..., ::2, :], of_a_vector=False).reshape(shape)
