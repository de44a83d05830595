"""The cells of Flax and Equinox."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights

_FLAX_CELLS = {
    "LSTMCell": "lstm",
    "OptimizedLSTMCell": "lstm",
    "GRUCell": "gru",
    "SimpleCell": "elman",
}
_FUNCTIONS = {
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic),
    "tanh": (jnp.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
}


def from_linen(cell: Any, params: Mapping[str, Any], *, activation: Activation = "tanh") -> Layers:
    """The weights of linen's `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

    Args:
        cell: The module, which knows its activations.
        params: Its own params, or the variables that its `init` returned.
        activation: What you will give `elman`. A `SimpleCell` that has another is refused.
    """
    from flax import linen as nn

    op = "from_linen"
    kind = _flax_kind(op, nn, cell, activation)
    if not isinstance(params, Mapping):
        raise TypeError(f"{op}: params must be a mapping, got {type(params).__name__}.")
    params = nn.unbox(params.get("params", params))
    gates = {"lstm": "ifgo", "gru": "rzn", "elman": [""]}[kind]
    biased = {"lstm": ["hi", "hf", "hg", "ho"], "gru": ["ir", "iz", "in", "hn"], "elman": ["i"]}
    inputs, recurrent = ([side + gate for gate in gates] for side in "ih")
    for name in inputs + recurrent:
        for leaf in ("kernel", "bias") if name in biased[kind] else ("kernel",):
            if leaf not in params.get(name, {}):
                raise ValueError(
                    f"{op}: {name}/{leaf} is missing from the params, which hold {list(params)}."
                )
    dense = [[(params[n]["kernel"], params[n].get("bias")) for n in s] for s in (inputs, recurrent)]
    return _from_dense(op, kind, *dense)


def from_nnx(cell: Any, *, activation: Activation = "tanh") -> Layers:
    """The weights of one of the same four cells in NNX. `activation` is as in `from_linen`."""
    from flax import nnx

    op = "from_nnx"
    kind = _flax_kind(op, nnx, cell, activation)
    if type(cell) is nnx.LSTMCell:
        sides = [cell.ii, cell.if_, cell.ig, cell.io], [cell.hi, cell.hf, cell.hg, cell.ho]
    else:
        sides = [cell.dense_i], [cell.dense_h]

    def arrays(linear: Any) -> tuple[jax.Array, jax.Array | None]:
        if type(linear) is not nnx.Linear:
            raise ValueError(f"{op}: the cell's parts must be Linear, got {type(linear).__name__}.")
        return linear.kernel[...], None if linear.bias is None else linear.bias[...]

    return _from_dense(op, kind, *(list(map(arrays, side)) for side in sides))


def from_equinox(cell: Any) -> Layers:
    """The weights of an `eqx.nn.LSTMCell` or `eqx.nn.GRUCell`."""
    import equinox as eqx

    op = "from_equinox"
    kind = {eqx.nn.LSTMCell: "lstm", eqx.nn.GRUCell: "gru"}.get(type(cell))
    if kind is None:
        raise ValueError(f"{op}: cell must be an LSTMCell or a GRUCell, got {_name(type(cell))}.")
    b_hh = None
    if kind == "gru" and cell.use_bias:
        b_hh = jnp.pad(cell.bias_n, (2 * cell.hidden_size, 0))
    return stack.checked(op, RNNWeights(cell.weight_ih.T, cell.weight_hh.T, cell.bias, b_hh), kind)[
        0
    ]


def _flax_kind(op: str, library: Any, cell: Any, activation: str) -> str:
    """A subclass may compute anything, so it is refused."""
    _checks.one_of(op, "activation", activation, ("tanh", "relu"))
    kind = {getattr(library, name): kind for name, kind in _FLAX_CELLS.items()}.get(type(cell))
    if kind is None:
        raise ValueError(
            f"{op}: cell must be one of {library.__name__}'s {', '.join(_FLAX_CELLS)}, got "
            f"{_name(type(cell))}." + "\nPass its .cell." * hasattr(cell, "cell")
        )
    if getattr(cell, "residual", False):
        raise ValueError(f"{op}: jaxgpu has no cell with residual=True.")
    wanted = {"gate_fn": "sigmoid", "activation_fn": "tanh"}
    for field, name in ({"activation_fn": activation} if kind == "elman" else wanted).items():
        if (fn := getattr(cell, field)) not in _FUNCTIONS[name]:
            hint = RELU_HINT if kind == "elman" and fn in _FUNCTIONS["relu"] else ""
            raise ValueError(f"{op}: {field} must be {name}, got {_name(fn)}.{hint}")
    if getattr(cell, "carry_init", None) not in (None, jax.nn.initializers.zeros):
        warnings.warn(
            f"{op}: the cell's carry_init is not converted, and jaxgpu starts from zero. "
            "Pass the first state to the layer as state=.",
            stacklevel=3,
        )
    return kind


RELU_HINT = '\nWeights do not record it, so pass activation="relu" both here and to the layer.'


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", value))


def _from_dense(op: str, kind: str, *sides: list[tuple[Any, Any]]) -> Layers:
    """From the (kernel, bias or None) of each gate, for the input and then for h."""

    def join(side: list[tuple[Any, Any]]) -> tuple[jax.Array, jax.Array]:
        biases = [jnp.zeros(w.shape[-1], w.dtype) if b is None else b for w, b in side]
        return jnp.concatenate([w for w, _ in side], axis=-1), jnp.concatenate(biases)

    (w_ih, b_ih), (w_hh, b_hh) = map(join, sides)
    return stack.checked(op, RNNWeights(w_ih, w_hh, b_ih, b_hh), kind)[0]
