"""The one vector that MXNet and `jax.experimental.rnn` keep a stack in.

Each direction's two matrices lie in it as PyTorch has them, layer by layer. All the biases follow.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.weights import Layers, RNNWeights


def from_flat(
    vector: ArrayLike,
    cell: Literal["lstm", "gru", "elman"],
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
) -> Layers:
    """The weights in a flat vector. It works under `jit` and `grad`."""
    sizes = stack.Sizes(cell, input_size, hidden_size, num_layers, bidirectional)
    return unflatten("from_flat", vector, sizes)


def to_flat(weights: Layers | RNNWeights) -> jax.Array:
    """The inverse of `from_flat`. Missing biases are written as zeros."""
    layers, sizes = stack.checked("to_flat", weights)
    if sizes.proj_size is not None:
        raise ValueError("to_flat: the flat layout has no place for a projection, got a w_hr.")
    arrays = stack.by_name(layers)
    dtype = jnp.result_type(*arrays.values())
    wanted = _in_order(sizes._replace(bias=True).shapes("to_flat", dtype))
    arrays |= {name: jnp.zeros(wanted[name].shape, dtype) for name in wanted.keys() - arrays.keys()}
    return jnp.concatenate([arrays[name].T.ravel() for name in wanted], dtype=dtype)


def unflatten(op: str, vector: ArrayLike, sizes: stack.Sizes) -> Layers:
    vector = _checks.floats(op, "the flat weights", vector)
    wanted = _in_order(sizes.shapes(op, vector.dtype))
    ends = np.cumsum([math.prod(like.shape) for like in wanted.values()])
    if vector.shape != (ends[-1],):
        raise ValueError(
            f"{op}: the flat weights must be ({ends[-1]},) for {sizes.num_layers} "
            f"{'bidirectional ' * sizes.bidirectional}{sizes.cell} layers of {sizes.hidden_size} "
            f"units on {sizes.input_size} inputs, got {vector.shape}."
        )
    parts = zip(wanted.items(), jnp.split(vector, ends[:-1]), strict=True)
    return stack.from_names(
        {name: part.reshape(like.shape[::-1]).T for (name, like), part in parts}
    )


def _in_order(layers: Layers) -> dict[str, Any]:
    return dict(sorted(stack.by_name(layers).items(), key=lambda item: item[0].startswith("b_")))
