"""Checks a recurrent call's arguments, in the caller's own terms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu import _checks
from jaxgpu._rnn.spec import Config
from jaxgpu._rnn.weights import GATES_BY_FUNCTION, Layers, LSTMState, RNNWeights
from jaxgpu.ffi.rnn import GATES

_FUNCTIONS = {gates: function for function, gates in GATES_BY_FUNCTION.items()}


class Arguments(NamedTuple):
    """The arrays of a call, known to fit together."""

    x: jax.Array
    weights: tuple[RNNWeights, ...]  # One for each direction.
    state: tuple[jax.Array, ...] | None
    reset_state: tuple[jax.Array, ...] | None
    lengths: jax.Array | None
    resets: jax.Array | None
    # A factor for each value of the layer's input. An op's first layer has none.
    dropout: jax.Array | None = None


def batch_and_steps(shape: tuple[int, ...], config: Config) -> tuple[tuple[int, ...], int]:
    return (shape[1:-1], shape[0]) if config.time_major else (shape[:-2], shape[-2])


def sequence(
    config: Config,
    x: jax.Array,
    weights: Any,
    state: Any,
    reset_state: Any,
    lengths: Any,
    resets: Any,
) -> Arguments:
    op = config.op
    axes = "T, *batch" if config.time_major else "*batch, T"
    if x.ndim < 2:
        raise ValueError(
            f"{op}: x must be [{axes}, D], got {x.shape}.\n"
            f"For a single step, use {config.function}_step."
        )
    batch, _ = batch_and_steps(x.shape, config)
    directions = _directions(config, x, weights)
    if len(directions) == 2 and config.reverse:
        raise ValueError(
            f"{op}: reverse must be False with a pair of weights, got True. "
            "The second of the pair already runs in reverse."
        )
    arguments = Arguments(
        x,
        directions,
        _state(config, "state", state, directions, batch),
        _state(config, "reset_state", reset_state, directions, batch),
        None if lengths is None else _checks.integers(op, "lengths", lengths, batch),
        _flags(op, "resets", resets, f"[{axes}]", x.shape[:-1]),
    )
    reset_state_needs(op, "resets", resets, reset_state)
    return arguments


def next_layer(
    config: Config, first: Arguments, x: Any, weights: Any, state: Any, reset_state: Any, index: int
) -> Arguments:
    """Checks layer `index` of the stack that begins with `first`. Only `x`'s shape is used."""
    directions = _directions(config, x, weights, index) if index else first.weights
    own, wanted = (f"{len(d)} of {_size_of(d[0])}" for d in (directions, first.weights))
    if own != wanted:
        raise ValueError(
            f"{config.op}: every layer must have the directions and the size of the first, "
            f"{wanted}, but layer {index} has {own}.\nRun layers of other sizes in turn."
        )
    batch, _ = batch_and_steps(x.shape, config)
    reset_state = None if first.resets is None else reset_state
    return first._replace(
        x=None,  # type: ignore[arg-type]
        weights=directions,
        state=_state(config, "state", state, directions, batch),
        reset_state=_state(config, "reset_state", reset_state, directions, batch),
    )


def step(
    config: Config, x: jax.Array, weights: Any, state: Any, reset_state: Any, reset: Any
) -> Arguments:
    """As `sequence`, but `x` and `resets` have no time axis."""
    op, reset = config.op, step_flags(config.op, x, reset, reset_state)
    directions = _directions(config, x, weights)
    if len(directions) == 2:
        raise ValueError(
            f"{op}: weights must be one RNNWeights, got a pair. "
            "A bidirectional layer needs the whole sequence."
        )
    batch = x.shape[:-1]
    return Arguments(
        x,
        directions,
        _state(config, "state", state, directions, batch),
        _state(config, "reset_state", reset_state, directions, batch),
        None,
        reset,
    )


def step_flags(op: str, x: jax.Array, reset: Any, reset_state: Any) -> jax.Array | None:
    if x.ndim < 1:
        raise ValueError(f"{op}: x must be [*batch, D], got {x.shape}.")
    reset_state_needs(op, "reset", reset, reset_state)
    return _flags(op, "reset", reset, "[*batch]", x.shape[:-1])


def inputs(op: str, x: Any) -> jax.Array:
    """Checks `x`. Weights or a state in its place, as other libraries order them, get a hint."""
    if isinstance(x, tuple | list) and x:
        if isinstance(x, RNNWeights | Layers) or isinstance(x[0], RNNWeights):
            raise TypeError(f"{op}: x must be an array, got weights. Pass x before the weights.")
        if isinstance(x, LSTMState):
            raise TypeError(f"{op}: x must be an array, got an LSTMState. Pass x before the state.")
    return _checks.floats(op, "x", x)


def reset_state_needs(op: str, name: str, flags: object, reset_state: object) -> None:
    if flags is None and reset_state is not None:
        _checks.warn(
            op,
            f"reset_state has no effect without {name}=, which says where a segment starts. "
            "For the state before the first step, pass state=.",
        )


def cell_clip(op: str, value: object) -> float | None:
    if value is None:
        return None
    if not (number := _checks.real(value)) > 0:
        raise ValueError(
            f"{op}: cell_clip must be a positive number or None, got {value!r}."
            + _checks.static_hint(value)
        )
    limits = np.finfo(np.float32)  # The kernels hold it in a float32.
    return max(float(number), float(limits.tiny)) if number <= float(limits.max) else None


def _directions(
    config: Config, x: jax.Array, weights: Any, layer: int = 0
) -> tuple[RNNWeights, ...]:
    op = config.op
    if isinstance(weights, Layers):
        if len(weights) != 1:
            raise ValueError(f"{op}: Layers must hold at least one layer, and no other Layers.")
        (weights,) = weights
    if isinstance(weights, RNNWeights):
        return (_weights(config, x, weights, f"layer {layer}'s " * bool(layer), layer),)
    is_sequence = isinstance(weights, tuple | list)
    if not (is_sequence and len(weights) == 2 and all(isinstance(w, RNNWeights) for w in weights)):
        got = type(weights).__name__
        if is_sequence:
            got += f" ({', '.join(type(w).__name__ for w in weights)})"
        raise ValueError(
            f"{op}: weights must be an RNNWeights or a pair (forward, backward) of them, got {got}."
        )

    pair = tuple(
        _weights(config, x, w, f"layer {layer}'s " * bool(layer) + f"weights[{i}].", layer)
        for i, w in enumerate(weights)
    )
    first, second = map(_size_of, pair)
    if first != second:
        raise ValueError(f"{op}: both directions must have one size, got {first} and {second}.")
    return pair


def _size_of(w: RNNWeights) -> str:
    return f"w_hh {w.w_hh.shape}" + ("" if w.w_hr is None else f" with w_hr {w.w_hr.shape}")


def _weights(
    config: Config, x: jax.Array, given: RNNWeights, prefix: str, layer: int
) -> RNNWeights:
    op, gates = config.op, GATES[config.cell]
    weights = RNNWeights(
        **{
            name: _checks.floats(op, prefix + name, value)
            for name, value in given._asdict().items()
            if value is not None or name in ("w_ih", "w_hh")
        }
    )
    w_ih, w_hh, _, _, w_hr = weights
    columns = f"{gates}*H" if gates > 1 else "H"
    if w_hh.ndim != 2:
        raise ValueError(
            f"{op}: {prefix}w_hh must be a matrix [H, {columns}], got {w_hh.shape}."
            + "\nTo run a stack of weights, use jax.vmap." * (w_hh.ndim > 2)
        )

    if w_hr is None:
        hidden, hint = _guess_hidden(w_hh.shape, gates)
        expected = (hidden, gates * hidden)
        _checks.shape(op, f"{prefix}w_hh", w_hh, f"[H, {columns}]", expected, hint)
    elif config.cell != "lstm":
        raise ValueError(f"{op}: {prefix}w_hr must be None, got {w_hr.shape}. Only LSTMs project.")
    elif w_hr.ndim != 2:
        raise ValueError(f"{op}: {prefix}w_hr must be a matrix [H, P], got {w_hr.shape}.")
    else:
        hidden, outputs = w_hr.shape
        _checks.shape(op, f"{prefix}w_hh", w_hh, "[P, 4*H]", (outputs, 4 * hidden))

    expected = (x.shape[-1], gates * hidden)
    source = "the layer below's y" if layer else "x"
    hint = (
        _TRANSPOSED
        if w_ih.shape[::-1] == expected
        else f"D is the last axis of {source}, {x.shape}."
    )
    _checks.shape(op, f"{prefix}w_ih", w_ih, f"[D, {columns}]", expected, hint)
    for name in "b_ih", "b_hh":
        if (bias := getattr(weights, name)) is not None:
            _checks.shape(op, prefix + name, bias, f"[{columns}]", (gates * hidden,))
    return weights


_TRANSPOSED = (
    "This looks like PyTorch's layout: transpose it, or use jaxgpu.convert.from_torch(state_dict)."
)


def _guess_hidden(shape: tuple[int, ...], gates: int) -> tuple[int, str]:
    """The H that the caller most likely meant by a w_hh, and what to say if it does not fit."""
    rows, columns = shape
    if rows == gates * columns:
        return columns, _TRANSPOSED
    if other := _FUNCTIONS.get(columns // rows if rows and columns % rows == 0 else 0):
        return rows, f"These look like weights for {other}."
    return rows, ""


def _state(
    config: Config,
    name: str,
    state: Any,
    directions: tuple[RNNWeights, ...],
    batch: tuple[int, ...],
) -> tuple[jax.Array, ...] | None:
    op = config.op
    if state is None:
        return None
    if config.cell == "lstm":
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ValueError(f"{op}: {name} must be an LSTMState(h, c), got {_describe(state)}.")
        parts = {f"{name}.h": state[0], f"{name}.c": state[1]}
    else:
        parts = {name: state}

    outputs, columns = directions[0].w_hh.shape
    widths = (outputs, columns // GATES[config.cell])
    leading, axes = ((2,), "[2, *batch, H]") if len(directions) == 2 else ((), "[*batch, H]")
    checked = []
    for (label, value), width in zip(parts.items(), widths, strict=False):
        if _holds_arrays(value):  # Stacking them here would be a guess at what they are.
            raise ValueError(
                f"{op}: {label} must be one array, got {_describe(value)}."
                + "\nStack the two directions on a leading axis." * len(leading)
            )
        part = _checks.floats(op, label, value)
        full = (*leading, *batch, width)
        pairs = zip(part.shape[::-1], full[::-1], strict=False)
        if part.ndim > len(full) or any(got not in (1, wanted) for got, wanted in pairs):
            raise ValueError(f"{op}: {label} must broadcast to {axes} = {full}, got {part.shape}.")
        checked.append(part)
    return tuple(checked)


def _holds_arrays(value: object) -> bool:
    return isinstance(value, tuple | list) and any(map(np.ndim, jax.tree.leaves(value)))


def _describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array of shape {value.shape}"
    return type(value).__name__


def _flags(op: str, name: str, value: Any, axes: str, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    flags = _checks.array(op, name, value)
    if flags.dtype != np.bool_ and not jnp.issubdtype(flags.dtype, jnp.integer):
        raise TypeError(
            f"{op}: {name} must be booleans or integers, got {flags.dtype}. Pass `{name} != 0`."
        )
    _checks.shape(op, name, flags, axes, shape)
    return _checks.as_dtype(flags, np.bool_)
