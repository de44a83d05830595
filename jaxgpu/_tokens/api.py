"""The public token ops."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
from jax.typing import ArrayLike

from jaxgpu import _checks
from jaxgpu._checks import Implementation
from jaxgpu._tokens import canonical, checks, spec
from jaxgpu.ffi.tokens import Concatenation

Integers: TypeAlias = ArrayLike | Sequence[int]


def slice_tokens(
    x: ArrayLike, index: Integers | slice = 0, *, implementation: Implementation = None
) -> jax.Array:
    """`x[..., index, :]`, bit for bit, where an array gives each sequence an index of its own.

    >>> slice_tokens(jnp.ones((8, 197, 64))).shape
    (8, 64)

    Args:
        x: [*batch, S, D].
        index: An int, or integers [*batch], for a result [*batch, D]. Or a slice of n tokens, for
            [*batch, n, D]. Negative indices count from the end. An int that is out of range is an
            IndexError, and an array is clamped.
        implementation: None for the best on the device, "cuda" or "portable" for the kernels or an
            error, "jax" for the reference.
    """
    op = "slice_tokens"
    x = checks.sequences(op, x)
    rows, each = checks.selection(op, index, x.shape)
    config = spec.Gather(op, _checks.implementation(op, implementation, x.dtype), rows)
    operands = {"x": x} if each is None else {"x": x, "index": each}
    y: jax.Array = canonical.select(operands, config, isinstance(index, slice))
    return y


def slice_layer_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    index: Integers | slice = 0,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """LayerNorm of `slice_tokens(x, index)`, computed in float32 and returned in x's dtype.

    The other tokens have no effect on the result or on any gradient, even if they hold NaN.

    >>> slice_layer_norm(jnp.ones((8, 197, 64)), jnp.ones(64), jnp.zeros(64), slice(1, None)).shape
    (8, 196, 64)

    Args:
        x: [*batch, S, D].
        scale, bias: [D], of any float dtype. Their gradients are summed in float32.
        index, implementation: As for `slice_tokens`.
        eps: Added to the variance.
    """
    op = "slice_layer_norm"
    x = checks.sequences(op, x)
    scale, bias = checks.parameters(op, x, scale, bias)
    rows, each = checks.selection(op, index, x.shape)
    implementation = _checks.implementation(op, implementation, scale.dtype)
    config = spec.LayerNorm(op, implementation, rows, checks.epsilon(op, eps))
    operands = {"x": x, "scale": scale, "bias": bias} | ({} if each is None else {"index": each})
    y: jax.Array = canonical.select(operands, config, isinstance(index, slice))
    return y


def remove_padding(
    x: ArrayLike, lengths: Integers, total: int, *, implementation: Implementation = None
) -> jax.Array:
    """The sequences of `x` end to end, without their padding, as [total, D].

    >>> remove_padding(jnp.arange(6.0).reshape(2, 3, 1), [2, 1], 4).ravel()
    Array([0., 1., 3., 0.], dtype=float32)

    Args:
        x: [B, S, D].
        lengths: Integers [B], clamped to 0..S.
        total: The result's rows, which is static. Spare rows are zero, and tokens that do not fit
            are dropped.
        implementation: As for `slice_tokens`.
    """
    op = "remove_padding"
    x = _checks.floats(op, "x", x)
    if x.ndim != 3:
        raise ValueError(f"{op}: x must be [B, S, D], got {x.shape}.")
    lengths = _checks.integers(op, "lengths", lengths, x.shape[:1])
    rows = Concatenation(x.shape[1], _checks.size(op, "total", total, 0))
    return _repad(op, x, lengths, rows, implementation, expand=False)


def restore_padding(
    packed: ArrayLike, lengths: Integers, seq_len: int, *, implementation: Implementation = None
) -> jax.Array:
    """The inverse of `remove_padding`: [B, seq_len, D], with zeros for padding and dropped tokens.

    >>> restore_padding(jnp.array([[1.0], [2.0], [3.0]]), [2, 1], 2).ravel()
    Array([1., 2., 3., 0.], dtype=float32)

    Args:
        packed: [total, D].
        lengths: Integers [B], clamped to 0..seq_len.
        seq_len: The padded length, which is static.
        implementation: As for `slice_tokens`.
    """
    op = "restore_padding"
    packed = _checks.floats(op, "packed", packed)
    if packed.ndim != 2:
        raise ValueError(f"{op}: packed must be [total, D], got {packed.shape}.")
    given = _checks.array(op, "lengths", lengths)
    if given.ndim != 1:
        raise ValueError(f"{op}: lengths must be [B], got {given.shape}.")
    lengths = _checks.integers(op, "lengths", given, given.shape)
    rows = Concatenation(_checks.size(op, "seq_len", seq_len, 0), packed.shape[0])
    return _repad(op, packed, lengths, rows, implementation, expand=True)


def _repad(
    op: str,
    x: jax.Array,
    lengths: jax.Array,
    rows: Concatenation,
    implementation: Implementation,
    *,
    expand: bool,
) -> jax.Array:
    # The reference also sums lengths in 32 bits, so sizes are checked here for every back end.
    width = x.shape[-1]
    spec.check_size(op, (*lengths.shape, checks.known(op, "S", rows.tokens), width))
    spec.check_size(op, (checks.known(op, "total", rows.total), width))
    config = spec.Gather(op, _checks.implementation(op, implementation, x.dtype), rows, expand)
    y: jax.Array = canonical.repad(x, lengths, config)
    return y
