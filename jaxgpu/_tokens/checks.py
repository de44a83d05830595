"""Checks the token ops' arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu import _checks
from jaxgpu.ffi.tokens import Selection


def sequences(op: str, value: object) -> jax.Array:
    x = _checks.floats(op, "x", value)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must be [*batch, S, D], got {x.shape}.")
    known(op, "S", x.shape[-2])
    return x


def known(op: str, name: str, size: int) -> int:
    if jax.export.is_symbolic_dim(size):
        raise ValueError(f"{op}: {name} must be known, got {size}. The batch may be symbolic.")
    return size


def selection(op: str, index: Any, shape: tuple[int, ...]) -> tuple[Selection, jax.Array | None]:
    """The tokens that `index` chooses from an x of that shape, and the index if it is an array."""
    batch, tokens = shape[:-2], shape[-2]
    if isinstance(index, slice):
        return _slice(op, index, tokens), None
    if _checks.is_integer(index):
        if not -tokens <= int(index) < tokens:
            raise IndexError(
                f"{op}: index {index} is out of range for the {tokens} tokens of x, "
                f"[*batch, S, D] = {shape}."
            )
        return Selection(tokens, start=int(index) % tokens), None

    given = _checks.array(op, "index", index)
    each = _checks.integers(op, "index", given, batch if given.ndim else ())
    if tokens == 0:
        raise IndexError(f"{op}: x has no token to index, as it is [*batch, S, D] = {shape}.")
    return Selection(tokens), each


def _slice(op: str, index: slice, tokens: int) -> Selection:
    for part in index.start, index.stop, index.step:
        if part is not None and not _checks.is_integer(part):
            raise ValueError(
                f"{op}: a slice must be of Python integers or None, got {index}."
                + _checks.static_hint(part)
            )
    if index.step == 0:
        raise ValueError(f"{op}: a slice's step must not be 0, got {index}.")
    chosen = range(tokens)[index]
    count = len(chosen)
    return Selection(tokens, count, chosen.start if count else 0, chosen.step if count > 1 else 1)


def parameters(op: str, x: jax.Array, scale: object, bias: object) -> tuple[jax.Array, jax.Array]:
    """Scale and bias in one dtype that the kernels accept with x's. Neither is ever narrowed."""
    pair = _checks.floats(op, "scale", scale), _checks.floats(op, "bias", bias)
    for name, value in zip(("scale", "bias"), pair, strict=True):
        _checks.shape(op, name, value, "[D]", x.shape[-1:], f"x is [*batch, S, D] = {x.shape}.")
    dtypes = {x.dtype, pair[0].dtype, pair[1].dtype}
    if len(dtypes) == 1:
        return pair
    wide = jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32
    return _checks.as_dtype(pair[0], wide), _checks.as_dtype(pair[1], wide)


def epsilon(op: str, value: Any) -> float:
    if 0 <= (number := _checks.real(value)) <= float(np.finfo(np.float32).max):
        return float(number)
    raise ValueError(
        f"{op}: eps must be a finite Python number of at least 0, got {value!r}."
        + _checks.static_hint(value)
    )
