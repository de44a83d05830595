"""A complex product as one real product of twice the depth and twice the width.

A value of a becomes the row (re, im), and a value of b the matrix ((re, im), (-im, re)). Their
product is the row of the result's two parts. So every mode keeps its bound, for 2K terms.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

COMPLEX = np.dtype(np.complex64)


def is_complex(x: Any) -> bool:
    return bool(x.dtype == COMPLEX)


def as_rows(a: jax.Array) -> jax.Array:
    """It gains an axis of 2."""
    return jnp.stack([a.real, a.imag], -1)


def as_blocks(b: jax.Array) -> jax.Array:
    """It gains two: the first is summed over, and the second is the result's."""
    return jnp.stack([as_rows(b), jnp.stack([-b.imag, b.real], -1)], -2)


def from_rows(c: jax.Array) -> jax.Array:
    return lax.complex(c[..., 0], c[..., 1])


def left(a: jax.Array) -> jax.Array:
    """From [..., K] to [..., 2K]."""
    return lax.collapse(as_rows(a), a.ndim - 1)


def right(b: jax.Array) -> jax.Array:
    """From [..., K, N] to [..., 2K, 2N]. A vector is one column."""
    b = b[:, None] if b.ndim == 1 else b
    return as_blocks(b).swapaxes(-2, -3).reshape(right_shape(b.shape))


def right_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, k, n = (*shape, 1) if len(shape) == 1 else shape
    return *batch, 2 * k, 2 * n


def result(c: jax.Array, of_a_vector: bool) -> jax.Array:
    """From [..., 2N] to [..., N], or to [...] if b was a vector."""
    return from_rows(c if of_a_vector else c.reshape(*c.shape[:-1], c.shape[-1] // 2, 2))


def from_right(b: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `right`."""
    return result(b[..., ::2, :], of_a_vector=False).reshape(shape)
