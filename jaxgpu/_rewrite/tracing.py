"""Traces functions whose arguments and results need not all be arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_INTEGERS = jnp.integer, jnp.bool


def is_array(value: Any) -> bool:
    """Whether `value` is a JAX array, or a tracer of any type."""
    return isinstance(value, jax.Array | jax.core.Tracer)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The closed jaxpr of `fn`, and a function that rebuilds `fn`'s result from its outputs.

    Leaves of the result that are not traced stay as they are.
    """
    kept: dict[int, Any] = {}
    trees: list[Any] = []

    def tracers(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(*args))
        kept.update((i, x) for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer))
        trees.append(tree)
        return [leaf for i, leaf in enumerate(leaves) if i not in kept]

    def to_result(outputs: Sequence[Any]) -> Any:
        rest = iter(outputs)
        leaves = (kept[i] if i in kept else next(rest) for i in range(trees[0].num_leaves))
        return jax.tree.unflatten(trees[0], leaves)

    return jax.make_jaxpr(tracers)(*args), to_result


def converted(value: Any, *kinds: Any) -> Any:
    """`value`, with its NumPy arrays of these kinds of dtype converted to JAX arrays.

    Lists, dicts and other NumPy arrays are copied, so that no change reaches the caller's. Unlike
    under `jit`, a dict keeps its order.
    """
    if type(value) in (list, tuple):
        return type(value)(converted(item, *kinds) for item in value)
    if type(value) is dict:
        return {key: converted(item, *kinds) for key, item in value.items()}

    def convert(leaf: Any) -> Any:
        if _is_numpy(leaf, kinds):
            return jnp.asarray(leaf)
        return leaf.copy() if _is_numpy(leaf, _INTEGERS) else leaf

    has_numpy = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    return jax.tree.map(convert, value) if has_numpy else value


def with_jax_arrays(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `fn` with the NumPy floats among its arguments converted to JAX arrays.

    NumPy integers may be a shape or a count, so they are not converted. If `fn` then fails, as it
    does when a traced value indexes them, it is called again with those converted too, as under
    `jit`.
    """

    def call(*kinds: Any) -> Any:
        return fn(*converted(tuple(args), *kinds), **converted(kwargs, *kinds))

    try:
        return call(jnp.inexact)
    except (AttributeError, IndexError, TypeError):
        if not any(_is_numpy(x, _INTEGERS) for x in jax.tree.leaves((args, [*kwargs.values()]))):
            raise
    return call(jnp.inexact, *_INTEGERS)


def _is_numpy(leaf: Any, kinds: Sequence[Any]) -> bool:
    return isinstance(leaf, np.ndarray) and any(jnp.issubdtype(leaf.dtype, k) for k in kinds)
