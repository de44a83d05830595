"""The parameters and the state of a recurrent layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgpu import _checks

GATES_BY_FUNCTION = {"lstm": 4, "gru": 3, "elman": 1}


class LSTMState(NamedTuple):
    """An LSTM's output `h` and cell `c`, in PyTorch's order. Flax's is `(c, h)`."""

    h: jax.Array
    c: jax.Array


class RNNWeights(NamedTuple):
    """The weights of one direction of one layer, with D inputs, H units and G gates.

    Gates lie side by side in the last axis: i, f, g, o for an LSTM and r, z, n for a GRU. The
    matrices are the transposes of PyTorch's.

    Attributes:
        w_ih: [D, G*H]
        w_hh: [H, G*H], or [P, 4*H] with a projection.
        b_ih: [G*H], or None.
        b_hh: [G*H], or None.
        w_hr: [H, P] for an LSTM that projects `h` to P values, or None.
    """

    w_ih: jax.Array
    w_hh: jax.Array
    b_ih: jax.Array | None = None
    b_hh: jax.Array | None = None
    w_hr: jax.Array | None = None

    @classmethod
    def init(
        cls,
        key: jax.Array,
        cell: Literal["lstm", "gru", "elman"],
        input_size: int,
        hidden_size: int,
        *,
        proj_size: int | None = None,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> RNNWeights:
        """Random weights, uniform on ±1/sqrt(hidden_size) as in PyTorch."""
        op = "RNNWeights.init"
        like = layout(op, cell, input_size, hidden_size, proj_size, bias, dtype)
        return cls(**draw(op, key, like))

    def zero_state(
        self, batch_shape: int | Sequence[int] = (), *, dtype: DTypeLike | None = None
    ) -> LSTMState | jax.Array:
        """The state that a sequence starts from by default: an `LSTMState`, or `h` alone.

        It is float32, or float64 for float64 weights, unless `dtype` says otherwise.
        """
        op = "RNNWeights.zero_state"
        sizes = batch_shape if isinstance(batch_shape, Sequence) else [batch_shape]
        batch = [_checks.size(op, "each size in batch_shape", n, least=0) for n in sizes]
        shape = np.shape(self.w_hh)
        hidden = np.shape(self.w_hh if self.w_hr is None else self.w_hr)[:1]
        if (
            len(shape) != 2
            or not hidden
            or shape[1] not in [g * hidden[0] for g in GATES_BY_FUNCTION.values()]
        ):
            raise ValueError(
                f"{op}: w_hh must be [H, G*H] with G = 4, 3 or 1, got {shape}."
                + stacked_hint(op) * (len(shape) > 2)
            )

        if dtype is None:
            dtype = jnp.float64 if jnp.result_type(self.w_hh) == jnp.float64 else jnp.float32
        dtype = _checks.requested_dtype(op, "dtype", dtype)
        h = jnp.zeros((*batch, shape[0]), dtype)
        if shape[1] != 4 * hidden[0]:
            return h
        return LSTMState(h, jnp.zeros((*batch, *hidden), dtype))


Layer: TypeAlias = RNNWeights | tuple[RNNWeights, RNNWeights]


@jax.tree_util.register_pytree_with_keys_class
class Layers(tuple[Layer, ...]):
    """The weights of a stack: for each layer an `RNNWeights`, or a pair (forward, backward).

    It is a type of its own so that two layers are never taken for the two directions of one. `lstm`
    and the other functions take it as it is. `+` joins two stacks.
    """

    def __repr__(self) -> str:
        return f"Layers({list(self)!r})"

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Layers(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Layers:
        if not isinstance(other, Layers):
            raise TypeError(f"Layers: only Layers can be added, got {type(other).__name__}.")
        return Layers([*self, *other])

    def __mul__(self, times: SupportsIndex) -> Layers:
        return Layers(tuple(self) * times)

    __rmul__ = __mul__

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Layer]], None]:
        return [(jax.tree_util.SequenceKey(i), layer) for i, layer in enumerate(self)], None

    @classmethod
    def tree_unflatten(cls, _: None, layers: Sequence[Layer]) -> Layers:
        return cls(layers)


def stacked_hint(op: str) -> str:
    """What to add to an error about weights that have too many axes."""
    # from_torch and to_torch use NumPy, so they cannot run under vmap.
    mapped = "" if op.endswith("_torch") else f", or call {op} under vmap"
    return (
        "\nIf the leading axis holds several models, as after jax.vmap over seeds, take one at a "
        f"time with jax.tree.map(lambda a: a[i], ...){mapped}."
    )


def layout(
    op: str,
    cell: str,
    input_size: int,
    hidden_size: int,
    proj_size: int | None,
    bias: bool,
    dtype: DTypeLike,
) -> RNNWeights:
    """A `ShapeDtypeStruct` for each array of `RNNWeights.init`, on behalf of the function `op`."""
    gates = GATES_BY_FUNCTION[_checks.one_of(op, "cell", cell, list(GATES_BY_FUNCTION))]
    inputs = _checks.size(op, "input_size", input_size, least=0)
    hidden = outputs = _checks.size(op, "hidden_size", hidden_size, least=1)
    dtype = _checks.requested_dtype(op, "dtype", dtype)
    if projects := has_projection(proj_size):
        if cell != "lstm":
            raise ValueError(f"{op}: proj_size is for cell='lstm' only, got cell={cell!r}.")
        outputs = _checks.size(op, "proj_size", proj_size, least=1)

    shapes: dict[str, tuple[int, ...]] = {
        "w_ih": (inputs, gates * hidden),
        "w_hh": (outputs, gates * hidden),
    }
    if _checks.flag(op, "bias", bias):
        shapes["b_ih"] = shapes["b_hh"] = (gates * hidden,)
    if projects:
        shapes["w_hr"] = (hidden, outputs)
    like: dict[str, Any] = {name: jax.ShapeDtypeStruct(s, dtype) for name, s in shapes.items()}
    return RNNWeights(**like)


def has_projection(proj_size: object) -> bool:
    """Whether `proj_size` asks for a projection. None does not, and nor does 0, as in PyTorch."""
    return proj_size is not None and not (_checks.is_integer(proj_size) and proj_size == 0)


def draw(op: str, key: jax.Array, like: RNNWeights) -> dict[str, jax.Array]:
    """Random values for the fields that `layout` gave."""
    hidden = (like.w_hh if like.w_hr is None else like.w_hr).shape[0]
    keys = split_key(op, key, (len(like),))
    return {
        name: uniform(own_key, array.shape, array.dtype, hidden)
        for name, array, own_key in zip(like._fields, like, keys, strict=True)
        if array is not None
    }


def split_key(op: str, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"{op}: key must be a key from jax.random.key(seed), got {key!r}.")
    return jax.random.split(key, shape)


def uniform(key: jax.Array, shape: Sequence[int], dtype: DTypeLike, hidden: int) -> jax.Array:
    # Drawn in float32 at least: a bfloat16 draw has only 128 values, and is off centre.
    wide = jnp.float64 if np.dtype(dtype) == np.float64 else jnp.float32
    bound = 1 / math.sqrt(hidden)
    return jax.random.uniform(key, shape, wide, -bound, bound).astype(dtype)


# These names are written into pickles and exported programs, so they never change.
Layers.__module__ = LSTMState.__module__ = RNNWeights.__module__ = "jaxgpu"
jax.export.register_namedtuple_serialization(LSTMState, serialized_name="jaxgpu.LSTMState")
jax.export.register_namedtuple_serialization(RNNWeights, serialized_name="jaxgpu.RNNWeights")
jax.export.register_pytree_node_serialization(
    Layers,
    serialized_name="jaxgpu.Layers",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)
