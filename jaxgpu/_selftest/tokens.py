"""The cases of the token ops. The copies must be exact, and so must their gradients."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxgpu
from jaxgpu._selftest.case import Case, Function, Input, Setting, integers

# These ops run at the speed of memory, so smaller sizes would only time JAX's dispatch.
_SIZES = 256, 197, 768
_PATCHES = slice(1, None)
_EPSILON = 1e-6
_LAYER_NORM_LIMIT = 6e-4  # For float16, as in the tests of the token ops.


def cases(setting: Setting) -> list[Case]:
    batch, tokens, width = (6, 5, 32) if setting.small else _SIZES
    total = batch * tokens * 4 // 5  # The lengths fill about three quarters of the padded batch.
    options: dict[str, Any] = {"implementation": setting.implementation}

    x, packed = Input((batch, tokens, width), "float16"), Input((total, width), "float16")
    parameter = Input((width,), "float16")
    lengths = {"lengths": Input((batch,), "int32", integers(tokens // 2, tokens))}

    def case(
        op: str,
        ours: Function,
        plain: Function,
        arguments: dict[str, Input],
        indices: dict[str, Input],
        limit: float = 0,
    ) -> Case:
        name = f"{op} float16 {'x'.join(map(str, _SIZES))}"
        return Case(name, ours, plain, arguments, indices, limit, limit)

    return [
        case(
            "slice_tokens",
            lambda x: {"y": jaxgpu.slice_tokens(x, _PATCHES, **options)},
            lambda x: {"y": x[:, _PATCHES]},
            {"x": x},
            {},
        ),
        case(
            "slice_layer_norm",
            lambda **a: {
                "y": jaxgpu.slice_layer_norm(**a, index=_PATCHES, eps=_EPSILON, **options)
            },
            lambda x, scale, bias: {"y": _layer_norm(x[:, _PATCHES], scale, bias)},
            {"x": x, "scale": parameter, "bias": parameter},
            {},
            _LAYER_NORM_LIMIT,
        ),
        case(
            "remove_padding",
            lambda x, lengths: {"y": jaxgpu.remove_padding(x, lengths, total, **options)},
            lambda x, lengths: {"y": _remove_padding(x, lengths, total)},
            {"x": x},
            lengths,
        ),
        case(
            "restore_padding",
            lambda x, lengths: {"y": jaxgpu.restore_padding(x, lengths, tokens, **options)},
            lambda x, lengths: {"y": _restore_padding(x, lengths, tokens)},
            {"x": packed},
            lengths,
        ),
    ]


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    unit = jax.nn.standardize(x.astype(wide), epsilon=_EPSILON)
    return (unit * scale.astype(wide)[None, None] + bias.astype(wide)[None, None]).astype(x.dtype)


def _remove_padding(x: jax.Array, lengths: jax.Array, total: int) -> jax.Array:
    is_token = _is_token(lengths, x.shape[1])
    (sources,) = jnp.nonzero(is_token, size=total, fill_value=-1)
    return _rows(x.reshape(-1, x.shape[-1]), sources, sources >= 0)


def _restore_padding(packed: jax.Array, lengths: jax.Array, tokens: int) -> jax.Array:
    is_token = _is_token(lengths, tokens)
    sources = jnp.cumsum(is_token, dtype=int) - 1
    return _rows(packed, sources, is_token).reshape(len(lengths), tokens, -1)


def _is_token(lengths: jax.Array, tokens: int) -> jax.Array:
    return (jnp.arange(tokens, dtype=lengths.dtype)[None] < lengths[:, None]).ravel()


def _rows(x: jax.Array, sources: jax.Array, is_wanted: jax.Array) -> jax.Array:
    """`x[sources]`, or zeros. No index is repeated, which spares the gradient its atomic adds."""
    beyond = len(x) + jnp.arange(len(sources))
    rows = jnp.where(is_wanted, sources, beyond)
    return x.at[rows].get(mode="fill", fill_value=0, unique_indices=True)
