"""The token ops in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._tokens import spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Names
from jaxgpu.ffi.tokens import Concatenation, Selection


def gather(operands: Arrays, results: Names, config: spec.Gather) -> Arrays:
    x, rows = operands["x"], config.rows
    shape = spec.gather_shapes(operands, config)["y"].shape
    if 0 in (*x.shape, *shape):
        return {"y": jnp.zeros(shape, x.dtype)}

    # Some back ends move 16-bit floats by way of float32, which would change a NaN's payload.
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    if isinstance(rows, Selection):
        moved = (_place if config.expand else _choose)(bits, operands.get("index"), rows)
    else:
        move = _restore_padding if config.expand else _remove_padding
        moved = jax.vmap(move, (0, 0, None))(bits, operands["lengths"], rows)
    return {"y": lax.bitcast_convert_type(moved, x.dtype)}


def layer_norm(operands: Arrays, results: Names, config: spec.LayerNorm) -> Arrays:
    x = _choose(operands["x"], operands.get("index"), config.rows)
    wide = jnp.float64 if jnp.float64 in (x.dtype, operands["scale"].dtype) else jnp.float32
    scale, bias = (operands[name].astype(wide)[:, None, None] for name in ("scale", "bias"))
    return {"y": (_normalize(x.astype(wide), config.epsilon) * scale + bias).astype(x.dtype)}


def _normalize(x: jax.Array, epsilon: float) -> jax.Array:
    """Normalizes each row, after shifting it by its first value and scaling it as the kernels do.

    The shift and the scale let any finite row work. Neither changes the result, so neither is
    differentiated.
    """
    offsets = x / 4 - lax.stop_gradient(x[..., :1]) / 4
    largest = jnp.abs(lax.stop_gradient(offsets)).max(-1, keepdims=True, initial=1)
    shrink = 1 / jnp.minimum(largest, 2.0**100)
    offsets *= shrink
    centred = offsets - offsets.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon * jnp.square(shrink / 4))


def _clamp(index: jax.Array, tokens: int) -> jax.Array:
    return jnp.where(index < 0, index + tokens, index).clip(0, tokens - 1)[..., None, None]


def _ends(rows: Selection) -> tuple[int, int]:
    """The lowest and the highest token that is chosen."""
    last = rows.start + rows.step * (rows.count - 1)
    return min(rows.start, last), max(rows.start, last)


def _choose(x: jax.Array, index: jax.Array | None, rows: Selection) -> jax.Array:
    if index is not None:
        return jnp.take_along_axis(x, _clamp(index, rows.tokens), -2, mode="promise_in_bounds")
    low, high = _ends(rows) if rows.count else (0, -1)
    chosen = lax.slice_in_dim(x, low, high + 1, abs(rows.step), x.ndim - 2)
    return chosen if rows.step > 0 else jnp.flip(chosen, -2)


def _place(x: jax.Array, index: jax.Array | None, rows: Selection) -> jax.Array:
    zero = jnp.zeros((), x.dtype)
    if index is not None:
        token = jnp.arange(rows.tokens, dtype=jnp.int32)[None, :, None]
        return jnp.where(token == _clamp(index, rows.tokens), x, zero)
    low, high = _ends(rows)
    around = low, rows.tokens - 1 - high, abs(rows.step) - 1
    return lax.pad(x if rows.step > 0 else jnp.flip(x, 1), zero, [(0, 0, 0), around, (0, 0, 0)])


def _spans(lengths: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Where each sequence starts and ends, once the padding is gone."""
    lengths = lengths.clip(0, tokens)
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    return ends - lengths, ends


def _remove_padding(x: jax.Array, lengths: jax.Array, rows: Concatenation) -> jax.Array:
    starts, ends = _spans(lengths, rows.tokens)
    place = jnp.arange(rows.total, dtype=jnp.int32)
    ending_here = jnp.zeros(rows.total, jnp.int32).at[ends].add(1, mode="drop")
    # A spare row gets B, which is out of range.
    sequence = jnp.cumsum(ending_here, dtype=jnp.int32)
    token = place - starts.at[sequence].get(mode="clip")
    return x.at[sequence, token].get(mode="fill", fill_value=0)


def _restore_padding(x: jax.Array, lengths: jax.Array, rows: Concatenation) -> jax.Array:
    starts, ends = _spans(lengths, rows.tokens)
    place = starts[:, None] + jnp.arange(rows.tokens, dtype=jnp.int32)[None]
    return x.at[jnp.where(place < ends[:, None], place, rows.total)].get(mode="fill", fill_value=0)
