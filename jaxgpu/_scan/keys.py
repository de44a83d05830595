"""Rules that turn the splitting of a carried random key into arithmetic on its two words.

The result is the same bits as JAX's default generator gives, Threefry-2x32 with 20 rounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._scan.graph import Graph, Rule
from jaxgpu._scan.loop import Equation, Value

GENERATOR = "threefry2x32"

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def is_default(value: Any) -> bool:
    return bool(value.dtype == jax.random.key_dtype(GENERATOR))


def wrap(words: jax.Array) -> jax.Array:
    key: jax.Array = jax.random.wrap_key_data(words, impl=GENERATOR)
    return key


def _folded(words: jax.Array, number: jax.Array) -> jax.Array:
    """The words of `fold_in(key, number)`, which enciphers (0, number) under the key."""
    k0, k1 = (lax.index_in_dim(words, i, -1, keepdims=False) for i in range(2))
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    a, b = jnp.broadcast_arrays(k0, number + k1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << np.uint32(bits) | b >> np.uint32(32 - bits)) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + np.uint32(group)
    return jnp.stack([a, b], -1)


def _on_words(fn: Callable[..., jax.Array]) -> Rule:
    """A rule that computes a carried key as `fn(equation, ...)`, which sees keys as their words."""

    def rule(graph: Graph, equation: Equation) -> Sequence[Value] | None:
        if not (equation.result.is_carried and is_default(equation.result)):
            return None

        def run(*arrays: jax.Array) -> jax.Array:
            words = (jax.random.key_data(x) if is_default(x) else x for x in arrays)
            return wrap(fn(equation, *words))

        return graph.call(run, *equation.operands, instead_of=equation)

    return rule


def _unwrap(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    wrapped = equation.operands[0].made_by("random_wrap")
    return wrapped.operands if wrapped else None


def _split(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """Key i of a split is `fold_in(key, i)`, unless `jax_threefry_partitionable` is off."""

    def split(equation: Equation, words: jax.Array) -> jax.Array:
        numbers = jnp.arange(math.prod(equation.params["shape"]), dtype=np.uint32)
        return _reshape(equation, _folded(lax.expand_dims(words, [-2]), numbers))

    with equation.origin[-1].ctx.manager:
        is_folding = jax.threefry_partitionable.value
    return _on_words(split)(graph, equation) if is_folding else None


def _reshape(equation: Equation, words: jax.Array) -> jax.Array:
    return words.reshape(*equation.result.shape, 2)


def _slice(equation: Equation, words: jax.Array) -> jax.Array:
    p = equation.params
    strides = p["strides"] and (*p["strides"], 1)
    return lax.slice(words, (*p["start_indices"], 0), (*p["limit_indices"], 2), strides)


def _broadcast(equation: Equation, words: jax.Array) -> jax.Array:
    shape, axes = equation.result.shape, equation.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(words, (*shape, 2), (*axes, len(shape)))


def _transpose(equation: Equation, words: jax.Array) -> jax.Array:
    return lax.transpose(words, (*equation.params["permutation"], words.ndim - 1))


def _select(equation: Equation, which: jax.Array, *cases: jax.Array) -> jax.Array:
    return lax.select_n(jnp.broadcast_to(lax.expand_dims(which, [-1]), cases[0].shape), *cases)


RULES: dict[str, Sequence[Rule]] = {
    "broadcast_in_dim": [_on_words(_broadcast)],
    "random_fold_in": [_on_words(lambda _, words, number: _folded(words, number))],
    "random_split": [_split],
    "random_unwrap": [_unwrap],
    "reshape": [_on_words(_reshape)],
    "select_n": [_on_words(_select)],
    "slice": [_on_words(_slice)],
    "transpose": [_on_words(_transpose)],
}
