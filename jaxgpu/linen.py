"""Recurrent layers for Flax linen."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

try:
    from flax import linen as nn
    from flax import serialization
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxgpu.linen needs Flax: pip install flax") from error

from jaxgpu import _checks
from jaxgpu._checks import Implementation
from jaxgpu._precision import PrecisionLike
from jaxgpu._rnn import checks, stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights, stacked_hint, uniform

__all__ = ["GRU", "LSTM", "Elman", "from_params", "to_params"]


class _Recurrent(nn.Module):
    cell: ClassVar[str]

    features: int
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    deterministic: bool | None = None
    use_bias: bool = True
    proj_size: int | None = None
    time_major: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    implementation: Implementation = None
    _: dataclasses.KW_ONLY
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_state: Any = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the last layer's `y`, and every layer's final state.

        The arguments are those of `jaxgpu.lstm`, but each state array is
        [num_layers * directions, *batch, H]. `deterministic` is that of `nn.Dropout`.
        """
        op = type(self).__name__
        rate = stack.dropout_rate(op, self.dropout, self.num_layers)

        def between(y: jax.Array) -> jax.Array:
            if not rate:
                return y
            dropout = nn.Dropout(rate, deterministic=self.deterministic)
            dropped: jax.Array = dropout(y, deterministic)
            return dropped

        x = checks.inputs(op, x)
        return stack.run(
            op,
            self.cell,
            self._weights(op, inputs=(0, *x.shape)[-1]),
            x,
            state,
            between=between,
            dtype=self.dtype,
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
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """One time step of the whole stack: `x` is [*batch, D], and `y` is [*batch, H].

        `state` is as a call returns it, or None for zeros. Rows where `reset` [*batch] is true
        start from `reset_state` instead.
        """
        return stack.step(
            f"{type(self).__name__}.step",
            functools.partial(self, deterministic=deterministic),
            x,
            state,
            reset,
            reset_state,
            time_major=self.time_major,
            bidirectional=self.bidirectional,
        )

    @nn.nowrap
    def _weights(self, op: str, inputs: int) -> Layers:
        shape = self.num_layers, self.bidirectional, self.use_bias, self.proj_size
        sizes = stack.Sizes(self.cell, inputs, self.features, *shape)
        wanted = stack.by_name(sizes.shapes(op, self.param_dtype))
        held = self.variables.get("params", {})
        if unused := sorted(held.keys() - wanted.keys()):
            raise ValueError(
                f"{op}: the params hold {', '.join(unused)}, which this layer would ignore.\n"
                "Check num_layers, bidirectional, use_bias and proj_size."
            )

        def param(name: str, like: jax.ShapeDtypeStruct) -> Any:
            if name not in held:
                given = self.kernel_init, self.recurrent_kernel_init, self.bias_init
                if initializer := stack.initializer_of(name, *given):
                    return self.param(name, initializer, like.shape, like.dtype)
                return self.param(name, uniform, like.shape, like.dtype, self.features)
            # `self.param` would trace the initializer in every call, just to check this shape.
            value = _checks.floats(op, name, nn.unbox(held[name]))
            hint = stacked_hint(op).lstrip() if value.ndim > len(like.shape) else ""
            rule = f"what this layer's sizes and the {inputs} features of x imply"
            _checks.shape(op, name, value, rule, like.shape, hint)
            return value

        return stack.from_names({name: param(name, like) for name, like in wanted.items()})

    @nn.nowrap
    def _cell_options(self) -> dict[str, Any]:
        return {}


class LSTM(_Recurrent):
    """A stack of LSTM layers, like PyTorch's. Its state is an `LSTMState(h, c)`.

    >>> layer, x = LSTM(64, num_layers=2, bidirectional=True), jnp.ones((8, 100, 16))
    >>> y, (h, c) = layer.apply(layer.init(jax.random.key(0), x), x)
    >>> y.shape, h.shape
    ((8, 100, 128), (4, 8, 64))

    Attributes:
        dropout: The rate between layers, so none follows the last. It draws from "dropout".
        dtype: What `x` is cast to, and so the layer computes in. None leaves it as it is.
        kernel_init, recurrent_kernel_init, bias_init: For `w_ih` and `w_hr`, for `w_hh`, and for
            each bias. Each makes a whole array, with all its gates. None is uniform on ±1/sqrt(H).
        proj_size, cell_clip, time_major, precision, implementation: As for `RNNWeights.init` and
            `jaxgpu.lstm`.
    """

    cell: ClassVar[str] = "lstm"
    cell_clip: float | None = None

    @nn.nowrap
    def _cell_options(self) -> dict[str, Any]:
        return {"cell_clip": self.cell_clip}


class GRU(_Recurrent):
    """A stack of GRU layers. It is made and called like `LSTM`, but its state is `h` alone."""

    cell: ClassVar[str] = "gru"


class Elman(_Recurrent):
    """A stack of Elman layers: like `GRU`, with an `activation` of "tanh" or "relu"."""

    cell: ClassVar[str] = "elman"
    activation: Activation = "tanh"

    @nn.nowrap
    def _cell_options(self) -> dict[str, Any]:
        return {"activation": self.activation}


def to_params(weights: Layers | RNNWeights) -> dict[str, jax.Array]:
    """The params of a layer that has these weights."""
    return stack.by_name(stack.checked("to_params", weights)[0])


def from_params(params: Mapping[str, jax.Array]) -> Layers:
    """The weights in one layer's params."""
    op, params = "from_params", nn.unbox(params)
    if "w_hh_l0" not in params:
        raise ValueError(f"{op}: params must be one layer's, with a w_hh_l0, got {list(params)}.")
    layers, _ = stack.checked(op, stack.from_names(params))
    for name in sorted(stack.by_name(layers).keys() ^ params.keys()):
        raise ValueError(f"{op}: {name} is {'unexpected' if name in params else 'missing'}.")
    return layers


serialization.register_serialization_state(
    Layers,
    lambda layers: serialization.to_state_dict(list(layers)),
    lambda like, state: Layers(serialization.from_state_dict(list(like), state)),
)
