"""What the ops' vmap rules share."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Axes


def mapped_first(operands: Arrays, mapped: Axes) -> tuple[int, Arrays]:
    """The size of the mapped axis, and the operands with it first, or an axis of 1 in its place."""
    size = next(operands[name].shape[axis] for name, axis in mapped.items() if axis is not None)
    return size, {
        name: operands[name][None] if axis is None else jnp.moveaxis(operands[name], axis, 0)
        for name, axis in mapped.items()
    }


def merge(value: jax.Array, size: int, inner: int) -> jax.Array:
    """Broadcasts the first two axes to [size, inner], and makes them one."""
    return lax.collapse(jnp.broadcast_to(value, (size, inner, *value.shape[2:])), 0, 2)
