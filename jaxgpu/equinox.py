"""Recurrent layers for Equinox."""

import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxgpu.equinox needs Equinox: pip install equinox") from error

from jaxgpu._checks import Implementation
from jaxgpu._precision import PrecisionLike
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights

__all__ = ["GRU", "LSTM", "Elman"]


class _Recurrent(eqx.Module):
    cell: ClassVar[str]

    # Checkpoints hold the leaves in this order, so it never changes.
    weights: Layers
    # None without dropout, so that every leaf is an array, as plain jax.grad needs.
    dropout: eqx.nn.Dropout | None
    time_major: bool = eqx.field(static=True)
    compute_dtype: DTypeLike | None = eqx.field(static=True)
    precision: PrecisionLike = eqx.field(static=True)
    implementation: Implementation = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        inference: bool = False,
        use_bias: bool = True,
        proj_size: int | None = None,
        time_major: bool = False,
        dtype: DTypeLike = jnp.float32,
        compute_dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        implementation: Implementation = None,
        key: jax.Array,
    ) -> None:
        op = type(self).__name__
        sizes = stack.Sizes(
            self.cell, input_size, hidden_size, num_layers, bidirectional, use_bias, proj_size
        )
        self.weights = sizes.init(op, key, dtype)
        rate = stack.dropout_rate(op, dropout, num_layers)
        self.dropout = eqx.nn.Dropout(rate, inference) if rate and num_layers > 1 else None
        self.time_major, self.compute_dtype = time_major, compute_dtype
        self.precision, self.implementation = precision, implementation

    @classmethod
    def from_weights(cls, weights: Layers | RNNWeights, **options: Any) -> Self:
        """A layer with these weights, which give its sizes. The options are the constructor's."""
        op = f"{cls.__name__}.from_weights"
        layers, sizes = stack.checked(op, weights, cls.cell)
        options = stack.with_sizes(op, sizes, options)
        layers = jax.tree.map(lambda a: a.astype(options.get("dtype", a.dtype)), layers)
        module = cls(sizes.input_size, sizes.hidden_size, key=jax.random.key(0), **options)
        filled: Self = eqx.tree_at(lambda module: module.weights, module, layers)
        return filled

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_state: Any = None,
        inference: bool | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the last layer's `y`, and every layer's final state.

        The arguments are those of `jaxgpu.lstm`, but each state array is
        [num_layers * directions, *batch, H]. The last two are those of `eqx.nn.Dropout`.
        """
        op = type(self).__name__
        dropout, keys = self.dropout, []
        if dropout and not (dropout.inference if inference is None else inference):
            if key is None:
                raise ValueError(f"{op}: dropout needs a key. Pass key=, or inference=True.")
            keys = list(jax.random.split(key, len(self.weights) - 1))

        def between(y: jax.Array) -> jax.Array:
            return _dropped(y, dropout.p, keys.pop()) if dropout and keys else y

        return stack.run(
            op,
            self.cell,
            self.weights,
            x,
            state,
            between=between,
            dtype=self.compute_dtype,
            lengths=lengths,
            resets=resets,
            reset_state=reset_state,
            time_major=self.time_major,
            precision=self.precision,
            implementation=self.implementation,
            **self._cell_options(),
        )

    def step(
        self,
        x: ArrayLike,
        state: Any,
        *,
        reset: ArrayLike | None = None,
        reset_state: Any = None,
        inference: bool | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """One time step of the whole stack: `x` is [*batch, D], and `y` is [*batch, H].

        `state` is as a call returns it, or None for zeros. Rows where `reset` [*batch] is true
        start from `reset_state` instead.
        """
        return stack.step(
            f"{type(self).__name__}.step",
            functools.partial(self, inference=inference, key=key),
            x,
            state,
            reset,
            reset_state,
            time_major=self.time_major,
            bidirectional=not isinstance(self.weights[0], RNNWeights),
        )

    def _cell_options(self) -> dict[str, Any]:
        return {}


@jax.jit
def _dropped(y: jax.Array, rate: Any, key: jax.Array) -> jax.Array:
    """Equinox's dropout, made safe at a rate of 1, where it divides by 0 and has a NaN gradient."""
    keeps_some = rate < 1
    safe_rate: Any = jnp.where(keeps_some, rate, 0)
    return jnp.where(keeps_some, eqx.nn.Dropout(safe_rate)(y, key=key), 0)


class LSTM(_Recurrent):
    """A stack of LSTM layers, like PyTorch's. Its state is an `LSTMState(h, c)`.

    It takes one sequence, or any batch of them; `vmap` adds no launches.

    >>> layer = LSTM(16, 64, num_layers=2, bidirectional=True, key=jax.random.key(0))
    >>> y, (h, c) = layer(jnp.ones((100, 16)))
    >>> y.shape, h.shape
    ((100, 128), (4, 64))

    Args:
        dropout: The rate between layers, so none follows the last. `eqx.nn.inference_mode` turns
            it off.
        dtype: That of the weights, as elsewhere in Equinox.
        compute_dtype: What `x` is cast to, and so the layer computes in. None leaves it as it is.
        proj_size, cell_clip, time_major, precision, implementation: As for `RNNWeights.init` and
            `jaxgpu.lstm`.
    """

    cell: ClassVar[str] = "lstm"
    cell_clip: float | None = eqx.field(static=True)

    def __init__(
        self, input_size: int, hidden_size: int, *, cell_clip: float | None = None, **options: Any
    ) -> None:
        super().__init__(input_size, hidden_size, **options)
        self.cell_clip = cell_clip

    def _cell_options(self) -> dict[str, Any]:
        return {"cell_clip": self.cell_clip}


class GRU(_Recurrent):
    """A stack of GRU layers. It is made and called like `LSTM`, but its state is `h` alone."""

    cell: ClassVar[str] = "gru"

    # Without this, Equinox would generate an __init__ in place of the inherited one.
    def __init__(self, input_size: int, hidden_size: int, **options: Any) -> None:
        super().__init__(input_size, hidden_size, **options)


class Elman(_Recurrent):
    """A stack of Elman layers: like `GRU`, with an `activation` of "tanh" or "relu"."""

    cell: ClassVar[str] = "elman"
    activation: Activation = eqx.field(static=True)

    def __init__(
        self, input_size: int, hidden_size: int, *, activation: Activation = "tanh", **options: Any
    ) -> None:
        super().__init__(input_size, hidden_size, **options)
        self.activation = activation

    def _cell_options(self) -> dict[str, Any]:
        return {"activation": self.activation}
