"""The public recurrent functions."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax.typing import ArrayLike

from jaxgpu import _checks, _precision
from jaxgpu._checks import Implementation
from jaxgpu._precision import PrecisionLike
from jaxgpu._rnn import checks, layer, stacking
from jaxgpu._rnn.spec import Config
from jaxgpu._rnn.weights import Layers, LSTMState, RNNWeights

Weights: TypeAlias = RNNWeights | Sequence[RNNWeights] | Layers
LSTMStateLike: TypeAlias = LSTMState | tuple[ArrayLike, ArrayLike]
Activation: TypeAlias = Literal["tanh", "relu"]


def lstm(
    x: ArrayLike,
    weights: Weights,
    state: LSTMStateLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: LSTMStateLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    cell_clip: float | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, LSTMState]:
    """Runs an LSTM over a sequence, with PyTorch's equations.

    ```text
    i, f, g, o = split(x @ w_ih + b_ih + h @ w_hh + b_hh)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)      and then h = h @ w_hr, if there is a projection
    ```

    >>> weights = RNNWeights.init(jax.random.key(0), "lstm", 8, 32)
    >>> y, (h, c) = lstm(jnp.ones((4, 100, 8), jnp.float16), weights)
    >>> y.shape, y.dtype.name, h.shape, h.dtype.name
    ((4, 100, 32), 'float16', (4, 32), 'float32')

    Args:
        x: [*batch, T, D], or [T, *batch, D] with `time_major`. Any number of batch axes.
        weights: In any float dtype. A pair `(forward, backward)` makes the layer bidirectional:
            `y` is then [..., 2*H], and states have a leading axis of 2. `Layers` of several are a
            stack: `y` is the top layer's, and states have a leading axis of layers * directions.
        state: The initial `LSTMState(h, c)`. Each part broadcasts to [*batch, H]. Zero if None.
        lengths: [*batch] integers, clamped to 0..T. Past its length a row's `y` is zero, its
            state holds, and what `x` contains has no effect.
        resets: Shaped like `x` less its last axis; true at the first step of each segment. No
            state crosses into a segment from its neighbour, in either direction.
        reset_state: What a segment starts from, given like `state`.
        reverse: Run each row from its last valid step to its first. `y` stays in time order.
        time_major: Whether time is the first axis of `x`, `resets` and `y`.
        cell_clip: Clamp `c` to ±cell_clip before `h` is computed.
        precision: How float32 data is multiplied. None follows `jax.default_matmul_precision`,
            or else is "tf32".
        implementation: None for the best on the device, "cuda" for the kernels or an error,
            "portable" for those that need no Hopper instruction, "jax" for the reference.

    Returns:
        `y`, laid out like `x` and in its dtype, and the final state in float32 (float64 for
        float64).
    """
    x, config = configure(
        "lstm", "lstm", x, precision, implementation, time_major, reverse, cell_clip
    )
    y, final = _sequence(config, x, weights, state, reset_state, lengths, resets)
    return y, LSTMState(*final)


def gru(
    x: ArrayLike,
    weights: Weights,
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a GRU over a sequence, and returns `y` and the final `h`.

    ```text
    x_r, x_z, x_n = split(x @ w_ih + b_ih)
    h_r, h_z, h_n = split(h @ w_hh + b_hh)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    h = (1 - z) * tanh(x_n + r * h_n) + z * h
    ```

    Those are the equations of PyTorch and cuDNN. The arguments are those of `lstm`, but a state is
    the one array `h`.
    """
    x, config = configure("gru", "gru", x, precision, implementation, time_major, reverse)
    y, (h,) = _sequence(config, x, weights, state, reset_state, lengths, resets)
    return y, h


def elman(
    x: ArrayLike,
    weights: Weights,
    state: ArrayLike | None = None,
    *,
    activation: Activation = "tanh",
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs `h = activation(x @ w_ih + b_ih + h @ w_hh + b_hh)`, and returns `y` and the final `h`.

    `activation` is "tanh" or "relu". The other arguments are those of `lstm`, but a state is the
    one array `h`.
    """
    cell = elman_cell("elman", activation)
    x, config = configure("elman", cell, x, precision, implementation, time_major, reverse)
    y, (h,) = _sequence(config, x, weights, state, reset_state, lengths, resets)
    return y, h


def lstm_step(
    x: ArrayLike,
    weights: RNNWeights | Layers,
    state: LSTMStateLike | None,
    *,
    reset: ArrayLike | None = None,
    reset_state: LSTMStateLike | None = None,
    cell_clip: float | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, LSTMState]:
    """One step of `lstm`: `x` is [*batch, D] and `y` is [*batch, H].

    Rows where `reset` [*batch] is true start from `reset_state` instead of `state`.
    """
    x, config = configure("lstm_step", "lstm", x, precision, implementation, cell_clip=cell_clip)
    y, final = _step(config, x, weights, state, reset_state, reset)
    return y, LSTMState(*final)


def gru_step(
    x: ArrayLike,
    weights: RNNWeights | Layers,
    state: ArrayLike | None,
    *,
    reset: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `gru`. See `lstm_step`."""
    x, config = configure("gru_step", "gru", x, precision, implementation)
    y, (h,) = _step(config, x, weights, state, reset_state, reset)
    return y, h


def elman_step(
    x: ArrayLike,
    weights: RNNWeights | Layers,
    state: ArrayLike | None,
    *,
    activation: Activation = "tanh",
    reset: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `elman`. See `lstm_step`."""
    cell = elman_cell("elman_step", activation)
    x, config = configure("elman_step", cell, x, precision, implementation)
    y, (h,) = _step(config, x, weights, state, reset_state, reset)
    return y, h


def elman_cell(op: str, activation: Activation) -> str:
    return _checks.one_of(op, "activation", activation, ("tanh", "relu"))


def _is_a_stack(weights: Any) -> bool:
    return isinstance(weights, Layers) and len(weights) > 1


def _sequence(config: Config, x: jax.Array, weights: Any, *rest: Any) -> layer.Outputs:
    if _is_a_stack(weights):
        return stacking.run(config, x, weights, *rest)
    return layer.recurrent_layer(checks.sequence(config, x, weights, *rest), config)


def _step(
    config: Config, x: jax.Array, weights: Any, state: Any, reset_state: Any, reset: Any
) -> layer.Outputs:
    if not _is_a_stack(weights):
        arguments = checks.step(config, x, weights, state, reset_state, reset)
        outputs: layer.Outputs = layer.recurrent_step(arguments, config)
        return outputs
    reset = checks.step(config, x, weights[0], None, None, reset).resets
    checks.reset_state_needs(config.op, "reset", reset, reset_state)
    masks = (None, None, None) if reset is None else (reset_state, None, reset[None])
    y, final = stacking.run(config, x[None], weights, state, *masks)
    return y[0], final


def configure(
    op: str,
    cell: str,
    x: Any,
    precision: PrecisionLike,
    implementation: Implementation,
    time_major: bool = True,
    reverse: bool = False,
    cell_clip: float | None = None,
    function: str | None = None,
) -> tuple[jax.Array, Config]:
    x = checks.inputs(op, x)
    return x, Config(
        op=op,
        function=function or op,
        cell=cell,
        time_major=_checks.flag(op, "time_major", time_major),
        reverse=_checks.flag(op, "reverse", reverse),
        cell_clip=checks.cell_clip(op, cell_clip),
        precision=_precision.resolve(op, precision, default="tf32"),
        implementation=_checks.implementation(op, implementation, x.dtype),
    )
